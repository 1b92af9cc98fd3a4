"""On a GPU where there is one, and in Triton's interpreter otherwise."""

import copy
import os

import pytest
import torch
from torch.testing import assert_close

from structsurgeon import StructuredLinear
from structsurgeon.formats.grouped import Grouped
from structsurgeon.formats.trellis import Trellis
from structsurgeon.kernels import gpu, reference
from structsurgeon.kernels.cpu import library
from structsurgeon.kernels.packing import BITS, Form, Kind, pack_mask, pack_order
from structsurgeon.nn.cores.quantized import Quantized
from structsurgeon.nn.cores.sparse import Sparse
from structsurgeon.nn.cores.two_four import TwoFour
from structsurgeon.nn.embedding import EmbeddingMatrix
from structsurgeon.registry import MIXERS
from structsurgeon.solvers.budget import Budget

from ..random_matrices import random_form
from ..tiny import shake
from .test_trellis_kernels import RATES, random_trellis, slow_dense

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
triton_low_bit = pytest.importorskip("structsurgeon.kernels.triton.grouped")
triton_trellis = pytest.importorskip("structsurgeon.kernels.triton.trellis")

needs_gpu = pytest.mark.skipif(
    DEVICE == "cpu", reason="the interpreter has no bfloat16, and is too slow for real sizes"
)
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setenv("STRUCTSURGEON_GPU_KERNELS", "1")
    monkeypatch.setattr(gpu, "DEVICE", DEVICE)
    monkeypatch.setattr(library, "_is_built", lambda: False)
    assert DEVICE == "cuda" or os.environ["TRITON_INTERPRET"] == "1"


