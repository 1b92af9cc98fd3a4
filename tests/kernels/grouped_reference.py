"""What kernels/cpu/c/rounding.c computes, in plain torch."""

import torch

from structsurgeon.kernels.packing import BITS, decode_scales

_TRIALS, _HEADROOM = 16, 1.5  # The scales tried span two octaves, down from this times the least that clips nothing.


def estimate_group(targets, pivots):
    """(rows, len(BITS)): the least `sum(pivots * error²)` that a scale leaves, when no error is fed on."""
    found = []
    for bits in BITS:
        half = targets.new_tensor(2 ** (bits - 1))
        costs = [
            (targets - scale[:, None] * _nearest(targets / scale[:, None], half)).square_() @ pivots
            for scale in decode_scales(_trial_scales(targets, half)).T
        ]
        found.append(torch.stack(costs).amin(0))
    return torch.stack(found, 1)


def quantize_group(targets, bits, pivots, feedback):
    """The codes, the scales and the errors. Each row is quantized with every scale on trial, and keeps the cheapest."""
    halves = 2 ** (bits.to(targets)[:, None] - 1)
    stored = _trial_scales(targets, halves)
    scales = decode_scales(stored).to(targets)
    levels, errors = (targets.new_empty(targets.shape[1], *scales.shape) for _ in range(2))  # (columns, rows, trials)
    for column, target in enumerate(targets.T[:, :, None]):
        moved = target + torch.tensordot(feedback[:column, column], errors[:column], 1)
        levels[column] = _nearest(moved / scales, halves)
        errors[column] = target - scales * levels[column]
    best = torch.tensordot(pivots, torch.tensordot(feedback.T, errors, 1).square_(), 1).argmin(1)
    rows = torch.arange(len(targets), device=targets.device)
    return (levels[:, rows, best].T + halves - 0.5).to(torch.uint8), stored[rows, best], errors[:, rows, best].T


def _trial_scales(targets, halves):
    """(rows, trials) uint8."""
    every = torch.arange(256, device=targets.device).to(torch.uint8)
    tops = _HEADROOM * targets.abs().amax(1, keepdim=True) / halves
    first = (torch.searchsorted(decode_scales(every).to(tops), tops, right=True) - _TRIALS).clamp_min(0)
    return every[first + torch.arange(_TRIALS, device=targets.device)]


def _nearest(values, halves):
    """The nearest half-integers between -halves and halves."""
    return (values.floor() + 0.5).clamp(0.5 - halves, halves - 0.5)
