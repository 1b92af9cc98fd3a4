import pytest
import torch

from structsurgeon.solvers.activations import head_scales, rounding_error
from structsurgeon.solvers.problem import Problem


@pytest.mark.parametrize("block", [32, 256])
@pytest.mark.parametrize("outlier", [1, 30, 3000])
def test_the_estimate_is_within_a_factor_of_two_of_what_rounding_adds(block, outlier):
    x, weight, fisher = torch.randn(2000, 512), torch.randn(40, 512), torch.rand(40)
    x[:, 7] *= outlier
    blocks = x.view(-1, block)
    steps = blocks.abs().amax(1, keepdim=True) / 127
    lost = (blocks - (blocks / steps).round() * steps).view_as(x)
    estimate = rounding_error(Problem(weight, fisher, torch.eye(512)), x.square().mean(0), block)
    assert 0.5 < estimate / ((lost @ weight.T).square().mean(0) @ fisher) < 2


def test_only_an_outlier_with_a_thin_column_is_scaled():
    weight, squares = torch.randn(500, 64), torch.ones(64)
    weight[:, :2] *= 0.001
    weight[:, 3] *= 0.1
    squares[1:4] = 400**2
    assert head_scales(weight, squares).tolist() == [1, 32, 1, 4, *[1] * 60]
