"""The Triton trellis encoder, on a GPU where there is one and in Triton's interpreter otherwise."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from structsurgeon.formats.matmul import decode_rows
from structsurgeon.formats.trellis import Trellis
from structsurgeon.kernels import gpu, viterbi
from structsurgeon.kernels.cpu import viterbi as on_cpu
from structsurgeon.kernels.trellis_code import LEVELS, TILE
from structsurgeon.kernels.trellis_tables import CODES
from structsurgeon.solvers.budget import Budget
from structsurgeon.solvers.feedback import quantize
from structsurgeon.solvers.problem import Problem

from ..solvers.test_feedback import random_problem

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
kernel = pytest.importorskip("structsurgeon.kernels.triton.viterbi")


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(gpu, "DEVICE", DEVICE)
    monkeypatch.setattr(viterbi, "_checked", viterbi._checked.__wrapped__)


@pytest.mark.parametrize("rate", [2, 7, 16])
def test_it_finds_codes_as_good_as_the_cpus(rate):
    columns = 300 if DEVICE == "cuda" else 3
    targets = torch.randn(1, columns, TILE) / CODES[rate].unit
    costs, feedback = (0.5 + torch.rand(1, TILE), 0.5 + torch.rand(columns)), torch.rand(columns, columns) / columns
    given = torch.tensor([rate]), LEVELS, *costs, feedback, torch.tensor([1.1])
    (windows, errors), (wanted, theirs) = kernel.encode(targets.to(DEVICE), *given), on_cpu.encode(targets, *given)
    assert_close(errors.cpu(), targets - LEVELS[rate][windows.cpu().long()])
    assert errors.square().sum() <= 1.03 * theirs.square().sum()
    assert DEVICE == "cuda" or torch.equal(windows, wanted)


def test_a_layer_is_quantized_on_the_device_as_on_the_cpu(unchecked, monkeypatch):
    problem = random_problem(*((512, 256) if DEVICE == "cuda" else (16, 34)))
    budget, encode, calls = Budget(problem.weight.numel() * 9 // 16, "bytes"), kernel.encode, []
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "DEVICE", None)
        expected = problem.error(decode_rows(quantize(problem, Trellis, budget)))
    monkeypatch.setattr(kernel, "encode", lambda *given: calls.append(given) or encode(*given))
    found = quantize(Problem(*(each.to(DEVICE) for each in problem[:3])), Trellis, budget)
    assert len(calls) > 1 and problem.error(decode_rows(found).cpu()) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("fault", [lambda targets, *_: (None, targets), lambda *_: 1 / 0])
def test_a_kernel_that_fails_its_check_gives_way_to_the_cpu(unchecked, monkeypatch, caplog, fault):
    monkeypatch.setattr(kernel, "encode", fault)
    assert viterbi.encoder_for(torch.device(DEVICE)) == (on_cpu.encode, torch.device("cpu"))
    assert "The CPU's takes its place" in caplog.text


_COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from structsurgeon.kernels.triton import viterbi
types = {"tiles": "*i64", "windows": "*i16", "branches": "*u8", "columns": "i32"}
constants = viterbi.constants(7)
names = viterbi._encode.arg_names
signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in names}
source = triton.compiler.ASTSource(viterbi._encode, signature, constants)
print(len(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8}).asm["cubin"]))
"""


def test_it_compiles_for_an_h100(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert int(subprocess.check_output([sys.executable, "-c", _COMPILE], env=environment)) > 0
