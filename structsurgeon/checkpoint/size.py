"""How large a model is on disk."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ..nn.cores.quantized import Quantized
from ..solvers.budget import count_parameters
from ..surgery.swap import guards


class Size(NamedTuple):
    values: int  # floating-point numbers, and the weights that codes stand for
    bytes: int  # of the weight files, masks and orders included


def saved_tensors(model: Any) -> dict[str, Tensor]:
    """The model's tensors that `save_pretrained` writes, with a tied one listed once."""
    ignored = model._keys_to_ignore_on_save or ()
    unique = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return {name: tensor for name, tensor in unique.values() if name not in ignored}


def size_of(model: Any) -> Size:
    """The size that `save_pretrained` would write. The bytes of the file's header are a close upper bound."""
    tensors, coded = saved_tensors(model), [part for part in model.modules() if isinstance(part, Quantized)]
    values = sum(tensor.numel() for tensor in tensors.values() if tensor.is_floating_point())
    values += sum(count_parameters(core) - sum(each.numel() for each in core.parameters()) for core in coded)
    # transformers saves some tensors under older names, and splits fused experts.
    shapes = {name: torch.empty_like(tensor, device="meta") for name, tensor in (tensors | guards(model)).items()}
    saved, total = revert_weight_conversion(model, shapes), sum(tensor.nbytes for tensor in tensors.values())
    header = {
        name: {"dtype": "BF16", "shape": each.shape, "data_offsets": (total, total)} for name, each in saved.items()
    }
    return Size(values, total + len(json.dumps({"__metadata__": {"format": "pt"}, **header}, separators=(",", ":"))))


def stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("model*.safetensors"))
