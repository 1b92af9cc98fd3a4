import pytest
import torch

from structsurgeon.mixers import Bidiag, Sprugnoli, VarDim, diagnostics

from ..tiny import shake


def test_spectral_figures_of_a_known_matrix():
    rotation = torch.linalg.qr(torch.randn(20, 20)).Q
    matrix = rotation * torch.tensor([8.0] + [2.0] * 19)
    assert diagnostics.singular_values(matrix).tolist() == pytest.approx([8] + [2] * 19, 1e-5)
    assert diagnostics.spectral_norm(matrix) == pytest.approx(8, 1e-5)
    assert diagnostics.condition_number(matrix) == pytest.approx(4, 1e-5)
    assert diagnostics.effective_rank(rotation[:5]) == pytest.approx(5, 1e-5)
    assert diagnostics.node_correlation(rotation) < 1e-6
    assert diagnostics.node_correlation(torch.tensor([[1.0, 0], [-3, 4]])) == pytest.approx(0.6)


def test_sign_changes_skip_negligible_entries():
    x = torch.tensor([[0, 1, 0, -1e-9, 2, -1], [1, -1, 1, 0, -1, 0], [0, 0, 0, 0, 0, 0]])
    assert diagnostics.sign_changes(x).tolist() == [1, 3, 0]
    before, after = diagnostics.sign_variation(VarDim(101))
    assert before == pytest.approx(50, abs=1) and after < 25


@pytest.mark.parametrize("order", [2, 3, 4])
def test_sampled_minors_tell_the_two_variants_apart(order):
    positive = diagnostics.minor_signs(shake(Bidiag(200), 3), order)
    assert positive["negative"] == 0 and positive["positive"] > 0.1
    assert diagnostics.minor_signs(shake(Bidiag(200, constrained=False)), order)["negative"] > 0.1


def test_involution_errors_see_a_mixer_that_is_not_one():
    assert diagnostics.involution_error(shake(Sprugnoli(50))) < 1e-6
    doubling = Bidiag(16, constrained=False, scale=2.0)
    for parameter in doubling.parameters():
        parameter.data.zero_()
    assert diagnostics.involution_error(doubling) == pytest.approx(3 * 4 / 16)
    assert diagnostics.reconstruction_error(doubling) == pytest.approx(3)


def test_a_mixer_explains_little_of_a_wide_random_matrix_and_is_left_unchanged():
    mixer = Bidiag(128)
    before = mixer.to_dense()
    assert diagnostics.random_target_error(mixer) > 0.95
    assert diagnostics.random_target_error(Bidiag(8, constrained=False)) < 0.8
    assert torch.equal(mixer.to_dense(), before)
