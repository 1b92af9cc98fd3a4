"""Look up a private name when its feature is used, so that a library that renames it breaks nothing else."""

from importlib.metadata import version
from typing import Any

from ..errors import UserError


def private(library: str, owner: Any, name: str, feature: str) -> Any:
    """The attribute `name` of `owner`, which belongs to `library`."""
    if not hasattr(owner, name):
        raise UserError(
            f"{feature} needs `{name}`, which {library} {version(library)} does not have. "
            f"Upgrade structsurgeon, or install a version of {library} that it supports: `pip check` names those."
        )
    return getattr(owner, name)
