import math
from fractions import Fraction

import pytest
import torch
from torch.testing import assert_close

from structsurgeon.mixers import Reversible, Sprugnoli, SprugnoliSequence, VarDim
from structsurgeon.mixers.diagnostics import condition_number, reconstruction_error
from structsurgeon.mixers.series import literal_q, literal_series, square_root

from ..tiny import shake

ORACLE = [
    [Fraction(entry) for entry in row.split()]
    for row in (
        "1",
        "7/3 -1",
        "7/18 -1/3 1",
        "253/162 -7/18 7/3 -1",
        "-2903/1944 233/162 7/18 -1/3 1",
        "-3641/7290 2903/1944 253/162 -7/18 7/3 -1",
    )
]


def test_literal_series_give_the_oracle_exactly():
    f, h = [Fraction(1, 2)], [Fraction(1, 3)]
    assert literal_q(f, 6) == [1, 0, -2, 0, -2, 0]
    assert square_root(literal_q(f, 6)) == [1, 0, -1, 0, Fraction(-3, 2), 0]
    a, b = literal_series(f, h, 6)
    assert [[a[n - k] + (-1) ** k * b[n - k] for k in range(n + 1)] for n in range(6)] == ORACLE


def test_literal_module_gives_the_oracle():
    mixer = Sprugnoli(6, terms=1, form="literal").double()
    mixer.theta.data.fill_(1 / 2)
    mixer.h.data.fill_(1 / 3)
    expected = torch.tensor([[*map(float, row)] + [0] * (6 - len(row)) for row in ORACLE], dtype=torch.float64)
    assert_close(mixer.to_dense(), expected, atol=1e-13, rtol=0)
    with pytest.raises(ValueError, match="blow up"):
        Sprugnoli(64, form="literal")


def test_stable_form_equals_its_matrix_functions():
    mixer = shake(Sprugnoli(40), 0.2).double()
    shift, flip = torch.ones(39).double().diag(-1), ((-1.0) ** torch.arange(40)).double().diag()
    theta, h = (odd[0, 0] * shift + odd[0, 1] * shift.matrix_power(3) for odd in (mixer.theta, mixer.h))
    turn = torch.matrix_exp(1j * theta)
    assert_close(mixer.to_dense(), turn.imag + turn.real @ torch.matrix_exp(h) @ flip)


@pytest.mark.parametrize("options", [{}, {"groups": 3, "terms": 4}, {"groups": 12, "form": "literal"}], ids=str)
def test_is_a_triangular_involution_under_random_parameters(options):
    for size in (0.1, 0.5) if "form" in options else (0.1, 1, 30):
        mixer = shake(Sprugnoli(96, **options), size).double()
        matrix = mixer.to_dense()
        assert_close(matrix @ matrix, torch.eye(96).double())
        assert_close(matrix, matrix.tril())
        assert "form" in options or condition_number(matrix) <= math.exp(4)


def test_float32_round_trip_holds_at_great_length():
    assert reconstruction_error(shake(Sprugnoli(4096), 5)) < 5e-6


@pytest.mark.parametrize("from_identity", [False, True])
def test_the_sequence_mixer_is_the_same_matrix_along_the_sequence(from_identity):
    mixer, x = shake(SprugnoliSequence(6, groups=2, from_identity=from_identity)), torch.randn(2, 300, 6)
    signed = x * ((-1.0) ** torch.arange(300))[:, None] if from_identity else x
    for group in range(2):
        along, channels = Sprugnoli(300), slice(3 * group, 3 * group + 3)
        along.load_state_dict({name: tensor[group, None] for name, tensor in mixer.state_dict().items()})
        assert_close(mixer(x)[..., channels], along.to_dense() @ signed[..., channels])
    assert_close(mixer.respond(mixer.remember(x, torch.arange(300)), 1), mixer(x)[:, -1:])


def stack(depth):
    return [shake((Sprugnoli, SprugnoliSequence)[at % 2](16), 0.1) for at in range(depth)]


def kept_activations(module):
    sizes, parameters = [], {parameter.data_ptr() for parameter in module.parameters()}

    def note(tensor):
        sizes.append(0 if tensor.data_ptr() in parameters else tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module(torch.randn(4, 50, 16, requires_grad=True))
    return sum(sizes)


def test_a_reversible_stack_keeps_one_activation_at_any_depth():
    assert [kept_activations(Reversible(*stack(depth))) for depth in (1, 4, 32)] == [4 * 50 * 16] * 3
    assert kept_activations(torch.nn.Sequential(*stack(32))) > 32 * 4 * 50 * 16


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-4)])
def test_reversible_gradients_equal_the_ordinary_ones(dtype, tolerance):
    mixers = stack(12)
    mixers.append(mixers[0])
    ordinary, x = torch.nn.Sequential(*mixers).to(dtype), torch.randn(2, 20, 16, dtype=dtype, requires_grad=True)
    inputs, weights = [x, *ordinary.parameters()], torch.randn_like(x)
    found, expected = (torch.autograd.grad(run(x), inputs, weights) for run in (Reversible(*mixers), ordinary))
    assert max((a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)) < tolerance


def test_a_stack_too_deep_for_float32_warns():
    deep = Reversible(*(shake(Sprugnoli(64), 1) for _ in range(150)))
    with pytest.warns(UserWarning, match="spoilt"):
        deep(torch.randn(2, 64)).sum().backward()


def test_reversible_refuses_what_is_not_an_involution():
    for mixer in (VarDim(4), SprugnoliSequence(4, from_identity=True)):
        with pytest.raises(ValueError, match="own inverse"):
            Reversible(mixer)
