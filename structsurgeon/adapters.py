"""The public way to a saved LoRA adapter."""

import os
from typing import Any

from torch import nn


def load_adapter(model: nn.Module, adapter: str | os.PathLike[str], **options: Any) -> Any:
    """`peft.PeftModel.from_pretrained` for a converted model. `merge_and_unload` on the result keeps the effect."""
    from .jobs.training import lora  # PEFT takes seconds to import.

    return lora.load_adapter(model, os.fspath(adapter), **options)
