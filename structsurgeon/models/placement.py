"""Where a model's weights lie while it is measured and fitted. Afterwards it is as it was."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedModel
from transformers.activations import NewGELUActivation

from ..errors import UserError, explained
from ..integrations.pytorch import writes
from ..kernels.cpu import dense
from ..solvers.budget import count_parameters
from .quick import gains, run_quickly
from .walk import find_blocks

_MOST_WIDENED = 2**32  # bytes of a float32 copy


class Placement(NamedTuple):
    device: torch.device | None = None  # None leaves each tensor on its own.
    stream: bool = False  # Each block is brought to the device only while it runs.
    widen: bool = True

    def to_device(self, tensor: Tensor) -> Tensor:
        """On the device. With `widen`, on the CPU also in float32, since half precision is very slow on most."""
        device = self.device or tensor.device
        narrow = self.widen and device.type == "cpu" and tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.detach().to(device, torch.float32 if narrow else tensor.dtype)

    def suited_to(self, model: PreTrainedModel) -> "Placement":
        """Streams a model that would fill more than half of the device's free memory.

        So too a decoder with a large float32 copy, where `quick` lets it generate without one.
        """
        if self.device is None or self.device.type == "cpu":
            copy = 4 * sum(each.numel() for each in model.parameters() if each.itemsize < 4)
            is_decoder = model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)
            is_large = 8 * count_parameters(model) > psutil.virtual_memory().available
            return self._replace(
                stream=self.stream or is_large or (copy > _MOST_WIDENED and is_decoder and dense.is_faster())
            )
        size = sum(parameter.nbytes for parameter in model.parameters())
        if self.device.type == "mps":  # Apple's GPUs use the CPU's memory.
            return self._replace(stream=self.stream or 2 * size > psutil.virtual_memory().available)
        return self._replace(stream=self.stream or 2 * size > torch.accelerator.get_memory_info(self.device)[0])


def require_device(device: str) -> None:
    with explained(f"--device {device} cannot be used", RuntimeError, AssertionError, ImportError):
        torch.zeros(1, device=device).item()


@contextmanager
def evaluating(model: PreTrainedModel, placement: Placement, *, quick: bool = False) -> Iterator[PreTrainedModel]:
    """The model in evaluation mode, frozen, and on its device. With `quick`, its matmuls need only four digits."""
    quick = quick and placement.widen and (placement.device or model.device).type == "cpu" and dense.is_faster()
    blocks = find_blocks(model) if placement.stream or quick else []
    quickened = [each for each in (*blocks, model.get_output_embeddings()) if each and gains(each)] if quick else []
    streamed = [block for block in blocks if placement.stream and block not in quickened]
    left = {id(tensor) for block in blocks if placement.stream for tensor in _tensors(block)}
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for parameter in model.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
        model.eval().requires_grad_(False)
        undo.enter_context(on_device((tensor for tensor in _tensors(model) if id(tensor) not in left), placement))
        undo.enter_context(wrapped(streamed, functools.partial(_run_streamed, placement)))
        undo.enter_context(wrapped(quickened, run_quickly))
        counts = {name: writes(parameter) for name, parameter in model.named_parameters()}
        yield model
        if changed := [name for name, count in counts.items() if writes(model.get_parameter(name)) != count]:
            raise UserError(f"{type(model).__name__} changes its own weights when it runs, such as {changed[0]}.")


@contextmanager
def on_device(tensors: Iterable[Tensor], placement: Placement) -> Iterator[None]:
    with ExitStack() as undo:
        for tensor in tensors:
            undo.callback(setattr, tensor, "data", tensor.data)
            tensor.data = placement.to_device(tensor)
        yield


def resident(block: nn.Module, placement: Placement) -> AbstractContextManager[None]:
    """A streamed block stays on the device, for many batches."""
    return on_device(_tensors(block) if placement.stream else (), placement)


@contextmanager
def wrapped(blocks: Iterable[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Each block runs as `wrapper(block, its_forward, ...)`."""
    with ExitStack() as undo:
        for block in blocks:
            forward = functools.update_wrapper(functools.partial(wrapper, block, block.forward), block.forward)
            undo.enter_context(patch.object(block, "forward", forward))
        yield


def fused_activations(*models: nn.Module | None) -> AbstractContextManager[None]:
    """GPT-2's GELU as torch's one operator. Written out, it takes twice the time, and keeps four more tensors."""
    found = (each for model in models if model for each in model.modules() if type(each) is NewGELUActivation)
    return wrapped(found, lambda module, forward, x: nn.functional.gelu(x, approximate="tanh"))


def recomputing(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Gradient checkpointing where the model allows it. transformers' own needs training mode, and so dropout."""
    return wrapped(find_blocks(model) if model.supports_gradient_checkpointing else [], _run_again_later)


def _run_again_later(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(argument, Cache) for argument in (*args, *kwargs.values())):  # A second run would add to it.
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def _run_streamed(
    placement: Placement, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The copies are new tensors, so those that a backward pass needs stay on the device until it is done."""
    with ExitStack() as undo:
        for module in block.modules():
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                copy = placement.to_device(tensor)
                undo.callback(setattr, module, name, tensor)
                setattr(module, name, nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy)
        return forward(*args, **kwargs)


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
