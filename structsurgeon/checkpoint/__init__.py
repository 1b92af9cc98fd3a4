"""Save and load."""
