"""Tiny models built from configs, and the oracles that tests compare them with."""

import copy
import inspect
import re

import torch
import transformers as tf

from structsurgeon import StructuredLinear
from structsurgeon.kernels.packing import Kind
from structsurgeon.registry import CORES, MIXERS

MIXERS_AND_CORES = [(m, c) for m in [*MIXERS, "none"] for c in CORES if (m, c) != ("none", "trellis")]
VOCABULARY = 120
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = {**SIZES, "vocab_size": VOCABULARY, "max_position_embeddings": 64, "bos_token_id": 0, "eos_token_id": 0}
GROUPED = {**TEXT, "num_key_value_heads": 2}
IMAGE = {**SIZES, "image_size": 16, "patch_size": 8}
AUDIO = {"conv_dim": (16, 16), "conv_stride": (20, 8), "conv_kernel": (20, 8), "num_conv_pos_embeddings": 16}
T5 = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}

PAIRED = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("ffn_dim", 48), ("attention_heads", 4)]
}
IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1, "decoder_start_token_id": 0}
STATE = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
MELS = {"num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 32, "begin_suppress_tokens": None}
IMAGE_TOKEN = 2

FAMILIES = {
    # Decoders
    "gpt2": (tf.GPT2LMHeadModel, TEXT),
    "gpt2-classifier": (tf.GPT2ForSequenceClassification, TEXT),
    "llama": (tf.LlamaForCausalLM, GROUPED),
    "mistral": (tf.MistralForCausalLM, {**GROUPED, "sliding_window": 5}),
    "qwen3": (tf.Qwen3ForCausalLM, {**GROUPED, "head_dim": 8}),
    "gemma3": (tf.Gemma3ForCausalLM, {**GROUPED, "head_dim": 8}),
    "neox": (tf.GPTNeoXForCausalLM, TEXT),
    "opt": (tf.OPTForCausalLM, {**TEXT, "ffn_dim": 48, "word_embed_proj_dim": 32}),
    "falcon": (tf.FalconForCausalLM, TEXT),
    "phi3": (tf.Phi3ForCausalLM, {**GROUPED, "pad_token_id": 1}),
    "bloom": (tf.BloomForCausalLM, {**STATE, "n_head": 4}),
    "mpt": (
        tf.MptForCausalLM,
        {"d_model": 32, "n_heads": 4, "n_layers": 2, "max_seq_len": 64, "vocab_size": VOCABULARY},
    ),
    # Mixtures of experts
    "mixtral": (tf.MixtralForCausalLM, {**GROUPED, "num_local_experts": 4}),
    "qwen3-moe": (
        tf.Qwen3MoeForCausalLM,
        {**GROUPED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "switch": (
        tf.SwitchTransformersForConditionalGeneration,
        {
            **T5,
            **IDS,
            "num_decoder_layers": 2,
            "num_experts": 2,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
        },
    ),
    # State spaces
    "mamba": (tf.MambaForCausalLM, STATE),
    "mamba2": (
        tf.Mamba2ForCausalLM,
        {**STATE, "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    ),
    "rwkv": (tf.RwkvForCausalLM, {**STATE, "context_length": 64, "use_cache": False, "rescale_every": 0}),
    # Encoders
    "bert": (tf.BertForMaskedLM, TEXT),
    "bert-classifier": (tf.BertForSequenceClassification, TEXT),
    "bert-encoder": (tf.BertModel, TEXT),
    "roberta": (tf.RobertaForMaskedLM, TEXT),
    "albert": (tf.AlbertForMaskedLM, {**TEXT, "embedding_size": 16}),
    "deberta": (tf.DebertaForMaskedLM, TEXT),
    "distilbert": (tf.DistilBertForTokenClassification, {**TEXT, "hidden_dim": 48}),
    "modernbert": (tf.ModernBertForMaskedLM, {**TEXT, "pad_token_id": 1, "cls_token_id": 0, "sep_token_id": 0}),
    "electra": (tf.ElectraForQuestionAnswering, TEXT),
    # Encoder-decoders
    "t5": (tf.T5ForConditionalGeneration, {**T5, "vocab_size": VOCABULARY}),
    "bart": (tf.BartForConditionalGeneration, {**PAIRED, **IDS, "d_model": 32, "max_position_embeddings": 64}),
    # Vision
    "vit": (tf.ViTForImageClassification, IMAGE),
    "siglip": (tf.SiglipVisionModel, IMAGE),
    "dinov2": (tf.Dinov2Model, IMAGE),
    "swin": (
        tf.SwinForImageClassification,
        {"image_size": 16, "patch_size": 2, "embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "convnext": (
        tf.ConvNextForImageClassification,
        {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_scale_init_value": 1.0},
    ),
    # Speech
    "wavlm": (tf.WavLMModel, {**SIZES, **AUDIO}),
    "wav2vec2": (tf.Wav2Vec2ForCTC, {**SIZES, **AUDIO}),
    "whisper": (tf.WhisperForConditionalGeneration, {**PAIRED, **IDS, **MELS, "d_model": 32}),
    # Vision and language
    "clip": (tf.CLIPModel, {"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 16}),
    "llava": (
        tf.LlavaForConditionalGeneration,
        {
            "text_config": {**GROUPED, "model_type": "llama"},
            "vision_config": {**IMAGE, "model_type": "clip_vision_model"},
            "image_token_index": IMAGE_TOKEN,
            "vision_feature_layer": -1,
        },
    ),
}


def build(family, **changes):
    model_class, settings = FAMILIES[family]
    torch.manual_seed(0)
    return model_class(model_class.config_class(**copy.deepcopy({**settings, **changes}))).eval()


def reads(model):
    """The kind of data that it takes: with both, its images."""
    arguments = inspect.signature(model.forward).parameters
    return "image" if "pixel_values" in arguments else "text" if model.main_input_name == "input_ids" else "audio"


def processor_for(model, tokenizer):
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    if isinstance(model, tf.LlavaForConditionalGeneration):
        options = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        return tf.LlavaProcessor(images, tokenizer, image_token=tokenizer.convert_ids_to_tokens(IMAGE_TOKEN), **options)
    if isinstance(model, tf.CLIPModel):
        return tf.CLIPProcessor(images, tokenizer)
    if isinstance(model, tf.WhisperForConditionalGeneration):
        return tf.WhisperProcessor(tf.WhisperFeatureExtractor(16, chunk_length=1), tokenizer)
    return {"image": images, "audio": tf.Wav2Vec2FeatureExtractor(), "text": tokenizer}[reads(model)]


def example(model):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(3, VOCABULARY, (2, 12), generator=generator)
    ids = ids[:1] if isinstance(model, tf.GPT2ForSequenceClassification) else ids  # It has no pad token.
    if isinstance(model, tf.LlavaForConditionalGeneration):
        ids[:, 1:5] = IMAGE_TOKEN
    inputs = {"input_ids": ids} if model.main_input_name == "input_ids" else {}
    shapes = {"pixel_values": (2, 3, 16, 16), "input_values": (2, 3200), "input_features": (2, 16, 100)}
    if reads(model) != "text":
        name = "pixel_values" if reads(model) == "image" else model.main_input_name
        inputs[name] = torch.randn(shapes[name], generator=generator).to(model.dtype)
    return inputs | ({"decoder_input_ids": ids} if getattr(model.config, "is_encoder_decoder", False) else {})


def run(model):
    result = model(**example(model))
    return result.get("pooler_output", result.get("logits", result[0]))


outputs = torch.no_grad()(run)


def same_weights(a, b):
    first, second = a.state_dict(), b.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@torch.no_grad()
def dense_equivalent(original, converted):
    """The original model, holding each structured layer's dense matrix."""
    dense = copy.deepcopy(original)
    for name, layer in converted.named_modules():
        if isinstance(layer, StructuredLinear):
            weight, bias = place_of(dense, name)
            weight.copy_(layer.to_dense().view(weight.shape))
            if layer.bias is not None:
                bias.copy_(layer.bias)
    return dense


def place_of(dense, name):
    """Views of the weight, with its outputs first and its input channels last, and of the bias."""
    if expert := re.fullmatch(r"(.+\.experts)\.(\d+)\.(gate_up|up|down)", name):
        experts, at, projection = dense.get_submodule(expert[1]), int(expert[2]), f"{expert[3]}_proj"
        weight, biases = getattr(experts, projection)[at], getattr(experts, f"{projection}_bias", None)
        return weight.T if experts.is_transposed else weight, None if biases is None else biases[at]
    target = dense.get_submodule(name if name in dict(dense.named_modules()) else name.rpartition(".")[0])
    return target.weight.T if isinstance(target, tf.Conv1D) else target.weight.movedim(1, -1), getattr(
        target, "bias", None
    )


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
