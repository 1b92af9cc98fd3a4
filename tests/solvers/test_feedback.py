"""Quantizing to grouped integers, against Babai's algorithm on the whole Kronecker product and against brute force."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from structsurgeon.formats import base
from structsurgeon.formats.grouped import Grouped
from structsurgeon.formats.grouped_quantizer import GroupedQuantizer
from structsurgeon.formats.ldl import LDL, dearest_groups_first
from structsurgeon.formats.matmul import decode_rows
from structsurgeon.kernels import cpu
from structsurgeon.kernels.cpu import grouped as kernel
from structsurgeon.kernels.cpu import library
from structsurgeon.kernels.packing import BITS, GROUP, decode_scales
from structsurgeon.registry import MIXERS
from structsurgeon.solvers import feedback as solver
from structsurgeon.solvers.budget import Budget, count_bytes
from structsurgeon.solvers.decorrelation import peel_mixers
from structsurgeon.solvers.problem import Problem

from ..kernels import grouped_reference


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[0, 1], ids=["portable", "avx2"])
def level(request, monkeypatch):
    if not cpu.instruction_set() or request.param > library.level():
        pytest.skip("This build or processor lacks the routine.")
    monkeypatch.setattr(library, "level", lambda: request.param)


def curvature(width, samples=None, damping=0.05):
    x = torch.randn(samples or width, width) * torch.randn(width).mul(0.5).exp()
    gram = x.T @ x / len(x)
    return gram + damping * gram.diagonal().diag()


def random_problem(rows, columns):
    return Problem(0.05 * torch.randn(rows, columns), curvature(rows), curvature(columns))


def in_bytes(amount, itemsize):
    return Budget(amount, "bytes", torch.float32 if itemsize == 4 else torch.bfloat16)


def quantize(problem, amount, itemsize):
    return solver.quantize(problem, Grouped, in_bytes(amount, itemsize))


def error_curve(problem, itemsize):
    return solver.error_curve(problem, Grouped, in_bytes(0, itemsize))[:2]


def size_of(form, itemsize):
    return sum(
        part.numel() * (itemsize if part.is_floating_point() else part.itemsize) for part in form.tensors().values()
    )


def test_pivots_are_what_an_error_costs_after_the_later_channels_adjust():
    full = curvature(150)
    order, values, feedback = LDL.of(full, dearest_groups_first(torch.rand(150), GROUP))
    ordered = full[order][:, order]
    assert_close(feedback * values[order] @ feedback.T, ordered, atol=1e-4, rtol=1e-4)
    for at in (0, 70, 149):
        assert_close(values[order[at]], 1 / ordered[at:, at:].inverse()[0, 0], atol=0, rtol=1e-3)
    assert sorted((order // GROUP).unique_consecutive().tolist()) == [0, 1, 2]


def test_codes_are_babais_on_the_kronecker_product(level, monkeypatch):
    monkeypatch.setattr(GroupedQuantizer, "tile_height", 4)
    problem = random_problem(10, 75)
    form = quantize(problem, 700, 4)
    assert len(form.widths.unique()) > 1
    quantizer = GroupedQuantizer(*problem, 4, None)
    places = (quantizer.rows.order[:, None] * 75 + quantizer.columns.order).flatten()
    whole = torch.kron(problem.fisher, problem.hessian).double()[places][:, places]
    upper = torch.linalg.cholesky(whole.flip(0, 1)).flip(0, 1)
    errors = (problem.weight - decode_rows(form)).flatten()[places].double()
    step = decode_scales(form.scales).repeat_interleave(GROUP, 1)[:, :75] * form.column_scales
    # Babai's point is the one that lies within half a step of each plane in turn, unless the grid ends first.
    misses = errors @ upper / upper.diagonal() / step.flatten()[places]
    codes = form.unpack(form.every_row()).long()
    lowest, highest = (at.flatten()[places] for at in (codes == 0, codes == 2 ** form.widths.long()[:, None] - 1))
    assert misses[~lowest].min() > -0.501 and misses[~highest].max() < 0.501
    assert misses.abs().mean() > 0.2


@pytest.mark.parametrize("columns", [1, 23, GROUP])
def test_the_compiled_routines_equal_the_reference(level, columns):
    targets = torch.randn(300, columns) * torch.logspace(-9, 2, 300)[:, None]
    widths = torch.tensor(BITS, dtype=torch.uint8).repeat(50)
    order, values, feedback = LDL.dearest_first(curvature(columns), torch.ones(columns))
    pivots, energy = values[order], targets.square() @ values[order]
    estimates = kernel.estimate_group(targets, pivots), grouped_reference.estimate_group(targets, pivots)
    assert ((estimates[0] - estimates[1]).abs() <= 1e-3 * estimates[1] + 1e-9 * energy[:, None]).all()
    codes, scales, errors = kernel.quantize_group(targets, widths, pivots, feedback, None)
    expected = grouped_reference.quantize_group(targets, widths, pivots, feedback)
    assert (codes == expected[0]).all(1).logical_and(scales == expected[1]).float().mean() > 0.97
    levels = codes - (2.0 ** widths[:, None] - 1) / 2
    assert_close(errors, targets - decode_scales(scales)[:, None] * levels)


def test_the_scales_on_trial_hold_the_best_of_all():
    targets, pivots = torch.randn(40, GROUP), torch.rand(GROUP) + 0.5
    every = decode_scales(torch.arange(256).byte())[:, None, None]
    for width, found in zip(BITS, kernel.estimate_group(targets, pivots).T, strict=True):
        top = (2**width - 1) / 2
        rounded = every * ((targets / every + top).round().clamp(0, 2 * top) - top)
        assert_close(found, ((targets - rounded).square() @ pivots).amin(0), atol=0, rtol=1e-3)


@pytest.mark.parametrize("itemsize", [2, 4])
def test_the_curve_foretells_bytes_and_errors(itemsize):
    problem = random_problem(200, 140)
    sizes, errors = error_curve(problem, itemsize)
    assert sizes[0] == Grouped.least_bytes(200, 140, itemsize)
    assert (sizes.diff() > 0).all() and (errors.diff() <= 0).all()
    for at in (0, len(sizes) // 3, 2 * len(sizes) // 3, -1):
        form = quantize(problem, int(sizes[at]) + 5, itemsize)
        form.check()
        assert size_of(form, itemsize) == sizes[at]
        assert 0.9 < problem.error(decode_rows(form)) / errors[at] < (1.3 if at else 2)
    assert (form.widths == 8).all()
    with pytest.raises(ValueError, match="needs"):
        quantize(problem, int(sizes[0]) - 1, itemsize)


def test_feedback_along_both_axes_lowers_the_error():
    problem = random_problem(300, 70)
    weight, outputs, inputs, _ = problem

    def error(*factors):
        return problem.error(decode_rows(quantize(Problem(weight, *factors), 12000, 4)))

    plain, one_sided = error(outputs.diagonal(), inputs.diagonal().diag()), error(outputs.diagonal(), inputs)
    assert one_sided < 0.8 * plain
    assert error(outputs, inputs) < 0.7 * one_sided


def test_huge_entries_become_outliers_and_halves_hold_the_floats():
    problem = random_problem(60, 130)
    huge = torch.tensor([7, 1000, 1001, 7000])
    problem.weight.view(-1)[huge] = torch.tensor([3.0, -20.0, 7.7, 100.0])
    form = quantize(problem, 4600, 4)
    assert torch.isin(huge, form.outlier_positions).all() and len(form.outlier_positions) <= 8
    assert (decode_rows(form) - problem.weight).abs().max() < 0.2
    for floats, dtype in itertools.product((form.column_scales, form.outlier_values), (torch.bfloat16, torch.half)):
        assert torch.equal(floats.to(dtype).float(), floats)


def test_an_embedding_in_panels_gives_its_heavy_rows_more_bits(monkeypatch):
    monkeypatch.setattr(base, "PANEL", 70 * 90)
    weight, heavy = torch.randn(400, 70), torch.arange(400) % 4 == 0
    weight[333, 5] = 80
    problem = Problem(weight, torch.where(heavy, 256.0, 1.0), curvature(70))
    form = quantize(problem, Grouped.least_bytes(400, 70, 2) + 400 * 9 * 2, 2)
    form.check()
    assert form.widths[heavy].float().mean() > form.widths[~heavy].float().mean() + 3
    assert 333 * 70 + 5 in form.outlier_positions
    assert (decode_rows(form) - weight).square().mean(1).max() < 0.7
    assert all(map(torch.equal, form.tensors().values(), quantize(problem, size_of(form, 2), 2).tensors().values()))


@pytest.mark.parametrize("shape", [(8, 8), (1, 70), (70, 1), (30, 100)])
@pytest.mark.parametrize("case", ["zero", "identity", "dead", "few tokens", "tiny", "large"])
def test_degenerate_problems_round_finitely(shape, case):
    weight, outputs, inputs, _ = random_problem(*shape)
    if case == "identity":
        outputs, inputs = map(torch.eye, shape)
    if case == "few tokens":
        outputs, inputs = (curvature(width, 2, damping=0) for width in shape)
    if case == "dead":
        weight[1::2], weight[:, 1::3], inputs[1::2], inputs[:, 1::2] = 0, 0, 0, 0
    weight = weight * {"zero": 0, "tiny": 1e-3, "large": 1e3}.get(case, 1)
    problem = Problem(weight, outputs, inputs)
    sizes, errors = error_curve(problem, 4)
    assert errors.isfinite().all()
    budget = int(sizes[0] + sizes[-1]) // 2
    assert peel_mixers(problem, MIXERS["bidiag"].factors, Grouped, in_bytes(budget, 4), 4)[2].weight.isfinite().all()
    form = quantize(problem, budget, 4)
    form.check()
    assert budget - shape[1] - 16 <= size_of(form, 4) <= budget
    assert problem.error(decode_rows(form)) <= 0.1 * problem.energy(weight) + 1e-9


@pytest.mark.parametrize("name", MIXERS)
def test_mixers_stay_out_where_they_do_not_pay(name):
    problem = random_problem(256, 192)
    in_mixer, out_mixer, inner = peel_mixers(problem, MIXERS[name].factors, Grouped, in_bytes(20000, 4), 12)
    assert in_mixer is None and out_mixer is None and inner is problem


@pytest.mark.parametrize("side", ["in", "out", "table"])
@pytest.mark.parametrize("name", MIXERS)
def test_mixers_pay_on_correlated_channels(name, side):
    weight = torch.randn(600, 48)
    weight[:, 1:] += 0.7 * weight[:, :-1].clone()
    problem = Problem(weight, curvature(600), curvature(48))
    if side == "out":
        problem = Problem(weight.T.contiguous(), problem.hessian, problem.fisher)
    given = problem._replace(fisher=problem.fisher.diagonal()) if side == "table" else problem
    in_mixer, out_mixer, inner = peel_mixers(given, MIXERS[name].factors, Grouped, in_bytes(16000, 2), 4)
    assert (in_mixer is None, out_mixer is None) == (side == "out", side != "out")
    mixer = in_mixer or out_mixer
    assert all(torch.equal(values.bfloat16().float(), values) for values in mixer.parameters())

    def outer(core):
        return (mixer.to_dense() @ core if side == "out" else core @ mixer.to_dense()).detach()

    assert_close(outer(inner.weight), problem.weight, atol=1e-4, rtol=0)
    mixed = outer(decode_rows(quantize(inner, 16000 - count_bytes(mixer, torch.bfloat16), 2)))
    assert problem.error(mixed) < 0.95 * problem.error(decode_rows(quantize(given, 16000, 2)))
