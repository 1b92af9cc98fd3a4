"""The thin matrices that stand between two mixers."""

from .base import Core
from .diagonal import Diagonal
from .lu import LU
from .sparse import Sparse
from .two_four import TwoFour

CORES: dict[str, type[Core]] = {core.kind: core for core in (Sparse, TwoFour, LU, Diagonal)}
