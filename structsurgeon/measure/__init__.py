"""Quality, KL divergence and time."""
