"""Fused experts, split into a matrix for each projection of each expert.

They are the modules of transformers' `use_experts_implementation`, whose `grouped_mm_experts_forward` defines what
they compute.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..integrations.modules import with_state_of
from ..integrations.transformers import gate_of, initialized, norm_after
from ..nn.lazy_weight import READ_ONLY
from ..nn.linear import StructuredLinear
from .lowered import DenseMatmul, Lowered
from .slots import EXPERTS, TIED, Slot

_LEAST_LOAD = 0.5  # In calibration, the tokens that each expert sees at least, as a share of the mean.


def is_fused(module: Any) -> bool:
    if not all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed")):
        return False
    stacked = {name for name, each in module.named_parameters(recurse=False) if each.ndim == 3}
    return stacked.issuperset(projections_of(module))


def projections_of(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def matmul_name(projection: str) -> str:
    """transformers and PEFT would take a module called `down_proj` for a part of the fused parameter, and fuse it."""
    return projection.removesuffix("_proj")


@initialized  # The initializers would look for the fused weights.
class LoweredExperts(Lowered):
    """Stands before the fused class, whose gate and norm it keeps. Its child `3` holds the matmuls of expert 3."""

    dense_class: type
    count: int

    @staticmethod
    def like(fused: Any) -> "LoweredExperts":
        names = projections_of(fused)
        experts = with_state_of(fused, _blank(type(fused)), [*names, *(f"{name}_bias" for name in names)])
        experts.count = len(fused.down_proj)
        for index in range(experts.count):
            matmuls = {
                matmul_name(name): DenseMatmul(*_stored(fused, index, name), transposed=fused.is_transposed)
                for name in names
            }
            experts.add_module(str(index), nn.ModuleDict(matmuls))
        return experts.train(fused.training)

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """hidden_states: (tokens, features). The others: (tokens, k), where an index of `count` is no expert."""
        total = torch.zeros_like(hidden_states, dtype=torch.promote_types(hidden_states.dtype, torch.float32))
        # A graph cannot choose, and training over several processes needs a gradient for idle experts too.
        every = torch.compiler.is_compiling() or torch.is_grad_enabled()
        for index in range(self.count) if every else top_k_index.unique().tolist():
            if index < self.count:
                tokens, ranks = torch.where(top_k_index == index)
                up, down = getattr(self, str(index)).values()
                y = up(hidden_states.index_select(0, tokens))
                y = down(gate_of(self)(y) if self.has_gate else self.act_fn(y))
                if getattr(self, "has_post_expert_norm", False):
                    y = norm_after(self)(y, torch.full_like(tokens, index))
                total.index_add_(0, tokens, (y * top_k_weights[tokens, ranks, None]).to(total.dtype))
        return total.to(hidden_states.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.removesuffix("_bias") in projections_of(self):
            raise UserError(READ_ONLY)
        super().__setattr__(name, value)

    def guards(self) -> dict[str, tuple[int, ...]]:
        """`save_pretrained` may cut it into experts, and each of those into a gate and an up projection."""
        return dict.fromkeys(projections_of(self), (2, 2, 0))

    def dense(self: Any) -> nn.Module:
        children = [str(index) for index in range(self.count)]
        fused = with_state_of(self, object.__new__(self.dense_class), [*children, "count"])
        for name in projections_of(self):
            matmuls = [getattr(self, child)[matmul_name(name)] for child in children]
            matrices = [each.weight.T if self.is_transposed else each.weight for each in matmuls]
            fused.register_parameter(name, nn.Parameter(torch.stack(matrices)))
            if self.has_bias:
                fused.register_parameter(f"{name}_bias", nn.Parameter(torch.stack([each.bias for each in matmuls])))
        return fused

    def __reduce_ex__(self, protocol: Any) -> Any:  # pickle cannot find a class that was made at run time.
        return _blank, (self.dense_class,), vars(self)


def borrowing(
    forward: Callable[..., Tensor], count: int, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """`forward`, in which an expert with few tokens also runs on others of its layer, and gets their gradients.

    Averaging the experts' statistics would not do, since each has inner channels of its own. The borrowed tokens change
    neither the output nor any other gradient.
    """
    least = math.ceil(_LEAST_LOAD * top_k_index.numel() / count)
    borrowed = []
    for index in range(count):
        others = (top_k_index != index).all(1).nonzero()[:, 0]
        lacking = max(0, least - (len(top_k_index) - len(others)))
        borrowed.append(others[len(others) * torch.arange(1, lacking + 1, device=others.device) // (lacking + 1)])
    tokens = torch.cat(borrowed)
    routes = top_k_index.new_full((len(tokens), top_k_index.shape[1]), count)
    routes[:, 0] = torch.cat([torch.full_like(each, index) for index, each in enumerate(borrowed)])
    own, extra = forward(
        torch.cat([hidden_states, hidden_states.detach()[tokens]]),
        torch.cat([top_k_index, routes]),
        torch.cat([top_k_weights, top_k_weights.detach().mean().expand(routes.shape)]),
    ).split([len(hidden_states), len(tokens)])
    return own.index_add(0, tokens, extra - extra.detach())


@dataclasses.dataclass(frozen=True)
class Expert(Slot):
    """One projection of one of the fused experts, such as `mlp.experts.3.down`."""

    module: nn.Module
    index: int
    projection: str
    tied: bool
    word = EXPERTS

    @property
    def weight(self) -> Tensor:
        matrix = _stored(self.module, self.index, self.projection)[0].detach()
        return matrix.T if self.module.is_transposed else matrix

    @property
    def bias(self) -> Tensor | None:
        bias = _stored(self.module, self.index, self.projection)[1]
        return None if bias is None else bias.detach()

    @property
    def lowered(self) -> str:
        return self.name.rsplit(".", 2)[0]

    @property
    def parameter(self) -> str:
        return f"{self.lowered}.{self.projection}"

    @property
    def names(self) -> list[str]:
        return [self.name, self.parameter, self.lowered]

    def why_unfit(self) -> str | None:
        return TIED if self.tied else None

    def why_not_kept(self, *, named: bool) -> str | None:
        return None if named else f"fused experts, which --bits, --size or --targets {EXPERTS} converts"

    def replacements(self, layer: StructuredLinear) -> dict[str, nn.Module]:
        return {self.name: layer}


def _stored(fused: Any, index: int, name: str) -> tuple[Tensor, Tensor | None]:
    return getattr(fused, name)[index], getattr(fused, f"{name}_bias")[index] if fused.has_bias else None


@functools.cache
def _lowered_class(dense_class: type) -> type:
    members = {"dense_class": dense_class, "__module__": __name__}
    return type(f"Lowered{dense_class.__name__}", (LoweredExperts, dense_class), members)


def _blank(dense_class: type) -> Any:
    return object.__new__(_lowered_class(dense_class))
