import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from structsurgeon.mixers import Capacitance, CapacitanceRecurrence

from ..tiny import shake


def capacitance_matrix(mixer):
    """From the distances between the nodes. Edges are stored in the order of their ends."""
    side = math.ceil(mixer.width**0.5)

    def joined(i, j):
        if mixer.graph == "ring":
            return min(j - i, mixer.width - (j - i)) <= 1 + mixer.next_nearest
        return math.dist(divmod(i, side), divmod(j, side)) < (1.5 if mixer.next_nearest else 1.1)

    own, conductances = mixer.capacitances()
    matrix = own.diag()
    edges = [pair for pair in itertools.combinations(range(mixer.width), 2) if joined(*pair)]
    for (i, j), conductance in zip(edges, conductances, strict=True):
        difference = (torch.eye(mixer.width)[i] - torch.eye(mixer.width)[j]).double()
        matrix = matrix + conductance * difference.outer(difference)
    return matrix


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
@pytest.mark.parametrize("next_nearest", [False, True])
@pytest.mark.parametrize("graph", ["ring", "grid"])
@pytest.mark.parametrize("width", [4, 75])
def test_is_the_inverse_of_its_circuit(width, graph, next_nearest, solver):
    mixer = shake(Capacitance(width, graph=graph, next_nearest=next_nearest, solver=solver), 1).double()
    matrix, x = capacitance_matrix(mixer), torch.randn(3, width).double().requires_grad_()
    y, expected = mixer(x), x @ matrix.inverse()
    assert_close(y, expected)
    inputs = [x, *mixer.parameters()]
    assert_close(torch.autograd.grad(y.sin().sum(), inputs), torch.autograd.grad(expected.sin().sum(), inputs))


@pytest.mark.parametrize("graph", ["ring", "grid"])
@torch.no_grad()
def test_law_holds_under_random_parameters(graph):
    for _ in range(5):
        mixer = shake(Capacitance(20, graph=graph), 3).double()
        own, inverse = mixer.capacitances()[0], mixer.to_dense()
        assert (inverse > 0).all()
        assert_close(mixer(own), torch.ones(20).double())
        eigenvalues = 1 / torch.linalg.eigvalsh(inverse)
        assert own.min() <= eigenvalues.min()
        assert eigenvalues.max() <= (2 * capacitance_matrix(mixer).diagonal() - own).max()


def test_a_fitted_factor_stays_a_capacitance_matrix():
    matrix = shake(Capacitance.factors(12), 5).double().to_dense().inverse()
    assert_close(matrix, matrix.T)
    assert (2 * matrix.diagonal() > matrix.abs().sum(1)).all()


def test_disorder():
    own = Capacitance(9, disorder=0).capacitances()[0]
    assert_close(own, torch.tensor([0.5, 1, 2]).repeat_interleave(3))
    assert Capacitance(4000, groups=1, disorder=0.3).capacitances()[0].log().std().item() == pytest.approx(0.3, 0.05)


def test_penalty_is_the_squared_log_distance_from_the_start():
    mixer = Capacitance(10, regularization=0.5)
    assert mixer.penalty() < 1e-9
    mixer.edge_logits.data.fill_(math.log(math.expm1(0.5 * math.e**2)))
    assert mixer.penalty().item() == pytest.approx(0.5 * 20 * 4)


@pytest.mark.parametrize("activation", ["tanh", "identity"])
@torch.no_grad()
def test_recurrence_equals_its_loop(activation):
    layer = shake(CapacitanceRecurrence(5, 24, fan_out=3, activation=activation)).double()
    feeds = torch.zeros(24, 5).double()
    for feature, slot in itertools.product(range(5), range(3)):
        feeds[layer.nodes[feature, slot], feature] += layer.feeds[feature, slot]
    coupled = capacitance_matrix(layer.coupling).inverse() @ feeds
    assert 0.8 < layer.norm() / torch.linalg.matrix_norm(coupled, 2) <= 1 + 1e-9

    x, h, states, alpha = torch.randn(2, 40, 5).double(), 0, [], layer.rates.sigmoid()
    for token in x.unbind(1):
        drive = token @ coupled.T / (layer.norm() + 1e-6)
        h = (1 - alpha) * h + alpha * (drive.tanh() if activation == "tanh" else drive)
        states.append(h)
    assert_close(layer(x), torch.stack(states, 1))
