"""Model surgery for pretrained Hugging Face models. Importing this package lets transformers load its checkpoints."""

from . import mixers
from .adapters import load_adapter
from .errors import UserError
from .jobs.convert import convert
from .layer import StructuredLinear

__all__ = ["StructuredLinear", "UserError", "convert", "load_adapter", "mixers"]
