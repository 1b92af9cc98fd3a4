"""The matmul in 16-bit integers against float64, and the models that run on it against plain torch."""

import copy
import ctypes
import itertools
import platform
import subprocess
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from structsurgeon.kernels import linalg
from structsurgeon.kernels.cpu import dense, library
from structsurgeon.models import quick
from structsurgeon.models.placement import Placement, evaluating
from structsurgeon.models.walk import find_blocks

from ..tiny import build, example
from .test_emulation import HELPERS, SOURCES

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64" or not library.level(), reason="Needs AVX2.")
SHAPES = [(1, 1, 1), (7, 9, 33), (31, 257, 290), (127, 515, 65)]


def assert_has_four_digits(found, a, b):
    exact, sizes = a.double() @ b.double(), a.double().norm(dim=1)[:, None] * b.double().norm(dim=0)
    assert ((found - exact).abs() <= 1e-4 * sizes).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_any_layout_gives_the_product(rows, depth, columns, dtype):
    a, b = torch.randn(rows, depth), (torch.randn(depth, columns) * torch.rand(columns)).to(dtype)
    layouts = [
        lambda x: x,
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat(2, 1).repeat_interleave(2, 1)[: len(x), ::2],
    ]
    first, *others = (dense.matmul(left(a), right(b)) for left, right in itertools.product(layouts, layouts))
    assert_has_four_digits(first, a, b)
    assert all(torch.equal(first, other) for other in others)


def test_a_part_of_a_matrix_is_added_to_by_any_threads(monkeypatch):
    a, b, whole = torch.randn(1300, 40), torch.randn(40, 70), torch.ones(1300, 80)
    monkeypatch.setattr(dense, "_AT_ONCE", 1)
    alone = dense.matmul(a, b)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    dense.matmul(a, b, whole[:, 3:73], -1)
    assert torch.equal(whole, 1 - torch.nn.functional.pad(alone, (3, 7)))


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_parallel_rows_and_lone_values_overflow_no_sum(size):
    rows = size * torch.stack([torch.ones(600), -torch.ones(600), torch.eye(600)[0], -torch.eye(600)[1]])
    assert_close(dense.matmul(rows, rows.T), rows @ rows.T, rtol=1e-3, atol=0)


def test_zeros_stay_zero_and_what_is_not_finite_spoils_only_its_row():
    a = torch.randn(4, 300)
    a[0], a[1, 5], a[2, 299] = 0, torch.nan, torch.inf
    found = dense.matmul(a, torch.randn(300, 9))
    assert not found[0].any() and not found[1:3].isfinite().any() and found[3].isfinite().all()
    with pytest.raises(ValueError, match="no plain matrices"):
        dense.matmul(a, a)


@pytest.mark.skipif(not Path("/usr/include/simde").is_dir(), reason="Needs SIMDe.")
def test_avx512_gives_the_product_in_emulation(tmp_path, monkeypatch):
    flags = [f"-I{HELPERS}", "-Dalways_inline=unused", "-Wno-psabi", "-shared", "-fPIC", "-pthread", "-lm"]
    subprocess.run(["gcc", SOURCES / "dense.c", SOURCES / "threads.c", *flags, "-o", tmp_path / "d.so"], check=True)
    a, b = torch.randn(13, 301), torch.randn(301, 70)
    monkeypatch.setattr(library, "load", lambda: ctypes.CDLL(tmp_path / "d.so"))
    monkeypatch.setattr(library, "instruction_set", lambda: "avx512-vnni")
    assert_has_four_digits(dense.matmul(a, b), a, b)


def test_a_gram_matrix_and_its_factor_use_integers_only_where_that_is_allowed(monkeypatch):
    monkeypatch.setattr(dense, "is_faster", lambda: True)
    rows, errors = torch.randn(900, 500), []
    for exact in (True, False):
        with linalg.fast_matmul(exact=exact):
            linalg.add_gram(panels := torch.zeros(linalg.panels_size(500)), rows)
            lower = linalg.from_panels(panels, 500)
            assert linalg.cholesky_(lower)
        errors.append(float((lower.double() @ lower.double().T - rows.double().T @ rows.double()).abs().max()) / 900)
    assert errors[0] < 3e-6 < errors[1] < 3e-4


@pytest.mark.parametrize("family", ["gpt2", "llama", "falcon", "mixtral", "mamba", "t5", "convnext"])
def test_a_half_precision_model_runs_quickly_as_in_float32_and_is_not_widened(family, monkeypatch):
    monkeypatch.setattr(dense, "is_faster", lambda: True)
    monkeypatch.setattr(quick, "_LARGE", 256)
    model, calls, matmul = build(family).bfloat16(), [], dense.matmul
    monkeypatch.setattr(dense, "matmul", lambda a, b: calls.append(b.dtype) or matmul(a, b))
    wide = copy.deepcopy(model).float()
    inputs = example(wide)

    def outputs_and_gradient(model):
        shift = torch.zeros((), requires_grad=True)
        with find_blocks(model)[0].register_forward_pre_hook(lambda _, args: (args[0] * (1 + shift), *args[1:])):
            logits = model(**inputs).logits
        return logits, *torch.autograd.grad(logits.flatten()[::3].sum(), shift)

    with evaluating(model, Placement(stream=True), quick=True):
        found = outputs_and_gradient(model)
    assert torch.bfloat16 in calls or family == "falcon"  # whose layers have a matmul of their own
    assert_close(found, outputs_and_gradient(wide), rtol=1e-2, atol=2e-3)
