"""Model surgery for pretrained Hugging Face models. Importing this package lets transformers load its checkpoints.

It imports neither torch nor transformers until they are needed, so that the command line answers at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import UserError
from .integrations.import_hook import import_after

if TYPE_CHECKING:
    from . import mixers
    from .commands.convert_loaded import convert
    from .nn.linear import StructuredLinear

__version__ = "0.1.0"
__all__ = ["StructuredLinear", "UserError", "convert", "mixers"]
_HOMES = {"StructuredLinear": ".nn.linear", "convert": ".commands.convert_loaded"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return (
        getattr(import_module(_HOMES[name], __name__), name) if name in _HOMES else import_module(f".{name}", __name__)
    )


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


import_after("transformers.quantizers", f"{__name__}.checkpoint.loader")
import_after("peft", f"{__name__}.training.lora")
