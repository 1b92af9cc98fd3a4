from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from structsurgeon.errors import UserError
from structsurgeon.formats import base
from structsurgeon.formats.grouped import Grouped
from structsurgeon.formats.matmul import decode_rows, matmul
from structsurgeon.kernels import cpu
from structsurgeon.kernels.cpu import library
from structsurgeon.kernels.packing import BITS, GROUP

from ..random_matrices import random_form, rounded_product
from ..tiny import matrix_of
from .test_kernels import instruction_set, random_paths  # noqa: F401

on_every_instruction_set = pytest.mark.usefixtures("instruction_set")
TOKENS = (0, 1, 2, 3, 7, 8, 9, 16, 33, 290)
HALVES = [torch.bfloat16, torch.float16]


def relative_errors(found, expected):
    return (found.double() - expected).norm(dim=-1) / expected.norm(dim=-1)


@on_every_instruction_set
@pytest.mark.parametrize("widths", [*((width,) for width in BITS), BITS], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 16), (97, 43), (200, 192), (21, 1111)])
def test_products_and_rows_equal_the_dense_matrix(rows, columns, widths):
    form, dense = random_form(rows, columns, widths)
    assert_close(cpu.decode_rows(form.kernel_form(), torch.arange(rows)), dense.float())
    x = torch.randn(columns, max(TOKENS)).T * torch.rand(columns) ** 8 * 4
    x[::3, columns // 2] = x[::2, -1] = 30
    exact, rounded = x.double() @ dense.T, rounded_product(x, form)
    for tokens in TOKENS:
        assert_close(
            cpu.structured_linear(x[:tokens], core=form.kernel_form()).double(), rounded[:tokens], atol=2e-4, rtol=1e-5
        )
        with cpu.activations("float"):
            assert_close(
                cpu.structured_linear(x[:tokens], core=form.kernel_form()).double(),
                exact[:tokens],
                atol=2e-5,
                rtol=1e-5,
            )


@on_every_instruction_set
@pytest.mark.parametrize("width", BITS)
def test_the_largest_codes_and_activations_overflow_no_sum(width):
    codes = torch.tensor([0, 2**width - 1], dtype=torch.uint8)[:, None].expand(2, 2 * GROUP)
    widths, scales = torch.full((2,), width).byte(), torch.full((2, 2), 192).byte()
    form = Grouped.pack(codes, widths, (scales, torch.ones(128), torch.zeros(0).int(), torch.zeros(0)))
    for tokens in (2, 16):
        x = torch.tensor([127.0, -127.0]).repeat(tokens // 2)[:, None].expand(-1, 2 * GROUP)
        assert torch.equal(cpu.structured_linear(x, core=form.kernel_form()), x @ form.decode(form.every_row()).T)


@on_every_instruction_set
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("sides", ["", "in", "out", "in out"])
def test_a_whole_layer_in_each_dtype(sides, dtype):
    (form, dense), bias = random_form(150, 200, dtype=dtype), torch.randn(150).to(dtype)
    first, last = (
        (paths := random_paths(width, False))._replace(coefficients=paths.coefficients.to(dtype))
        if side in sides
        else None
        for side, width in (("in", 200), ("out", 150))
    )
    assert_close(cpu.decode_rows(form.kernel_form(), torch.arange(150)), dense.to(dtype))
    dense = dense if first is None else dense @ matrix_of(first, 200)
    dense = dense if last is None else matrix_of(last, 150) @ dense
    for tokens in (1, 5, 40):
        x = torch.randn(1, tokens, 200).to(dtype)
        for kind, error in (("int8", 0.012), ("float", 1e-6)):
            with cpu.activations(kind):
                y = cpu.structured_linear(x, first, form.kernel_form(), last, bias)
            assert y.dtype == dtype
            assert relative_errors(y, x.double() @ dense.T + bias).max() < error + torch.finfo(dtype).eps / 2


@on_every_instruction_set
@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_precision_number_is_read_and_written_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert_close(cpu.structured_linear(torch.zeros(2**16), bias=every), every.float(), rtol=0, atol=0, equal_nan=True)
    floats = torch.cat([every.float(), (every[1:].float() + every[:-1].float()) / 2, torch.randn(999) * 7e4])
    found = cpu.structured_linear(torch.zeros(len(floats), dtype=dtype), bias=floats)
    assert_close(found, floats.to(dtype), rtol=0, atol=0, equal_nan=True)


@on_every_instruction_set
@pytest.mark.parametrize("tokens", [3, 20])
@pytest.mark.parametrize("columns", [64, 147, 768])
def test_huge_activations_leave_the_others_their_precision(tokens, columns):
    form, _ = random_form(64, columns, outliers=0)
    form.column_scales[places := torch.tensor([5, columns - 9])] = 1
    x = torch.randn(tokens, columns)
    huge = torch.zeros_like(x).index_fill(1, places, 20)
    for size in (1e-20, 1, 1e20):
        exact = size * (x + huge).double() @ form.decode(form.every_row()).double().T
        small = size * x.index_fill(1, places, 0).double() @ form.decode(form.every_row()).double().T
        error = cpu.structured_linear(size * (x + huge), core=form.kernel_form()) - exact
        assert error.norm() < 0.01 * small.norm()


@on_every_instruction_set
@pytest.mark.parametrize("kind", library.ACTIVATIONS)
@pytest.mark.parametrize("tokens", [5, 20])
def test_what_is_not_finite_stays_so_and_spoils_no_other_token(tokens, kind):
    (form, _), x = random_form(30, 200), torch.randn(tokens, 200)
    x[0, 3], x[1, 199], x[2, 64], x[3] = torch.nan, torch.inf, -torch.inf, 0
    with cpu.activations(kind):
        y = cpu.structured_linear(x, core=form.kernel_form())
        assert_close(y[4], cpu.structured_linear(x[4], core=form.kernel_form()))
    assert not y[:3].isfinite().any() and not y[3].any()


@pytest.mark.parametrize("tokens", [1, 300])
def test_any_number_of_threads_gives_the_same_result(tokens):
    (form, _), x, before, results = random_form(700, 500), torch.randn(tokens, 500), torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            results.append(cpu.structured_linear(x, core=form.kernel_form()))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_the_environment_chooses_the_activations_unless_python_does(monkeypatch):
    (form, dense), x = random_form(30, 256), torch.randn(2, 256)
    monkeypatch.setattr(library, "_default_activations", library._default_activations.__wrapped__)
    monkeypatch.setenv("STRUCTSURGEON_ACTIVATIONS", "float")
    with cpu.activations("int8"):
        assert relative_errors(matmul(x, form), x.double() @ dense.T).min() > 1e-3
    assert relative_errors(matmul(x, form), x.double() @ dense.T).max() < 1e-6
    monkeypatch.setenv("STRUCTSURGEON_ACTIVATIONS", "half")
    with pytest.raises(UserError, match="one of int8, float"):
        matmul(x, form)


def test_a_lookup_takes_rows_in_any_order_and_refuses_others():
    form, dense = random_form(300, 70)
    for rows in ([], [299], [7, 8, 9, 7, 95, 96, 97, 0, 299], [*range(50, 300), 0]):
        assert_close(decode_rows(form, torch.tensor(rows, dtype=torch.int32)), dense[rows].float())
    for rows in ([-1], [299, 300]):
        with pytest.raises(IndexError):
            decode_rows(form, torch.tensor(rows))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        *(("widths", lambda widths, w=w: widths.index_fill(0, torch.tensor(150), w), "widths") for w in (0, 7, 255)),
        ("widths", lambda widths: torch.full_like(widths, 8), "widths"),
        ("codes", lambda codes: codes[:-1], "widths"),
        ("scales", lambda scales: scales[:-1], "needs a"),
        ("outlier_values", lambda values: values[1:], "needs a"),
        ("outlier_positions", lambda positions: positions.flip(0), "positions"),
        ("outlier_positions", lambda positions: positions - positions[0] - 1, "positions"),
        ("outlier_positions", lambda positions: positions - positions[-1] + 200 * 70, "positions"),
        ("outlier_positions", lambda positions: positions.index_fill(0, torch.tensor(50), 2**31 - 1), "positions"),
    ],
)
def test_damaged_tensors_raise_in_place_of_a_stray_access(name, damage, message):
    form, _ = random_form(200, 70)
    form = replace(form, **{name: damage(getattr(form, name))})
    for tokens in (1, 20):
        with pytest.raises(ValueError, match=message):
            matmul(torch.randn(tokens, 70), form)
    with pytest.raises(ValueError, match=message):
        decode_rows(form)