def random_core(kind, rows, columns):
    core = kind.sized(columns, rows, Budget(rows * columns // 3))
    core.mask = pack_mask(core.select(torch.rand(rows, columns)))
    return shake(core)


def moved(form):
    return Grouped(*(tensor.to(DEVICE) for tensor in form.tensors().values())).kernel_form()


def assert_rounds_to(found, wanted, dtype):
    assert found.dtype == dtype
    tolerance = TOLERANCES[dtype]
    assert_close(
        found.cpu().double(),
        wanted,
        atol=4 * tolerance * float(wanted.square().mean().sqrt().nan_to_num()),
        rtol=tolerance,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mixer", MIXERS)
@torch.no_grad()
def test_a_layer_equals_its_matrix(mixer, dtype, monkeypatch):
    sides = [shake(MIXERS[mixer].factors(width, 2)) for width in (27, 18)]
    for side in sides:
        if hasattr(side, "order"):
            side.order = pack_order(torch.stack([torch.randperm(side.width) for _ in range(2)]))
    layer = StructuredLinear(random_core(Sparse, 18, 27), *sides, torch.randn(18)).to(dtype)
    exact = copy.deepcopy(layer).double()
    weight = exact.to_dense()
    monkeypatch.delattr(Sparse, "to_dense")
    for shape in ((0,), (1, 3)):
        x = torch.randn(*shape, 27).to(dtype)
        assert_rounds_to(layer.to(DEVICE)(x.to(DEVICE)), x.double() @ weight.T + exact.bias, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "columns"), [(18, 601), pytest.param(2048, 4096, marks=needs_gpu)])
@torch.no_grad()
def test_a_sparse_core_multiplies_few_tokens_and_many(rows, columns, dtype):
    core = random_core(Sparse, rows, columns).to(dtype)
    dense = core.to_dense().double()
    for tokens in (1, 9, 140):
        x = torch.randn(tokens, columns).to(dtype)
        assert_rounds_to(core.to(DEVICE)(x.to(DEVICE)), x.double() @ dense.T, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "columns", "widths", "outliers"),
    [
        (19, 640, BITS, 0.01),
        (13, 150, BITS, 0.01),
        (5, 1, BITS, 0.3),
        (1, 64, (3,), 0),
        (5, 320, (8,), 0.9),
        pytest.param(4096, 4096, BITS, 0.001, marks=needs_gpu),
        pytest.param(50257, 768, BITS, 0.005, marks=needs_gpu),
        pytest.param(3000, 1003, BITS, 0.001, marks=needs_gpu),
    ],
)
def test_a_low_bit_matrix_multiplies_and_gives_its_rows(rows, columns, widths, outliers, dtype):
    form, dense = random_form(rows, columns, widths, dtype, outliers)
    form = moved(form)
    for shape in ((0,), (), (2,), (3, 3), (40,), (2, 70)):
        x = torch.randn(*shape, 2 * columns).to(DEVICE, dtype)[..., ::2]
        assert_rounds_to(gpu.matmul(x, form), x.cpu().double() @ dense.T, dtype)
    for picks in (torch.tensor([[rows - 1, 0], [rows // 2, 0]]), torch.zeros(0, dtype=torch.long)):
        assert_rounds_to(gpu.decode_rows(form, picks.to(DEVICE)), dense[picks], dtype)


def test_a_tall_low_bit_matrix_is_shared_among_few_programs_and_panels(monkeypatch):
    monkeypatch.setattr(triton_low_bit, "_PROGRAMS", 2)
    monkeypatch.setattr(triton_low_bit, "PANEL", 1)
    form, dense = random_form(70, 64, dtype=torch.float16, outliers=0.1)
    for tokens in (1, 5, 140):
        x = torch.randn(tokens, 64).half()
        assert_rounds_to(gpu.matmul(x.to(DEVICE), moved(form)), x.double() @ dense.T, torch.float16)


def test_what_does_not_fit_a_low_bit_matrix_reads_nothing():
    form = moved(random_form(2100, 8, outliers=0.5)[0])
    found = gpu.decode_rows(form, torch.tensor([-1, 2100, 2**40, 2099], device=DEVICE))
    assert found[:3].isnan().all() and found[3].isfinite().all()
    with pytest.raises(ValueError, match="takes 8 channels"):
        gpu.matmul(torch.zeros(9, device=DEVICE), form)


def trellis_and_matrix(*sizes, dtype):
    form = random_trellis(*sizes, dtype=dtype)
    return form._replace(tensors=[tensor.to(DEVICE) for tensor in form.tensors]), slow_dense(form)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "columns", "tail", "rates"),
    [
        (171, 70, 1, RATES),
        (21, 33, 0, (2, 5)),
        (16, 520, 8, (3,)),
        pytest.param(4096, 4096, 3, RATES, marks=needs_gpu),
        pytest.param(50257, 768, 0, RATES, marks=needs_gpu),
        pytest.param(100, 4611, 8, RATES, marks=needs_gpu),
    ],
)
def test_a_trellis_matrix_multiplies_and_gives_its_rows(rows, columns, tail, rates, dtype):
    form, dense = trellis_and_matrix(rows, columns, tail, rates, dtype=dtype)
    for shape in ((0,), (), (2,), (1, 3)):
        x = torch.randn(*shape, 2 * columns).to(DEVICE, dtype)[..., ::2]
        assert_rounds_to(gpu.matmul(x, form), x.cpu().double() @ dense.T, dtype)
    for picks in (torch.tensor([[rows - 1, 0, 7], [rows // 2, 0, 9]]), torch.zeros(0, dtype=torch.long)):
        assert_rounds_to(gpu.decode_rows(form, picks.to(DEVICE)), dense[picks], dtype)


def test_a_trellis_matrix_takes_many_tokens_in_wide_tiles_and_in_panels(monkeypatch):
    monkeypatch.setattr(triton_trellis, "PANEL", 1)
    form, dense = trellis_and_matrix(70, 32, 0, (2, 7, 16), dtype=torch.float16)
    for tokens in (33, 65):
        x = torch.randn(tokens, 32).half()
        assert_rounds_to(gpu.matmul(x.to(DEVICE), form), x.double() @ dense.T, torch.float16)


@torch.no_grad()
def test_a_trellis_embedding_runs_in_the_kernels_and_refuses_a_row_that_it_lacks(monkeypatch):
    monkeypatch.setattr("structsurgeon.kernels.triton.butterfly._LONGEST_STEP", 16)
    monkeypatch.delattr(Trellis, "unpack")
    form, dense = trellis_and_matrix(20, 67, 1, (8, 9), dtype=torch.float32)
    table, x = EmbeddingMatrix(Quantized.holding(Trellis(*form.tensors)), None, torch.zeros(67)), torch.randn(1, 67)
    assert_rounds_to(table.to(DEVICE)(x.to(DEVICE)), x.double() @ dense.T, torch.float32)
    assert_rounds_to(table.lookup(torch.tensor(19, device=DEVICE)), dense[19], torch.float32)
    assert gpu.decode_rows(form, torch.tensor([-1, 20, 2**40], device=DEVICE)).isnan().all()
    if DEVICE == "cpu":  # On a GPU, torch's assertion would end the process.
        with pytest.raises(IndexError):
            table.lookup(torch.tensor(20))


@needs_gpu
@pytest.mark.parametrize("kind", [Kind.PRODUCT, Kind.SOLVE])
@pytest.mark.parametrize("width", [2, 768, 4096, 11008, 16384])
def test_a_wide_mixer_equals_the_reference(width, kind):
    order = pack_order(torch.stack([torch.randperm(width) for _ in range(12)]))
    coefficients, x = torch.rand(12, width - 1) * 0.6 - 0.3, torch.randn(700, width)
    found = gpu.apply_paths(x.cuda(), Form(order.cuda(), coefficients.cuda(), kind))
    assert_rounds_to(found, reference.apply_paths(x.double(), Form(order, coefficients, kind)), torch.float32)


@torch.no_grad()
def test_the_kernels_compile_as_one_graph():
    sides = [shake(MIXERS["bidiag"].factors(64, 2)) for _ in range(2)]
    layer, form = StructuredLinear(random_core(TwoFour, 64, 64), *sides).to(DEVICE), moved(random_form(9, 64)[0])
    graphs, ids = [], torch.tensor([3, 8], device=DEVICE)

    def model(ids):
        return gpu.matmul(layer(gpu.decode_rows(form, ids)), form)

    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(compiled(ids), model(ids))
    assert sum("structsurgeon" in str(node.target) for node in graphs[0].graph.nodes) == 5


@torch.no_grad()
def test_two_four_is_compressed_once_and_again_after_training(monkeypatch):
    compress, calls = torch.sparse.to_sparse_semi_structured if DEVICE == "cuda" else torch.clone, []
    monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", lambda dense: calls.append(1) or compress(dense))
    core, x = random_core(TwoFour, 64, 128).to(DEVICE).half(), torch.randn(2, 4, 128, device=DEVICE).half()
    for changes in (1, 2):
        for _ in range(2):
            assert_close(core(x), x @ core.to_dense().T, atol=1e-2, rtol=1e-2)
        assert len(calls) == changes
        shake(core)


def test_the_kernels_are_on_by_default_but_not_in_training(monkeypatch):
    x = torch.zeros(1, device=DEVICE)
    monkeypatch.delenv("STRUCTSURGEON_GPU_KERNELS")
    assert gpu.supports(x) and not gpu.supports(x.clone().requires_grad_())
    assert torch.vmap(lambda row: row + gpu.supports(row))(x) == 0
    monkeypatch.setenv("STRUCTSURGEON_GPU_KERNELS", "0")
    assert not gpu.supports(x)


@torch.no_grad()
@pytest.mark.parametrize("fault", [None, lambda y: 1.1 * y, lambda y: y * torch.nan, lambda y: 1 / 0])
@pytest.mark.parametrize("part", ["matmul", "decode_rows", "apply_paths", "sparse"])
def test_by_default_a_kernel_serves_only_once_it_has_matched_plain_torch(part, fault, monkeypatch, caplog):
    monkeypatch.delenv("STRUCTSURGEON_GPU_KERNELS")
    monkeypatch.setattr(gpu, "_verdicts", {})
    name, calls = part.replace("sparse", "matmul"), []
    kernel = getattr(gpu, name)
    monkeypatch.setattr(gpu, name, lambda *given: calls.append(1) or (fault or torch.clone)(kernel(*given)))
    others = {"apply_paths": shake(MIXERS["bidiag"].factors(64, 2)), "sparse": random_core(Sparse, 9, 64)}
    module = others.get(part, Quantized.holding(random_form(9, 64)[0]))
    x = torch.randn(2, 64)
    with monkeypatch.context() as patch:
        patch.setenv("STRUCTSURGEON_GPU_KERNELS", "0")
        dense = module.to_dense()
    work, given, expected = module.to(DEVICE), x, x @ dense.T
    if part == "decode_rows":
        work, given, expected = module.rows, torch.tensor([8, 0]), dense[[8, 0]]
    else:
        work(torch.zeros_like(x, device=DEVICE))
    for _ in range(3):
        assert_close(work(given.to(DEVICE)).cpu(), expected, atol=1e-4, rtol=1e-4)
    assert (len(calls), caplog.text.count("takes its place")) == ((1, 1) if fault else (3, 0))
