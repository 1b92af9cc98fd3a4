"""Time each GPU kernel alone, beside the plain torch that it stands in for and a dense product.

A contender cycles through copies of its weights, so that none is in the cache. Each figure is in microseconds: first
as called from Python, then replayed from a CUDA graph, which leaves only the GPU's own time.
"""

import argparse
import functools
import statistics
import time

import torch
from random_weights import random_low_bit, random_mixer
from torch.nn.functional import linear

from structsurgeon.formats.trellis import Trellis
from structsurgeon.kernels import gpu, reference
from structsurgeon.kernels.packing import Form, pack_mask, sparse_form
from structsurgeon.nn.cores.sparse import Sparse
from structsurgeon.nn.cores.two_four import TwoFour
from structsurgeon.solvers.budget import Budget

COPIED_BYTES = 200_000_000


def copies(function, *tensors):
    """`function(x, *tensors)` as functions of x, each with its own copy of the tensors on the GPU."""
    count = min(32, max(2, COPIED_BYTES // sum(tensor.nbytes for tensor in tensors)))
    return [lambda x, own=own: function(x, *own) for own in ([t.cuda() for t in tensors] for _ in range(count))]


def random_trellis(rows, columns, dtype):
    """At 4 bits, with no tail."""
    empty = Trellis.empty(rows, columns, planes=8 * -(-rows // 16), tail=0)
    return empty.codes.random_(), empty.rates + 8, empty.scales + 120, empty.tail, empty.column_scales.to(dtype)


def contenders(rows, columns, depth, dtype):
    def half_of(kind):
        core = kind.sized(columns, rows, Budget(rows * columns // 2))
        return torch.randn(core.kept).to(dtype), pack_mask(core.select(torch.rand(rows, columns)))

    def unpacked(values, mask):
        return reference.sparse_to_dense(values, mask, columns)

    def two_four(x, values, mask):
        return gpu.two_four_matmul(x, values, functools.partial(unpacked, values, mask))

    form, sparse = random_low_bit(rows, columns, dtype), half_of(Sparse)
    every = torch.arange(rows, device="cuda")
    yield "dense", copies(linear, torch.randn(rows, columns).to(dtype))
    trellis = random_trellis(rows, columns, dtype)
    yield "trellis", copies(lambda x, *own: gpu.matmul(x, Trellis(*own).kernel_form()), *trellis)
    yield "low-bit", copies(lambda x, *own: gpu.matmul(x, type(form)(*own).kernel_form()), *form.tensors().values())
    yield (
        "  plain torch",
        copies(
            lambda x, *own: linear(x, type(form)(*own).decode(every)),
            *form.tensors().values(),
        )[:2],
    )
    yield "sparse, half kept", copies(lambda x, *own: gpu.matmul(x, sparse_form(*own, columns)), *sparse)
    yield "  plain torch", copies(lambda x, *own: linear(x, unpacked(*own)), *sparse)[:2]
    if dtype != torch.float32:
        yield "2:4, semi-structured", copies(two_four, *half_of(TwoFour))
    for name in ("bidiag", "capacitance"):
        mixer = Form(*random_mixer(name, columns, depth).to("cuda", dtype).kernel_form())
        yield f"{name}, {depth} factors", [functools.partial(gpu.apply_paths, form=mixer)] * 8
        yield "  plain torch", [functools.partial(reference.apply_paths, form=mixer)]


def median_seconds(work):
    times = []
    for _ in range(8):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def microseconds(functions, x):
    def work():
        for function in functions:
            function(x)

    eager, graph = median_seconds(work), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    replayed = median_seconds(lambda: [graph.replay() for _ in range(5)]) / 5
    return 1e6 * eager / len(functions), 1e6 * replayed / len(functions)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 4096), metavar=("OUT", "IN"))
    parser.add_argument("--tokens", type=int, nargs="+", default=(1, 8, 512))
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    inputs = [torch.randn(tokens, options.shape[1]).to("cuda", dtype) for tokens in options.tokens]
    print(torch.cuda.get_device_name())
    print("Tokens".ljust(24) + "".join(f"{tokens:>20}" for tokens in options.tokens))
    for name, functions in contenders(*options.shape, options.depth, dtype):
        print(name.ljust(24) + "".join("{:12.0f}{:8.1f}".format(*microseconds(functions, x)) for x in inputs))


if __name__ == "__main__":
    main()
