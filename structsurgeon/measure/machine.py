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
_IN_MATMULS, _ELSEWHERE = 0.9, 0.7  # Speed grows with this power of the threads.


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
        quick = _shared(lambda: matmul(square, square.T), _IN_MATMULS) / _SIDE**3
    plain = _shared(lambda: square @ square.T, _IN_MATMULS) / _SIDE**3
    return Speeds(quick, plain, _shared(lambda: nn.functional.silu(values), _ELSEWHERE) / _VALUES)


@functools.cache
def encoding_seconds(bits: float) -> float:
    """For each weight of a trellis core, whose tiles take rates on both sides of the mean."""
    rates = [min(RATES, key=lambda rate: abs(rate - 2 * bits - off)) for off in (-1.2, -0.4, 0.4, 1.2)]
    targets = 20 * torch.randn(len(rates), _COLUMNS, TILE, generator=torch.Generator().manual_seed(0))
    given = targets, torch.tensor(rates), LEVELS, torch.ones(len(rates), TILE), torch.ones(_COLUMNS)
    return _shared(lambda: encode(*given), _IN_MATMULS) / targets.numel()


def _shared(work: Callable[[], object], power: float) -> float:
    """By one thread's own clock. Beside another busy program, short work on all threads would mostly wait."""
    threads, times = torch.get_num_threads(), []
    torch.set_num_threads(1)
    try:
        for _ in range(_ROUNDS):
            start = time.thread_time()
            work()
            times.append(time.thread_time() - start)
    finally:
        torch.set_num_threads(threads)
    return min(times) / threads**power
