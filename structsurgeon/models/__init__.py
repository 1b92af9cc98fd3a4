"""Open a model, place it on a device, and walk it."""
