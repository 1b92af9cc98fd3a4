import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from structsurgeon.kernels import cpu, reference
from structsurgeon.kernels.cpu import call, library
from structsurgeon.kernels.packing import Form, Kind, pack_mask, pack_order, sparse_form, unpack_mask, unpack_order
from structsurgeon.mixers.sprugnoli import SprugnoliFactors

from ..tiny import matrix_of, shake

TOKENS = (0, 1, 2, 3, 5, 8, 9, 17, 33, 50, 97, 130, 400)
UNPACK_FROM = (2**62, 9)
NATIVE = [
    name for level, name in enumerate(library.INSTRUCTION_SETS) if library.load() and library.load().supports(level)
]


@pytest.fixture(params=NATIVE)
def instruction_set(request, monkeypatch):
    """Each that this processor has. test_emulation.py covers the others."""
    monkeypatch.setenv("STRUCTSURGEON_CPU", request.param)
    monkeypatch.setattr(library, "level", library.level.__wrapped__)
    assert cpu.instruction_set() == request.param


def random_paths(width, solve):
    order = torch.stack([torch.randperm(width) for _ in range(3)])
    return Form(pack_order(order), 0.9 * (torch.rand(3, width - 1) - 0.5), Kind.SOLVE if solve else Kind.PRODUCT)


def test_the_kernel_is_compiled():
    assert cpu.supports(torch.zeros(1))


@pytest.mark.parametrize("unpack_from", UNPACK_FROM, ids=["packed", "unpacked"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("solve", [False, True])
@pytest.mark.parametrize(("rows", "columns", "density"), [(201, 275, 0.5), (9, 64, 1.0), (97, 7, 0.1), (1, 1, 0.0)])
def test_fused_product_equals_dense_matrices(
    rows, columns, density, solve, dtype, unpack_from, instruction_set, monkeypatch
):
    monkeypatch.setattr(call, "_unpack_from", lambda density: unpack_from)
    mask, weight, bias = torch.rand(rows, columns) < density, torch.randn(rows, columns).to(dtype), torch.randn(rows)
    first, last = random_paths(columns, solve), random_paths(rows, solve)
    dense = matrix_of(last, rows) @ (weight * mask).double() @ matrix_of(first, columns)
    for tokens in TOKENS:
        x = torch.randn(columns, tokens).T
        y = cpu.structured_linear(x, first, sparse_form(weight[mask], pack_mask(mask), x.shape[-1]), last, bias)
        assert_close(y.double(), x.double() @ dense.T + bias, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [0, 0.05, 3])
@pytest.mark.parametrize("upper", [False, True])
def test_compiled_series_equal_the_ffts(upper, size, instruction_set):
    for width, tokens in ((1, 1), (2, 3), (301, 1), (40, 21)):
        mixer, x = shake(SprugnoliFactors(width, 2, upper), size), torch.randn(tokens, width)
        assert_close(
            cpu.structured_linear(x, mixer.kernel_form()), mixer.double()(x.double()).float(), atol=1e-4, rtol=1e-4
        )


def test_any_number_of_threads_gives_the_same_result():
    mask, x, before = torch.rand(300, 70) < 0.5, torch.randn(333, 70), torch.get_num_threads()
    parts, results = (random_paths(70, True), sparse_form(torch.randn(int(mask.sum())), pack_mask(mask), 70)), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            results.append(cpu.structured_linear(x, *parts))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize("solve", [False, True])
@pytest.mark.parametrize("width", [1, 2, 3, 16, 37])
def test_both_forms_of_a_mixer_equal_its_matrix(width, solve):
    paths, x = random_paths(width, solve), torch.randn(2, 5, width)
    expected = (x.double() @ matrix_of(paths, width).T).float()
    assert_close(reference.apply_paths(x, paths), expected)
    assert_close(cpu.structured_linear(x, paths), expected)


@pytest.mark.parametrize("solve", [False, True])
@pytest.mark.parametrize(("tokens", "width"), [(0, 5), (1, 1), (3, 2), (70, 37)])
def test_compiled_mixer_gradients_equal_autograds(tokens, width, solve, instruction_set):
    paths, x = random_paths(width, solve), torch.randn(width, tokens).T
    inputs, weights = [x.requires_grad_(), paths.coefficients.requires_grad_()], torch.randn(tokens, width)
    found, expected = (
        torch.autograd.grad(kernels.apply_paths(x, paths), inputs, weights, materialize_grads=True)
        for kernels in (cpu, reference)
    )
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_unpacking_and_its_gradient():
    mask, weight = torch.rand(13, 75) < 0.4, torch.randn(13, 75)
    values = weight[mask].requires_grad_()
    for kernels in (cpu, reference):
        dense = kernels.sparse_to_dense(values, pack_mask(mask), 75)
        assert torch.equal(dense, weight * mask)
        assert torch.equal(torch.autograd.grad(dense, values, weight)[0], values)
    with pytest.raises(ValueError, match="mask disagrees"):
        cpu.sparse_to_dense(values[1:], pack_mask(mask), 75)


def test_packing_round_trips_and_has_the_documented_layout():
    mask = torch.rand(5, 21) < 0.5
    assert torch.equal(unpack_mask(pack_mask(mask), 21), mask)
    assert pack_mask(torch.tensor([[1, 0, 1, 0, 0, 0, 0, 0, 1]]).bool()).tolist() == [[5, 1]]
    for width in (2**15, 2**15 + 1):
        order = torch.randperm(width)
        assert torch.equal(unpack_order(pack_order(order)), order)


@torch.no_grad()
def test_a_tensor_with_no_memory_takes_the_torch_path():
    with FakeTensorMode():
        assert not cpu.supports(torch.zeros(1))


def test_damaged_tensors_raise_in_place_of_a_stray_read():
    x, full = torch.randn(1, 12), pack_mask(torch.ones(4, 12, dtype=torch.bool))
    with pytest.raises(ValueError, match="mask disagrees"):
        cpu.structured_linear(x, core=sparse_form(torch.randn(47), full, 12))
    with pytest.raises(ValueError, match="mask disagrees"):
        cpu.structured_linear(x, core=sparse_form(torch.randn(64), torch.full_like(full, 255), 12))
    with pytest.raises(ValueError, match="out of range"):
        cpu.structured_linear(x, Form(pack_order(torch.arange(1, 13)[None]), torch.zeros(1, 11)))
    with pytest.raises(ValueError, match="needs a"):
        cpu.structured_linear(torch.randn(1, 40), core=sparse_form(torch.randn(48), full, 12))
