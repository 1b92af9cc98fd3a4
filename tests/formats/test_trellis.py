"""The trellis format and its encoder, against a decoder written from its description, and against brute force."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from structsurgeon.errors import UserError
from structsurgeon.formats import base
from structsurgeon.formats.grouped import Grouped
from structsurgeon.formats.matmul import decode_rows, matmul
from structsurgeon.formats.trellis import Trellis
from structsurgeon.kernels.cpu import library
from structsurgeon.kernels.cpu.viterbi import encode
from structsurgeon.kernels.trellis_code import LEVELS, RATES, TILE, WINDOWS
from structsurgeon.kernels.trellis_tables import CODES, TABLES
from structsurgeon.solvers.budget import Budget
from structsurgeon.solvers.feedback import error_curve, quantize
from structsurgeon.solvers.problem import Problem

from ..kernels.test_trellis_kernels import random_trellis, slow_dense
from ..solvers.test_feedback import curvature, level, random_problem, size_of  # noqa: F401


def random_matrix(*shape, **options):
    form = random_trellis(*shape, **options)
    return Trellis(*form.tensors), slow_dense(form)


def at_bits(problem, bits):
    return Budget(int(bits * problem.weight.numel() / 8), "bytes")


def error_at(problem, format, bits):
    return problem.error(decode_rows(quantize(problem, format, at_bits(problem, bits))))


@pytest.mark.parametrize("shape", [(16, 32, 0), (200, 67, 1), (181, 130, 2)])
def test_plain_torch_decodes_as_described(shape, monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)
    matrix, dense = random_matrix(*shape)
    matrix.check()
    for rows in ([], [15, 0, 15], [*range(shape[0])]):
        assert_close(matrix.decode(torch.tensor(rows, dtype=torch.long)), dense[rows].float())
    x = torch.randn(2, 3, shape[1])
    assert_close(matrix.matmul(x), (x.double() @ dense.T).float(), atol=1e-4, rtol=1e-4)


def test_every_finite_float16_is_read_from_a_tail():
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    every = every[every.isfinite()]
    matrix = replace(random_matrix(16, 64)[0], tail=every.view(torch.uint8).view(-1, 1, 2))
    assert torch.equal(matrix.decode_tail(torch.arange(len(every)))[:, 0], every.float())


@pytest.mark.parametrize("way", ["compiled", "torch.compile", "no library", "float64"])
def test_gradients_equal_those_of_the_dense_matrix(way, monkeypatch):
    (matrix, dense), dtype = random_matrix(50, 70, 1), getattr(torch, way, torch.float32)
    bare, rows = dense / matrix.column_scales, torch.tensor([3, 49, 3])
    inputs = [each.to(dtype).requires_grad_() for each in (torch.randn(2, 9, 70), matrix.column_scales)]
    monkeypatch.setattr(base, "PANEL", 4000)
    if way == "no library":
        monkeypatch.setattr(library, "load", lambda: None)

    def both(x, scales):
        own = Trellis(matrix.codes, matrix.rates, matrix.scales, matrix.tail, scales)
        return matmul(x, own), decode_rows(own, rows)

    found = torch.compile(both, backend="aot_eager", fullgraph=True, disable=way != "torch.compile")(*inputs)
    expected = (inputs[0].double() @ (bare * inputs[1]).T).to(dtype), (bare * inputs[1])[rows].to(dtype)
    weights = [torch.randn_like(y) for y in found]
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert_close(*(torch.autograd.grad(ys, inputs, weights) for ys in (found, expected)), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("rates", lambda rates: rates.index_fill(0, torch.tensor(3), 11), "rates are not"),
        ("rates", lambda rates: rates.index_fill(0, rates.argmin(), 16), "do not form tiles"),
        ("rates", lambda rates: torch.full_like(rates, 16), "codes are not"),
        ("rates", lambda rates: rates.int(), "not bytes"),
        ("codes", lambda codes: codes[:-1], "codes are not"),
        ("scales", lambda scales: scales[1:], "a scale for each"),
        ("tail", lambda tail: torch.full_like(tail, 124), "finite float16"),
        ("tail", lambda tail: tail[1:], "finite float16"),
        ("column_scales", lambda scales: scales / 0, "column scales"),
    ],
)
def test_damage_is_refused(name, damage, message):
    matrix, _ = random_matrix(64, 70, 1)
    with pytest.raises(UserError, match=message):
        replace(matrix, **{name: damage(getattr(matrix, name))}).check()


def search(targets, rate, row_costs=None, pivots=None):
    tiles, columns, _ = targets.shape
    costs = torch.ones(tiles, TILE) if row_costs is None else row_costs
    return encode(targets, torch.full((tiles,), rate), LEVELS, costs, torch.ones(columns) if pivots is None else pivots)


@pytest.mark.parametrize("rate", RATES[:-1])
def test_the_encoder_finds_the_cheapest_stream(rate, level):  # noqa: F811
    targets, row_costs, pivots = (
        torch.randn(1, 5, TILE) / CODES[rate].unit,
        torch.rand(1, TILE) + 0.5,
        torch.rand(5) + 1,
    )
    windows, errors = search(targets, rate, row_costs, pivots)
    every, costs = torch.arange(WINDOWS), torch.full((WINDOWS,), torch.inf).double().index_fill(0, torch.tensor(0), 0)
    for column, row in itertools.product(range(5), range(TILE)):  # The plainest dynamic programme, over whole windows.
        bits = (row + 1) * rate // 2 - row * rate // 2
        misses = (targets[0, column, row] - LEVELS[rate]).double().square() * row_costs[0, row] * pivots[column]
        costs = costs.view(2**bits, -1).amin(0)[every >> bits] + misses
    assert float((errors.square() * row_costs * pivots[:, None]).sum()) == pytest.approx(float(costs.min()), rel=1e-3)
    assert_close(errors, targets - LEVELS[rate][windows.long()])


@pytest.mark.parametrize("rate", RATES)
def test_each_code_has_its_stated_error_and_packs_to_its_levels(rate):
    assert TABLES[rate].long().amax(1).sum() <= (127 if rate <= 10 else 255)
    targets = torch.randn(2, 1024, TILE) / CODES[rate].unit
    windows, errors = search(targets, rate)
    found = float(errors.square().mean()) * CODES[rate].unit ** 2 * 2**rate
    assert 1 < found == pytest.approx(CODES[rate].error, rel=0.05 if rate < 10 else 0.25)  # 1 is Shannon's bound.
    rates = torch.full((32,), rate).byte()
    matrix = Trellis.pack(windows, rates, rates, torch.zeros(32, 0), column_scales=torch.ones(1024))
    assert_close(matrix.unpack(torch.arange(32)), (targets - errors).mT.flatten(0, 1))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_encoder_ignores_the_default_dtype(dtype):
    arguments = 30 * torch.randn(2, 64, TILE), torch.full((2,), 8), LEVELS, torch.ones(2, TILE), torch.ones(64)
    expected = encode(*arguments)
    torch.set_default_dtype(dtype)
    try:
        found = encode(*arguments)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize(("rows", "suits"), [(16, True), (18, False), (22, False), (30, True), (56, True)])
def test_it_suits_the_heights_at_which_it_beats_grouped_integers(rows, suits):
    problem = Problem(torch.randn(rows, 64), torch.eye(rows), torch.eye(64))
    assert Trellis.suits(rows, 64) == suits == (error_at(problem, Trellis, 5) < error_at(problem, Grouped, 5))


@pytest.mark.parametrize("bits", [3, 4, 5])
def test_it_leaves_far_less_error_than_grouped_integers(bits):
    problem = random_problem(192, 320)
    assert error_at(problem, Trellis, bits) < 0.65 * error_at(problem, Grouped, bits)


def test_feedback_along_both_axes_lowers_the_error():
    weight, fisher, hessian, _ = problem = random_problem(320, 128)

    def error(*factors):
        return problem.error(decode_rows(quantize(Problem(weight, *factors), Trellis, at_bits(problem, 4))))

    one_sided = error(fisher.diagonal().diag(), hessian)
    assert error(fisher, hessian) < 0.7 * one_sided < 0.7 * 0.8 * error(fisher.diagonal().diag(), hessian.diag().diag())


@pytest.mark.parametrize("rows", [200, 1000])
def test_the_curve_foretells_bytes_and_errors(rows):
    problem = random_problem(rows, 140)
    sizes, errors, _ = error_curve(problem, Trellis, at_bits(problem, 0))
    assert sizes[0] <= Trellis.least_bytes(rows, 140, 4) and (sizes.diff() > 0).all() and (errors.diff() <= 0).all()
    for at in (len(sizes) // 3, 2 * len(sizes) // 3):
        matrix = quantize(problem, Trellis, Budget(int(sizes[at]) + 5, "bytes"))
        matrix.check()
        assert size_of(matrix, 4) == sizes[at] and len(matrix.rates.unique()) > 1
        assert 0.85 < problem.error(decode_rows(matrix)) / errors[at] < 1.3


def test_a_massive_activation_goes_to_the_tail_and_gets_refined_activations():
    weight, fisher, hessian, _ = plain = random_problem(64, 256)
    direction = torch.zeros(256).index_fill(0, torch.tensor(9), 3e3)
    massive = Problem(weight, fisher, hessian.addr(direction, direction))
    usual, found = (quantize(problem, Trellis, at_bits(problem, 2.5)) for problem in (plain, massive))
    assert (usual.tail.shape[1], usual.refined, found.tail.shape[1] > 0) == (0, 0, True)
    assert found.refined == found.rates.min()
    assert massive.error(decode_rows(found)) < 2 * plain.error(decode_rows(usual))


def test_an_embedding_does_not_shrink_and_gives_its_heavy_rows_more_bits(monkeypatch):
    monkeypatch.setattr(base, "PANEL", 128 * 90)
    weight, heavy = torch.randn(403, 128), torch.arange(403) % 4 == 0
    problem = Problem(weight, torch.where(heavy, 16.0, 1.0), torch.eye(128), base.Traits(is_embedding=True))
    matrix = quantize(problem, Trellis, at_bits(problem, 2.2))
    matrix.check()
    assert matrix.rates[heavy].float().mean() > matrix.rates[~heavy].float().mean() + 3
    assert float((decode_rows(matrix) * weight).sum() / weight.square().sum()) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("shape", [(16, 32), (17, 33), (40, 129)])
@pytest.mark.parametrize("case", ["zero", "identity", "dead", "few tokens", "tiny", "large", "one entry"])
def test_degenerate_problems_quantize_finitely(shape, case):
    weight, fisher, hessian, _ = random_problem(*shape)
    if case == "identity":
        fisher, hessian = map(torch.eye, shape)
    if case == "few tokens":
        fisher, hessian = (curvature(width, 2, damping=0.01) for width in shape)
    if case == "dead":
        weight[1::2], weight[:, 1::3], hessian[1::2], hessian[:, 1::2] = 0, 0, 0, 0
    if case == "one entry":
        weight = torch.eye(*shape)
    problem = Problem(weight * {"zero": 0, "tiny": 1e-3, "large": 1e3}.get(case, 1), fisher, hessian)
    sizes, errors, _ = error_curve(problem, Trellis, at_bits(problem, 0))
    matrix = quantize(problem, Trellis, Budget(int(sizes[0] + sizes[-1]) // 2, "bytes"))
    matrix.check()
    assert errors.isfinite().all()
    assert problem.error(decode_rows(matrix)) <= 0.1 * problem.energy(problem.weight) + 1e-9


def test_any_number_of_threads_gives_the_same_codes(monkeypatch):
    problem, found = Problem(torch.randn(100, 64), torch.ones(100), curvature(64)), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.append(quantize(problem, Trellis, at_bits(problem, 4)).codes)
    assert torch.equal(*found)
