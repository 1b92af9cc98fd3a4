"""LoRA on structured layers: Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", arXiv:2106.09685.

Importing this teaches PEFT about those layers, and importing PEFT imports this.
"""

import re
import warnings
from typing import Any

import peft
import torch
from peft.tuners import lora, tuners_utils
from torch import nn

from ..errors import UserError
from ..integrations.peft import around_prompt_setup, extend_peft, may_adapt
from ..models.convolutions import LoweredConvolution
from ..models.experts import LoweredExperts, projections_of
from ..nn.embedding import EmbeddingMatrix, EmbeddingReader, StructuredEmbedding, StructuredHead
from ..nn.lazy_weight import ComputedWeight
from ..nn.linear import LowRank, StructuredLinear

_KEEPING_THE_WEIGHT = (True, False, "gaussian", "eva", "orthogonal")  # values of init_lora_weights


class _OnStructured:
    """PEFT merges, and makes some starts, by writing to `weight`, which is read-only here."""

    def __init__(self, base_layer: nn.Module, *args: Any, config: peft.LoraConfig, **kwargs: Any) -> None:
        config.fan_in_fan_out = getattr(base_layer, "transposed", isinstance(base_layer, nn.Embedding))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unsupported layer type")
            super().__init__(base_layer, *args, config=config, **kwargs)  # type: ignore[call-arg]

    def update_layer(self, *args: Any, config: peft.LoraConfig, **kwargs: Any) -> None:
        if config.init_lora_weights not in _KEEPING_THE_WEIGHT:
            raise UserError(f"init_lora_weights={config.init_lora_weights!r} would rewrite a converted layer's weight.")
        super().update_layer(*args, config=config, **kwargs)  # type: ignore[misc]

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        raise UserError("An adapter on a quantized embedding or output head cannot be merged. Keep it as an adapter.")


class EmbeddingLora(_OnStructured, lora.Embedding):
    pass


class HeadLora(_OnStructured, lora.Linear):
    pass


class StructuredLora(_OnStructured, lora.Linear):
    """A merge keeps the adapter's two factors in the layer."""

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for name in tuners_utils.check_adapters_to_merge(self, adapter_names):
            if name not in self.lora_A:
                continue
            if name in self.lora_variant or self.lora_bias[name]:
                raise UserError("Only plain LoRA, with no bias, can be merged into a structured layer.")
            up, down = self.scaling[name] * self.lora_B[name].weight, self.lora_A[name].weight
            if safe_merge and not (up.isfinite().all() and down.isfinite().all()):
                raise UserError(f"The adapter {name} holds parameters that are not finite.")
            self.get_base_layer().add_low_rank(up, down)
            self.get_base_layer().low_rank.requires_grad_(False)
            self.merged_adapters.append(name)

    @torch.no_grad()
    def unmerge(self) -> None:
        layer = self.get_base_layer()
        while self.merged_adapters:
            up, down = layer.low_rank.up, layer.low_rank.down
            rank = len(down) - self.r[self.merged_adapters.pop()]
            layer.low_rank = LowRank(up[:, :rank].clone(), down[:rank].clone()).requires_grad_(False) if rank else None


def add_adapter(model: nn.Module, rank: int) -> peft.PeftModel:
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank)
    config.target_modules = {name for name in _replaced(model) if may_adapt(config, model, name)}
    if not config.target_modules:
        raise UserError("--method lora adapts replaced layers, and this model has none for it. Use --method full.")
    return peft.get_peft_model(model, config)


def _replaced(model: nn.Module) -> list[str]:
    """The replaced projections. One that has an adapter already stands under that adapter's name."""
    layers = ((name, module) for name, module in model.named_modules() if isinstance(module, StructuredLinear))
    return [name.partition(".base_layer")[0] for name, layer in layers if not isinstance(layer, EmbeddingMatrix)]


def _with_replaced(find_linear: Any, config: peft.PeftConfig, model: nn.Module) -> peft.PeftConfig:
    """Adds the replaced projections to "all-linear", which leaves out the head and convolutions."""
    targets = getattr(config, "target_modules", None)
    config = find_linear(config, model)
    if isinstance(targets, str) and targets.lower() == peft.utils.constants.INCLUDE_LINEAR_LAYERS_SHORTHAND:
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
        inner = {each.linear for each in model.modules() if isinstance(each, LoweredConvolution)}
        config.target_modules |= {name for name in _replaced(model) if model.get_submodule(name) not in {head, *inner}}
    else:
        _take_back_from_parameters(config, model)
    _require_dense(config, model)
    return config


def _take_back_from_parameters(config: Any, model: nn.Module) -> None:
    """In a mixture of experts, PEFT takes `down_proj` and its like for fused parameters unless they are Linears."""
    if not (patterns := getattr(config, "target_parameters", None)):
        return

    def is_named(name: str) -> bool:
        return any(f".{name}".endswith(f".{pattern}") for pattern in patterns)

    replaced = _replaced(model)
    if isinstance(config.target_modules, set):
        fused = {name: re.sub(r"\.(gate|up)_proj$", ".gate_up_proj", name) for name in replaced}
        config.target_modules |= {name for name in replaced if is_named(fused[name])}
    for name, module in model.named_modules():
        if isinstance(module, LoweredExperts) and any(is_named(f"{name}.{each}") for each in projections_of(module)):
            own = (layer for layer in replaced if layer.startswith(f"{name}."))
            if not (config.target_modules and any(tuners_utils.check_target_module_exists(config, x) for x in own)):
                raise UserError(
                    f"{name} is converted, so an adapter of its fused weights would be lost. "
                    'Target its layers, `gate_up` and `down`, or "all-linear".'
                )


def _require_dense(config: Any, model: Any) -> None:
    """PEFT would train a copy of the scales alone, or rows that a merge then loses, or skip a weight in silence."""
    tokens = getattr(config, "trainable_token_indices", None)
    whole = (*(getattr(config, "modules_to_save", None) or ()), *(tokens if isinstance(tokens, dict) else ()))
    inputs = model.get_input_embeddings() if isinstance(tokens, list) else None
    parameters = getattr(config, "target_parameters", None) or ()
    for full_name, module in model.named_modules():
        if not isinstance(module, ComputedWeight):
            continue
        name, is_reader = full_name.replace(".base_layer", ""), isinstance(module, EmbeddingReader)
        advice = "Name it in target_modules, or convert with --exclude "
        advice += "embeddings --exclude head." if is_reader else f"{name}."
        if module is inputs or any(f".{pattern}." in f".{name}." for pattern in whole):
            state = "quantized" if is_reader else "converted"
            raise UserError(
                f"{name} is {state}, so neither modules_to_save nor trainable_token_indices can train it. {advice}"
            )
        if any(f".{name}.weight".endswith(f".{pattern}") for pattern in parameters):
            raise UserError(f"{name} is converted, so target_parameters cannot adapt its weight. {advice}")


def _prompts_embedding(config: Any, model: Any) -> nn.Module | None:
    _require_dense(config, model)
    return model.get_input_embeddings() if any(isinstance(each, EmbeddingReader) for each in model.modules()) else None


around_prompt_setup(_prompts_embedding)
extend_peft(
    {StructuredLinear: StructuredLora, StructuredEmbedding: EmbeddingLora, StructuredHead: HeadLora}, _with_replaced
)
