"""The report, its screen and its model card."""
