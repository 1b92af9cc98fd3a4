"""Fast products (`cpu`), each beside its definition in plain torch (`reference`)."""

from . import operators  # noqa: F401  (Importing it registers them.)
