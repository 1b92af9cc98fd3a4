"""Train the trellis code's lookup tables on normal values, by Viterbi and least squares in turn, and print them.

The tables in structsurgeon/kernels/trellis_tables.py came from here. They are part of the checkpoint format, so other
tables need a new format version.
"""

import torch

from structsurgeon.kernels.cpu.viterbi import encode
from structsurgeon.kernels.trellis_code import RATES, TILE, WINDOWS, centre, levels_of, nibbles

STARTS, FINALISTS = 64, 4


def search(rate, levels, columns):
    """The mean squared error on fresh normal values, and each one's window and error."""
    targets = torch.randn(2, columns, TILE)
    every = levels.expand(RATES[-1] + 1, WINDOWS)
    windows, errors = encode(targets, torch.full((2,), rate), every, torch.ones(2, TILE), torch.ones(columns))
    return float(errors.square().mean()), windows.flatten(), errors.flatten()


def in_bytes(rate, tables, reach):
    """The integer tables whose sums span `reach` deviations each way, with the outermost entries clipped."""
    unit, centred = reach / centre(rate), tables - tables.mean(1, keepdim=True)
    for share in torch.linspace(1, 0.3, 141):
        clipped = centred.clamp(share * centred.amin(1, keepdim=True), share * centred.amax(1, keepdim=True))
        whole = ((clipped - clipped.amin(1, keepdim=True)) / unit).round()
        spare = 2 * centre(rate) - whole.amax(1).sum()
        if spare >= 0:
            whole[0] += (centre(rate) - whole.mean(1).sum()).round().clamp(0, spare)
            return whole, unit
    raise ValueError("The tables do not fit.")


def improved(rate, tables, rounds, columns, reach=None):
    for step in range(rounds):
        whole, unit = (tables, 1) if reach is None else in_bytes(rate, tables, reach)
        levels = unit * (levels_of(rate, whole) + centre(rate) * (reach is None))
        error, windows, errors = search(rate, levels, columns)
        used = torch.cat([torch.eye(16)[index] for index in nibbles(rate, windows)], 1)
        move = torch.linalg.solve(used.T @ used + torch.eye(48), used.T @ errors).view(3, 16)
        tables = tables + (1.9 if step < 0.8 * rounds else 1) * move
    return error, tables


def start(rate):
    quantiles = torch.special.ndtri((torch.arange(16) + 0.5) / 16)
    shares = torch.nn.functional.normalize(torch.rand(3) + 0.3, dim=0) * (0.9 + 0.05 * rate)
    return torch.stack([share * quantiles[torch.randperm(16)] for share in shares])


def train(rate):
    """The error on normal values, the size of a level in their deviations, and the tables."""
    if rate == RATES[-1]:
        plain = torch.arange(16.0) * torch.tensor([[1], [16], [0]])
        levels = levels_of(rate, plain)
        targets = torch.special.ndtri((torch.arange(10**6).double() + 0.5) / 10**6)
        units = torch.linspace(0.025, 0.035, 21).tolist()
        errors = [(targets - u * ((targets / u).floor() + 0.5).clamp(*levels.aminmax())).square().mean() for u in units]
        return *min(zip(map(float, errors), units, strict=True)), plain
    tried = sorted((improved(rate, start(rate), 3, 512) for _ in range(STARTS)), key=lambda each: each[0])
    finalists = [improved(rate, tables, 25, 2048) for _, tables in tried[:FINALISTS]]
    best, found = min(finalists, key=lambda each: each[0])[1], []
    natural = float((best.amax(1) - best.amin(1)).sum() / 2)
    for reach in (share * natural for share in (1.01, 0.93, 0.85, 0.77)):
        whole, unit = in_bytes(rate, improved(rate, best, 8, 2048, reach)[1], reach)
        found.append((search(rate, unit * levels_of(rate, whole), 2**14)[0], unit, whole))
    return min(found, key=lambda each: each[0])


if __name__ == "__main__":
    for rate in RATES:
        torch.manual_seed(rate)
        error, unit, tables = train(rate)
        rows = " ".join(bytes(row).hex() for row in tables.long().tolist())
        print(f'    {rate}: Code({error * 2**rate:.3f}, {unit:.5f}, "{rows}"),', flush=True)
