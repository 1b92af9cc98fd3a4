"""transformers fills a tensor that the files lack with random numbers, and drops one that it cannot place."""

import re
from collections.abc import Callable, Collection
from typing import Any

from ..errors import UserError
from ..surgery.insertion import CHILD
from .names import Names


def require_complete(
    names: Names, ours: tuple[str, ...], guards: Collection[str], loading_info: Any, strike_out: Callable[[Any], None]
) -> None:
    """`ours` are the prefixes of the tensors that we add, and `guards` the replaced weights, which are saved empty."""
    absent = [key for key in loading_info.missing_and_mismatched() if key.startswith(ours)]
    hosts = (key.partition(f".{CHILD}.")[0] for key in loading_info.unexpected_keys if f".{CHILD}." in key)
    unplaced = [key for key, shape, _ in loading_info.mismatched_keys if not shape.numel()]
    unplaced += names.find(hosts).values()
    if absent or unplaced:
        loading_info.mismatched_keys.clear()  # Or transformers would advise to ignore them.
    if absent:
        raise UserError(f"The checkpoint is damaged: {min(absent)} is missing, or has the wrong shape.")
    if unplaced:
        raise UserError(
            f"{min(unplaced)} is converted, but the checkpoint's config has no place for that in a "
            f"{type(names.model).__name__}. Load it with the class that saved it."
        )
    # Before the class strikes out what it expects: GPT-2's `attn.bias` also matches a layer's `c_attn.bias`.
    guard = re.compile("|".join(rf"(^|\.){re.escape(names.without_prefix(name))}$" for name in guards) or "$^")
    loading_info.unexpected_keys = {key for key in loading_info.unexpected_keys if not guard.search(key)}
    inside = tuple(map(names.without_prefix, ours))
    if surplus := [key for key in loading_info.unexpected_keys if names.without_prefix(key).startswith(inside)]:
        raise UserError(f"The checkpoint is damaged: its config has no place for {min(surplus)}.")
    strike_out(loading_info)
    # Only another model than the saved one has tensors, such as a new head's, that the file need not hold.
    if loading_info.missing_keys and names.is_saved_model:
        raise UserError(f"The checkpoint is damaged: {min(loading_info.missing_keys)} is missing.")
