"""Statistics, and the projection of one matrix. Nothing here knows transformers."""
