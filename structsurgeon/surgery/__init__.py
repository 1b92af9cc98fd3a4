"""Walk a model, plan what to replace, and swap it."""
