import itertools
import math
from fractions import Fraction

import pytest
import torch
from torch.testing import assert_close

from structsurgeon.kernels.packing import unpack_order
from structsurgeon.mixers import Bidiag
from structsurgeon.mixers.barycentric import barycentric_matrix, neville_table

from ..tiny import shake


def least_minor(matrix):
    size = len(matrix)
    picks = [list(pick) for order in range(1, size + 1) for pick in itertools.combinations(range(size), order)]
    return min(float(matrix[r][:, c].det()) for r in picks for c in picks if len(r) == len(c))


def test_barycentric_oracles():
    assert barycentric_matrix(3) == [[1, 0, 0, 0], [4, 4, 2, 1], [1, 2, 4, 4], [0, 0, 0, 1]]
    assert barycentric_matrix(4)[1:3] == [[11, 8, 4, 2, 1], [11, 14, 16, 14, 11]]
    half, quarter = Fraction(1, 2), Fraction(1, 4)
    table = [[1, 0, 0, 0], [4, 4, half, half], [quarter, quarter, 3, Fraction(2, 3)], [0, 0, 0, 1]]
    assert neville_table(barycentric_matrix(3)) == table


@pytest.mark.parametrize("order", [1, 5, 20])
def test_barycentric_recurrence_sums_and_multipliers(order):
    matrix, zeros = barycentric_matrix(order), [[0] * order]
    smaller = zeros + barycentric_matrix(order - 1) + zeros
    size = range(order + 1)
    assert matrix == [[sum(smaller[i][:j]) + sum(smaller[i + 1][j:]) for j in size] for i in size]
    assert {sum(column) for column in zip(*matrix, strict=True)} == {math.factorial(order)}
    entries = [entry for row in neville_table(matrix) for entry in row]
    assert min(entries) == 0 and entries.count(0) == 2 * order


@pytest.mark.parametrize("blocks", [[1], [4], [5], [8], [8, 8, 3]])
def test_barycentric_start_is_the_normalised_matrix(blocks):
    expected = [torch.tensor(barycentric_matrix(size - 1)) / math.factorial(size - 1) for size in blocks]
    assert_close(Bidiag(sum(blocks), init="barycentric").to_dense(), torch.block_diag(*expected), atol=1e-4, rtol=0)


def test_is_the_product_that_the_spec_describes():
    mixer = shake(Bidiag(6, depth=3, scale=0.5), 3).double()
    matrix = mixer.log_scale.clamp(-3, 3).exp().diag()
    for row in mixer.lower:
        matrix = (torch.eye(6) + row.exp().log1p().diag(-1)) @ matrix
    for row in mixer.upper.flip(0):
        matrix = (torch.eye(6) + row.exp().log1p().diag(1)) @ matrix
    assert_close(mixer.to_dense(), 0.5 * matrix)


@torch.no_grad()
def test_only_the_constrained_mixer_is_totally_non_negative():
    for _ in range(5):
        assert least_minor(shake(Bidiag(5, depth=3), 3).double().to_dense()) > -1e-9
    assert least_minor(shake(Bidiag(5, depth=3, constrained=False)).to_dense()) < -0.01


@torch.no_grad()
def test_a_fitted_factor_is_totally_non_negative_in_its_own_signed_order():
    factor, _ = Bidiag.factors.peel(torch.randn(5, 30), torch.full((5, 1), 0.5))
    order = unpack_order(shake(factor, 2).order)[0]
    signs = torch.cat([torch.ones(1), factor.coefficients[0].sign().cumprod(0)])
    assert least_minor(factor.to_dense()[order][:, order] * signs * signs[:, None]) > -1e-6
    assert factor.diagnose()["negative minors of order 2"] == 0


def test_neville_elimination_recovers_a_product_in_one_order():
    mixer = Bidiag(14, depth=3).double()
    for parameter in mixer.parameters():
        parameter.data.normal_(0, 0.3)
    matrix = mixer.to_dense()
    assert_close(Bidiag.from_matrix(matrix, 3).double().to_dense(), matrix, atol=1e-3, rtol=1e-3)
