"""The compiled library: whether it can serve, and with which instructions and activations."""

import ctypes
import functools
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ...errors import require_choice
from ...integrations.pytorch import is_traced

logger = logging.getLogger(__name__)

INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512-vnni", "neon")
ACTIVATIONS = ("int8", "float")
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
PLAIN = (Tensor, torch.nn.Parameter)  # A subclass, such as a fake or a sharded tensor, may have no address.
_chosen_activations: ContextVar[str | None] = ContextVar("activations", default=None)


@functools.cache
def load() -> Any:
    spec = importlib.util.find_spec(f"{__package__}._library")
    try:
        if spec is not None:
            return ctypes.CDLL(spec.origin)
        cause = "were not built"
    except OSError as error:
        cause = f"cannot be loaded: {error}"
    logger.warning(
        "structsurgeon's kernels %s. So converted models run on plain torch, which is several times slower. %s",
        cause,
        remedy(),
    )
    return None


def remedy() -> str:
    """For missing kernels."""
    if sys.platform == "win32":
        return "The kernels cannot be built on Windows: install structsurgeon in WSL, with gcc or clang."
    return "Install gcc or clang, then install structsurgeon again; `pip install -v` shows the compiler's errors."


@functools.cache
def level() -> int:
    cap = os.environ.get("STRUCTSURGEON_CPU", INSTRUCTION_SETS[-1])
    require_choice("STRUCTSURGEON_CPU", cap, INSTRUCTION_SETS)
    return max(filter(load().supports, range(INSTRUCTION_SETS.index(cap) + 1)))


def instruction_set() -> str | None:
    """The best that this processor has and STRUCTSURGEON_CPU allows, or None where nothing was compiled."""
    return INSTRUCTION_SETS[level()] if _is_built() else None


@torch.compiler.assume_constant_result
def _is_built() -> bool:
    return load() is not None


@functools.cache
def _default_activations() -> str:
    kind = os.environ.get("STRUCTSURGEON_ACTIVATIONS", ACTIVATIONS[0])
    require_choice("STRUCTSURGEON_ACTIVATIONS", kind, ACTIVATIONS)
    return kind


@contextmanager
def activations(kind: str) -> Iterator[None]:
    """Within this, and in this thread, quantized cores take their inputs as "int8" or keep them in "float"."""
    require_choice("activations", kind, ACTIVATIONS)
    before = _chosen_activations.set(kind)
    try:
        yield
    finally:
        _chosen_activations.reset(before)


def quantizes_activations() -> bool:
    return (_chosen_activations.get() or _default_activations()) == "int8"


def supports(*tensors: Tensor | None, gradients: bool = False) -> bool:
    """Whether a routine can stand in for the reference here: plain CPU tensors, in at most float32.

    `gradients` says that the routine has a backward pass. Those routines are not traced by torch.compile.
    """
    compiling = torch.compiler.is_compiling()
    if is_traced() or (compiling and gradients):
        return False
    barred = not gradients and torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            not (compiling or type(tensor) in PLAIN)
            or not tensor.is_cpu
            or tensor.dtype not in TYPES
            or (barred and tensor.requires_grad)
        ):
            return False
    return _is_built()
