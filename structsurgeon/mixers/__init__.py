"""Structured square maps on the last axis, each with `m(x) == x @ m.to_dense().T`."""

from .base import Mixer
from .bidiag import Bidiag

__all__ = ["Bidiag"]

MIXERS: dict[str, type[Mixer]] = {
    "bidiag": Bidiag,
}
