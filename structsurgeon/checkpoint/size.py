"""How large a model is on disk."""

import json
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedModel

from .loader import saved_tensors


class Size(NamedTuple):
    values: int  # floating-point numbers
    bytes: int  # of the weight files, masks and orders included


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
