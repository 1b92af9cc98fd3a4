"""How large a model is on disk."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..integrations.transformers import as_saved, unsaved_names
from ..solvers.budget import count_parameters
from ..surgery.swap import guards


class Size(NamedTuple):
    parameters: int  # floating-point numbers, and the weights that codes stand for
    bytes: int  # of the weight files, masks and orders included


def saved_tensors(model: Any) -> dict[str, Tensor]:
    """The model's tensors that `save_pretrained` writes, with a tied one listed once."""
    ignored = unsaved_names(model)
    unique = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return {name: tensor for name, tensor in unique.values() if name not in ignored}


def size_of(model: Any) -> Size:
    """The size that `save_pretrained` would write. The bytes of the file's header are a close upper bound."""
    tensors = saved_tensors(model)
    floats = sum(tensor.numel() for tensor in tensors.values() if tensor.is_floating_point())
    coded = count_parameters(model) - sum(parameter.numel() for parameter in model.parameters())
    shapes = {name: torch.empty_like(tensor, device="meta") for name, tensor in (tensors | guards(model)).items()}
    saved, total = as_saved(model, shapes), sum(tensor.nbytes for tensor in tensors.values())
    header = {
        name: {"dtype": "BF16", "shape": each.shape, "data_offsets": (total, total)} for name, each in saved.items()
    }
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}, separators=(",", ":"))
    return Size(floats + coded, total + len(text))
