"""Fitted layers as a block's file holds them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..models.slots import Slot
from ..nn.linear import StructuredLinear

Stored = tuple[dict[str, Tensor], dict[str, Any]]
"""Tensors by their names in the model, and notes: on each layer, and the names of a reconstructed block's norms."""


def joined(parts: Iterable[Stored]) -> Stored:
    tensors, notes = dict[str, Tensor](), dict[str, Any]()
    for stored, noted in parts:
        tensors |= stored
        notes |= noted
    return tensors, notes


def restored(slot: Slot, stored: Stored) -> StructuredLinear:
    tensors, notes = stored
    with torch.device("meta"):
        layer = slot.layer_class.rebuild(notes[slot.name]["layer"])
    layer.load_state_dict({key: tensors[f"{slot.name}.{key}"] for key in layer.state_dict()}, assign=True)
    return layer.to(slot.weight.device)
