import math

import pytest
import torch
from torch.testing import assert_close

from structsurgeon.mixers import Butterfly, diagnostics

from ..kernels.test_trellis_kernels import channel_hash


def bidiagonal_product(width):
    """Each stage as signs, an order, and a lower and an upper bidiagonal factor around a diagonal."""
    one, half, odd = torch.eye(width).double(), width // 2, width % 2
    order = [width - 1] * odd + [channel for i in range(half) for channel in (i, i + half)]
    couplings = torch.tensor([0] * odd + [1, 0] * half)[:-1].double()
    diagonal = torch.tensor([1] * odd + [0.5**0.5, -(2**0.5)] * half, dtype=torch.float64)
    matrix = one
    for stage in range(math.ceil(math.log2(width))):
        signs = torch.tensor([1 - 2 * (channel_hash(i) >> 31 - stage & 1) for i in range(width)])
        matrix = (
            (one + couplings.diag(-1)) @ diagonal.diag() @ (one + couplings.diag(1)) @ (one * signs)[order] @ matrix
        )
    return matrix


@pytest.mark.parametrize("width", [1, 2, 3, 8, 33, 96, 257])
def test_it_is_an_orthogonal_product_of_bidiagonal_factors(width):
    mixer, matrix, x = Butterfly(width), bidiagonal_product(width), torch.randn(2, 3, width).double()
    assert_close(matrix @ matrix.T, torch.eye(width).double())
    assert_close(mixer.to_dense(), matrix.float())
    for dtype in (torch.float64, torch.float32):  # Plain torch, and the kernel.
        assert_close(mixer(x.to(dtype)), (x @ matrix.T).to(dtype))
        assert_close(mixer.after(x.to(dtype)), (x @ matrix).to(dtype))
    assert mixer(x[:0]).shape == (0, 3, width) and not mixer.state_dict()
    assert torch.autograd.gradcheck(mixer, x[0, 0].requires_grad_())


@pytest.mark.parametrize("width", [256, 384, 575])
def test_it_spreads_every_channel(width):
    found = Butterfly(width).diagnose()
    assert found["largest entry"] < 4 / width**0.5
    assert found["smallest singular value"] == pytest.approx(found["largest singular value"], abs=1e-4)


def test_each_width_is_diagnosed_once(monkeypatch):
    expected = Butterfly(40).diagnose()
    monkeypatch.delattr(diagnostics, "singular_values")
    Butterfly(40).diagnose().clear()
    assert expected and Butterfly(40).diagnose() == expected
