"""Loading onto several devices: offloading and pipelines work, and transformers' own sharding is refused."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ..errors import UserError
from ..integrations.modules import offload_buffers
from ..mixers.structure import Structure

_SHARDINGS = ("tp_size", "fsdp_size", "dp_replicate_size")


def require_unsharded(config: Any) -> None:
    """transformers' plans cut dense weights, and tie a head to its embedding, by their names.

    A pipeline's later stages would lack the block that holds the `guard`.
    """
    for name in (*_SHARDINGS, "pp_size") if config.quantization_config.guard else _SHARDINGS:
        if (size := getattr(getattr(config, "distributed_config", None), name, 1)) > 1:
            raise UserError(
                f"A structsurgeon checkpoint cannot be loaded with {name}={size}. Spread it over devices with "
                "`device_map`, train it under `accelerate launch`, or shard its `structsurgeon export`."
            )


def buffers_to_parameters(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Codes and masks are most of a layer's bytes, and transformers offloads only parameters."""
    structures = (module for module in model.modules() if isinstance(module, Structure))
    places: list[tuple[nn.Module, str]] = [(x, name) for x in structures for name, _ in x.named_buffers(recurse=False)]
    for module, name in places:
        setattr(module, name, nn.Parameter(getattr(module, name), requires_grad=False))
    return places


def parameters_to_buffers(places: Iterable[tuple[nn.Module, str]]) -> None:
    """Once they are on their devices. Those that are offloaded stay so."""
    for module, name in places:
        tensor = getattr(module, name).data
        delattr(module, name)
        module.register_buffer(name, tensor)
        offload_buffers(module)
