"""Plan what to change in a model, and change it."""
