"""How fast this machine's CPU does what a conversion is made of."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from ..kernels.cpu.viterbi import encode
from ..kernels.linalg import fast_matmul, matmul
from ..kernels.trellis_code import LEVELS, RATES, TILE

_SIDE, _VALUES, _COLUMNS, _ROUNDS = 768, 2**18, 128, 5


class Speeds(NamedTuple):
    """In seconds, on all of torch's threads."""

    quick: float  # a multiply-add, to four digits
    plain: float  # and in float32
    value: float  # an activation function, for each value


@functools.cache
@torch.no_grad()
def speeds() -> Speeds:
    square, values = torch.ones(_SIDE, _SIDE), torch.ones(_VALUES)
    with fast_matmul(exact=False):
        quick = _least(lambda: matmul(square, square.T)) / _SIDE**3
    plain = _least(lambda: square @ square.T) / _SIDE**3
    return Speeds(quick, plain, _least(lambda: nn.functional.silu(values)) / _VALUES)


@functools.cache
def encoding_seconds(bits: float) -> float:
    """For each weight of a trellis core, whose tiles take rates on both sides of the mean."""
    rates = [min(RATES, key=lambda rate: abs(rate - 2 * bits - off)) for off in (-1.2, -0.4, 0.4, 1.2)]
    rates *= torch.get_num_threads()
    targets = 20 * torch.randn(len(rates), _COLUMNS, TILE, generator=torch.Generator().manual_seed(0))
    given = targets, torch.tensor(rates), LEVELS, torch.ones(len(rates), TILE), torch.ones(_COLUMNS)
    return _least(lambda: encode(*given)) / targets.numel()


def _least(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
