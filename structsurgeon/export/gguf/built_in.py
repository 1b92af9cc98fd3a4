"""The layout of a built-in architecture, from names and shapes alone."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import gguf
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...models.experts import Expert
from ...models.slots import Slot
from ...models.walk import find_slots
from .families import FAMILIES, Family
from .layout import ALWAYS_FLOAT32, Entry, Layout, Part, bias_entry, constant_entry, matrix_entry, refused_model, typed
from .vocabulary import vocabulary_keys

_POOLINGS = {"mean": gguf.PoolingType.MEAN, "cls": gguf.PoolingType.CLS, "lasttoken": gguf.PoolingType.LAST}


def built_in_layout(model: PreTrainedModel, tokenizer: Any, encoder: Any, name: str) -> Layout:
    """`encoder` is the `SentenceTransformer` around the model, if it has one."""
    kind = type(model).__name__
    if (family := FAMILIES.get(kind)) is None or not type(model).__module__.startswith("transformers."):
        raise refused_model(f"{kind} is not built in" if family is None else "it runs code of its own")
    keys = family.keys(model.config)
    if encoder is not None or not model.can_generate():
        keys["pooling_type"] = int(_pooling(encoder))
    tables = {key: keys.pop(key) for key in [*keys] if isinstance(keys[key], Tensor)}
    entries = [constant_entry(key, table.float()) for key, table in tables.items()]
    metadata = {f"{family.architecture}.{key}": value for key, value in keys.items()}
    metadata |= vocabulary_keys(tokenizer, model, name)
    return Layout(family.architecture, typed(metadata), [*entries, *_entries(model, family)], is_known=True)


def _pooling(encoder: Any) -> gguf.PoolingType:
    """llama.cpp's programs normalize an embedding themselves."""
    if encoder is None:
        return gguf.PoolingType.MEAN
    pooling, *others = [module for module in [*encoder][1:] if type(module).__name__ != "Normalize"] or [None]
    if others or not getattr(pooling, "include_prompt", False) or pooling.pooling_mode not in _POOLINGS:
        raise refused_model("its sentence-transformers modules do more than one pooling by the mean or by a token")
    return _POOLINGS[pooling.pooling_mode]


def _entries(model: PreTrainedModel, family: Family) -> Iterator[Entry]:
    (architecture,) = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    names, slots = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers), defaultdict(list)
    for slot in find_slots(model, embeddings=True):
        slots[slot.parameter].append(slot)
    for key, parameter in model.named_parameters():
        owner, _, last = key.rpartition(".")
        if owner == "pooler.dense":  # No embedding comes from it.
            continue
        if slots[key] and isinstance(slots[key][0], Expert):
            yield from _experts(slots[key], parameter.dtype)
            continue
        if (name := names.get_name(key, try_suffixes=(".weight", ".bias"))) is None:
            raise refused_model(f"llama.cpp has no place for its {key}")
        if name.endswith(ALWAYS_FLOAT32) or not slots[f"{owner}.weight"]:
            floats = functools.partial(_parameter, key, family.norms_from_zero and name.endswith("norm.weight"))
            yield Entry(name, (*parameter.shape,), torch.float32, floats)
            continue
        (slot,) = slots[f"{owner}.weight"]
        part = Part(slot)
        if family.interleaved and name.split(".")[-2] in ("attn_q", "attn_k"):
            halves = torch.arange(len(slot.weight)).view(
                -1, 2, model.get_submodule(owner.rpartition(".")[0]).head_dim // 2
            )
            part = Part(slot, halves.transpose(1, 2).flatten())
        if last == "bias":
            yield bias_entry(name, parameter.shape, [part])
        else:
            yield matrix_entry(name, slot.weight.shape, parameter.dtype, [part])


def _parameter(key: str, plus_one: bool, model: nn.Module) -> Tensor:
    return model.get_parameter(key).float() + plus_one


def _experts(slots: Sequence[Slot], dtype: torch.dtype) -> Iterator[Entry]:
    """llama.cpp stacks the experts too, but keeps their gates apart from their up projections."""
    block, (rows, columns) = str(slots[0].block).rpartition(".")[2], slots[0].weight.shape
    kinds = slots[0].name.rpartition(".")[2].split("_")
    height = rows // len(kinds)
    for at, kind in enumerate(kinds):
        parts = [Part(slot, slice(at * height, (at + 1) * height)) for slot in slots]
        yield matrix_entry(f"blk.{block}.ffn_{kind}_exps.weight", (len(slots), height, columns), dtype, parts)
