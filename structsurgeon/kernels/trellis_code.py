"""The trellis code: what a window of a bit stream stands for. A rate is in half bits for each weight."""

import torch
from torch import Tensor

from .trellis_tables import CODES, TABLES

RATES = (*CODES,)
TILE, WINDOWS = 16, 4096  # the rows that share a stream, and the values of a window of 12 bits
LONGEST_TAIL = 8  # columns that are not coded


def nibbles(rate: int, windows: Tensor) -> list[Tensor]:
    """The indices into the rate's three lookup tables. Each is one byte shuffle on a CPU."""
    offsets = (0, 2, 6) if rate == 4 else (0, 3, 6) if rate < 7 else (0, 4, 8)
    return [(windows >> offset & 15).long() for offset in offsets]


def centre(rate: int) -> float:
    """Up to 5 bits the tables' sum fits 7 bits, so that AVX2 can add two products in 16."""
    return 63.5 if rate <= 10 else 127.5


def levels_of(rate: int, tables: Tensor) -> Tensor:
    """(WINDOWS,), from the (3, 16) tables."""
    indices = nibbles(rate, torch.arange(WINDOWS, device=tables.device))
    return tables.float().gather(1, torch.stack(indices)).sum(0) - centre(rate)


LEVELS = torch.stack([levels_of(rate, tables) for rate, tables in enumerate(TABLES)])
