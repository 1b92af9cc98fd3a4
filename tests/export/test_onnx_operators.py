"""Cores and mixers as ONNX nodes, against their float64 matrices. Nothing is traced here."""

from functools import partial

import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from structsurgeon import StructuredLinear
from structsurgeon.export.onnx import grouped as low_bit
from structsurgeon.export.onnx import mixers, trellis
from structsurgeon.export.onnx.narrowing import narrow_constants
from structsurgeon.export.onnx.nodes import DOMAIN, Nodes
from structsurgeon.formats.grouped import BITS
from structsurgeon.formats.trellis import Trellis
from structsurgeon.kernels.packing import pack_order
from structsurgeon.recipes.effort import EFFORTS
from structsurgeon.registry import CORES, MIXERS
from structsurgeon.solvers.budget import Budget
from structsurgeon.solvers.problem import Problem

from ..kernels.test_trellis_kernels import RATES, inputs_for, random_trellis, slow_dense
from ..random_matrices import random_form
from ..tiny import shake

SHAPES = [(70, 128), (33, 72), (9, 200)]


def graph_of(write, part, x):
    given = ir.val("x", ir.tensor(x).dtype, [*(f"axis{at}" for at in range(x.ndim - 1)), x.shape[-1]])
    graph = ir.Graph([given], [], nodes=[], opset_imports={"": 21, DOMAIN: 1}, name="test")
    op = Nodes(graph)
    with torch.no_grad():
        graph.outputs.append(op("Identity", write(op, given, part)))
    narrow_constants(op)
    graph.sort()
    return graph


def through(write, part, x, *, rounded=False):
    """The nodes' output in ONNX Runtime, with activations in float unless they are `rounded`."""
    graph = graph_of(write, part, x)
    for node in () if rounded else graph:
        node.attributes.pop("accuracy_level", None)
    session = onnxruntime.InferenceSession(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
    return torch.from_numpy(session.run(None, {"x": x.numpy()})[0]).double()


@pytest.mark.parametrize("widths", [BITS, (2, 8, 8), *[(width,) for width in BITS]], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_low_bit_core_multiplies_and_looks_up_as_its_matrix(shape, widths):
    form, dense = random_form(*shape, widths, outliers=0.02 * (shape[0] > 10))
    x, ids = torch.randn(2, 3, shape[1]), torch.randint(shape[0], (2 * shape[0],))
    expected = x.double() @ dense.T
    assert_close(through(low_bit.matmul, form, x), expected, atol=1e-4, rtol=1e-4)
    assert (through(low_bit.matmul, form, x, rounded=True) - expected).norm() < 0.02 * expected.norm()
    assert_close(through(low_bit.lookup, form, ids), dense[ids], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("shape", [(200,), (2, 100)], ids=str)
@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda x: x, 4),
        (lambda x: x.half().float(), 2),
        (lambda x: (x * 1e-7).bfloat16().float(), 2),
        (lambda x: (x * 1e7).bfloat16().float(), 2),
        (lambda x: x.abs().mul(40).int(), 1),
        (lambda x: x.abs().mul(14000).int(), 2),
        (lambda x: x.mul(40).int(), 4),
    ],
)
def test_a_constant_is_stored_narrow_in_types_that_a_page_has_and_comes_back_exactly(make, size, shape):
    tensor = make(torch.randn(shape).clamp(-4, 4))
    assert torch.equal(through(lambda op, _, part: op.constant(part), tensor, torch.zeros(1, 1)), tensor.double())
    graph = graph_of(lambda op, _, part: op.constant(part), tensor, torch.zeros(1, 1))
    stored = [each.const_value for each in graph.initializers.values() if each.uses() and each.const_value.size > 1]
    assert sum(each.nbytes for each in stored) == size * 200
    assert not {each.dtype for each in stored} & {ir.DataType.UINT16, ir.DataType.INT16, ir.DataType.BFLOAT16}


def test_a_lookup_has_only_standard_operators():
    form, _ = random_form(70, 128, (2, 4, 4, 4, 4, 4, 4, 8))
    assert {node.domain for node in graph_of(low_bit.lookup, form, torch.arange(3))} == {""}


