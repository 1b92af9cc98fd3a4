"""The layer that replaces a Linear."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..integrations.pytorch import children, is_hooked, is_traced, own_tensors
from ..kernels import cpu
from ..kernels.packing import CoreForm, Form
from ..mixers.base import Mixer
from ..solvers.budget import count_bytes, count_parameters
from .cores.base import Core, Factorization
from .lazy_weight import ComputedWeight, LazyWeight


class LowRank(nn.Module):
    """up @ down: what merged LoRA adapters add to a layer."""

    def __init__(self, up: Tensor, down: Tensor) -> None:
        super().__init__()
        self.up, self.down = nn.Parameter(up), nn.Parameter(down)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.down.T @ self.up.T


def is_plain_inference(x: Tensor) -> bool:
    return type(x) is Tensor and not torch.is_grad_enabled() and not is_traced() and x.is_cpu


class StructuredLinear(ComputedWeight):
    """y = out_mixer(core(in_mixer(x))) + bias, from (..., in_features) to (..., out_features).

    `transposed` says that the replaced layer kept its weight as (in, out), as GPT-2's Conv1D does.
    """

    _call: cpu.Call | None = None  # It is prepared again whenever a part, or the place of a tensor, has changed.
    _parts: tuple[int, ...] = ()

    def __init__(
        self,
        core: Core,
        in_mixer: Mixer | None = None,
        out_mixer: Mixer | None = None,
        bias: Tensor | None = None,
        *,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.transposed = core.in_features, core.out_features, transposed
        for mixer, width in ((in_mixer, self.in_features), (out_mixer, self.out_features)):
            if mixer is not None and mixer.width != width:
                raise UserError(f"A mixer of width {mixer.width} cannot stand beside {width} channels of a core.")
        self.in_mixer, self.core, self.out_mixer = in_mixer, core, out_mixer
        self.bias = None if bias is None else nn.Parameter(bias)
        self.low_rank: LowRank | None = None

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or (y := self._as_prepared(x)) is None:
            if x.shape[-1] != self.in_features:
                raise ValueError(f"This layer takes {self.in_features} channels, but its input has {x.shape[-1]}.")
            y = self._fused(x)
            y = self._part_by_part(x) if y is None else y
        return y if self.low_rank is None else y + self.low_rank(x)

    def _part_by_part(self, x: Tensor) -> Tensor:
        if self.in_mixer is not None:
            x = self.in_mixer(x)
        y = self.core(x)
        if self.out_mixer is not None:
            y = self.out_mixer(y)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def _fused(self, x: Tensor) -> Tensor | None:
        """The whole layer in one call of the CPU kernel, where that can serve every part."""
        if not x.is_cpu or (forms := self.kernel_forms(x)) is None:
            return None
        if torch.compiler.is_compiling():
            return cpu.structured_linear(x, *forms)
        return self._prepare(forms).linear(x)

    def _prepare(self, forms: tuple[Any, ...]) -> cpu.Call:
        call, (parts, tensors) = cpu.Call(self.in_features, *forms), self._layout()
        vars(self).update(_call=call if call.bind(tensors) else None, _parts=parts)  # A module's setattr is slow.
        return call

    def kernel_forms(self, x: Tensor | None = None) -> tuple[Form | None, CoreForm, Form | None, Tensor | None] | None:
        """The input mixer, the core, the output mixer and the bias, if the CPU kernel takes them all, and `x`."""
        core, bias = self.core.kernel_form(), self.bias
        if core is None or any(map(is_hooked, (self.in_mixer, self.core, self.out_mixer))):
            return None
        floats, forms = [x, *core.floats, bias], []
        for mixer in (self.in_mixer, self.out_mixer):
            form = None
            if mixer is not None:
                if (form := mixer.kernel_form()) is None or not cpu.supports_mixer(form):
                    return None
                floats.append(form.coefficients)
            forms.append(form)
        return (forms[0], core, forms[1], bias) if cpu.supports(*floats) else None

    def _as_prepared(self, x: Tensor) -> Tensor | None:
        call = self._prepared() if is_plain_inference(x) else None
        return call.linear(x) if call and x.shape[-1] == call.inputs and x.dtype in cpu.TYPES else None

    def _prepared(self) -> cpu.Call | None:
        if (call := self._call) is None:
            return None
        parts, tensors = self._layout()
        return call if parts == self._parts and call.is_bound_to(tensors) else None

    def _layout(self) -> tuple[tuple[int, ...], list[Tensor | None]]:
        """The identity of each part that the kernel may stand in for, and all their tensors."""
        parts = [part for part in children(self) if part is not None and not is_hooked(part)]
        return (*map(id, parts),), [tensor for part in (self, *parts) for tensor in own_tensors(part)]

    def to_dense(self) -> Tensor:
        """The (out_features, in_features) weight of the equivalent Linear."""
        weight = Factorization(self.core, self.in_mixer, self.out_mixer).to_dense()
        return weight if self.low_rank is None else weight + self.low_rank.up @ self.low_rank.down

    @torch.no_grad()
    def add_low_rank(self, up: Tensor, down: Tensor) -> None:
        """Add the (out, rank) by (rank, in) product to the weight, exactly, by keeping its two factors."""
        if self.low_rank is not None:
            up, down = torch.cat([self.low_rank.up, up], 1), torch.cat([self.low_rank.down, down])
        like = next(self.core.parameters())
        self.low_rank = LowRank(up.to(like, copy=True), down.to(like, copy=True))

    @property
    def depths(self) -> list[int]:
        """The factors in the input mixer and in the output mixer."""
        return [0 if mixer is None else mixer.depth for mixer in (self.in_mixer, self.out_mixer)]

    @property
    def weight_parameters(self) -> int:
        """All its parameters but the bias."""
        return count_parameters(self) - (0 if self.bias is None else self.bias.numel())

    @property
    def bits(self) -> float:
        """For each weight that it replaces, with all but the bias counted."""
        dtype = self.weight.dtype
        size = count_bytes(self, dtype) - (0 if self.bias is None else self.bias.numel() * dtype.itemsize)
        return 8 * size / (self.in_features * self.out_features)

    @property
    def weight(self) -> Tensor:
        """The dense weight as the replaced layer held it, for parents that read it. It is read-only."""
        return LazyWeight(self)

    def describe(self) -> dict[str, Any]:
        parts = {"in_mixer": self.in_mixer, "core": self.core, "out_mixer": self.out_mixer}
        described = {name: None if part is None else part.describe() for name, part in parts.items()}
        rank = 0 if self.low_rank is None else len(self.low_rank.down)
        return {**described, "low_rank": rank, "bias": self.bias is not None, "transposed": self.transposed}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        """A layer of the shape that `describe` recorded, ready to take its saved tensors."""
        core = Core.rebuild(description["core"])
        in_mixer, out_mixer = (
            None if description[side] is None else Mixer.rebuild(description[side])
            for side in ("in_mixer", "out_mixer")
        )
        bias = torch.zeros(core.out_features) if description["bias"] else None
        layer = cls(core, in_mixer, out_mixer, bias, transposed=description["transposed"])
        if rank := description.get("low_rank"):
            layer.add_low_rank(torch.zeros(core.out_features, rank), torch.zeros(rank, core.in_features))
        return layer
