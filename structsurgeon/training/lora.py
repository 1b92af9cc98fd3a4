"""LoRA on structured layers, through PEFT."""

import os
import warnings
from typing import Any

import peft
import torch
from peft.tuners.lora import Linear
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import nn

from ..errors import UserError
from ..layer import StructuredLinear


class StructuredLora(Linear):
    """PEFT's own merge writes to `weight`, which is a temporary here. This one keeps the adapter's two factors."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unsupported layer type")
            super().__init__(*args, **kwargs)

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for name in check_adapters_to_merge(self, adapter_names):
            if name not in self.lora_A:
                continue
            if name in self.lora_variant or self.lora_bias[name]:
                raise UserError("Only plain LoRA, with no bias, can be merged into a structured layer.")
            up, down = self.scaling[name] * self.lora_B[name].weight, self.lora_A[name].weight
            if safe_merge and not (up.isfinite().all() and down.isfinite().all()):
                raise UserError(f"The adapter {name} holds values that are not finite.")
            self.get_base_layer().add_low_rank(up, down)
            self.merged_adapters.append(name)

    def unmerge(self) -> None:
        raise UserError("An adapter that is merged into a structured layer cannot be taken out again.")


def add_adapter(model: nn.Module, rank: int) -> peft.PeftModel:
    names = [name for name, module in model.named_modules() if type(module) is StructuredLinear]
    if not names:
        raise UserError("--method lora adapts replaced layers, and this model has none. Use --method full.")
    return peft.get_peft_model(model, _knowing_ours(peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=names)))


def load_adapter(model: nn.Module, adapter: str | os.PathLike[str], **options: Any) -> peft.PeftModel:
    """`peft.PeftModel.from_pretrained` for a converted model. `merge_and_unload` on the result keeps the effect."""
    config = _knowing_ours(peft.LoraConfig.from_pretrained(os.fspath(adapter)))
    return peft.PeftModel.from_pretrained(model, os.fspath(adapter), config=config, **options)


def _knowing_ours(config: peft.LoraConfig) -> peft.LoraConfig:
    config._register_custom_module({StructuredLinear: StructuredLora})  # PEFT does not save this with the adapter.
    return config
