"""How large a model is on disk."""

import json
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel


class Size(NamedTuple):
    values: int  # floating-point numbers
    bytes: int  # of the weight files, masks and orders included


def saved_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """The model's tensors that `save_pretrained` writes, with a tied one listed once."""
    ignored = model._keys_to_ignore_on_save or ()
    unique = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return {name: tensor for name, tensor in unique.values() if name not in ignored}


def size_of(model: PreTrainedModel) -> Size:
    """The size that `save_pretrained` would write. The bytes of the file's header are an estimate."""
    values, offset, header = 0, 0, {}
    for name, tensor in saved_tensors(model).items():
        values += tensor.numel() if tensor.is_floating_point() else 0
        start, offset = offset, offset + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": (start, offset)}
    return Size(values, offset + len(json.dumps(header, separators=(",", ":"))))


def stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("model*.safetensors"))
