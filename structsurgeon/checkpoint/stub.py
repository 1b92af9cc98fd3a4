"""A few lines of code in a checkpoint, by which a tool that takes only a model's name comes to import this package."""

import json
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..registry import STUB

_ENTRY = f"{STUB.removesuffix('.py')}.Config"
_CODE = '''"""Imports the installed structsurgeon, which lets transformers load this checkpoint."""

from transformers import AutoConfig, PreTrainedConfig

try:
    import structsurgeon  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("This model needs the package structsurgeon. Its README.md says how to install that.") from error


class Config(PreTrainedConfig):
    @classmethod
    def from_pretrained(cls, name, **options):
        return AutoConfig.from_pretrained(name, **{**options, "trust_remote_code": False})
'''


def stub_files(folder: Path) -> dict[str, str]:
    """The stub, and then the folder's config.json as it must become."""
    config = json.loads((folder / "config.json").read_bytes())
    classes = config.get("auto_map") or {}
    if classes.get("AutoConfig", _ENTRY) != _ENTRY:
        raise UserError(f"{folder} has a config class of its own. Add `import structsurgeon` to that class's file.")
    config["auto_map"] = classes | {"AutoConfig": _ENTRY}
    return {STUB: _CODE, "config.json": json.dumps(config, indent=2, sort_keys=True) + "\n"}


def forget_stub(config: Any) -> None:
    """`save_pretrained` would write the entry without its file."""
    if (getattr(config, "auto_map", None) or {}).get("AutoConfig") == _ENTRY:
        del config.auto_map["AutoConfig"]
        if not config.auto_map:
            del config.auto_map
