"""On a GPU where there is one, and in Triton's interpreter otherwise."""

import copy
import os

import pytest
import torch
from torch.testing import assert_close

from structsurgeon import StructuredLinear
from structsurgeon.cores import Sparse, TwoFour
from structsurgeon.kernels import cpu, gpu
from structsurgeon.kernels.packing import pack_mask, pack_order
from structsurgeon.mixers import MIXERS

from .tiny import shake

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.setenv("STRUCTSURGEON_GPU_KERNELS", "1")
    monkeypatch.setattr(gpu, "DEVICE", DEVICE)
    monkeypatch.setattr(cpu, "_is_built", lambda: False)
    assert DEVICE == "cuda" or os.environ["TRITON_INTERPRET"] == "1"


def random_core(kind, rows, columns):
    core = kind.sized(columns, rows, rows * columns // 3)
    core.mask = pack_mask(core.select(torch.rand(rows, columns)))
    return shake(core)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 3e-2)])
@pytest.mark.parametrize("mixer", MIXERS)
@torch.no_grad()
def test_a_layer_equals_its_matrix(mixer, dtype, tolerance, monkeypatch):
    sides = [shake(MIXERS[mixer].factors(width, 2)) for width in (75, 70)]
    for side in sides:
        if hasattr(side, "order"):
            side.order = pack_order(torch.stack([torch.randperm(side.width) for _ in range(2)]))
    layer = StructuredLinear(random_core(Sparse, 70, 75), *sides, torch.randn(70)).to(dtype)
    exact = copy.deepcopy(layer).double()
    weight = exact.to_dense()
    monkeypatch.delattr(Sparse, "to_dense")
    for shape in ((0,), (1,), (2, 9)):
        x = torch.randn(*shape, 75).to(dtype)
        found = layer.to(DEVICE)(x.to(DEVICE)).cpu().double()
        assert_close(found, x.double() @ weight.T + exact.bias, atol=tolerance, rtol=tolerance)


@torch.no_grad()
def test_two_four_is_compressed_once_and_again_after_training(monkeypatch):
    compress, calls = torch.sparse.to_sparse_semi_structured if DEVICE == "cuda" else torch.clone, []
    monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", lambda dense: calls.append(1) or compress(dense))
    core, x = random_core(TwoFour, 64, 128).to(DEVICE).half(), torch.randn(2, 4, 128, device=DEVICE).half()
    for changes in (1, 2):
        for _ in range(2):
            assert_close(core(x), x @ core.to_dense().T, atol=1e-2, rtol=1e-2)
        assert len(calls) == changes
        shake(core)


def test_the_kernels_are_off_by_default_and_in_training(monkeypatch):
    x = torch.zeros(1, device=DEVICE)
    assert gpu.supports(x) and not gpu.supports(x.clone().requires_grad_())
    monkeypatch.delenv("STRUCTSURGEON_GPU_KERNELS")
    assert not gpu.supports(x)
