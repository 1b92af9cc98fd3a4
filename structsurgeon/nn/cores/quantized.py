"""The core of any weight format."""

import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from ...errors import UserError
from ...formats.base import Format
from ...formats.matmul import decode_rows, matmul
from ...kernels.packing import CoreForm
from ...mixers.base import Mixer
from ...recipes.effort import Effort
from ...registry import FORMATS, RUNTIME_FORMATS
from ...solvers.allocation import Curve
from ...solvers.budget import Budget
from ...solvers.decorrelation import peel_mixers
from ...solvers.feedback import error_curve, quantize
from ...solvers.problem import Problem
from .base import WHOLE_MODEL, Core, Factorization


class Quantized(Core):
    """A format's floats are parameters and the rest are buffers, so neither training nor a cast touches the codes."""

    format: ClassVar[type[Format]]

    def __init__(self, in_features: int, out_features: int, checksum: str | None = None, **settings: Any) -> None:
        super().__init__(in_features, out_features)
        matrix = self.format.empty(out_features, in_features, **settings)
        self.coded_parameters, self._saved_checksum = in_features * out_features, checksum
        self._settings, self._names = matrix.settings(), [*matrix.tensors()]
        self._constants = {name: value for name, value in vars(matrix).items() if name not in self._names}
        for name, tensor in matrix.tensors().items():
            setattr(self, name, (nn.Parameter if tensor.is_floating_point() else nn.Buffer)(tensor))

    def __reduce_ex__(self, protocol: Any) -> Any:  # pickle cannot find a class that was made at run time.
        return _blank, (self.kind,), self.__getstate__()

    @classmethod
    def holding(cls, matrix: Format) -> Self:
        core = core_of(matrix.kind)(*matrix.shape[::-1], **matrix.settings())
        core.load_state_dict(matrix.tensors(), assign=True)
        return core

    @property
    def matrix(self) -> Format:
        return self.format(**{name: getattr(self, name) for name in self._names}, **self._constants)

    def settings(self) -> dict[str, Any]:
        return {"in_features": self.in_features, "out_features": self.out_features, **self._settings}

    def kernel_form(self) -> CoreForm | None:
        return self.matrix.kernel_form()

    def forward(self, x: Tensor) -> Tensor:
        return matmul(x, self.matrix)

    def rows(self, indices: Tensor) -> Tensor:
        return decode_rows(self.matrix, indices)

    def to_dense(self) -> Tensor:
        return decode_rows(self.matrix)

    def check(self) -> None:
        self.matrix.check()
        if self._saved_checksum not in (None, checksum(self.buffers())):
            raise UserError("the core's codes and scales do not have their checksum")

    def describe(self) -> dict[str, Any]:
        is_meta = next(self.buffers()).is_meta
        return {**super().describe(), "checksum": self._saved_checksum if is_meta else checksum(self.buffers())}

    @classmethod
    def sized(cls, in_features: int, out_features: int, budget: Budget) -> Self:
        spare = max(0, budget.amount - cls.format.least_bytes(out_features, in_features, budget.dtype.itemsize))
        return cls.holding(cls.format.sized(out_features, in_features, spare))

    @classmethod
    def least_mixers(cls, shape: Sequence[int], mixer: type[Mixer], budget: Budget, effort: Effort) -> list[Mixer]:
        return []

    @classmethod
    def fit(cls, problem: Problem, budget: Budget, effort: Effort) -> Self:
        return cls.holding(quantize(problem, cls.format, budget))

    @classmethod
    def factorize(cls, problem: Problem, mixer: type[Mixer], budget: Budget, effort: Effort) -> Factorization:
        """A side has a mixer only where that gains more than its bytes would as codes."""
        in_mixer, out_mixer, inner = peel_mixers(problem, mixer.factors, cls.format, budget, effort.depth)
        mixers = [each for each in (in_mixer, out_mixer) if each is not None]
        left = budget.less(*mixers).amount - budget.header * sum(len(each.state_dict()) for each in mixers)
        if left < cls.format.least_bytes(len(inner.weight), len(inner.hessian), budget.dtype.itemsize):
            return Factorization(cls.fit(problem, budget, effort))
        return Factorization(cls.fit(inner, budget._replace(amount=left), effort), in_mixer, out_mixer)

    @classmethod
    def trading_group(cls, block: str, measured: bool) -> str | None:
        return WHOLE_MODEL

    @classmethod
    def error_curve(cls, problem: Problem, budget: Budget) -> Curve:
        return error_curve(problem, cls.format, budget)


def checksum(buffers: Iterable[Tensor]) -> str:
    """Every byte is a valid code or scale, so nothing else can tell that one is damaged."""
    crc = 0
    for tensor in buffers:
        crc = zlib.crc32(tensor.cpu().contiguous().numpy().data, crc)
    return f"{crc:08x}"


@functools.cache
def core_of(kind: str) -> Any:
    format = (FORMATS if kind in FORMATS else RUNTIME_FORMATS)[kind]
    return type(format.__name__, (Quantized,), {"kind": kind, "format": format, "__module__": __name__})


def _blank(kind: str) -> Quantized:
    return object.__new__(core_of(kind))
