"""The mixer interface."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from ..errors import UserError
from ..kernels import cpu, gpu, reference
from ..kernels.packing import Form, Kind, pack_order, require_permutation, unpack_order
from . import sweeps
from .structure import Structure


class AnyMixer(Structure):
    """A mixer of `width` channels, across them or along the sequence."""

    depth: int = 1

    def __init__(self, width: int) -> None:
        super().__init__()
        require_positive(width=width)
        self.width = width

    @abstractmethod
    def diagnose(self) -> dict[str, float]:
        """The metrics from `diagnostics` that bear on this mixer's law."""

    def penalty(self) -> Tensor | float:
        """What training should add to its loss to keep the mixer well behaved."""
        return 0.0


class SequenceMixer(AnyMixer):
    """A causal map along the sequence: (..., length, channels) -> (..., length, width).

    It comes in two halves, so that generation can cache what the first half makes of each token.
    """

    def forward(self, x: Tensor) -> Tensor:
        return self.respond(self.remember(x, torch.arange(x.shape[-2], device=x.device)), x.shape[-2])

    @abstractmethod
    def remember(self, x: Tensor, positions: Tensor) -> Tensor:
        """(..., length, features), each row from its own token alone. Rows of zeros at the start have no effect."""

    @abstractmethod
    def respond(self, history: Tensor, last: int) -> Tensor:
        """The outputs at the `last` final positions of a remembered `history`."""

    @classmethod
    @abstractmethod
    def for_insertion(cls, width: int) -> Self:
        """The mixer to add to a pretrained model whose hidden states have `width` channels."""


class Mixer(AnyMixer):
    """A square linear map on the last axis: (..., width) -> (..., width)."""

    factors: ClassVar[type["Factors"]]
    """The form of this mixer that is moved out of a pretrained weight."""
    along_sequence: ClassVar[type[SequenceMixer] | None] = None

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.width:
            raise ValueError(f"{type(self).__name__} mixes {self.width} channels, but its input has {x.shape[-1]}.")
        return self.mix(x)

    @abstractmethod
    def mix(self, x: Tensor) -> Tensor:
        """The map itself, on an input of the right width."""

    @classmethod
    def near_identity(cls, width: int, depth: int) -> "Mixer":
        """The spec's operator in the natural order, as close to the identity as it trains well from."""
        return cls(width)

    @classmethod
    def from_matrix(cls, matrix: Tensor, depth: int) -> "Mixer | None":
        """A mixer that resembles the square `matrix`, where there is a direct way to find one."""
        return None

    def to_dense(self) -> Tensor:
        """The (width, width) matrix M for which `self(x) == x @ M.T`."""
        like = next(self.parameters())
        return self(torch.eye(self.width, dtype=like.dtype, device=like.device)).T

    def after(self, matrix: Tensor) -> Tensor:
        """`matrix @ self.to_dense()`: the map that applies this mixer, then the (rows, width) `matrix`."""
        return matrix @ self.to_dense()

    def kernel_form(self) -> Form | None:
        """This mixer in the form that the kernels fuse with a core, if it has one."""
        return None


class Factors(Mixer):
    """A product of invertible factors that starts as the identity. Each tensor has the factors on its first axis."""

    def __init__(self, width: int, depth: int = 1) -> None:
        super().__init__(width)
        require_positive(depth=depth)
        self.depth = depth

    @classmethod
    @abstractmethod
    def peel(cls, columns: Tensor, small: Tensor) -> tuple[Self, Tensor]:
        """One factor F and the remainder R, with `columns.T == R.T @ F` and as many small entries in R as F allows.

        columns: (width, rows), a weight's columns. small: (width, 1), the size below which a core drops an entry.
        """

    @abstractmethod
    def transposed(self) -> Self:
        """The mixer whose matrix is the transpose of this one's."""

    def remainder(self, matrix: Tensor) -> Tensor:
        """The R for which `self.after(R)` is the (rows, width) `matrix`."""
        return torch.linalg.solve(self.to_dense(), matrix, left=False)

    def gains(self) -> Tensor | float:
        """How much the mixer enlarges each channel. The product over the channels is the determinant."""
        return 1.0

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The mixer that applies `parts` in turn."""
        states = [part.state_dict() for part in parts]
        tensors = {name: torch.cat([state[name] for state in states]) for name in states[0]}
        return cls.holding(parts[0].width, **tensors)

    @classmethod
    def holding(cls, width: int, **tensors: Tensor) -> Self:
        mixer = cls(width, len(next(iter(tensors.values()))))
        mixer.load_state_dict({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, assign=True)
        return mixer


class PathFactors(Factors):
    """Factors that each couple the neighbours along an order of their own."""

    order: Tensor

    def __init__(self, width: int, depth: int = 1) -> None:
        super().__init__(width, depth)
        self.register_buffer("order", pack_order(torch.arange(width).repeat(depth, 1)))

    @abstractmethod
    def kernel_form(self) -> Form: ...

    def mix(self, x: Tensor) -> Tensor:
        return _apply(x, self.kernel_form())

    def after(self, matrix: Tensor) -> Tensor:
        _, coefficients, kind = self.kernel_form()
        return _apply(matrix, Form(self.order.flip(0, 1), coefficients.flip(0, 1), kind))

    def remainder(self, matrix: Tensor) -> Tensor:
        _, coefficients, kind = self.kernel_form()
        if kind != Kind.PRODUCT:
            return super().remainder(matrix)
        columns = matrix.T.clone(memory_format=torch.contiguous_format)
        for order, multipliers in zip(unpack_order(self.order), coefficients, strict=True):
            columns[order] = sweeps.eliminate(columns[order], multipliers)
        return columns.T

    def transposed(self) -> Self:
        # A factor's transpose is the same factor along the reversed order.
        return self.holding(self.width, **{name: tensor.flip(0, 1) for name, tensor in self.state_dict().items()})

    def check(self) -> None:
        require_permutation(self.order)


def _apply(x: Tensor, form: Form) -> Tensor:
    if cpu.supports_mixer(form) and cpu.supports(x, form.coefficients):
        return cpu.structured_linear(x, form)
    if cpu.supports_mixer(form) and cpu.supports(x, form.coefficients, gradients=True):
        return cpu.apply_paths(x, form)
    if gpu.supports_mixer(form) and gpu.supports(x, form.coefficients):
        ways = (lambda: gpu.apply_paths(x, form)), (lambda: reference.apply_paths(x, form))
        return gpu.checked("mixer", x, form.kind, *ways)
    return reference.apply_paths(x, form)


def require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise UserError(f"{name} must be a whole number of at least 1, not {size!r}.")


def inverse_softplus(value: Tensor, floor: float = 1e-9) -> Tensor:
    """The parameter whose softplus is `value`. Softplus never reaches zero, hence the floor."""
    value = value.clamp_min(floor)
    return value + torch.log(-torch.expm1(-value))