def product_and_rows(x, rows, *form):
    return matmul(x, Grouped(*form)), decode_rows(Grouped(*form), rows)


@pytest.mark.parametrize("way", ["compiled", "torch.compile", "no library", "float64", "bfloat16"])
@pytest.mark.parametrize("outliers", [0, 0.05])
def test_gradients_equal_those_of_the_dense_matrix(way, outliers, monkeypatch):
    dtype = getattr(torch, way, torch.float32)
    (form, _), x, rows = random_form(50, 70, BITS, dtype, outliers), torch.randn(2, 9, 70), torch.tensor([3, 49, 3])
    inputs = [tensor.requires_grad_() for tensor in (x.to(dtype), form.column_scales, form.outlier_values)]
    monkeypatch.setattr(base, "PANEL", 4000)
    if way == "no library":
        monkeypatch.setattr(library, "load", lambda: None)
    run = torch.compile(product_and_rows, backend="aot_eager", fullgraph=True, disable=way != "torch.compile")
    found = run(inputs[0], rows, *form.tensors().values())
    dense = replace(form, column_scales=inputs[1].double(), outlier_values=inputs[2].double()).decode(form.every_row())
    expected = (inputs[0].double() @ dense.T).to(dtype), dense[rows].to(dtype)
    weights, slack = [torch.randn_like(y) for y in found], 40 * torch.finfo(dtype).eps
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(ys, inputs, weights) for ys in (found, expected)), atol=slack * 10, rtol=slack)


