"""What a weight format is. `solvers/feedback.py` drives any, and `nn/cores/quantized.py` makes a core of any."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from ..kernels.packing import CoreForm
from .ldl import LDL

PANEL = 2**22  # weights that are worked on at once, where a matrix can be taken in parts
Found = TypeVar("Found")


class Siblings(NamedTuple):
    """Layers that read one input, as q, k and v do. They have one H, which is factored once."""

    weights: Sequence[Tensor]  # as the model holds them
    factors: dict[Any, Any]


class Traits(NamedTuple):
    is_embedding: bool = False
    siblings: Siblings | None = None
    only_prefills: bool = False  # The model never decodes, so multiply-adds take its time, and not reading the weights.

    def shared(self, key: Any, compute: Callable[[], Found]) -> Found:
        """What a sibling computed of H for this key, which must then not be changed."""
        factors = {} if self.siblings is None else self.siblings.factors
        if key not in factors:
            factors[key] = compute()
        return factors[key]


class Tile(NamedTuple):
    """Weights that are quantized together. Their error E costs `row_feedback.T @ E @ column_feedback`, squared."""

    rows: Tensor  # (rows,), their indices in the matrix
    columns: Tensor  # (columns,), likewise
    targets: Tensor  # (rows, columns): the weights, plus what makes up for the errors of earlier tiles
    pivots: Tensor  # (columns,): what that square costs in each column
    column_feedback: Tensor  # (columns, columns), unit upper triangular
    row_feedback: Tensor | None  # (rows, rows), or None where G is diagonal


class Quantizer(ABC):
    """One matrix on its way into a format. The constructor works out all that does not depend on the budget.

    A unit is what takes a rate of its own: a row, a tile of rows or the whole matrix. Its choices are those rates.
    """

    rows: LDL  # of G
    columns: LDL  # of H, in the coordinates of `targets`
    sizes: Tensor  # (units, choices), in bytes. The first choice is the smallest.
    errors: Tensor  # (units, choices), as estimated
    fixed_bytes: int  # that no choice changes
    tile_widths: Sequence[int]  # The columns, in their order, are cut into tiles of these sizes.
    tile_height: int  # Where G is diagonal, a tile is a whole panel of rows instead.
    unit_height = 1  # No panel cuts through so many rows.

    @abstractmethod
    def __init__(
        self,
        weight: Tensor,
        fisher: Tensor,
        hessian: Tensor,
        traits: Traits,
        itemsize: int,
        rates: Sequence[Any] | None,
    ) -> None:
        """`itemsize` is that of the saved floats, and `rates` are the only bit widths or types to choose from."""

    @abstractmethod
    def choose(self, choices: Tensor) -> None:
        """choices: (units,). This comes before the methods below."""

    @abstractmethod
    def targets(self, rows: Tensor) -> Tensor:
        """These rows of the weight, as the codes are to give them."""

    @abstractmethod
    def quantize_tile(self, tile: Tile) -> Tensor:
        """Keeps the tile's codes, and returns its targets less what those stand for."""

    @abstractmethod
    def result(self) -> dict[str, Any]:
        """The arguments of `Format.pack`. Its floats are float32, with values that 16 bits hold exactly."""


@dataclasses.dataclass(frozen=True, eq=False)
class Format(ABC):
    """A quantized (rows, columns) matrix. A checkpoint stores its tensor fields, and only floats are trained."""

    kind: ClassVar[str]  # its key in FORMATS or RUNTIME_FORMATS
    quantizer: ClassVar[type[Quantizer]]
    has_own_mixer: ClassVar[bool] = False  # Then `--mixer none` rules it out, and fitted factors stand only ahead.

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def settings(self) -> dict[str, Any]:
        """What `empty` needs beside the shape, as JSON values."""
        return {}

    @classmethod
    def suits(cls, rows: int, columns: int) -> bool:
        """A matrix that it does not suit takes grouped integers, or for another runtime stays in floats."""
        return True

    @classmethod
    @abstractmethod
    def empty(cls, rows: int, columns: int, *settings: Any, **named: Any) -> Self:
        """Ready to take saved tensors. Raises `UserError` for settings that no such matrix has."""

    @classmethod
    @abstractmethod
    def sized(cls, rows: int, columns: int, spare: int) -> Self:
        """An empty one that takes about `spare` bytes more than the smallest."""

    @classmethod
    def least_bytes(cls, rows: int, columns: int, itemsize: int) -> int:
        with torch.device("meta"):
            tensors = cls.sized(rows, columns, 0).tensors().values()
        return sum(each.numel() * (itemsize if each.is_floating_point() else each.itemsize) for each in tensors)

    @classmethod
    @abstractmethod
    def pack(cls, *unpacked: Any, **named: Any) -> Self: ...

    @abstractmethod
    def check(self) -> None:
        """Raise `UserError` unless the tensors describe one matrix."""

    @abstractmethod
    def decode(self, rows: Tensor) -> Tensor:
        """`W[rows]` as (len(rows), columns), with gradients. Rows may repeat. No shape may depend on a value."""

    def decode_for_onnx(self) -> Tensor:
        """W, by operators that ONNX has. Its runtimes compute that once, when they load the graph."""
        return self.decode(self.every_row())

    def every_row(self) -> Tensor:
        return torch.arange(self.shape[0], device=next(iter(self.tensors().values())).device)

    def panels(self) -> Iterator[tuple[slice, Tensor]]:
        """The rows in parts, each as a slice and as indices, so that no matmul holds the whole weight."""
        rows = self.every_row()
        return ((panel, rows[panel]) for panel in panels(self.shape, PANEL // 4 if rows.is_cpu else PANEL * 4))

    def matmul(self, x: Tensor) -> Tensor:
        """`x @ W.T` in plain torch."""
        return torch.cat([x @ self.decode(rows).to(x.dtype).T for _, rows in self.panels()], -1)

    def kernel_form(self) -> CoreForm | None:
        """A format that has a kernel needs `gradients` too."""
        return None

    def gradients(self, gradient: Tensor, x: Tensor) -> list[Tensor]:
        """Of `matmul`, at x and at each float tensor, in any dtype."""
        raise NotImplementedError


def panels(shape: Sequence[int], size: int, multiple: int = 1) -> list[slice]:
    """A matrix's rows, in parts of about `size` weights."""
    height = max(1, size // shape[1] // multiple) * multiple
    return [slice(start, min(start + height, shape[0])) for start in range(0, shape[0], height)]


def typical_sizes(matrix: Tensor) -> Tensor:
    """Each row's mean size, with a few huge entries cut down. It is 0.8 of the deviation of a normal row."""
    sizes = matrix.abs()
    for _ in range(2):
        sizes.clamp_max_(5 * sizes.mean(1, keepdim=True))
    return sizes.mean(1).clamp_min(1e-12)


def in_halves(values: Tensor) -> Tensor:
    """Rounded to what both 16-bit formats hold, so that casting a model changes none of them."""
    return values.clamp(-(2**15), 2**15).bfloat16().half().to(values.dtype)
