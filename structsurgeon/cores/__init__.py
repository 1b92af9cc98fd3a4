"""The thin matrices that stand between two mixers."""

from .base import Core
from .sparse import Sparse

CORES: dict[str, type[Core]] = {core.kind: core for core in (Sparse,)}
