"""Teach `from_pretrained` and `save_pretrained` our format. All use of transformers' internals is here.

A checkpoint's `quantization_config` describes each replaced layer. transformers hands the empty model to the
quantizer of that name before it loads any weights, whatever the architecture, and ours swaps the layers in.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..errors import UserError
from ..layer import StructuredLinear
from ..structure import Structure
from ..surgery.swap import swap

METHOD = "structsurgeon"
FORMAT_VERSION = 1


@register_quantization_config(METHOD)
class SurgeryConfig(QuantizationConfigMixin):
    def __init__(self, format_version: int = FORMAT_VERSION, **fields: Any) -> None:
        if format_version != FORMAT_VERSION:
            raise UserError(
                f"This checkpoint has format version {format_version}, and this structsurgeon reads "
                f"version {FORMAT_VERSION}. Upgrade structsurgeon."
            )
        self.quant_method, self.format_version = METHOD, format_version
        self.source: str | None = fields.get("source")
        self.recipe: dict[str, Any] = fields.get("recipe", {})
        self.layers: dict[str, Any] = fields.get("layers", {})


@register_quantizer(METHOD)
class SurgeryLoader(HfQuantizer):
    requires_calibration = True
    is_trainable = True
    is_qat_trainable = True
    is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        layers = {}
        for saved_name, description in self.quantization_config.layers.items():
            if (name := _locate(model, saved_name)) is not None:
                layers[name] = StructuredLinear.rebuild(description)
        swap(model, layers)
        guards = {rf"(^|\.){re.escape(_without_prefix(model, name))}\.weight$" for name in layers}
        model._keys_to_ignore_on_load_unexpected = guards.union(model._keys_to_ignore_on_load_unexpected or ())
        # transformers fills a tensor that the file lacks with uninitialised memory, and only warns.
        finish = model._adjust_missing_and_unexpected_keys

        def require_complete(loading_info: Any) -> None:
            del model._adjust_missing_and_unexpected_keys
            ours = tuple(f"{name}." for name in layers)
            if absent := sorted(key for key in loading_info.missing_and_mismatched() if key.startswith(ours)):
                raise UserError(f"The checkpoint is damaged: {absent[0]} is missing, or has the wrong shape.")
            finish(loading_info)

        model._adjust_missing_and_unexpected_keys = require_complete

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        model.is_quantized = False  # Otherwise .half() and .float() refuse.
        for name, module in model.named_modules():
            if isinstance(module, Structure) and not any(tensor.is_meta for tensor in module.state_dict().values()):
                try:
                    module.check()
                except UserError as error:
                    raise UserError(f"The checkpoint is damaged: in {name}, {error}.") from None

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Add an empty tensor for each replaced weight.

        Without this package, transformers skips the unknown method with a warning, and would leave the replaced
        layers random. A weight of the wrong shape makes it raise instead.
        """
        self.quantization_config.layers = layers = _describe(model)
        guards = {f"{name}.weight": torch.empty(0, 0, dtype=model.dtype) for name in layers}
        return {**model.state_dict(), **guards}, {}


def mark_converted(model: PreTrainedModel, recipe: dict[str, Any], source: str | None) -> None:
    """Make `save_pretrained` write a checkpoint that loads again."""
    config = SurgeryConfig(recipe=recipe, source=source, layers=_describe(model))
    model.config.quantization_config = config
    model.hf_quantizer = SurgeryLoader(config)


def saved_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """The model's tensors that `save_pretrained` writes, with a tied one listed once."""
    ignored = model._keys_to_ignore_on_save or ()
    unique = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return {name: tensor for name, tensor in unique.values() if name not in ignored}


def _describe(model: nn.Module) -> dict[str, Any]:
    return {name: module.describe() for name, module in model.named_modules() if isinstance(module, StructuredLinear)}


def _without_prefix(model: PreTrainedModel, name: str) -> str:
    return name.removeprefix(f"{model.base_model_prefix}.")


def _locate(model: PreTrainedModel, name: str) -> str | None:
    """A saved layer's name in this model, whose class may have another head than the one that was saved, or none."""
    for candidate in (name, _without_prefix(model, name), f"{model.base_model_prefix}.{name}"):
        try:
            model.get_submodule(candidate)
        except AttributeError:
            continue
        return candidate
    return None
