"""Whether the GPU kernels stand in for plain torch, and the 2:4 core's way to sparse tensor cores.

No GPU has run them yet, so they are off unless STRUCTSURGEON_GPU_KERNELS=1.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .packing import Form, Kind

DEVICE = "cuda"
_WIDEST = 2**14  # A program holds one whole token.
_compressed: Any = WeakIdKeyDictionary()


def supports(*tensors: Tensor | None) -> bool:
    """For inference on a GPU, outside torch.compile, in at most float32."""
    if torch.compiler.is_compiling() or os.environ.get("STRUCTSURGEON_GPU_KERNELS") != "1":
        return False
    return all(
        tensor.device.type == DEVICE
        and tensor.dtype != torch.float64
        and not (tensor.requires_grad and torch.is_grad_enabled())
        for tensor in tensors
        if tensor is not None
    )


def supports_mixer(form: Form) -> bool:
    return form.kind <= Kind.SOLVE and form.coefficients.shape[1] < _WIDEST


def apply_paths(x: Tensor, form: Form) -> Tensor:
    from . import triton_kernels  # Triton comes with torch's CUDA builds only.

    return triton_kernels.apply_paths(x, form)


def sparse_product(x: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    from . import triton_kernels

    return triton_kernels.sparse_product(x, values, mask)


def fits_tensor_cores(x: Tensor, values: Tensor, rows: int) -> bool:
    return x.dtype == values.dtype != torch.float32 and rows % 64 == x.shape[-1] % 64 == 0


def two_four_product(x: Tensor, values: Tensor, to_dense: Callable[[], Tensor]) -> Tensor:
    """torch's semi-structured product. Its compressed copy of the core is made again whenever `values` change."""
    stamp = values.data_ptr(), values.dtype, 0 if values.is_inference() else values._version
    if _compressed.get(values, (None,))[0] != stamp:
        _compressed[values] = stamp, torch.sparse.to_sparse_semi_structured(to_dense().detach())
    weight = _compressed[values][1]
    return torch.nn.functional.linear(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], weight.shape[0])
