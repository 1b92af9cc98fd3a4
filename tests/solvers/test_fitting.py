import itertools

import pytest
import torch
from torch.testing import assert_close

from structsurgeon.data.tasks import Outputs
from structsurgeon.kernels.linalg import cholesky_
from structsurgeon.mixers.sweeps import heaviest_path
from structsurgeon.nn.cores.diagonal import Diagonal
from structsurgeon.nn.cores.lu import LU
from structsurgeon.nn.cores.quantized import Quantized
from structsurgeon.nn.cores.sparse import Sparse
from structsurgeon.nn.cores.two_four import TwoFour
from structsurgeon.nn.fitting import fit_matrix
from structsurgeon.pipeline.observer import _probe
from structsurgeon.recipes.effort import EFFORTS, Effort
from structsurgeon.registry import CORES, MIXERS
from structsurgeon.solvers import peeling
from structsurgeon.solvers.allocation import Curve, allocate
from structsurgeon.solvers.budget import Budget, count_parameters
from structsurgeon.solvers.hessians import Moments
from structsurgeon.solvers.spectrum import Spectrum
from structsurgeon.solvers.statistics import Statistics

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def problem_for(weight):
    inputs, gradients = ((torch.randn(size, size) @ torch.randn(size, 500)).cov() for size in weight.shape[::-1])
    return Moments(None, inputs, gradients).problem(weight, has_bias=True)


def least_error(problem, mask):
    """The exact optimum on a given support."""
    curvature = torch.kron(problem.fisher, problem.hessian).double()
    kept, weight = mask.flatten(), problem.weight.flatten().double()
    best = torch.zeros_like(weight)
    best[kept] = torch.linalg.solve(curvature[kept][:, kept], (curvature @ weight)[kept])
    return float((weight - best) @ curvature @ (weight - best))


@pytest.mark.parametrize("room", [0, 1000, 10**9], ids=["in files", "some on the device", "on the device"])
def test_statistics_are_exact_beside_a_huge_mean_and_survive_reopening(room, tmp_path, monkeypatch):
    monkeypatch.setattr(Statistics, "_has_room", lambda self, device, size: size < room)
    x, gradients = torch.randn(700, 400) + 1000, torch.randn(700, 5) + 1
    statistics = Statistics(tmp_path)
    with statistics.collecting(["layer"]):
        for rows in torch.arange(700).split([1, 399, 300]):
            statistics.add_inputs("layer", x[rows][None])
            statistics.add_gradients("layer", gradients[rows])
        assert not statistics.holds("layer")
        assert len([*tmp_path.iterdir()]) == (room < 10**9) + (room == 0)
    moments = Statistics(tmp_path).moments("layer", (5, 400))
    assert_close(moments.mean, x.mean(0))
    assert_close(moments.inputs, x.double().T.cov(correction=0).float(), atol=1e-3, rtol=0)
    assert_close(moments.gradients, gradients.T @ gradients / 700)


def test_weighted_statistics_follow_the_tokens_with_a_gradient(tmp_path):
    x, gradients = torch.randn(2, 50, 6), torch.zeros(2, 50, 5)
    gradients[:, 0] = 3 * torch.randn(2, 5).sign()  # As at a classifier's first token.
    with (statistics := Statistics(tmp_path)).collecting(["layer", "silent"]):
        statistics.add_weighted("layer", x, gradients)
        statistics.add_weighted("silent", x, 0 * gradients)
    moments, repeats = statistics.moments("layer", (5, 6)), torch.tensor([11] + [1] * 49).repeat(2)
    assert_close(moments.inputs, x.flatten(0, 1).T.cov(correction=0, fweights=repeats))
    assert_close(moments.gradients, gradients[:, 0].T @ gradients[:, 0] / 100)
    assert_close(statistics.moments("silent", (5, 6)).mean, x.mean((0, 1)))


def test_the_probe_has_the_covariance_of_sampled_labels():
    logits = torch.tensor([2.0, 0, -1, 1])
    probe, p = _probe(Outputs(logits.expand(50_000, 4), are_logits=True)), logits.softmax(0)
    assert_close(probe.T @ probe / len(probe), p.diag() - p.outer(p), atol=3e-3, rtol=0)


@pytest.mark.parametrize("core", [Sparse, TwoFour])
def test_admm_beats_magnitude_pruning_with_optimal_values(core):
    problem = problem_for(torch.randn(24, 32))
    fitted = core.fit(problem, Budget(384), Effort(0, 1, 30))
    assert fitted.values.count_nonzero() == 384
    assert problem.error(fitted.to_dense()) < least_error(problem, fitted.select(problem.weight.abs()))
    assert problem.error(fitted.to_dense()) < 1.2 * least_error(problem, fitted.to_dense() != 0)


