"""The architectures that the fused step knows: where a block's parts are, and what stands around the blocks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """The arguments of a model's `forward` that the fused step takes."""

    input_ids: Tensor | None = None
    inputs_embeds: Tensor | None = None
    attention_mask: Tensor | None = None
    position_ids: Tensor | None = None
    token_type_ids: Tensor | None = None
    cache: Any = None


Embedded = tuple[Tensor, Sequence[Tensor]]  # What enters the first block, and each kind of RoPE's cosines and sines.


class Family(NamedTuple):
    """Paths are in the order of `kernels.cpu.transformer.Block`. An empty one is of a part that the block lacks."""

    blocks: str
    projections: tuple[str, ...]
    norms: tuple[str, ...]
    attention: str
    activation: str
    final_norm: str
    embed: Callable[[Any, Inputs, int], Embedded]
    output: str = "BaseModelOutputWithPast"
    windows: Callable[[Any], list[int | None]] = lambda config: [None] * config.num_hidden_layers
    rope: Callable[[Any, int], int | None] = lambda config, block: 0
    norm_offset: float = 0.0
    is_encoder: bool = False  # It sees in both directions, has its norms after the residual sums, and may pool.


def _tokens(embedding: Any, inputs: Inputs, seen: int) -> tuple[Tensor, Tensor]:
    """The embeddings, and their positions."""
    hidden = embedding(inputs.input_ids) if inputs.inputs_embeds is None else inputs.inputs_embeds
    if inputs.position_ids is not None:
        return hidden, inputs.position_ids
    return hidden, torch.arange(seen, seen + hidden.shape[1], device=hidden.device)[None]


def _embed_llama(model: Any, inputs: Inputs, seen: int) -> Embedded:
    hidden, positions = _tokens(model.embed_tokens, inputs, seen)
    return hidden, model.rotary_emb(hidden, positions)


def _layer_types(config: Any) -> list[str]:
    return sorted({*config.layer_types})


def _embed_gemma(model: Any, inputs: Inputs, seen: int) -> Embedded:
    hidden, positions = _tokens(model.embed_tokens, inputs, seen)
    return hidden, [table for kind in _layer_types(model.config) for table in model.rotary_emb(hidden, positions, kind)]


def _embed_gpt2(model: Any, inputs: Inputs, seen: int) -> Embedded:
    if inputs.input_ids is not None:
        model.warn_if_padding_and_no_attention_mask(inputs.input_ids, inputs.attention_mask)
    hidden, positions = _tokens(model.wte, inputs, seen)
    hidden = hidden + model.wpe(positions)
    return hidden if inputs.token_type_ids is None else hidden + model.wte(inputs.token_type_ids), ()


def _embed_bert(model: Any, inputs: Inputs, seen: int) -> Embedded:
    names = "input_ids", "inputs_embeds", "position_ids", "token_type_ids"
    return model.embeddings(**{name: getattr(inputs, name) for name in names}), ()


def _windows_by_type(config: Any) -> list[int | None]:
    return [{"full_attention": None, "sliding_attention": config.sliding_window}[each] for each in config.layer_types]


_LLAMA = Family(
    blocks="layers",
    projections=(*(f"self_attn.{each}_proj" for each in "qkvo"), "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    norms=("input_layernorm", "", "", "", "post_attention_layernorm", ""),
    attention="self_attn",
    activation="mlp.act_fn",
    final_norm="norm",
    embed=_embed_llama,
)
_QWEN2 = _LLAMA._replace(windows=_windows_by_type)
_QWEN3 = _QWEN2._replace(norms=("input_layernorm", "self_attn.q_norm", "self_attn.k_norm", *_LLAMA.norms[3:]))
_GEMMA3 = _QWEN3._replace(
    norms=(*_QWEN3.norms[:3], "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    embed=_embed_gemma,
    rope=lambda config, block: _layer_types(config).index(config.layer_types[block]),
    norm_offset=1.0,
)
_GPT2 = Family(
    blocks="h",
    projections=("attn.c_attn", "", "", "attn.c_proj", "", "mlp.c_fc", "mlp.c_proj"),
    norms=("ln_1", "", "", "", "ln_2", ""),
    attention="attn",
    activation="mlp.act",
    final_norm="ln_f",
    embed=_embed_gpt2,
    output="BaseModelOutputWithPastAndCrossAttentions",
    rope=lambda config, block: None,
)
_BERT = Family(
    blocks="encoder.layer",
    projections=(
        *(f"attention.{each}" for each in ("self.query", "self.key", "self.value", "output.dense")),
        *("", "intermediate.dense", "output.dense"),
    ),
    norms=("", "", "", "attention.output.LayerNorm", "", "output.LayerNorm"),
    attention="attention.self",
    activation="intermediate.intermediate_act_fn",
    final_norm="",
    embed=_embed_bert,
    output="BaseModelOutputWithPoolingAndCrossAttentions",
    rope=lambda config, block: None,
    is_encoder=True,
)
_BY_NAME = {
    "LlamaModel": _LLAMA,
    "MistralModel": _LLAMA._replace(windows=lambda config: [config.sliding_window] * config.num_hidden_layers),
    "Qwen2Model": _QWEN2,
    "Qwen3Model": _QWEN3,
    "Gemma3TextModel": _GEMMA3,
    "GPT2Model": _GPT2,
    "BertModel": _BERT,
    "RobertaModel": _BERT,
    "XLMRobertaModel": _BERT,
}


def family_of(model_class: type) -> Family | None:
    """Only of transformers' own class: a subclass or a namesake may compute anything."""
    return _BY_NAME.get(model_class.__name__) if model_class.__module__.startswith("transformers.models.") else None
