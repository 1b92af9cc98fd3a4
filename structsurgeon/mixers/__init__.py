"""Structured maps as plain `nn.Module`s.

`Bidiag`, `VarDim`, `Capacitance`, `Sprugnoli` and `Butterfly` act on the last axis, with `m(x) == x @ m.to_dense().T`.
`CapacitanceRecurrence` and `SprugnoliSequence` act causally along the axis before it.
"""

from . import diagnostics
from .bidiag import Bidiag
from .butterfly import Butterfly
from .capacitance import Capacitance, CapacitanceRecurrence
from .reversible import Reversible
from .sprugnoli import Sprugnoli, SprugnoliSequence
from .vardim import VarDim

__all__ = [
    "Bidiag",
    "Butterfly",
    "Capacitance",
    "CapacitanceRecurrence",
    "Reversible",
    "Sprugnoli",
    "SprugnoliSequence",
    "VarDim",
    "diagnostics",
]
