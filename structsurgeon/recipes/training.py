"""The choices that define a fine-tuning run."""

import dataclasses
import math

from ..errors import UserError, require_choice

LEARNING_RATES = {"full": 1e-4, "mixers": 5e-4, "lora": 3e-4}
SAMPLED_TOKENS = 102_400  # The length of a run that has neither data nor a limit.
PRECISIONS = ("no", "bf16", "fp16")


@dataclasses.dataclass(frozen=True)
class Options:
    """The run ends at the first of its limits, or after one pass over the data where it has none."""

    method: str = "full"
    max_tokens: int | None = None
    max_steps: int | None = None
    max_minutes: float | None = None
    learning_rate: float | None = None
    batch_tokens: int = 1024
    batches_per_step: int | None = None
    task_weight: float | None = None
    lora_rank: int = 8
    evaluations: int = 5
    gradient_checkpointing: bool = False
    mixed_precision: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("--method", self.method, LEARNING_RATES)
        require_choice("--mixed-precision", self.mixed_precision or "no", PRECISIONS)
        for name, value in dataclasses.asdict(self).items():
            counts = isinstance(value, int | float) and name not in ("task_weight", "gradient_checkpointing", "seed")
            if counts and not 0 < value < math.inf:
                raise UserError(f"--{name.replace('_', '-')} must be above 0, not {value}.")
        if self.batch_tokens < 8:
            raise UserError(f"--batch-tokens must be at least 8, not {self.batch_tokens}.")
        if not 0 <= (self.task_weight or 0) <= 1:
            raise UserError(f"--task-weight is a fraction from 0 to 1, not {self.task_weight}.")
        if not 0 <= self.seed < 2**32:
            raise UserError(f"--seed must be from 0 to 2^32 - 1, not {self.seed}.")

    @property
    def most_tokens(self) -> int | None:
        """About the most that the run can use, where its limits tell."""
        by_steps = self.max_steps and self.max_steps * (self.batches_per_step or 1) * self.batch_tokens
        return min(filter(None, (self.max_tokens, by_steps)), default=None)
