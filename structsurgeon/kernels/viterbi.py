"""Which trellis encoder serves: the Triton kernel on a GPU, once it has matched the CPU's, and else the CPU's."""

import functools
import importlib
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from . import gpu
from .cpu import viterbi
from .trellis_code import LEVELS, RATES, TILE

logger = logging.getLogger(__name__)

Encoder = Callable[..., tuple[Tensor, Tensor]]


def encoder_for(device: torch.device) -> tuple[Encoder, torch.device]:
    """It takes the arguments of `cpu.viterbi.encode`. And where it runs."""
    encode = _checked(device) if device.type == gpu.DEVICE and gpu.HAS_TRITON else viterbi.encode
    return encode, torch.device("cpu") if encode is viterbi.encode else device


@functools.cache
def _checked(device: torch.device) -> Encoder:
    """Each rate is a kernel of its own. Triton's interpreter has time for one."""
    columns, rates = (40, torch.tensor(RATES)) if device.type == "cuda" else (2, torch.tensor([5]))
    targets = 20 * torch.randn(len(rates), columns, TILE, generator=torch.Generator().manual_seed(0))
    given = rates, LEVELS, torch.ones(len(rates), TILE), torch.ones(columns), torch.full((columns, columns), 0.02)
    try:
        encode = importlib.import_module(".triton.viterbi", __package__).encode
        errors = encode(targets.to(device), *given)[1].square().sum((1, 2)).cpu()
        if (errors <= 1.1 * viterbi.encode(targets, *given)[1].square().sum((1, 2))).all():
            return encode
        cause = "gives worse codes than the CPU's"
    except Exception as failure:  # Triton raises many kinds, from its compiler and from the driver.
        cause = f"cannot run: {failure}"
    logger.warning("The GPU's trellis encoder %s. The CPU's takes its place.", cause)
    return viterbi.encode
