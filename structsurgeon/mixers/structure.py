"""What mixers and cores have in common: a description that rebuilds them from a checkpoint."""

import inspect
from abc import ABC
from typing import Any, ClassVar, Self

from torch import nn

from ..errors import UserError
from ..registry import CORES, DEEPEST, MIXERS, WIDEST

_LIMITS = {
    "depth": DEEPEST,
    "terms": DEEPEST,
    "fan_out": DEEPEST,
    **dict.fromkeys(("kept", "outliers", "total_width"), WIDEST**2),
}


class Structure(nn.Module, ABC):
    """A class that sets `kind` can stand in a checkpoint under that name."""

    kind: ClassVar[str]
    _kinds: ClassVar[dict[str, type["Structure"]]] = {}

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            cls._kinds[cls.kind] = cls

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON values. By default each is kept in the attribute of its name."""
        return {name: getattr(self, name) for name in inspect.signature(self._kinds[self.kind]).parameters}

    def check(self) -> None:
        """Raise `UserError` if loaded tensors of the right shapes still disagree with each other."""

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, **self.settings()}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        """A module of the shape that `describe` recorded, ready to take its saved tensors."""
        settings = dict(description)
        kind = settings.pop("kind")
        if kind not in cls._kinds:
            _ = *MIXERS.values(), *CORES.values()  # Looking a class up imports it, which records its kinds.
        found = cls._kinds.get(kind)
        if found is None or not issubclass(found, cls):
            raise UserError(f"this version of structsurgeon has no {cls.__name__.lower()} of kind {kind!r}")
        for name, size in settings.items():
            limit = _LIMITS.get(name, WIDEST)
            if isinstance(size, int) and not 0 <= size <= limit:
                allowed = "the least is 0" if size < 0 else f"the limit is {limit:,}"
                raise UserError(f"it declares a {name} of {size:,}, and {allowed}")
        return found(**settings)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings().items())
