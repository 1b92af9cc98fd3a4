"""What a conversion must know of another runtime's files. `export/` has one of these for each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..models.slots import Slot


class Runtime(ABC):
    """It is made for one model, before that is converted."""

    name: ClassVar[str]  # as `--runtime` has it, and the key of its format in RUNTIME_FORMATS
    least_bits: ClassVar[float | None] = None  # Where `--bits` counts the codes alone, those of the smallest type.
    computes_in_float32: ClassVar[bool] = False  # and not in the model's dtype
    rounds_activations: ClassVar[bool] = False  # to 8 bits, in blocks as long as those of the weights

    @abstractmethod
    def why_unfit(self, slot: Slot) -> str | None:
        """What keeps a weight in floats, beside rows that no type suits."""

    @abstractmethod
    def fused(self, slot: Slot) -> str:
        """The name of the tensor that the runtime makes of it. The weights of one such tensor share a type."""

    def only_types(self, bits: float | None) -> tuple[str, ...] | None:
        """Where that `--bits` asks for some types alone."""
        return None

    def rows_written(self, slot: Slot) -> int:
        return len(slot.weight)

    def mean_row(self, slot: Slot, quantized: Sequence[Slot]) -> Tensor:
        """What is taken out of each row of an embedding. The files have no place for it."""
        return torch.zeros(slot.weight.shape[1])

    def scales_head(self, slot: Slot) -> bool:
        """Whether this is an output head whose inputs the norm before it can scale."""
        return False

    @abstractmethod
    def other_bytes(self, quantized: Sequence[Slot]) -> int:
        """At least what the weight files take beside the blocks of these slots."""

    @abstractmethod
    def save(self, processor: Any, report: Any, out: Path, side_files: Any) -> None:
        """Write the folder, once the model is converted. This may use the model up."""
