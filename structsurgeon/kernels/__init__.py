"""Fast products (`cpu`), each beside its definition in plain torch (`reference`)."""
