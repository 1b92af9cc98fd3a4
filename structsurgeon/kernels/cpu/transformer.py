"""All of a transformer's blocks as one call of c/transformer.c, which c/transformer.h describes."""

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import library
from .call import Call, require_success
from .library import TYPES

ACTIVATIONS = ("silu", "gelu_tanh", "gelu", "relu")
LANES = 16  # must divide every width
_LONG_WORK = 2**35  # A few seconds. Longer work takes a call for each block, so that Ctrl-C can stop it.
_STEP, _NORM = struct.Struct("8q7P"), struct.Struct("5q2d")


class Norm(NamedTuple):
    """RMSNorm, or LayerNorm if it is `centred`."""

    weight: Tensor
    bias: Tensor | None
    centred: bool
    offset: float  # is added to the weight
    epsilon: float


class Block(NamedTuple):
    projections: Sequence[Call | None]  # query, key, value, output, gate, up, down. The first may give all three.
    norms: Sequence[Norm | None]  # before attention, of queries, of keys, after attention, before and after the MLP
    activation: str
    window: int | None
    rope: int | None  # which of the step's two kinds
    scale: float


class Shape(NamedTuple):
    width: int
    heads: int
    key_heads: int
    head_size: int
    causal: bool
    post_norm: bool  # Whether the norm after a branch takes the residual sum, and not the branch alone.


class Transformer:
    """It holds addresses, so it sees every change to a weight. The caller keeps the tensors alive."""

    def __init__(self, shape: Shape, blocks: Sequence[Block], final_norm: Norm | None) -> None:
        self.shape, self.depth = shape, len(blocks)
        self._ropes = 1 + max((each.rope for each in blocks if each.rope is not None), default=-1)
        packed = (_block(each, shape) for each in blocks)
        self._fields = struct.pack("7q", len(blocks), *shape) + _norm(final_norm, shape.width) + b"".join(packed)

    def run(
        self,
        hidden: Tensor,
        mask: Tensor | None = None,
        ropes: Sequence[Tensor] = (),
        caches: Sequence[tuple[Tensor, Tensor]] = (),
        seen: int = 0,
    ) -> Tensor:
        """From (sequences, length, width) embeddings, after `seen` earlier tokens, to the last hidden states.

        mask: (sequences, seen + length), false for padding. ropes: the cosines and then the sines of each kind.
        caches: each block's keys and values, laid out as `empty_cache` does. Their last `length` tokens are written.
        """
        sequences, length, _ = hidden.shape
        result = hidden.new_empty(sequences, length, self.shape.width, dtype=torch.float32).copy_(hidden)
        mask = None if mask is None else mask.bool().expand(sequences, seen + length).contiguous()
        ropes = [each.float().expand(sequences, length, self.shape.head_size).contiguous() for each in ropes]
        if len(ropes) != 2 * self._ropes or len(caches) not in (0, self.depth) or (seen and not caches):
            raise ValueError("The step's RoPE tables or caches are not those of this model.")
        fields = list[int]()
        for keys, values in caches:
            room = keys.stride(1) // self.shape.head_size
            fields += keys.data_ptr(), values.data_ptr(), TYPES[keys.dtype], room, keys.shape[2] - length
        table = (ctypes.c_int64 * len(fields))(*fields)
        settings = sequences, length, seen, torch.get_num_threads(), library.level(), library.quantizes_activations()
        addresses = result.data_ptr(), 0 if mask is None else mask.data_ptr(), ctypes.addressof(table) if caches else 0
        tables = *map(Tensor.data_ptr, ropes), *[0] * (4 - len(ropes))
        at_once = self.depth if result.numel() * self.shape.width * self.depth < _LONG_WORK else 1
        for first in range(0, self.depth, at_once):
            step = _STEP.pack(*settings, first, first + at_once, *addresses, *tables)
            require_success(library.load().run_transformer(step, self._fields))
        return result.to(hidden.dtype)

    def empty_cache(self, sequences: int, room: int, dtype: torch.dtype) -> Tensor:
        """For a block's keys or values. `run` takes a slice of its tokens."""
        return torch.empty(sequences, self.shape.key_heads, room, self.shape.head_size, dtype=dtype, device="cpu")


def _norm(norm: Norm | None, width: int) -> bytes:
    if norm is None:
        return bytes(_NORM.size)
    fields = list[int]()
    for tensor in norm[:2]:
        if tensor is not None and not (
            tensor.shape == (width,) and tensor.is_contiguous() and library.supports(tensor)
        ):
            raise ValueError(f"a norm's weights are not {width} floats in the CPU's memory")
        fields += (0, 0) if tensor is None else (tensor.data_ptr(), TYPES[tensor.dtype])
    return _NORM.pack(*fields, *norm[2:])


def _block(block: Block, shape: Shape) -> bytes:
    width, heads, key_heads, size = shape[:4]
    found = [None if each is None else (each.inputs, each.outputs) for each in block.projections]
    wide, narrow, inner = heads * size, key_heads * size, (found[6] or (0,))[0]
    attention = [(width, wide), *[(width, narrow)] * 2] if found[1] else [(width, wide + 2 * narrow), None, None]
    if found != [*attention, (wide, width), found[4] and (width, inner), (width, inner), (inner, width)]:
        raise ValueError("a block's projections do not have the sizes in the config")
    if width % LANES or size % LANES or inner % LANES or heads % key_heads:
        raise ValueError(f"its widths and its head size are not multiples of {LANES}")
    calls = [None if each is None else each.packed() for each in block.projections]
    absent = bytes(len(calls[0] or b""))
    norms = map(_norm, block.norms, (width, size, size, width, width, width))
    window, rope = min(block.window or 0, 2**31 - 1), -1 if block.rope is None else block.rope
    settings = struct.pack("3qd", ACTIVATIONS.index(block.activation), window, rope, block.scale)
    return b"".join([*(each or absent for each in calls), *norms, settings])
