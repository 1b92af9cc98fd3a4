"""Time one structured layer, with its mixers, beside other ways to run a layer of that shape.

Each contender cycles through enough copies of its weights that none is in a cache. The figures are speed-ups over
the faster of torch's two dense layouts, as medians over interleaved rounds.
"""

import argparse
import copy
import statistics
import time
import warnings

import torch
from random_weights import random_low_bit_layer, random_mixer
from torch import nn
from transformers.pytorch_utils import Conv1D

from structsurgeon import StructuredLinear
from structsurgeon.kernels.packing import pack_mask
from structsurgeon.registry import CORES
from structsurgeon.report.screen import table
from structsurgeon.solvers.budget import Budget


def structured(rows, columns, keep, options):
    sides = [random_mixer(options.mixer, width, options.depth) for width in (columns, rows)]
    core = CORES[options.core].sized(columns, rows, Budget(int(keep * rows * columns)).less(*sides))
    if hasattr(core, "mask"):
        core.mask = pack_mask(core.select(torch.rand(rows, columns)))
    for parameter in core.parameters():
        parameter.normal_(0, 0.05)
    return StructuredLinear(core, *sides, torch.zeros(rows))


def contenders(options):
    """For each name, the functions that each run one copy."""
    (rows, columns), dtype = options.shape, getattr(torch, options.dtype)
    count = max(2, 400_000_000 // (rows * columns * dtype.itemsize))

    def copies(module):
        return [copy.deepcopy(module).to(options.device, dtype) for _ in range(count)]

    found = {"Linear": copies(nn.Linear(columns, rows)), "Conv1D": copies(Conv1D(rows, columns))}
    if options.core == "low-bit":
        found["ours at 4 bits"] = copies(random_low_bit_layer(rows, columns, options.depth, torch.zeros(rows)))
    else:
        found |= {f"ours at {keep}": copies(structured(rows, columns, keep, options)) for keep in options.keep}
    if options.rivals:
        compiled = torch.compile(nn.functional.linear, dynamic=False)
        found["torch.compile"] = [lambda x, m=m: compiled(x, m.weight, m.bias) for m in found["Linear"]]
        for keep in options.keep:
            sparse = [(m.weight * (torch.rand_like(m.weight) < keep)).to_sparse_csr() for m in found["Linear"]]
            found[f"CSR at {keep}"] = [lambda x, w=w: (w @ x.T).T for w in sparse]
        if options.device == "cpu":
            packed = [m.weight.to_mkldnn() for m in found["Linear"]]
            found["oneDNN"] = [lambda x, w=w: nn.functional.linear(x.to_mkldnn(), w).to_dense() for w in packed]
    return found


def seconds(functions, x):
    start = time.perf_counter()
    for function in functions:
        function(x)
    if not x.is_cpu:
        torch.accelerator.synchronize()
    return (time.perf_counter() - start) / len(functions)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(3072, 768), metavar=("OUT", "IN"))
    parser.add_argument("--keep", type=float, nargs="+", default=(0.5, 0.25))
    parser.add_argument("--tokens", type=int, nargs="+", default=(1, 8, 512))
    for name, default in {"mixer": "bidiag", "core": "sparse", "depth": 12, "dtype": "float32", "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rivals", action="store_true", help="add torch.compile, CSR and oneDNN")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse CSR")
    runners = contenders(options)
    columns = [["Tokens", "dense, ms", *runners]]
    for tokens in options.tokens:
        x = torch.randn(tokens, options.shape[1]).to(options.device, getattr(torch, options.dtype))
        rounds = [[seconds(functions, x) for functions in runners.values()] for _ in range(options.rounds + 1)]
        times = [statistics.median(each) for each in zip(*rounds[1:], strict=True)]
        columns.append([str(tokens), f"{1e3 * min(times[:2]):.3f}", *(f"{min(times[:2]) / t:.2f}x" for t in times)])
    print(table(list(zip(*columns, strict=True))))


if __name__ == "__main__":
    main()