@pytest.mark.parametrize("rank", [None, 6])
def test_a_spectrum_inverts_a_metric_on_either_axis(rank):
    spikes, x = 5 * torch.randn(40, 6, dtype=torch.float64), torch.randn(40, 40, dtype=torch.float64)
    metric = spikes @ spikes.T + torch.eye(40)
    spectrum, inverse = Spectrum.of(metric, rank), metric.inverse() * (metric.logdet() / 40).exp()
    for axis, expected in enumerate((inverse @ x, x @ inverse)):
        gains = spectrum.gains(1 / spectrum.values.unsqueeze(1 - axis), axis)
        assert_close(spectrum.synthesise(gains * spectrum.analyse(x, axis), axis), expected, atol=0.02, rtol=0)


def test_short_spectra_on_both_sides_fit_as_whole_ones_do():
    metrics = [
        spikes @ spikes.T + 10 * torch.eye(len(spikes)) for spikes in (torch.randn(n, 4).sign() * 4 for n in (64, 48))
    ]
    problem = Moments(None, *metrics).problem(torch.randn(48, 64), has_bias=True)
    whole, short = (
        problem.error(Sparse.fit(problem, Budget(1536), Effort(0, 1, 20, rank)).to_dense()) for rank in (None, 8)
    )
    assert short == pytest.approx(whole, 0.1)


def test_the_sparse_error_curve_predicts_the_fit():
    for moments in (Moments(), Moments(None, torch.randn(80, 160).cov(), torch.randn(60, 120).cov())):
        problem = moments.problem(torch.randn(60, 80), has_bias=True)
        budgets, errors, _ = Sparse.error_curve(problem, Budget(2400))
        found = problem.error(Sparse.fit(problem, Budget(int(budgets[50])), Effort(0, 1, 30)).to_dense())
        assert found == pytest.approx(float(errors[50]), 0.4)


def test_two_four_keeps_two_of_every_four():
    kept = TwoFour.fit(problem_for(torch.randn(9, 19)), Budget(0), Effort(0, 1, 4)).to_dense() != 0
    assert all((four.sum(1) == 2).all() for four in kept.split(4, 1))


def test_lu_is_the_best_matrix_of_its_rank():
    problem = problem_for(torch.randn(20, 30))
    core = LU.fit(problem, Budget(7 * (50 - 7) + 5), Effort(0, 1, 0))
    assert (core.rank, count_parameters(core)) == (7, 7 * 43)
    weight, fisher, hessian = (matrix.double() for matrix in problem[:3])
    energies = torch.linalg.eigvals(fisher @ weight @ hessian @ weight.T).real.sort().values
    assert problem.error(core.to_dense()) == pytest.approx(float(energies[:13].sum()), 1e-4)
    assert float(LU.error_curve(problem, Budget(0))[1][6]) == pytest.approx(float(energies[:13].sum()), 1e-4)


@pytest.mark.parametrize("shape", [(6, 6), (14, 6), (6, 14)])
def test_diagonal_scales_are_optimal(shape):
    problem = problem_for(torch.randn(shape))
    matrix = Diagonal.fit(problem, Budget(0), Effort(0, 1, 0)).to_dense()
    assert matrix.count_nonzero() == max(shape)
    assert problem.error(matrix) == pytest.approx(least_error(problem, matrix != 0), 1e-4)


def test_a_diagonal_layer_recovers_a_totally_positive_weight():
    source = MIXERS["bidiag"](48, 8)
    source.lower.normal_(-2, 0.2), source.upper.normal_(-2, 0.2)
    problem = problem_for(torch.randn(48, 1).sign() * source.to_dense())
    layer = fit_matrix(problem, MIXERS["bidiag"], Diagonal, Budget(48 * 48), Effort(0, 8, 10))
    assert problem.error(layer.to_dense()) < 0.1 * problem.error(
        Diagonal.fit(problem, Budget(0), Effort(0, 1, 0)).to_dense()
    )


@pytest.mark.parametrize("mixer", ["bidiag", "vardim", "capacitance"])
def test_mixers_lower_the_error_of_a_correlated_weight_at_equal_values(mixer):
    weight = torch.randn(384, 256)
    problem = problem_for(weight + 0.8 * weight[:, torch.randperm(256)])
    mixed, bare = (
        fit_matrix(problem, family, Sparse, Budget(49152), Effort(0, 8, 14)) for family in (MIXERS[mixer], None)
    )
    assert count_parameters(mixed) == count_parameters(bare) == 49152
    assert problem.error(mixed.to_dense()) < 0.9 * problem.error(bare.to_dense())