@pytest.mark.parametrize("built", [True, False])
def test_training_holds_no_whole_weight(built, monkeypatch):
    (form, _), x = random_form(2000, 256, outliers=0.001), torch.randn(2, 256, requires_grad=True)
    monkeypatch.setattr(base, "PANEL", 2**17)
    if not built:
        monkeypatch.setattr(library, "load", lambda: None)
    with torch.profiler.profile(profile_memory=True) as profile:
        matmul(x, form).sum().backward()
    assert 2**15 <= max(event.self_cpu_memory_usage for event in profile.events()) < 2000 * 256


@torch.no_grad()
def test_torch_compile_sees_one_operator_for_each_and_export_and_vmap_see_plain_torch():
    (form, dense), x, rows = random_form(20, 70), torch.randn(3, 70), torch.tensor([19, 2])
    expected, calls = ((x.double() @ dense.T).float(), dense[rows].float()), []

    def backend(graph, inputs):
        calls.extend(str(node.target) for node in graph.graph.nodes if "call" in node.op and node.target is not getattr)
        return graph

    class Both(torch.nn.Module):
        def forward(self, x, rows):
            return product_and_rows(x, rows, *form.tensors().values())

    with cpu.activations("float"):
        assert_close(torch.compile(Both(), backend=backend, fullgraph=True)(x, rows), expected)
    assert calls == ["structsurgeon.structured_linear", "structsurgeon.decode_rows"]
    exported = torch.export.export(Both(), (x, rows))
    assert not any("structsurgeon" in str(node.target) for node in exported.graph.nodes)
    assert_close(exported.module()(x, rows), expected)
    assert_close(torch.vmap(lambda token: matmul(token, form))(x), expected[0])
