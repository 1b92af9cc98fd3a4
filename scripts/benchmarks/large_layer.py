"""Time the statistics and the fit of one random 11008 x 4096 layer, and estimate a 7B Llama's conversion from that.

Usage: large_layer.py EFFORT [BITS]. With BITS the core is low-bit, and otherwise sparse with half of the values.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import torch

from structsurgeon.kernels.linalg import fast_matmul, panels_size
from structsurgeon.mixers import Bidiag
from structsurgeon.nn.cores.sparse import Sparse
from structsurgeon.nn.fitting import fit_matrix
from structsurgeon.recipes.effort import EFFORTS
from structsurgeon.registry import CORES
from structsurgeon.solvers.budget import Budget
from structsurgeon.solvers.statistics import Statistics

WIDE, NARROW, BLOCKS, EFFORT = 11008, 4096, 32, EFFORTS[sys.argv[1]]
BLOCK = [(NARROW, NARROW)] * 4 + [(WIDE, NARROW)] * 3
BITS = float(sys.argv[2]) if sys.argv[2:] else None
CORE, BUDGET = (
    (CORES["low-bit"], Budget(int(BITS * WIDE * NARROW / 8), "bytes")) if BITS else (Sparse, Budget(WIDE * NARROW // 2))
)


def correlated(rows, columns):
    """So that the mixers find something, and go to their full depth as they do on real weights."""
    matrix = torch.randn(rows, columns)
    for _ in range(6):
        matrix = matrix + 0.3 * matrix[:, torch.randperm(columns)] + 0.3 * matrix[torch.randperm(rows)]
    return matrix


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


weight, x, gradient = correlated(WIDE, NARROW), torch.randn(1024, NARROW), torch.randn(1024, WIDE)
with tempfile.TemporaryDirectory() as scratch, fast_matmul(exact=False):
    statistics = Statistics(Path(scratch))
    with statistics.collecting(["layer"]):
        for _ in range(2):
            _, sums = timed(lambda: (statistics.add_inputs("layer", x), statistics.add_gradients("layer", gradient)))
    _, product = timed(lambda: x @ weight.T)
    moments = statistics.moments("layer", weight.shape)
    problem = (moments.quantization_problem if BITS else moments.problem)(weight, has_bias=False)
    layer, fit = timed(lambda: fit_matrix(problem, Bidiag, CORE, BUDGET, EFFORT))

batches = EFFORT.tokens / 1024
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(f"Measured: sums {sums:.1f} s and product {product:.2f} s for each 1,024 tokens")
print(f"Measured: fit {fit:.0f} s at depths {layer.depths}, peak {peak:.1f} GiB")


def scaled(seconds, work):
    return seconds * BLOCKS * sum(work(*shape) for shape in BLOCK) / work(WIDE, NARROW) / 3600


calibration = batches * (scaled(sums, lambda m, n: m * m + n * n) + 3 * scaled(product, lambda m, n: m * n))
disk = 4 * BLOCKS * sum(panels_size(width) for shape in BLOCK for width in shape) / 1e9
fitting = scaled(fit, lambda m, n: m * n * (m + n))
print(f"Estimated for 7B: calibration {calibration:.1f} h, fit {fitting:.1f} h, {disk:.0f} GB of statistics")
