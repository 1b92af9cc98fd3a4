"""The parts of a fine-tuning run."""
