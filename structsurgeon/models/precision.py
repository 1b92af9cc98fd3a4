"""Tensors that a half-precision model's files hold in float32, such as a state space's decays.

transformers rounds most of them as it loads, and a model may not run unless it does. So they are rounded in memory,
as the original's are, and get their own digits back when they are saved.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from ..integrations.transformers import as_saved

HALVES = (torch.float16, torch.bfloat16)
_exact = WeakKeyDictionary[nn.Module, dict[str, Tensor]]()


def remember_float32(model: PreTrainedModel, files: Iterable[Path]) -> None:
    """Files that are all in float32 single out no tensor."""
    prefix, exact, is_mixed = f"{model.base_model_prefix}.", {}, False
    for file in files:
        for name, tensor in load_state_dict(str(file)).items():
            is_mixed |= tensor.dtype == model.dtype
            if tensor.dtype == torch.float32:
                exact[name.removeprefix(prefix)] = tensor
    if not (is_mixed and exact):
        return
    shapes = {name: torch.empty_like(tensor, device="meta") for name, tensor in model.state_dict().items()}
    names = {id(shape): name for name, shape in shapes.items() if shape.dtype in HALVES}
    stored = {key.removeprefix(prefix): id(shape) for key, shape in as_saved(model, dict(shapes)).items()}
    _exact[model] = {names[stored[key]]: tensor for key, tensor in exact.items() if stored.get(key) in names}


def in_stored_precision(model: nn.Module) -> AbstractContextManager[Any]:
    """Within this, `state_dict` gives those tensors in float32. A value that has been changed since stays changed."""

    def widen(module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
        widened = {}  # by address, so that tied tensors stay tied
        for name, exact in _exact.get(model, {}).items():
            if (tensor := state.get(name)) is not None and tensor.numel() == exact.numel():
                exact = exact.to(tensor.device).view(tensor.shape)
                state[name] = torch.where(tensor == exact.to(tensor.dtype), exact, tensor.detach().float())
                widened[tensor.data_ptr()] = state[name]
        state |= {name: widened[at] for name, tensor in state.items() if (at := tensor.data_ptr()) and at in widened}

    return model.register_state_dict_post_hook(widen)
