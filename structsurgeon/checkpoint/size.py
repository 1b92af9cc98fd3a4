"""How large a model is on disk."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cores.low_bit import LowBit
from ..layer import StructuredLinear
from ..size import count_values


class Size(NamedTuple):
    values: int  # floating-point numbers, and the weights that codes stand for
    bytes: int  # of the weight files, masks and orders included


def saved_tensors(model: Any) -> dict[str, Tensor]:
    """The model's tensors that `save_pretrained` writes, with a tied one listed once."""
    ignored = model._keys_to_ignore_on_save or ()
    unique = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return {name: tensor for name, tensor in unique.values() if name not in ignored}


def size_of(model: Any) -> Size:
    """The size that `save_pretrained` would write. The bytes of the file's header are an estimate."""
    tensors, coded = saved_tensors(model), [part for part in model.modules() if isinstance(part, LowBit)]
    values = sum(tensor.numel() for tensor in tensors.values() if tensor.is_floating_point())
    values += sum(count_values(core) - sum(each.numel() for each in core.parameters()) for core in coded)
    header, offset = dict[str, Any](__metadata__={"format": "pt"}), 0
    for name, tensor in (tensors | guards(model)).items():
        start, offset = offset, offset + tensor.nbytes
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": (start, offset)}
    return Size(values, offset + len(json.dumps(header, separators=(",", ":"))))


def guards(model: Any) -> dict[str, Tensor]:
    """An empty tensor for each replaced weight, which stops transformers where this package is not imported."""
    names = (name for name, module in model.named_modules() if isinstance(module, StructuredLinear))
    return {f"{name.removesuffix('.table')}.weight": torch.empty(0, 0, dtype=model.dtype) for name in names}


def stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("model*.safetensors"))
