"""What we need of torch that it does not make public."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode  # The way that torch's manual gives, despite its name.
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]
_WRAPPERS = re.compile(r"\._(checkpoint|fsdp)_wrapped_module")


def is_traced() -> bool:
    """Whether torch.export, torch.jit, fake tensors or a transform such as vmap is at work. Those need plain torch."""
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    faked = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return faked or torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def is_hooked(module: nn.Module | None) -> bool:
    """Whether a call of this module does more than its class's `forward`."""
    if module is None:
        return False
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return bool(hooked or nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def has_global_hooks() -> bool:
    """Whether something sees every module's call, or every operator."""
    hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(hooks or torch._C._len_torch_dispatch_stack())


def hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_hooks, module._forward_pre_hooks


def members_of(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Its children, its parameters and its buffers."""
    return module._modules, module._parameters, module._buffers


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, whose module takes a second to import."""
    return hasattr(tensor, "_local_tensor")


def own_tensors(module: nn.Module) -> tuple[Tensor | None, ...]:
    """Its parameters and buffers, without its children's. `parameters()` takes as long as a small layer's matmul."""
    return *module._parameters.values(), *module._buffers.values()


def children(module: nn.Module) -> Iterator[nn.Module | None]:
    """As quick as `own_tensors`."""
    return iter(module._modules.values())


def unwrapped_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules` with the names of `state_dict`, which leaves out the wrappers of FSDP and of checkpointing."""
    return ((_WRAPPERS.sub("", name), module) for name, module in model.named_modules())


def writes(tensor: Tensor) -> int:
    """How often it was changed in place. A tensor of inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version