@pytest.mark.parametrize("widths", [BITS, (2,), (4,), (8,)], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_an_int8_product_is_near_its_matrix_whatever_else_is_in_the_batch(shape, widths):
    form, dense = random_form(*shape, widths, outliers=0.02 * (shape[0] > 10))
    x = torch.randn(4, shape[1]) * torch.tensor([[1], [1e4], [1e-4], [0]])
    found, expected = through(low_bit.int8_matmul, form, x), x.double() @ dense.T
    assert ((found - expected).norm(dim=1) <= 0.05 * expected.norm(dim=1)).all()
    assert torch.equal(through(low_bit.int8_matmul, form, x[2:3]), found[2:3])


@pytest.mark.parametrize("rates", [RATES, (2, 10), (12, 16)], ids=str)
@pytest.mark.parametrize(("columns", "tail"), [(32, 0), (33, 0), (70, 1), (147, 2), (200, 0), (576, 8), (768, 0)])
def test_a_trellis_core_multiplies_and_looks_up_as_its_matrix(columns, tail, rates):
    stored = random_trellis(171, columns, tail, rates)
    form, dense = Trellis(*stored.tensors), slow_dense(stored)
    x, ids, bias = torch.randn(2, 3, columns), torch.randint(171, (300,)), torch.randn(171)
    expected = x.double() @ dense.T + bias
    assert_close(through(partial(trellis.matmul, bias=bias), form, x), expected, atol=1e-4, rtol=1e-4)
    assert_close(through(trellis.lookup, form, ids), dense[ids], atol=1e-5, rtol=1e-5)
    for write in (trellis.matmul, trellis.int8_matmul):
        assert (through(partial(write, bias=bias), form, x, rounded=True) - expected).norm() < 0.02 * expected.norm()


def test_int8_products_hold_the_trellis_levels_of_up_to_five_bits_exactly():
    stored = random_trellis(150, 128, 2, RATES[:-2])
    x = inputs_for(torch.randint(2, (4, 128)) * 2.0 - 1, stored)  # Quantizing these changes nothing.
    found = through(trellis.int8_matmul, Trellis(*stored.tensors), x)
    assert_close(found, x.double() @ slow_dense(stored).T, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("columns", [384, 576, 768, 3072, 4096])
def test_the_butterfly_of_a_usual_width_is_two_matmuls(columns):
    form = Trellis(*random_trellis(16, columns, rates=(8,)).tensors)
    operators = [node.op_type for node in graph_of(trellis.matmul, form, torch.zeros(1, columns))]
    assert operators.count("MatMul") == 2 and len(operators) <= 18


@pytest.mark.parametrize("width", [2, 15, 64])
@pytest.mark.parametrize("name", MIXERS)
def test_a_mixer_is_its_matrix_from_either_side(name, width):
    factors = shake(MIXERS[name].factors(width, 3))
    if hasattr(factors, "order"):
        factors.order.copy_(pack_order(torch.rand(3, width).argsort()))
    x = torch.randn(2, 3, width)
    for mixer in (factors, factors.transposed(), shake(MIXERS[name].near_identity(width, 2))):
        found = through(mixers.mix, mixer, x), through(mixers.mix_after, mixer, x)
        matrix = mixer.double().to_dense().detach()
        assert_close(found, (x.double() @ matrix.T, x.double() @ matrix), atol=1e-4, rtol=1e-4)
        mixer.float()


def test_torchs_own_exporter_takes_sparse_layers_with_every_mixer(tmp_path):
    problem = Problem(torch.randn(4, 4), torch.eye(4), torch.eye(4))
    cores = [CORES[name].fit(problem, Budget(12), EFFORTS["fast"]) for name in ("sparse", "2:4", "lu", "diagonal")]
    layers = (
        StructuredLinear(core, shake(mixer.factors(4))) for core, mixer in zip(cores, MIXERS.values(), strict=True)
    )
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(3, 4)
    torch.onnx.export(model, (x,), tmp_path / "own.onnx", input_names=["x"], verbose=False)
    (found,) = onnxruntime.InferenceSession(tmp_path / "own.onnx").run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(found), model(x).detach(), atol=1e-4, rtol=1e-4)
