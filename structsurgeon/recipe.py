"""The choices that define a conversion."""

import dataclasses
from typing import Any

from .cores import CORES
from .errors import UserError, require_choice
from .fitting.effort import EFFORTS
from .mixers import MIXERS

NO_MIXER = "none"
BEFORE_MLP, SEQUENCE = INSERTIONS = ("before-mlp", "sequence")


@dataclasses.dataclass(frozen=True)
class Recipe:
    mixer: str = "bidiag"
    core: str = "sparse"
    keep: float = 0.5
    targets: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    effort: str = "default"
    seed: int = 0
    insert: str | None = None

    def __post_init__(self) -> None:
        require_choice("--mixer", self.mixer, [*MIXERS, NO_MIXER])
        require_choice("--core", self.core, CORES)
        require_choice("--effort", self.effort, EFFORTS)
        if not (isinstance(self.keep, int | float) and 0 < self.keep <= 1):
            raise UserError(f"--keep is a fraction above 0 and at most 1, such as 0.5, not {self.keep!r}.")
        if not (isinstance(self.seed, int) and 0 <= self.seed < 2**63):
            raise UserError(f"--seed must be a whole number from 0 to 2^63 - 1, not {self.seed!r}.")
        if (fixed := CORES[self.core].fixed_keep) not in (None, self.keep):
            raise UserError(f"--core {self.core} always keeps {fixed} of a layer. Leave out --keep.")
        if self.insert is not None:
            require_choice("--insert", self.insert, INSERTIONS)
            able = [name for name, mixer in MIXERS.items() if self.insert == BEFORE_MLP or mixer.along_sequence]
            require_choice(f"With --insert {self.insert}, --mixer", self.mixer, able)
            if (self.core, self.keep) != (Recipe.core, Recipe.keep):
                raise UserError("--insert replaces nothing, so --core and --keep do not apply.")

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "targets": list(self.targets), "exclude": list(self.exclude)}
