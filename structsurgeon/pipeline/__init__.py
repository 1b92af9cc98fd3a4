"""The stages of a conversion, and their cache."""
