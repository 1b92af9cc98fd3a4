"""Tell `torch.export` from `torch.compile`."""

import torch


def is_exporting() -> bool:
    """Under `torch.compile`, torch 2.11's own function always says yes, and only its flag is right."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
