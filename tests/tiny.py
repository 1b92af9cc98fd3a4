"""Tiny models built from configs, and the oracles that tests compare them with."""

import copy

import torch
import transformers as tf

from structsurgeon import StructuredLinear
from structsurgeon.kernels.packing import Kind

VOCABULARY = 120
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = {**SIZES, "vocab_size": VOCABULARY, "max_position_embeddings": 64, "bos_token_id": 0, "eos_token_id": 0}
GROUPED = {**TEXT, "num_key_value_heads": 2}
IMAGE = {**SIZES, "image_size": 16, "patch_size": 8}
AUDIO = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
T5 = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}

FAMILIES = {
    "gpt2": (tf.GPT2LMHeadModel, TEXT),
    "llama": (tf.LlamaForCausalLM, GROUPED),
    "mistral": (tf.MistralForCausalLM, {**GROUPED, "sliding_window": 5}),
    "neox": (tf.GPTNeoXForCausalLM, TEXT),
    "opt": (tf.OPTForCausalLM, {**TEXT, "ffn_dim": 48, "word_embed_proj_dim": 32}),
    "falcon": (tf.FalconForCausalLM, TEXT),
    "phi3": (tf.Phi3ForCausalLM, {**GROUPED, "pad_token_id": 1}),
    "mpt": (
        tf.MptForCausalLM,
        {"d_model": 32, "n_heads": 4, "n_layers": 2, "max_seq_len": 64, "vocab_size": VOCABULARY},
    ),
    "gpt2-classifier": (tf.GPT2ForSequenceClassification, TEXT),
    "roberta": (tf.RobertaForMaskedLM, TEXT),
    "mixtral": (tf.MixtralForCausalLM, {**GROUPED, "num_local_experts": 4}),
    "mamba": (tf.MambaForCausalLM, {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": VOCABULARY}),
    "bert": (tf.BertForMaskedLM, TEXT),
    "bert-classifier": (tf.BertForSequenceClassification, TEXT),
    "bert-encoder": (tf.BertModel, TEXT),
    "t5": (tf.T5ForConditionalGeneration, {**T5, "vocab_size": VOCABULARY}),
    "vit": (tf.ViTForImageClassification, IMAGE),
    "siglip": (tf.SiglipVisionModel, IMAGE),
    "wavlm": (tf.WavLMModel, {**SIZES, **AUDIO}),
}


def build(family, **changes):
    model_class, settings = FAMILIES[family]
    torch.manual_seed(0)
    return model_class(model_class.config_class(**{**settings, **changes})).eval()


def example(model):
    generator = torch.Generator().manual_seed(1)
    if model.main_input_name != "input_ids":
        shape = (2, 3, 16, 16) if model.main_input_name == "pixel_values" else (2, 400)
        return {model.main_input_name: torch.randn(shape, generator=generator).to(model.dtype)}
    ids = torch.randint(3, VOCABULARY, (2, 12), generator=generator)
    ids = ids[:1] if isinstance(model, tf.GPT2ForSequenceClassification) else ids  # It has no pad token.
    return {"input_ids": ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})}


def run(model):
    result = model(**example(model))
    return result.get("pooler_output", result[0])


outputs = torch.no_grad()(run)


@torch.no_grad()
def dense_equivalent(original, converted):
    """The original model, holding each structured layer's dense matrix."""
    dense = copy.deepcopy(original)
    for name, layer in converted.named_modules():
        if isinstance(layer, StructuredLinear):
            target = dense.get_submodule(name)
            target.weight.copy_(layer.to_dense() if isinstance(target, torch.nn.Linear) else layer.to_dense().T)
            if target.bias is not None:
                target.bias.copy_(layer.bias)
    return dense


@torch.no_grad()
def shake(module, size=0.3):
    for parameter in module.parameters():
        parameter += size * torch.randn_like(parameter)
    return module


def matrix_of(paths, width):
    """The matrix that a `Form` of products or solves stands for, built entry by entry."""
    product = torch.eye(width, dtype=torch.float64)
    for packed, coefficients in zip(paths.order.tolist(), paths.coefficients.tolist(), strict=True):
        order = [int.from_bytes(bytes(entry), "little") for entry in packed]
        factor = torch.eye(width, dtype=torch.float64)
        for i, j, c in zip(order, order[1:], coefficients, strict=False):
            if paths.kind == Kind.SOLVE:
                factor[i, j] = factor[j, i] = -c
            else:
                factor[i, j] = c
        product = (factor.inverse() if paths.kind == Kind.SOLVE else factor) @ product
    return product
