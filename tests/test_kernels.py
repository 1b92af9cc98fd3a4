import pytest
import torch
from torch.testing import assert_close

from structsurgeon.kernels import cpu, reference
from structsurgeon.kernels.packing import Paths, pack_mask, pack_order, unpack_mask, unpack_order

from .tiny import matrix_of


def random_paths(width, solve):
    order = torch.stack([torch.randperm(width) for _ in range(3)])
    return Paths(pack_order(order), 0.9 * (torch.rand(3, width - 1) - 0.5), solve)


def test_the_kernel_is_compiled():
    assert cpu.serves(torch.zeros(1))


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("solve", [False, True])
@pytest.mark.parametrize(("rows", "columns", "density"), [(200, 131, 0.5), (9, 64, 1.0), (97, 7, 0.1), (1, 1, 0.0)])
def test_fused_product_equals_dense_matrices(rows, columns, density, solve, portable):
    mask, weight, bias = torch.rand(rows, columns) < density, torch.randn(rows, columns), torch.randn(rows)
    first, last = random_paths(columns, solve), random_paths(rows, solve)
    dense = matrix_of(last, rows) @ (weight * mask).double() @ matrix_of(first, columns)
    for tokens in (0, 1, 3, 5, 16, 17, 33, 64, 200):
        x = torch.randn(columns, tokens).T
        y = cpu.structured_linear(x, first, (weight[mask], pack_mask(mask)), last, bias, portable=portable)
        assert_close(y.double(), x.double() @ dense.T + bias, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("solve", [False, True])
@pytest.mark.parametrize("width", [1, 2, 3, 16, 37])
def test_both_forms_of_a_mixer_equal_its_matrix(width, solve):
    paths, x = random_paths(width, solve), torch.randn(2, 5, width)
    expected = (x.double() @ matrix_of(paths, width).T).float()
    assert_close(reference.apply_paths(x, paths), expected)
    assert_close(cpu.structured_linear(x, paths), expected)


@pytest.mark.parametrize("solve", [False, True])
@pytest.mark.parametrize(("tokens", "width"), [(0, 5), (1, 1), (3, 2), (70, 37)])
def test_compiled_mixer_gradients_equal_autograds(tokens, width, solve):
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


def test_damaged_tensors_raise_in_place_of_a_stray_read():
    x, full = torch.randn(1, 12), pack_mask(torch.ones(4, 12, dtype=torch.bool))
    with pytest.raises(ValueError, match="mask disagrees"):
        cpu.structured_linear(x, core=(torch.randn(47), full))
    with pytest.raises(ValueError, match="mask disagrees"):
        cpu.structured_linear(x, core=(torch.randn(64), torch.full_like(full, 255)))
    with pytest.raises(ValueError, match="out of range"):
        cpu.structured_linear(x, Paths(pack_order(torch.arange(1, 13)[None]), torch.zeros(1, 11)))
    with pytest.raises(ValueError, match="needs a"):
        cpu.structured_linear(torch.randn(1, 40), core=(torch.randn(48), full))