def test_a_narrow_layer_is_no_worse_for_being_allowed_deep_mixers():
    weight = torch.randn(96, 64)
    problem = problem_for(weight + 0.8 * weight[:, torch.randperm(64)])
    deep, shallow = (
        fit_matrix(problem, MIXERS["bidiag"], Sparse, Budget(3072), Effort(0, depth, 14)) for depth in (12, 1)
    )
    assert problem.error(deep.to_dense()) <= problem.error(shallow.to_dense())


@pytest.mark.parametrize(("share", "depth"), [(0.25, 12), (0.6, 18)])
def test_deep_mixers_take_little_of_the_budget(monkeypatch, share, depth):
    monkeypatch.setattr(peeling, "_LEAST_GAIN", -1.0)  # Every factor seems to pay.
    problem = Moments().problem(torch.randn(768, 768), has_bias=True)
    *mixers, _ = peeling.peel(problem, MIXERS["bidiag"].factors, int(share * 768**2), 32)
    assert [mixer.depth for mixer in mixers] == [depth, depth]  # 18 levels of 1,534 values are 7.8% of the larger one.


def test_a_mixer_stays_shallow_where_it_cannot_help():
    weight = torch.randn(64, 64) * (torch.rand(64, 64) < 0.3)
    layer = fit_matrix(
        Moments().problem(weight, has_bias=True), MIXERS["bidiag"], Sparse, Budget(2048), Effort(0, 8, 4)
    )
    assert layer.in_mixer.depth == layer.out_mixer.depth == 1
    assert_close(layer.to_dense(), weight)


@pytest.mark.parametrize("core", [Sparse, TwoFour, LU, Diagonal])
@pytest.mark.parametrize("mixer", MIXERS)
def test_dead_channels_and_zero_weights_give_finite_layers(mixer, core):
    x = torch.randn(3, 32) * (torch.arange(32) < 5)
    for weight in (torch.randn(32, 32) * (torch.arange(32) > 3), torch.zeros(32, 32)):
        problem = Moments(x.mean(0), x.T.cov(), torch.zeros(32, 32)).problem(weight, has_bias=False)
        assert fit_matrix(problem, MIXERS[mixer], core, Budget(512), EFFORTS["fast"]).to_dense().isfinite().all()


def test_heaviest_path_finds_a_planted_one():
    order, links = torch.randperm(500), torch.eye(501)  # Only neighbours along the order share a link.
    vectors = (links[:-1] - links[1:] + 0.002 * torch.randn(500, 501))[order.argsort()]
    assert heaviest_path(vectors).tolist() in (order.tolist(), order.flip(0).tolist())


def test_shared_budget_is_the_best_within_what_it_spends():
    budgets = torch.arange(1, 9)
    curves = [(budgets, weight / budgets) for weight in (1.0, 5.0, 20.0)]

    def error(choice):
        return sum(float(errors[budget - 1]) for (_, errors), budget in zip(curves, choice, strict=True))

    assert allocate([Curve(*curve) for curve in curves], 12) == [
        *min((c for c in itertools.product(range(1, 9), repeat=3) if sum(c) <= 12), key=error)
    ]


def test_a_budget_counts_values_or_bytes():
    core, mixer = Sparse(16, 4, 10), MIXERS["bidiag"].factors(16, 2)
    assert Budget(100).less(core, mixer).amount == 100 - 10 - 2 * 15
    assert Budget(0, "bytes", torch.bfloat16).cost(core, mixer) == (10 * 2 + 4 * 2) + (2 * 15 * 2 + 2 * 16 * 2)


@pytest.mark.parametrize("size", [1, 384, 900])
def test_cholesky_by_panels_is_lapacks(size):
    matrix = torch.randn(size, 2 * size + 1).double().cov().view(size, size)
    lower = matrix.clone()
    assert cholesky_(lower)
    assert_close(lower, torch.linalg.cholesky(matrix))
    matrix[-1, -1] = 0
    assert not cholesky_(matrix)


@pytest.mark.parametrize(
    "core, budget", [(Sparse, Budget(300)), (LU, Budget(300)), (CORES["low-bit"], Budget(600, "bytes"))]
)
@pytest.mark.parametrize("size", [1e-20, 1e-44])
def test_gradients_that_all_but_underflow_give_a_fit(size, core, budget):
    weight, gradients = torch.randn(20, 30), (torch.randn(20, 50) * torch.rand(20, 1) ** 4).cov() * size
    moments = Moments(None, torch.eye(30), gradients)
    problem = (moments.quantization_problem if issubclass(core, Quantized) else moments.problem)(weight, has_bias=True)
    fitted = fit_matrix(problem, MIXERS["bidiag"], core, budget, EFFORTS["fast"]).to_dense()
    assert 0 < problem.error(fitted) < 0.5 * float(problem.energy(weight))
