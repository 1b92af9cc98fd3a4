"""One model's fused step: what it computes, and the check that the model computes the same."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_outputs
from transformers.cache_utils import DynamicCache

from ..kernels.cpu import TYPES
from .blocks import read_transformer
from .cache import Growth, is_usable
from .families import Family, Inputs
from .snapshot import Snapshot

logger = logging.getLogger(__name__)

_TOLERANCE = 0.1  # of the hidden states' norm. Rounding to bfloat16, and the activations to 8 bits, gives about 0.03.


class Step:
    """It serves while its `snapshot` holds. `refusal` says why the model has to take the plain path, if it does."""

    def __init__(self, model: Any, family: Family, plain: Callable[..., Any]) -> None:
        self._family, self.refusal, self.has_served = family, None, False
        fused = [model.get_submodule(name) for name in (family.blocks, family.final_norm) if name]
        self.snapshot = Snapshot(model, fused)
        try:
            self._transformer, self._dtype = read_transformer(model, family), model.dtype
        except ValueError as error:
            self.refusal = str(error)
            return
        self._use_cache = not family.is_encoder and model.config.use_cache
        try:
            difference = self._difference(model, plain)
        except Exception as error:  # Such as a model with no embeddings, that is only ever given hidden states.
            self.refusal = f"the two paths could not be compared: {error}"
            return
        if not difference <= _TOLERANCE:
            self.refusal = "the two paths gave different results"
            logger.warning("The fused step does not compute what this model does, so the slower plain path runs.")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or unpickled model has none."""
        return type(None), ()

    def run(self, model: Any, inputs: Inputs, use_cache: bool | None) -> Any:
        """What the model's `forward` returns, or None if these inputs need the plain path."""
        family, cache = self._family, inputs.cache
        use_cache = self._use_cache if use_cache is None or family.is_encoder else use_cache
        if (shape := _shape_of(inputs, self._dtype, self._transformer.shape.width)) is None:
            return None
        if cache is None:
            cache = DynamicCache(config=model.config) if use_cache else None
        elif not use_cache:
            return None
        if cache is not None and not is_usable(cache, self._transformer, shape[0], self._dtype):
            return None
        seen, mask = 0 if cache is None else cache.get_seq_length(), inputs.attention_mask
        if mask is None and cache is None and inputs.position_ids is not None:  # They may mark packed sequences.
            return None
        if mask is not None and not (_is_plain(mask) and mask.shape == (shape[0], seen + shape[1])):
            return None
        hidden, ropes = family.embed(model, inputs, seen)
        if hidden.dtype is not self._dtype or not hidden.is_cpu:
            return None
        growth = None if cache is None else Growth(cache, self._transformer, hidden)
        hidden = self._transformer.run(hidden, mask, ropes, growth.slices if growth else (), seen)
        if growth:
            growth.commit()
        pooled = {"pooler_output": model.pooler(hidden)} if family.is_encoder and model.pooler is not None else {}
        return getattr(modeling_outputs, family.output)(last_hidden_state=hidden, cache=cache, **pooled)

    def _difference(self, model: Any, plain: Callable[..., Any]) -> float:
        """On a few tokens, relative to the plain path's result.

        The first does not count. Its massive activations cancel in the last block, which bfloat16 leaves to noise.
        """
        ids = torch.linspace(0.1, 0.4, 5, device="cpu").mul(model.config.vocab_size).long()[None]
        found = self.run(model, Inputs(ids, attention_mask=torch.ones_like(ids)), False)
        if found is None:
            return torch.inf
        expected = plain(model, ids, attention_mask=torch.ones_like(ids), use_cache=False)[0][:, 1:].float()
        return float((found[0][:, 1:] - expected).norm() / expected.norm())


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu


def _shape_of(inputs: Inputs, dtype: torch.dtype, width: int) -> torch.Size | None:
    """The sequences and their length. Odd inputs are left to the model, which has the errors for them."""
    ids, embeddings, positions, types = inputs.input_ids, inputs.inputs_embeds, *inputs[3:5]
    given: Any = ids if embeddings is None else embeddings
    if (ids is None) == (embeddings is None) or not _is_plain(given) or not given.numel() or dtype not in TYPES:
        return None
    if given.ndim < 2 or given.shape[2:] != (() if embeddings is None else (width,)):
        return None
    shape = given.shape[:2]
    fits = (each is None or (_is_plain(each) and each.shape in (shape, (1, shape[1]))) for each in (positions, types))
    return shape if all(fits) else None
