"""Grow transformers' `DynamicCache` in place. Its own `update` copies all the keys and values for every token.

A layer's tensors become slices of longer ones. Only the cache that got a slice may lengthen it, and only while it
still holds that very slice. So a copy, a crop or a tensor that the user has kept is never written to.
"""

import weakref
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..kernels.cpu.transformer import Transformer

_LEAST_SPARE = 64  # tokens


class _Room(NamedTuple):
    keys: Any  # Weak references to the slices.
    values: Any
    spare: int


_rooms = weakref.WeakKeyDictionary[Any, list[_Room]]()


def is_usable(cache: Any, transformer: Transformer, sequences: int, dtype: torch.dtype) -> bool:
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    if not cache.layers:
        return cache.layer_class_to_replicate is DynamicLayer
    seen, (_, _, heads, size, *_) = cache.get_seq_length(), transformer.shape
    for layer in cache.layers:
        held = seen
        if type(layer) is DynamicSlidingWindowLayer:
            if layer.record_past or layer.sliding_window < 2 or layer.cumulative_length != seen:
                return False
            held = min(seen, layer.sliding_window - 1)
        elif type(layer) is not DynamicLayer:
            return False
        if not seen:
            if layer.get_seq_length():
                return False
            continue
        for tensor in (layer.keys, layer.values):
            fits = type(tensor) is Tensor and tensor.shape == (sequences, heads, held, size) and tensor.dtype is dtype
            if not (fits and tensor.is_cpu):
                return False
    return len(cache.layers) == transformer.depth


class Growth:
    """`slices` are each block's keys and values with `length` more tokens. The cache changes only in `commit`."""

    def __init__(self, cache: Any, transformer: Transformer, hidden: Tensor) -> None:
        sequences, length, _ = hidden.shape
        self._cache, self._length, self._spares = cache, length, list[int]()
        self.slices = list[tuple[Tensor, Tensor]]()
        if not cache.layers:
            cache.layers += [DynamicLayer() for _ in range(transformer.depth)]
        seen = cache.get_seq_length()
        for layer, room in zip_longest(cache.layers, _rooms.pop(cache, ())):
            keys, values = layer.keys, layer.values
            held = keys.shape[2] if seen else 0
            if seen and room and room.keys() is keys and room.values() is values and room.spare >= length:
                spare = room.spare - length
            else:
                spare = max(_LEAST_SPARE, (held + length) // 4)
                keys, values = (transformer.empty_cache(sequences, held + length + spare, hidden.dtype) for _ in "kv")
                for each in (keys, values):  # A saved cache holds the spare room too.
                    each[:, :, held + length :].zero_()
                if seen:  # Each old tensor is freed at once, so that the memory never holds two whole caches.
                    layer.keys = keys[:, :, :held].copy_(layer.keys)
                    layer.values = values[:, :, :held].copy_(layer.values)
            shape, strides = (sequences, keys.shape[1], held + length, keys.shape[3]), keys.stride()
            self.slices.append((keys.as_strided(shape, strides), values.as_strided(shape, strides)))
            self._spares.append(spare)

    def commit(self) -> None:
        rooms = []
        for layer, (keys, values), spare in zip(self._cache.layers, self.slices, self._spares, strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            if layer.is_sliding:
                layer.cumulative_length += self._length
                keys, values = keys[:, :, 1 - layer.sliding_window :], values[:, :, 1 - layer.sliding_window :]
            layer.keys, layer.values = keys, values
            rooms.append(_Room(weakref.ref(keys), weakref.ref(values), spare))
        _rooms[self._cache] = rooms
