"""Read a model's blocks as the kernel takes them, or say why they are not the usual ones."""

import inspect
from typing import Any

from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..integrations.pytorch import hooks_of
from ..integrations.transformers import attention_implementation, records_outputs
from ..kernels import cpu
from ..kernels.cpu.transformer import Block, Norm, Shape, Transformer
from ..nn.linear import StructuredLinear
from .families import Family

_ACTIVATIONS = {
    "SiLUActivation": "silu",
    "SiLU": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "GELUActivation": "gelu",
    "ReLU": "relu",
}
SETTINGS = ("scaling", "is_causal", "eps", "variance_epsilon")  # The plain attributes of modules that are read here.


def read_transformer(model: Any, family: Family) -> Transformer:
    """Raises ValueError, with the reason."""
    config = model.config
    for name, module in model.named_modules():
        if module.training:
            raise ValueError("it is in training mode")
        hooks = (hook for each in hooks_of(module) for hook in each.values())
        if name and ("forward" in vars(module) or not all(map(records_outputs, hooks))):
            raise ValueError(f"{name} has a hook")
    for function in map(inspect.unwrap, functions_of(own_classes(model))):
        if not str(getattr(function, "__module__", "")).startswith("transformers."):
            raise ValueError("one of transformers' functions has been replaced")
    if attention_implementation(config) != "sdpa":
        raise ValueError(f"its attention is {attention_implementation(config)}, and not sdpa")
    if config.output_attentions or config.output_hidden_states or not getattr(config, "is_causal", True):
        raise ValueError("its config asks for attentions, hidden states or bidirectional attention")
    blocks, windows = model.get_submodule(family.blocks), family.windows(config)
    if len(blocks) != len(windows):
        raise ValueError("it does not have the number of blocks in its config")
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    shape = Shape(config.hidden_size, heads, key_heads, size, not family.is_encoder, family.is_encoder)
    read = [_block(model, family, at, window) for at, window in enumerate(windows)]
    return Transformer(shape, read, _norm(model, family, family.final_norm))


def own_classes(model: Any) -> list[Any]:
    return [*dict.fromkeys(type(module) for module in model.modules() if _is_own(model, module))]


def functions_of(classes: list[Any]) -> list[Any]:
    """Those that other libraries are known to replace."""
    return [*(each.forward for each in classes), ALL_ATTENTION_FUNCTIONS["sdpa"]]


def _block(model: Any, family: Family, at: int, window: int | None) -> Block:
    name = f"{family.blocks}.{at}"
    block = model.get_submodule(name)
    leaves = [each for each in (*family.projections, *family.norms, family.activation) if each]
    for path, module in block.named_modules():
        if any(path == leaf or path.startswith(f"{leaf}.") for leaf in leaves) or type(module) is nn.Dropout:
            continue
        if not _is_own(model, module) or (path and not any(leaf.startswith(f"{path}.") for leaf in leaves)):
            raise ValueError(f"{name}.{path}".rstrip(".") + " is not a usual part of a block")
    try:
        attention, activation = block.get_submodule(family.attention), type(block.get_submodule(family.activation))
        projections = [_projection(model, f"{name}.{path}") if path else None for path in family.projections]
        norms = [_norm(model, family, path and f"{name}.{path}") for path in family.norms]
    except AttributeError:
        raise ValueError(f"{name} lacks a usual part of a block") from None
    if attention.is_causal == family.is_encoder or getattr(attention, "layer_idx", at) != at:
        raise ValueError(f"{name} does not attend in the usual way")
    if activation.__name__ not in _ACTIVATIONS or not activation.__module__.startswith(("torch.", "transformers.")):
        raise ValueError(f"its activation is {activation.__name__}")
    rope = family.rope(model.config, at)
    return Block(projections, norms, _ACTIVATIONS[activation.__name__], window, rope, attention.scaling)


def _is_own(model: Any, module: nn.Module) -> bool:
    return type(module).__module__ == type(model).__module__


def _projection(model: Any, name: str) -> cpu.Call:
    layer = model.get_submodule(name)
    if type(layer) is not StructuredLinear or layer.low_rank is not None:
        raise ValueError(f"{name} is not converted, or has an adapter")
    call = cpu.Call(layer.in_features, *forms) if (forms := layer.kernel_forms()) else None
    if call is None or not call.bind([*layer.parameters(), *layer.buffers()]):
        raise ValueError(f"the CPU kernel cannot read {name} as it is")
    return call


def _norm(model: Any, family: Family, name: str) -> Norm | None:
    if not name:
        return None
    norm = model.get_submodule(name)
    if type(norm) is nn.LayerNorm and norm.weight is not None:
        return Norm(norm.weight, norm.bias, True, 0.0, norm.eps)
    if not (_is_own(model, norm) and type(norm).__name__.endswith("RMSNorm")):
        raise ValueError(f"{name} is not a usual norm")
    return Norm(norm.weight, None, False, family.norm_offset, getattr(norm, "eps", None) or norm.variance_epsilon)
