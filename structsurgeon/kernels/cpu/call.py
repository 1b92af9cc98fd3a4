"""A kernel call that is prepared once and run often. For one token, its checks take as long as a small matmul."""

import struct
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..packing import GROUP, CoreForm, Form, Kind
from ..trellis_tables import TABLES
from . import library
from .library import PLAIN, TYPES

_RUN = struct.Struct("5q2P")  # The fields of `Call` in c/call.h that change from run to run. The prepared ones follow.
_FAILURES = {
    1: (ValueError, "The sparse core's mask disagrees with its values."),
    2: (ValueError, "A mixer's channel order holds an index out of range."),
    3: (MemoryError, "Out of memory in the CPU kernel."),
    4: (ValueError, "The core's bit widths are unknown, or disagree with its codes."),
    5: (ValueError, "The core's outlier positions do not rise within its weights."),
    6: (IndexError, "A row of the core was asked for that it does not have."),
    7: (ValueError, "The trellis core's rates are unknown, do not fill whole tiles, or disagree with its codes."),
}


def require_success(status: int) -> None:
    if status:
        error, message = _FAILURES[status]
        raise error(message)


class Call:
    """A layer's tensors, checked and packed as addresses. So it sees every change to a weight, and keeps none alive."""

    def __init__(
        self,
        inputs: int,
        in_mixer: Form | None = None,
        core: CoreForm | None = None,
        out_mixer: Form | None = None,
        bias: Tensor | None = None,
    ) -> None:
        if inputs < 1:
            raise ValueError("The kernel needs at least one input channel.")
        if core is not None and core.kind == "trellis" and out_mixer is not None:
            raise ValueError("The trellis core takes no output mixer.")
        self.inputs, self.outputs = inputs, inputs if core is None else core.rows
        # Whether the routine `decode_rows` can apply the input mixer too.
        self.looks_up = core is not None and core.kind == "trellis" and (not in_mixer or in_mixer.kind == Kind.PRODUCT)
        self._copies: list[Tensor] = []  # of tensors that the kernel cannot read as they are
        self._read: list[int] = []
        self._sources: list[int] | None = None
        self._freed: list[Any] = []
        fields = [inputs, self.outputs, 0 if core is None else 1 + [*_CORES].index(core.kind)]
        fields += (0, 0) if bias is None else self.floats(bias, self.outputs)
        fields += (*self._mixer(in_mixer, inputs), *self._mixer(out_mixer, self.outputs))
        for kind, (count, pack) in _CORES.items():
            fields += pack(self, core) if core is not None and core.kind == kind else (0,) * count
        self._fields = struct.pack(f"{len(fields)}q", *fields)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or unpickled layer has none."""
        return type(None), ()

    def bind(self, sources: Sequence[Tensor | None]) -> bool:
        """Let the call be run again for as long as these tensors lie where they do, if it reads nothing else."""
        if not self._copies and {*self._read} <= {TABLES.data_ptr(), *(addresses := _addresses(sources))}:
            # Once a storage is freed, its address may come back with another size or dtype.
            storages = (each.untyped_storage() for each in sources if each is not None and type(each) in PLAIN)
            self._watches = [weakref.ref(storage, self._freed.append) for storage in storages]
            self._sources = addresses
        return self._sources is not None

    def is_bound_to(self, sources: Sequence[Tensor | None]) -> bool:
        return not self._freed and self._sources == _addresses(sources)

    def linear(self, x: Tensor) -> Tensor:
        """`out_mixer(core(in_mixer(x))) + bias`, for an `x` of (..., inputs) on the CPU."""
        if x.dtype not in TYPES:
            return self.linear(x.float()).to(x.dtype)
        y = x.new_empty(*x.shape[:-1], self.outputs)
        return self.run("structured_linear", x.numel() // self.inputs, x.contiguous(), y)

    def run(self, routine: str, count: int, x: Tensor, y: Tensor, extra: Any = None) -> Tensor:
        """x and y are contiguous, and hold `count` tokens or rows. Returns y."""
        settings = count, torch.get_num_threads(), library.level(), library.quantizes_activations(), TYPES[y.dtype]
        head = _RUN.pack(*settings, x.data_ptr(), y.data_ptr())
        require_success(getattr(library.load(), routine)(head + self._fields, extra))
        return y

    def packed(self) -> bytes:
        """For a routine that fills in what changes from run to run."""
        return bytes(_RUN.size) + self._fields

    def address(self, tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
        if tensor.shape != shape or not tensor.is_cpu:
            raise ValueError(f"The kernel needs a {shape} CPU tensor, not {tuple(tensor.shape)} on {tensor.device}.")
        if tensor.dtype is not dtype or not tensor.is_contiguous():
            self._copies.append(tensor := tensor.to(dtype).contiguous())
        self._read.append(tensor.data_ptr())
        return self._read[-1]

    def floats(self, tensor: Tensor, *shape: int) -> tuple[int, int]:
        dtype = tensor.dtype if tensor.dtype in TYPES else torch.float32
        return self.address(tensor, dtype, *shape), TYPES[dtype]

    def _mixer(self, form: Form | None, width: int) -> tuple[int, ...]:
        if form is None:
            return (0,) * 6
        order, coefficients, kind = form
        depth = len(coefficients)
        if kind >= Kind.LOWER_SERIES:
            return kind, depth, 0, *self.floats(coefficients, depth, 4), 0
        assert order is not None
        order_at = self.address(order, torch.uint8, depth, width, 2)
        return kind, depth, order_at, *self.floats(coefficients, depth, width - 1), 0


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [each.data_ptr() if each is not None and type(each) in PLAIN else -1 for each in tensors]


def _sparse(call: Call, core: CoreForm) -> tuple[int, ...]:
    values, mask = core.tensors
    kept, narrow = values.numel(), values.dtype is torch.bfloat16
    values_at = call.address(values, torch.bfloat16 if narrow else torch.float32, kept)
    mask_at = call.address(mask, torch.uint8, call.outputs, (call.inputs + 7) // 8)
    return kept, narrow, values_at, mask_at, _unpack_from(kept / max(call.inputs * call.outputs, 1))


def _unpack_from(density: float) -> int:
    """The tokens from which a sparse core is unpacked, a panel at a time, for a dense matmul.

    The packed matmul needs a load for each multiply-add, so it wins only below some density. That is lowest on Intel.
    """
    return 128 if density > (0.5 if library.load().is_intel() else 0.7) else 2**62


def _grouped(call: Call, core: CoreForm) -> tuple[int, ...]:
    codes, bits, scales, column_scales, positions, values = core.tensors
    return (
        codes.numel(),
        positions.numel(),
        call.address(codes, torch.uint8, codes.numel()),
        call.address(bits, torch.uint8, call.outputs),
        call.address(scales, torch.uint8, call.outputs, (call.inputs + GROUP - 1) // GROUP),
        call.address(positions, torch.int32, positions.numel()),
        *call.floats(column_scales, call.inputs),
        *call.floats(values, positions.numel()),
    )


def _trellis(call: Call, core: CoreForm) -> tuple[int, ...]:
    codes, rates, scales, tail, column_scales = core.tensors
    tail_columns = tail.shape[1] if tail.ndim == 3 else 0
    if not tail_columns < call.inputs <= 2**16 or tail_columns > 8 or call.outputs > 2**20:
        raise ValueError(
            f"A trellis core cannot be {call.outputs} x {call.inputs} with {tail_columns} tail columns. It has at most "
            "1,048,576 rows, 65,536 columns and 8 tail columns, and at least one column before the tail."
        )
    return (
        codes.numel(),
        tail_columns,
        core.flags,
        call.address(codes, torch.uint8, codes.numel()),
        call.address(rates, torch.uint8, call.outputs),
        call.address(scales, torch.uint8, call.outputs),
        call.address(tail, torch.uint8, call.outputs, tail_columns, 2),
        call.address(TABLES, torch.uint8, 17, 3, 16),
        *call.floats(column_scales, call.inputs),
    )


# In the order of c/call.h: how many fields each kind of core has there, and what checks and packs them.
_CORES = {"sparse": (5, _sparse), "grouped": (10, _grouped), "trellis": (10, _trellis)}
