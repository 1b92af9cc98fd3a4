"""Time one trellis layer with its butterfly beside the grouped core, with and without that core's fitted mixers.

Each contender cycles through enough copies of its weights that none is in a cache. The times are milliseconds for a
prepared kernel call: the best of interleaved rounds, by the thread's CPU time if torch has one thread.
"""

import argparse
import itertools
import time

import torch
from random_weights import OUTLIER_SHARE, random_mixer

from structsurgeon.formats.grouped import Grouped
from structsurgeon.kernels import cpu
from structsurgeon.kernels.packing import GROUP, CoreForm
from structsurgeon.report.screen import table

UNCACHED_BYTES, ROUND_SECONDS = 100_000_000, 0.02


def random_trellis(rows, columns, bits, options):
    choices = torch.tensor([2 * bits - 1, 2 * bits, 2 * bits + 1] if options.mixed else [2 * bits])
    tiles = choices.repeat(rows)[: -(-rows // 16)].sort(descending=True).values
    codes = torch.randint(256, (int(tiles.sum()) * (columns - options.tail),), dtype=torch.uint8)
    rates = tiles.repeat_interleave(16)[:rows][torch.randperm(rows)].byte()
    tail = torch.randint(60, (rows, options.tail, 2), dtype=torch.uint8)
    tensors = [codes, rates, torch.full((rows,), 150, dtype=torch.uint8), tail, torch.rand(columns) + 0.5]
    return CoreForm("trellis", rows, columns, tensors, options.refined)


def random_grouped(rows, columns, bits, options):
    widths = (bits + (torch.arange(rows) % 3 - 1) * options.mixed).byte()
    codes = torch.randint(256, (rows, columns), dtype=torch.uint8) >> 8 - widths[:, None]
    scales = torch.full((rows, -(-columns // GROUP)), 150, dtype=torch.uint8)
    positions = torch.randint(rows * columns, (int(OUTLIER_SHARE * rows * columns),)).unique().int()
    others = scales, torch.rand(columns) + 0.5, positions, torch.randn(len(positions))
    return Grouped.pack(codes, widths, others).kernel_form()


def copies(core, depth=0):
    """Endless prepared calls, each beside the tensors that it reads. A vocabulary has no mixer."""
    sides = core.columns, core.rows
    mixers = [random_mixer("bidiag", n, depth).kernel_form() if depth and n <= 2**15 else None for n in sides]
    found = []
    for _ in range(-(-UNCACHED_BYTES // core.tensors[0].nbytes)):
        own = core._replace(tensors=[tensor.clone() for tensor in core.tensors])
        first, last = (m and m._replace(order=m.order.clone(), coefficients=m.coefficients.clone()) for m in mixers)
        found.append((cpu.Call(core.columns, first, own, last), own, first, last))
    return itertools.cycle(found)


def seconds(calls, x):
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    start, count = clock(), 0
    while (spent := clock() - start) < ROUND_SECONDS:
        next(calls)[0].linear(x)
        count += 1
    return spent / count


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 4096), metavar=("OUT", "IN"))
    parser.add_argument("--bits", type=int, nargs="+", default=(3, 4), choices=(3, 4))
    parser.add_argument("--tokens", type=int, nargs="+", default=(1, 512))
    parser.add_argument("--depth", type=int, default=12, help="of each of the grouped core's two mixers")
    parser.add_argument("--tail", type=int, default=0, help="the trellis core's tail columns")
    parser.add_argument("--mixed", action="store_true", help="give the rows three rates around the bits")
    parser.add_argument("--refined", action="store_true", help="quantize the activations twice, as for an output head")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    lines = [["Bits", "Tokens", "Trellis", "Grouped with mixers", "Grouped alone"]]
    for bits in options.bits:
        trellis, grouped = (make(*options.shape, bits, options) for make in (random_trellis, random_grouped))
        contenders = copies(trellis), copies(grouped, options.depth), copies(grouped)
        for tokens in options.tokens:
            x = torch.randn(tokens, options.shape[1])
            rounds = [[seconds(calls, x) for calls in contenders] for _ in range(options.rounds)]
            ours, *others = map(min, zip(*rounds, strict=True))
            cells = (f"{1e3 * other:.3f} ({other / ours:.2f}x)" for other in others)
            lines.append([str(bits), str(tokens), f"{1e3 * ours:.3f}", *cells])
    print(table(lines))


if __name__ == "__main__":
    main()
