"""Files and Hub data sets as rows of examples."""
