"""Weight formats: one file for each."""
