"""Recognise a source that another tool has quantized. transformers would read its codes as if they were weights."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import nn
from transformers.modeling_utils import load_state_dict

from ..errors import UserError

_FLOATS = {"F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16"}
_NARROW_FLOATS = re.compile(r"(F|float)[468]")
_PACKED = re.compile(r"qweight|weight_packed|W_q|\w+_blocks|_data")
# The first group is a matrix, or the layer that has it as `weight`.
_SCALE = re.compile(r"(.+?)(_scales?(_inv|_2)?|\.(scales?|scale_weight|SCB|absmax|pre_quant_scale))")


def refusal(cause: str) -> UserError:
    return UserError(f"This model is quantized ({cause}). Start from its unquantized original.")


def declared_methods(config: Mapping[str, Any]) -> Iterator[str]:
    """Those that a config or one of its sub-configs names."""
    if record := config.get("quantization_config"):
        method = dict(record).get("quant_method", "an unknown method")
        yield getattr(method, "value", method)
    for value in config.values():
        if isinstance(value, Mapping):
            yield from declared_methods(value)


def require_floats(files: Iterable[Path], model: Callable[[], nn.Module], computed: re.Pattern[str]) -> None:
    """From the files' headers. `computed` matches the names of old buffers, such as masks, which may be integers."""
    stored = {name: entry for file in files for name, entry in _headers(file).items() if not computed.search(name)}
    for name, (dtype, _) in stored.items():
        if _NARROW_FLOATS.match(dtype):
            raise refusal(f"{name} is stored as {dtype}")
    integers = {name: dtype for name, (dtype, _) in stored.items() if dtype not in _FLOATS}
    matrices = {each for name, (_, axes) in stored.items() if axes > 1 for each in (name, name.removesuffix(".weight"))}
    scales = [name for name in stored if (found := _SCALE.fullmatch(name)) and found[1] in matrices]
    if not (integers or scales):
        return
    # Loading may rename a tensor's module, and seldom renames the tensor.
    own = model().state_dict()
    floats = {_last(name) for name, tensor in own.items() if tensor.is_floating_point()}
    others = {_last(name) for name, tensor in own.items() if not tensor.is_floating_point()}
    for name, dtype in integers.items():
        if _last(name) not in others and (_last(name) in floats or _PACKED.fullmatch(_last(name))):
            raise refusal(f"{name} is stored as {dtype}")
    for name in scales:
        owner_and_name = "." + ".".join(name.split(".")[-2:])
        if not any(f".{each}".endswith(owner_and_name) for each in own):
            raise refusal(f"its weights need scales, such as {name}")


def require_float_weights(model: nn.Module) -> None:
    """For a model that was quantized in memory."""
    for name, weight in model.named_parameters():
        if _last(name) == "weight" and (dtype := str(weight.dtype).removeprefix("torch.")) not in _FLOATS:
            raise refusal(f"{name} is stored as {dtype}")


def _headers(file: Path) -> dict[str, tuple[str, int]]:
    """Each tensor's dtype and number of axes."""
    if file.suffix != ".safetensors":
        tensors = load_state_dict(str(file), map_location="meta").items()
        return {name: (str(each.dtype).removeprefix("torch."), each.ndim) for name, each in tensors}
    with safe_open(file, "pt") as opened:
        slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
        return {name: (each.get_dtype(), len(each.get_shape())) for name, each in slices.items()}


def _last(name: str) -> str:
    return name.rpartition(".")[2]
