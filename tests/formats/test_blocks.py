"""Other runtimes' block types, against the `gguf` package's own reader and quantizer."""

import gguf
import pytest
import torch
from torch.testing import assert_close

from structsurgeon.formats.block_types import GGUF_TYPES, VLLM_TYPES
from structsurgeon.formats.blocks import GGUFBlocks, VLLMBlocks
from structsurgeon.kernels.cpu import library
from structsurgeon.solvers.budget import Budget
from structsurgeon.solvers.feedback import quantize
from structsurgeon.solvers.problem import Problem

EACH_TYPE = pytest.mark.parametrize("kind", [*GGUF_TYPES, *VLLM_TYPES], ids=lambda kind: kind.name)


def format_of(kind):
    return GGUFBlocks if kind in GGUF_TYPES else VLLMBlocks


def curvature(size):
    factor = torch.randn(size, size) * torch.arange(1, size + 1) ** -0.75
    return factor @ factor.T + 0.01 * torch.eye(size)


def correlated(rows=150, columns=512):
    return Problem(0.05 * torch.randn(rows, columns), curvature(rows), curvature(columns))


def plain(weight):
    return Problem(weight, torch.ones(len(weight)), torch.eye(weight.shape[1]))


def quantized(problem, kind):
    return quantize(problem, format_of(kind), Budget(10**9, "bytes", rates=(kind.name,)))


def decoded(problem, kind):
    matrix = quantized(problem, kind)
    return matrix.decode(matrix.every_row())


@EACH_TYPE
def test_the_bytes_mean_what_the_solver_chose(kind, monkeypatch):
    problem, quantizer = plain(torch.randn(40, 512) * torch.rand(40, 1)), format_of(kind).quantizer
    chosen, quantize_tile = torch.empty(40, 512), quantizer.quantize_tile

    def watched(self, tile):
        errors = quantize_tile(self, tile)
        chosen[tile.rows[:, None], tile.columns] = tile.targets - errors
        return errors

    monkeypatch.setattr(quantizer, "quantize_tile", watched)
    assert_close(decoded(problem, kind), chosen, atol=2e-6, rtol=0)
    if kind in GGUF_TYPES:
        assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind.name]] == (kind.block, kind.size)


@EACH_TYPE
@pytest.mark.parametrize("size", [1e-3, 1.0, 300.0])
def test_normal_weights_get_less_error_than_from_rounding_between_each_groups_ends(kind, size):
    weight, steps = size * torch.randn(64, 512), len(kind.grid.levels) - 1
    groups = weight.view(-1, kind.group)
    low, high = groups.aminmax(dim=1, keepdim=True)
    low, high = (low, high) if kind.grid.most_min else (-high.maximum(-low), high.maximum(-low))
    rounded = ((groups - low) / (high - low) * steps).round() / steps * (high - low) + low
    assert (decoded(plain(weight), kind) - weight).square().sum() < (rounded - groups).square().sum()


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q8_0"])
def test_error_feedback_leaves_a_third_of_the_error_of_llama_cpps_rounding(name):
    problem, theirs = correlated(), gguf.GGMLQuantizationType[name]
    rounded = gguf.quants.dequantize(gguf.quants.quantize(problem.weight.numpy(), theirs), theirs)
    (kind,) = (each for each in GGUF_TYPES if each.name == name)
    assert problem.error(decoded(problem, kind)) < problem.error(torch.from_numpy(rounded)) / 3


@EACH_TYPE
def test_the_estimate_foretells_the_error(kind):
    problem = correlated()
    estimate = format_of(kind).quantizer(*problem, 4, (kind.name,)).errors.item()
    least = 0.6 if kind.name == "Q2_K" else 0.7  # It leaves out the noise that feedback adds, which 2 bits feel most.
    assert least < estimate / problem.error(decoded(problem, kind)) < 1.3


@EACH_TYPE
def test_rows_of_zeros_and_of_one_sign_and_a_huge_weight_come_out_right(kind):
    weight = torch.randn(4, 256)
    weight[0], weight[1], weight[2], weight[3, 7] = 0, 3, -3, 2000
    found = decoded(plain(weight), kind)
    assert found[0].abs().max() < 1e-5
    assert_close(found[1:3], weight[1:3], atol=0, rtol=0.1)
    assert_close(found[3, 7], weight[3, 7], atol=0, rtol=0.1)


@pytest.mark.parametrize("kind", VLLM_TYPES, ids=lambda kind: kind.name)
def test_vllms_scales_are_positive_and_exact_in_both_half_formats(kind):
    matrix = quantized(plain(torch.randn(30, 128) * torch.logspace(-9, 3, 30)[:, None]), kind)
    scales = matrix.levels_and_scales(matrix.data)[1]
    assert (scales > 0).all() and torch.equal(scales.bfloat16().half(), scales)


@pytest.mark.parametrize("kind", GGUF_TYPES[:4], ids=lambda kind: kind.name)
def test_the_portable_routine_is_as_good(kind, monkeypatch):
    problem = correlated(70, 256)
    error = problem.error(decoded(problem, kind))
    monkeypatch.setattr(library, "level", lambda: 0)
    assert problem.error(decoded(problem, kind)) == pytest.approx(error, rel=0.05)


def test_a_width_allows_the_types_whose_blocks_divide_it():
    assert [each.name for each in GGUFBlocks.types_for(576)] == ["Q4_0", "IQ4_NL", "Q5_0", "Q8_0"]
    assert {each.group for each in VLLMBlocks.types_for(576)} == {32, 64}
    assert not GGUFBlocks.suits(64, 48)
