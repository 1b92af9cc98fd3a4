"""The tensors that `save_pretrained` writes: the model's own, or those that it is given, as under FSDP."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..errors import UserError
from ..integrations.pytorch import is_sharded, unwrapped_modules
from ..nn.cores.quantized import Quantized, checksum
from ..surgery.swap import guards
from .folder import digest


def tensors_to_save(model: nn.Module, given: dict[str, Tensor] | None) -> dict[str, Tensor]:
    """The config describes the model's own layers, so given tensors must fit those."""
    own = model.state_dict()
    state = dict(own if given is None else given)
    if any(map(is_sharded, state.values())):
        raise UserError("This model is sharded. Gather it: pass `state_dict=accelerator.get_state_dict(model)`.")
    shapes = {name: tensor.shape for name, tensor in own.items() if ".core." in name}
    shapes |= {name: tensor.shape for name, tensor in guards(model).items()}
    for name, tensor in state.items():
        if shapes.get(name, tensor.shape) != tensor.shape:
            raise UserError(f"`state_dict` is not of this converted model: {name} has another shape.")
    return state


def parameters_digest(model: nn.Module) -> str:
    return digest(tensors=(parameter for parameter in model.parameters() if not parameter.is_meta))


def checksums(model: nn.Module, state: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """For each quantized layer whose codes are in `state`, its name in the config and their checksum."""
    for name, core in unwrapped_modules(model):
        keys = [key for key, _ in core.named_buffers(name)] if isinstance(core, Quantized) else []
        if keys and all(key in state and not state[key].is_meta for key in keys):
            yield name.removesuffix(".core").removesuffix(".table"), checksum(state[key] for key in keys)
