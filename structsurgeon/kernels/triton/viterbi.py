# mypy: ignore-errors
"""The trellis encoder of cpu/c/viterbi.c in Triton. A program takes one tile, and its threads share the windows."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..trellis_code import TILE, WINDOWS

_STATES, _DEPTH = 512, 32  # as in viterbi.c
_FED = 256  # earlier columns whose errors are read at once


@triton.jit
def _advance(
    before, after, branches, levels, target, weight, SIZE: tl.constexpr, BITS: tl.constexpr, NEXT: tl.constexpr
):
    """One weight. A window is a branch above the state that the next window keeps."""
    state = tl.arange(0, 1 << (SIZE - NEXT))
    window = (tl.arange(0, 1 << NEXT)[:, None] << (SIZE - NEXT)) + state[None, :]
    miss = tl.load(levels + window) - target
    least, branch = tl.min(miss * miss * weight + tl.load(before + (window >> BITS)), 0, return_indices=True)
    tl.store(after + state, least)
    tl.store(branches + state, branch.to(tl.uint8))
    tl.debug_barrier()


@triton.jit
def _trace(
    costs, branches, levels, targets, errors, windows, column,
    SIZE: tl.constexpr, RATE: tl.constexpr, STATES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The windows and the errors of the best path to the end of `column`, as far back as they have changed."""
    states = tl.arange(0, 1 << (SIZE - RATE // 2))
    found = tl.load(costs + states)
    least, state = tl.min(found, 0, return_indices=True)
    tl.debug_barrier()
    tl.store(costs + states, found - least)
    at, end = column * 16 + 15, tl.maximum(column + 1 - DEPTH, 0) * 16
    while at >= end:
        bits = RATE // 2 + RATE % 2 * (at % 2)
        branch = tl.load(branches + at % (DEPTH * 16) * STATES + state).to(tl.int32)
        window = (branch << (SIZE - RATE + bits) | state) & ((1 << SIZE) - 1)
        has_merged = (at < column * 16) & (tl.load(windows + at).to(tl.int32) == window)
        tl.debug_barrier()  # Every thread has read the old window before one writes the new.
        tl.store(windows + at, window.to(tl.int16))
        tl.store(errors + at, tl.load(targets + at) - tl.load(levels + window))
        state, at = window >> bits, tl.where(has_merged, -1, at - 1)


@triton.jit(do_not_specialize=["columns"])
def _encode(
    tiles, targets, levels, gains, row_costs, pivots, feedback, errors, windows, costs, branches, columns,
    RATE: tl.constexpr, SIZE: tl.constexpr, STATES: tl.constexpr, DEPTH: tl.constexpr, FED: tl.constexpr,
):  # fmt: skip
    own, rows = tl.program_id(0).to(tl.int64), tl.arange(0, 16)
    tile = tl.load(tiles + own)
    targets, errors, windows = (
        targets + tile * columns * 16,
        errors + tile * columns * 16,
        windows + tile * columns * 16,
    )
    costs, branches = costs + own * 2 * STATES, branches + own * DEPTH * 16 * STATES
    for column in range(columns):
        fed = tl.zeros((FED, 16), tl.float32)
        for start in range(0, column, FED):
            earlier = start + tl.arange(0, FED)
            shares = tl.load(feedback + columns.to(tl.int64) * column + earlier, earlier < column, 0.0)
            fed += shares[:, None] * tl.load(errors + earlier[:, None] * 16 + rows, earlier[:, None] < column, 0.0)
        plain = tl.load(targets + column * 16 + rows)
        aims = tl.minimum(tl.maximum((plain + tl.sum(fed, 0)) * tl.load(gains + tile), -1e3), 1e3)
        if RATE == 16:
            window = tl.minimum(tl.maximum(aims + 128, 0.0), 255.0).to(tl.int32)
            tl.store(windows + column * 16 + rows, window.to(tl.int16))
            tl.store(errors + column * 16 + rows, plain - tl.load(levels + window))
        else:
            weights = tl.load(pivots + column) * tl.load(row_costs + tile * 16 + rows)
            for row in range(0, 16, 2):
                chosen = branches + (column % DEPTH * 16 + row) * STATES
                aim, weight = tl.sum(tl.where(rows == row, aims, 0.0)), tl.sum(tl.where(rows == row, weights, 0.0))
                _advance(costs, costs + STATES, chosen, levels, aim, weight, SIZE, RATE // 2, (RATE + 1) // 2)
                is_next = rows == row + 1
                aim, weight = tl.sum(tl.where(is_next, aims, 0.0)), tl.sum(tl.where(is_next, weights, 0.0))
                _advance(costs + STATES, costs, chosen + STATES, levels, aim, weight, SIZE, (RATE + 1) // 2, RATE // 2)
            _trace(costs, branches, levels, targets, errors, windows, column, SIZE, RATE, STATES, DEPTH)
        tl.debug_barrier()


def constants(rate: int) -> dict[str, int]:
    return {"RATE": rate, "SIZE": 10 if rate < 7 else 12, "STATES": _STATES, "DEPTH": _DEPTH, "FED": _FED}


def encode(
    targets: Tensor,
    rates: Tensor,
    levels: Tensor,
    row_costs: Tensor,
    pivots: Tensor,
    feedback: Tensor,
    gains: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `cpu.viterbi.encode`, on the device of `targets`."""
    targets, rates = targets.float().contiguous(), rates.to(targets.device)
    given = levels, torch.ones(len(rates)) if gains is None else gains, row_costs, pivots, feedback
    levels, *others = (each.to(targets).contiguous() for each in given)
    errors, windows = torch.zeros_like(targets), torch.zeros_like(targets, dtype=torch.int16)
    for rate in rates.unique().tolist():
        tiles = (rates == rate).nonzero()[:, 0].contiguous()
        costs = targets.new_full((len(tiles), 2, _STATES), 1e30)
        costs[:, 0, 0] = 0
        branches = targets.new_zeros(len(tiles), _DEPTH, TILE, _STATES, dtype=torch.uint8)
        tensors = tiles, targets, levels[rate], *others, errors, windows, costs, branches
        with torch.cuda.device_of(targets):
            _encode[len(tiles),](*tensors, targets.shape[1], **constants(rate), num_warps=8)
        windows[tiles] = _joined(windows[tiles], rate)
        errors[tiles] = targets[tiles] - levels[rate][windows[tiles].long()]
    return windows, errors


def _joined(windows: Tensor, rate: int) -> Tensor:
    """Where two paths did not merge in time, the windows do not join up. The stream's own are the ones that count."""
    ends = torch.arange(1, windows[0].numel() + 1, device=windows.device, dtype=torch.int32) * rate // 2
    own = windows.flatten(1).int() & (1 << ends.diff(prepend=ends.new_zeros(1))) - 1
    joined = own.clone()
    for back in range(1, -(-24 // rate) + 1):
        joined |= nn.functional.pad(own[:, :-back] << (ends[back:] - ends[:-back]), (back, 0))
    return (joined % WINDOWS).short().view_as(windows)
