"""The choices that define a conversion."""

import dataclasses
from typing import Any

from .cores import CORES
from .errors import UserError, require_choice
from .fitting.effort import EFFORTS
from .mixers import MIXERS

NO_MIXER = "none"


@dataclasses.dataclass(frozen=True)
class Recipe:
    mixer: str = "bidiag"
    core: str = "sparse"
    keep: float = 0.5
    targets: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    effort: str = "default"
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("--mixer", self.mixer, [*MIXERS, NO_MIXER])
        require_choice("--core", self.core, CORES)
        require_choice("--effort", self.effort, EFFORTS)
        if not (isinstance(self.keep, int | float) and 0 < self.keep <= 1):
            raise UserError(f"--keep is a fraction above 0 and at most 1, such as 0.5, not {self.keep!r}.")
        if not (isinstance(self.seed, int) and 0 <= self.seed < 2**63):
            raise UserError(f"--seed must be a whole number from 0 to 2^63 - 1, not {self.seed!r}.")

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "targets": list(self.targets), "exclude": list(self.exclude)}
