"""Mixers that are added to a model and replace nothing.

An insertion becomes the child `inserted` of its host and runs from the host's hooks, so every weight that the
model had keeps its name.
"""

import inspect
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.cache_utils import Cache, DynamicLayer

from ..errors import UserError
from ..mixers.base import AnyMixer, SequenceMixer
from ..models.walk import enclosing_block

CHILD = "inserted"


class Insertion(nn.Module):
    """x + gate * mixer(x) on the host's input. The gates, one per channel, start at zero: an exact no-op."""

    def __init__(self, mixer: AnyMixer) -> None:
        super().__init__()
        self.mixer = mixer
        self.gate = nn.Parameter(torch.zeros(mixer.width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gate.to(x.dtype) * self.mixer(x)

    def hook(self, model: nn.Module, host: str) -> list[RemovableHandle]:
        return [model.get_submodule(host).register_forward_pre_hook(self._on_input, with_kwargs=True)]

    def _on_input(self, host: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if args:
            return (self(args[0]), *args[1:]), kwargs
        first = next(iter(inspect.signature(host.forward).parameters))
        return args, {**kwargs, first: self(kwargs[first])}


class _History(DynamicLayer):
    """An insertion's earlier tokens as one more layer of the cache, which beam search reorders with the rest.

    The keys are what the mixer remembers of each token, and the values mark the tokens that are not padding.
    """

    def __init__(self, host: str) -> None:
        super().__init__()
        self.host = host


class _Pending(threading.local):
    """What each block's attention was called with, from then until the block's insertion has run."""

    def __init__(self) -> None:
        self.calls: dict[int, tuple[torch.Size, Any, Cache | None]] = {}


_pending = _Pending()


class SequenceInsertion(Insertion):
    """The same along the sequence, on the host's output. It takes the padding and the cache from the attention."""

    mixer: SequenceMixer

    def hook(self, model: nn.Module, host: str) -> list[RemovableHandle]:
        block = enclosing_block(model, host) or ""
        self._host, self._blocks = host, len(list(model.get_submodule(block.rpartition(".")[0]).children()))
        attention = find_attention(model.get_submodule(block))
        if attention is None:
            raise UserError(f"{block} has no attention, which a sequence mixer needs to tell padding from text.")
        self._arguments = list(inspect.signature(attention.forward).parameters)
        return [
            attention.register_forward_pre_hook(self._on_attention, with_kwargs=True),
            model.get_submodule(host).register_forward_hook(self._on_output),
        ]

    def _on_attention(self, attention: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        given = dict(zip(self._arguments, args, strict=False)) | kwargs
        cache = next((value for value in given.values() if isinstance(value, Cache)), None)
        _pending.calls[id(self)] = given[self._arguments[0]].shape[:-1], given.get("attention_mask"), cache

    def _on_output(self, host: nn.Module, args: tuple, output: Tensor) -> Tensor:
        shape, mask, cache = _pending.calls.pop(id(self), (None, None, None))
        if shape is None or shape.numel() != output.shape[:-1].numel():
            raise UserError(f"{self._host} does not see the sequence that its block's attention sees.")
        x = output.reshape(shape[0], -1, output.shape[-1])
        history = None if cache is None else self._history(getattr(cache, "self_attention_cache", cache))
        return self(x, _real_tokens(mask, x), history).view(output.shape)

    def forward(self, x: Tensor, real: Tensor | None = None, history: DynamicLayer | None = None) -> Tensor:
        """x: (batch, length, features). real: (batch, length), False at padding."""
        real = _real_tokens(None, x) if real is None else real
        positions = real.cumsum(1) - 1
        if history is not None and history.get_seq_length():
            positions = positions + history.values.count_nonzero((1, 2, 3))[:, None]
        remembered = self.mixer.remember(x, positions).masked_fill(~real[..., None], 0)
        if history is not None:
            remembered = history.update(remembered[:, None], real[:, None, :, None].to(x.dtype))[0][:, 0]
        return x + self.gate.to(x.dtype) * self.mixer.respond(remembered, x.shape[1])

    def _history(self, cache: Cache) -> DynamicLayer:
        if cache.is_compileable or cache.offloading:
            raise UserError("A model with sequence mixers needs the default cache, not a static or offloaded one.")
        for layer in cache.layers:
            if isinstance(layer, _History) and layer.host == self._host:
                return layer
        while cache.layer_class_to_replicate and len(cache.layers) < self._blocks:  # The blocks' own places.
            cache.layers.append(cache.layer_class_to_replicate())
        cache.layers.append(_History(self._host))
        return cache.layers[-1]


def insertion_of(mixer: AnyMixer) -> Insertion:
    return SequenceInsertion(mixer) if isinstance(mixer, SequenceMixer) else Insertion(mixer)


def find_attention(block: nn.Module) -> nn.Module | None:
    """The block's first part that takes an attention mask."""
    parts = (part for part in block.modules() if part is not block)
    return next((part for part in parts if "attention_mask" in inspect.signature(part.forward).parameters), None)


def insert(model: nn.Module, insertions: Mapping[str, Insertion]) -> ExitStack:
    """Attach each insertion to the host of that name. Closing the result takes them out again."""
    with ExitStack() as undo:
        for name, insertion in insertions.items():
            host = model.get_submodule(name)
            for handle in insertion.hook(model, name):
                undo.callback(handle.remove)
            host.add_module(CHILD, insertion.train(host.training))
            undo.callback(delattr, host, CHILD)
        return undo.pop_all()


@contextmanager
def inserted(model: nn.Module, insertions: Mapping[str, Insertion]) -> Iterator[nn.Module]:
    with insert(model, insertions):
        yield model


def _real_tokens(mask: Any, x: Tensor) -> Tensor:
    """(batch, length): of the newest tokens, those that some query may attend to."""
    if mask is None:
        return torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
    if not isinstance(mask, Tensor):
        raise UserError("A model with sequence mixers needs eager, sdpa or flash attention.")
    mask = mask[..., -x.shape[1] :]
    allowed = mask > -1e3 if mask.is_floating_point() and mask.ndim > 2 else mask != 0
    if mask.dtype == torch.bool and mask.ndim > 2:
        # A token that is seen at all sees itself. If that fails, True means hidden, as it does in MPT.
        itself = allowed.expand(*mask.shape[:-2], x.shape[1], -1).diagonal(dim1=-2, dim2=-1)
        allowed = allowed ^ (~itself.any() | (allowed.any(-2) & ~itself).any())
    return allowed.reshape(len(mask), -1, x.shape[1]).any(1).expand(x.shape[:2])
