"""A model's inputs and outputs, under the names that Optimum and sentence-transformers expect."""

import inspect
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer, PreTrainedModel
from transformers.cache_utils import DummyLayer, DynamicSlidingWindowLayer

from ...data.built_in import image_size
from ...data.tasks import is_causal
from ...errors import UserError

PAST, PRESENT = "past_key_values", "present"
_TEXT = "A model is small only if it is small where it runs. The file holds the same weights, in the same few bits. "


class Flat(nn.Module):
    """A model that takes and gives plain tensors. A decoder's cache is a list with each layer's `key` and `value`."""

    def __init__(self, model: PreTrainedModel, last_logits: bool = False) -> None:
        super().__init__()
        self.model, self._mask = model, list[Tensor]()
        if last_logits:
            model.get_output_embeddings().register_forward_pre_hook(self._last_tokens)

    def _last_tokens(self, _: nn.Module, given: tuple[Tensor]) -> Tensor:
        """Of each text, the last that is no padding. transformers.js pads on the left, and genai on the right."""
        (hidden,), (mask,) = given, self._mask
        places = torch.arange(hidden.shape[1])
        last = (mask.flip(1)[:, : hidden.shape[1]].flip(1) * places).amax(1)
        return hidden.gather(1, last[:, None, None].expand(-1, 1, hidden.shape[2]))

    def forward(self, **inputs: Any) -> dict[str, Any]:
        arguments = inspect.signature(self.model.forward).parameters
        if not is_causal(self.model):
            outputs = self.model(**inputs, **({"use_cache": False} if "use_cache" in arguments else {}))
            return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
        self._mask[:] = [inputs["attention_mask"]]
        cache = DynamicCache()  # With no config it keeps every token, and the mask alone makes a window slide.
        for at, layer in enumerate(inputs.pop(PAST, ())):
            cache.update(layer["key"], layer["value"], at)
        logits = self.model(**inputs, **{_cache_argument(self.model): cache}, use_cache=True).logits
        return {"logits": logits, PRESENT: [{"key": layer.keys, "value": layer.values} for layer in cache.layers]}


def require_exportable(model: PreTrainedModel, record: dict[str, Any], last_logits: bool) -> None:
    """`model` may be the skeleton of the checkpoint that `record` describes."""
    name, arguments = type(model).__name__, inspect.signature(model.forward).parameters
    reason = None
    if getattr(model.config, "is_encoder_decoder", False) and "decoder_input_ids" in arguments:
        reason = "is an encoder-decoder"
    elif model.main_input_name not in ("input_ids", "pixel_values"):
        reason = f"reads {model.main_input_name}"
    elif model.can_generate() and "pixel_values" in arguments:
        reason = "writes about images"
    elif is_causal(model) and not (_cache_argument(model) in arguments and _keeps_keys_and_values(model)):
        reason = "keeps another state than keys and values"
    elif is_causal(model) and _has_gap_in_cache(model):
        reason = "has a layer that shares its keys and values, or has none, before one that keeps its own"
    elif record["recipe"].get("insert") == "sequence":
        reason = "has mixers along the sequence"
    if reason:
        kinds = "encoders, classifiers, image models and decoders with a key-value cache"
        raise UserError(f"--format onnx is for {kinds}, and this {name} {reason}.")
    if last_logits and not is_causal(model):
        raise UserError(f"--last-logits is for a model that generates text, and this {name} does not.")


def _cache_argument(model: PreTrainedModel) -> str:
    """A model with code of its own may have the older name."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else PAST


def _cache_layers(model: PreTrainedModel) -> list[type]:
    """A `DummyLayer` stands for a layer that stores nothing, as one does that reads an earlier layer's keys."""
    return [*map(type, DynamicCache(config=model.config).layers)]


def _keeps_keys_and_values(model: PreTrainedModel) -> bool:
    return {*_cache_layers(model)} <= {DynamicLayer, DynamicSlidingWindowLayer, DummyLayer}


def _has_gap_in_cache(model: PreTrainedModel) -> bool:
    return any(first is DummyLayer and second is not DummyLayer for first, second in pairwise(_cache_layers(model)))


def example(model: PreTrainedModel, processor: Any, batch: int, length: int) -> dict[str, Tensor]:
    """What the graph takes, but for the cache. A quarter of the second text is padding: a decoder's on the left."""
    arguments, inputs = inspect.signature(model.forward).parameters, {}
    if model.main_input_name == "input_ids":
        ids = _ids(model, getattr(processor, "tokenizer", processor), batch * length).view(batch, length)
        mask = torch.ones_like(ids)
        mask[1:2, slice(length // 4) if is_causal(model) else slice(length - length // 4, None)] = 0
        inputs = {"input_ids": ids, "attention_mask": mask}
        if is_causal(model) and "position_ids" in arguments:
            inputs["position_ids"] = positions(mask)
        if "token_type_ids" in arguments and _has_token_types(model, processor):
            inputs["token_type_ids"] = torch.zeros_like(ids)
    if "pixel_values" in arguments:
        inputs["pixel_values"] = _pixels(model, getattr(processor, "image_processor", processor), batch)
    return inputs


def positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp_min(0)


def _has_token_types(model: PreTrainedModel, processor: Any) -> bool:
    """The graph takes what the tokenizer gives."""
    names = getattr(getattr(processor, "tokenizer", processor), "model_input_names", None)
    return "token_type_ids" in names if names else getattr(model.config, "type_vocab_size", 0) > 1


def _ids(model: PreTrainedModel, tokenizer: Any, count: int) -> Tensor:
    if tokenizer is None:
        return torch.randint(model.config.get_text_config().vocab_size, (count,), generator=torch.Generator())
    ids = torch.tensor(tokenizer(_TEXT)["input_ids"])
    return ids[torch.arange(count) % len(ids)]


def _pixels(model: PreTrainedModel, processor: Any, batch: int) -> Tensor:
    """Smooth blots of colour."""
    random, config = np.random.default_rng(0), getattr(model.config, "vision_config", model.config)
    if processor is None:
        size = image_size(model)
        return torch.from_numpy(random.standard_normal((batch, getattr(config, "num_channels", 3), *size), np.float32))
    images = [
        Image.fromarray(each).resize((224, 224)) for each in random.integers(256, size=(batch, 6, 6, 3), dtype="u1")
    ]
    return processor(images=images, return_tensors="pt")["pixel_values"]


def axes(name: str) -> dict[int, str]:
    """Those of an input that vary."""
    if name == "pixel_values":
        return {0: "batch_size"}
    return (
        {0: "batch_size", 2: "past_sequence_length"}
        if name.startswith(PAST)
        else {0: "batch_size", 1: "sequence_length"}
    )
