import pytest
import torch
from torch.testing import assert_close

from structsurgeon.mixers import VarDim
from structsurgeon.mixers.diagnostics import condition_number, sign_changes

from ..tiny import shake


def test_starts_as_binomial_smoothing():
    factor = torch.eye(7) + torch.ones(6).diag(-1)
    assert_close(VarDim(7, depth=3).to_dense(), factor.matrix_power(3))
    assert_close(VarDim(7, depth=3, gains=True).to_dense(), factor.matrix_power(3) / 8)


@pytest.mark.parametrize(
    "build",
    [lambda: VarDim(16), lambda: VarDim(16, gains=True, norm=True), lambda: VarDim.near_identity(16, 4)],
    ids=["plain", "norm", "identity-start"],
)
def test_never_adds_a_sign_change(build):
    for _ in range(10):
        x = torch.randn(500, 16).double().cumsum(1)
        assert (sign_changes(shake(build(), 2).double()(x), 1e-300) <= sign_changes(x, 1e-300)).all()


def test_the_unconstrained_variant_can_add_them():
    x = torch.rand(10, 16)
    assert sign_changes(shake(VarDim(16, constrained=False), 2)(x)).max() > 0


def test_the_norm_keeps_signs_and_has_no_matrix():
    mixer = VarDim(7, norm=True)
    y = mixer(torch.tensor([1.0, 5, 1, 1, 5, 1, 1]))
    assert (y > 0).all()
    assert_close(y.square().mean(), torch.tensor(1.0))
    with pytest.raises(ValueError, match="not linear"):
        mixer.to_dense()


def test_condition_number_obeys_its_bound():
    mixer = VarDim(100, depth=3)
    mixer.theta.data.fill_(3.0)
    a = float(torch.tensor(3.0).exp().log1p())
    assert 0.9 < condition_number(mixer) / ((a + 1) / (a - 1)) ** 3 <= 1
