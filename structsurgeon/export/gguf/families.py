"""The built-in architectures: a config as llama.cpp's hyperparameters. What it would compute otherwise is refused."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .layout import refused_model

Keys = dict[str, Any]  # by their names after the architecture's. A tensor among them is one of the file's.


class Family(NamedTuple):
    architecture: str
    keys: Callable[[Any], Keys]
    interleaved: bool = False  # Its RoPE turns neighbouring channels, where transformers' turns the two halves.
    norms_from_zero: bool = False  # transformers adds 1 to each norm's weight.


def _require(config: Any, **expected: Any) -> None:
    """A tuple has the values that will do. A setting that the config lacks is taken to be right."""
    for name, values in expected.items():
        values = values if isinstance(values, tuple) else (values,)
        if (value := getattr(config, name, values[0])) not in values:
            raise refused_model(f"its {name} is {value!r}, where llama.cpp takes {values[0]!r}")


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _transformer(config: Any, inner: int) -> Keys:
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": inner,
        "attention.head_count": config.num_attention_heads,
    }


def _decoder(config: Any, rope: dict[str, Any], *scalings: str) -> Keys:
    _require(config, is_causal=True)
    return {
        **_transformer(config, config.intermediate_size),
        "vocab_size": config.vocab_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": _head_size(config),
        "attention.value_length": _head_size(config),
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        **_rope(config, rope, scalings),
    }


def _rope(config: Any, rope: dict[str, Any], scalings: tuple[str, ...]) -> Keys:
    kind, share = rope.get("rope_type", "default"), rope.get("partial_rotary_factor", 1.0)
    if kind not in ("default", *scalings) or (share != 1 and "longrope" not in scalings):
        raise refused_model(f"llama.cpp has no {'partial' if share != 1 else repr(kind)} RoPE for it")
    size, base = int(_head_size(config) * share), float(rope["rope_theta"])
    keys: Keys = {"rope.dimension_count": size, "rope.freq_base": base}
    if kind in ("linear", "yarn"):
        factor = rope.get("factor") or config.max_position_embeddings / rope["original_max_position_embeddings"]
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(factor)}
    if kind in ("default", "linear"):
        return keys
    frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config)
    if kind == "llama3":
        return keys | {"rope_freqs.weight": base ** -(torch.arange(0, size, 2) / size) / frequencies}
    if kind == "longrope":
        keys |= {f"rope_factors_{each}.weight": Tensor(rope[f"{each}_factor"]) for each in ("long", "short")}
    elif (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1, rope.get("truncate", True)) != (32, 1, True):
        raise refused_model("its YaRN has a ramp of its own")
    else:
        gain /= 1 + 0.1 * math.log(factor)  # llama.cpp brings that itself.
    original = rope["original_max_position_embeddings"]
    return keys | {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": float(gain)}


def _gated(config: Any, *scalings: str) -> Keys:
    """llama.cpp has no sliding window for these, so the context ends where the window would start to matter."""
    _require(config, hidden_act=("silu", "swish"))
    keys = _decoder(config, config.rope_parameters, *scalings)
    if "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"]):
        keys["context_length"] = min(keys["context_length"], getattr(config, "sliding_window", None) or math.inf)
    return keys


def _llama(config: Any) -> Keys:
    return _gated(config, "linear", "yarn", "llama3")


def _qwen2(config: Any) -> Keys:
    _require(config, head_dim=(config.hidden_size // config.num_attention_heads, None))
    return _gated(config, "linear", "yarn")


def _qwen3(config: Any) -> Keys:
    _require(config, attention_bias=False)
    return _gated(config, "linear", "yarn")


def _qwen3_experts(config: Any) -> Keys:
    _require(config, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=([], None))
    counts = {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
    return {**_qwen3(config), **counts, "expert_feed_forward_length": config.moe_intermediate_size}


def _phi3(config: Any) -> Keys:
    _require(config, head_dim=(config.hidden_size // config.num_attention_heads, None))
    return _gated(config, "longrope") | {"attention.sliding_window": 0}


def _gemma(config: Any, rope: dict[str, Any], period: int, blocks_of_27b: int, *scalings: str) -> Keys:
    blocks = config.num_hidden_layers
    _require(
        config,
        hidden_activation="gelu_pytorch_tanh",
        attention_bias=False,
        use_bidirectional_attention=(False, None),
        layer_types=["sliding_attention" if (at + 1) % period else "full_attention" for at in range(blocks)],
        query_pre_attn_scalar=(
            config.hidden_size // config.num_attention_heads if blocks == blocks_of_27b else config.head_dim
        ),
    )
    cap = config.final_logit_softcapping
    own = {"attention.sliding_window": config.sliding_window, "final_logit_softcapping": cap and float(cap)}
    return _decoder(config, rope, *scalings) | own


def _gemma2(config: Any) -> Keys:
    _require(config, tie_word_embeddings=True)
    if not (config.attn_logit_softcapping and config.final_logit_softcapping):
        raise refused_model("llama.cpp always caps Gemma 2's logits")
    cap = {"attn_logit_softcapping": float(config.attn_logit_softcapping)}
    return _gemma(config, config.rope_parameters, 2, 46) | cap


def _gemma3(config: Any) -> Keys:
    _require(config, attn_logit_softcapping=None)
    local = _rope(config, config.rope_parameters["sliding_attention"], ())["rope.freq_base"]
    return _gemma(config, config.rope_parameters["full_attention"], 6, 62, "linear") | {"rope.freq_base_swa": local}


def _gpt2(config: Any) -> Keys:
    _require(
        config,
        activation_function=("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
    )
    epsilon = {"attention.layer_norm_epsilon": float(config.layer_norm_epsilon)}
    return _transformer(config, config.n_inner or 4 * config.n_embd) | epsilon


def _bert(config: Any) -> Keys:
    _require(config, hidden_act=("gelu", "gelu_new", "gelu_pytorch_tanh"), is_decoder=False)
    own = {"attention.layer_norm_epsilon": float(config.layer_norm_eps), "attention.causal": False}
    return _transformer(config, config.intermediate_size) | own


FAMILIES = {
    "LlamaForCausalLM": Family("llama", _llama, interleaved=True),
    "MistralForCausalLM": Family("llama", _llama, interleaved=True),
    "Qwen2ForCausalLM": Family("qwen2", _qwen2),
    "Qwen3ForCausalLM": Family("qwen3", _qwen3),
    "Qwen3MoeForCausalLM": Family("qwen3moe", _qwen3_experts),
    "Gemma2ForCausalLM": Family("gemma2", _gemma2, norms_from_zero=True),
    "Gemma3ForCausalLM": Family("gemma3", _gemma3, norms_from_zero=True),
    "Phi3ForCausalLM": Family("phi3", _phi3),
    "GPT2LMHeadModel": Family("gpt2", _gpt2),
    "BertModel": Family("bert", _bert),
}
