"""Quality, divergence and time."""
