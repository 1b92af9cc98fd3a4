"""Tiny converted models of each fused family, with random weights large enough that attention matters."""

import copy

import torch
import transformers as tf

from structsurgeon import StructuredLinear
from structsurgeon.formats.trellis import Trellis
from structsurgeon.models.walk import find_projections
from structsurgeon.nn.cores.quantized import Quantized
from structsurgeon.surgery.swap import swap

from ..kernels.test_trellis_kernels import random_trellis
from ..random_matrices import random_form
from ..tiny import TEXT, VOCABULARY

WINDOW = 5
SIZES = {**TEXT, "hidden_size": 64, "intermediate_size": 80, "max_position_embeddings": 512, "initializer_range": 0.2}
GROUPED = {**SIZES, "num_key_value_heads": 2}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}
DECODERS = {
    "gpt2": (tf.GPT2LMHeadModel, {**SIZES, "scale_attn_by_inverse_layer_idx": True}),
    "llama": (tf.LlamaForCausalLM, {**GROUPED, "rope_parameters": YARN, "mlp_bias": True}),
    "mistral": (tf.MistralForCausalLM, {**GROUPED, "sliding_window": WINDOW, "hidden_act": "relu"}),
    "qwen2": (tf.Qwen2ForCausalLM, {**GROUPED, **MIXED, "use_sliding_window": True}),
    "qwen3": (tf.Qwen3ForCausalLM, {**GROUPED, "head_dim": 48}),
    "gemma3": (tf.Gemma3ForCausalLM, {**GROUPED, **MIXED, "head_dim": 32, "query_pre_attn_scalar": 20}),
}
ENCODERS = {
    "bert": (tf.BertModel, SIZES),
    "roberta": (tf.RobertaModel, SIZES),
    "xlm-roberta": (tf.XLMRobertaModel, SIZES),
}


@torch.no_grad()
def converted(family, core="trellis", dtype=torch.float32, **changes):
    """In the first block, the trellis layers that read one input have the same column scales."""
    model_class, settings = (DECODERS | ENCODERS)[family]
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(settings | changes))).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    layers, shared = {}, {}
    for each in (each for each in find_projections(model) if each.block):
        rows, columns = each.weight.shape
        if core == "trellis":
            *tensors, scales = random_trellis(rows, columns, tail=2, rates=(5, 6, 8)).tensors
            matrix = Trellis(*tensors, shared.setdefault(columns, scales).clone() if ".0." in each.name else scales)
        else:
            matrix = random_form(rows, columns)[0]
        bias = None if each.bias is None else each.bias.clone()
        layers[each.name] = StructuredLinear(Quantized.holding(matrix), bias=bias, transposed=family == "gpt2")
    swap(model, layers)
    return model.to(dtype)


def padded(*lengths):
    """Ids and their mask, with padding on the left."""
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)))
    return ids, (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
