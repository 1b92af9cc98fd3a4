"""What `config.json` holds beside the record, so that no class loads a checkpoint without our loader.

transformers only warns of a quantization method that it does not know. But it refuses a `transformers_weights` that
names no weight file, whatever the options, and its error quotes that text. A class that loads one half of a model
sees only a sub-config, so each of those is marked too. The marks are in the file alone: loading takes them out.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from ..registry import METHOD, NEEDS_IMPORT

_MARK, _RECORD = "transformers_weights", "quantization_config"


def writing_marks(model: Any) -> AbstractContextManager[Any]:
    """Within this, the model's config is saved with them."""
    config_class, with_models = type(model.config), {type(getattr(each, "config", None)) for each in _models(model)}
    unmarked = config_class.to_diff_dict

    def mark(config: Any, written: dict[str, Any]) -> dict[str, Any]:
        for key, part in _parts(config):
            if type(part) in with_models and isinstance(written.get(key), dict):  # Others may refuse unknown keys.
                written[key] = mark(part, {**written[key], _RECORD: {"quant_method": METHOD, "is_part": True}})
        return {**written, _MARK: NEEDS_IMPORT}

    def to_diff_dict(config: Any) -> dict[str, Any]:
        return mark(config, unmarked(config)) if config is model.config else unmarked(config)

    return patch.object(config_class, "to_diff_dict", to_diff_dict)


def remove_marks(config: Any) -> None:
    if vars(config).get(_MARK) == NEEDS_IMPORT:
        delattr(config, _MARK)
    for _, part in _parts(config):
        if isinstance(record := vars(part).get(_RECORD), dict) and record.get("is_part"):
            delattr(part, _RECORD)
        remove_marks(part)


def _models(model: Any) -> Iterator[Any]:
    return (each for each in model.modules() if hasattr(each, "base_model_prefix"))


def _parts(config: Any) -> Iterator[tuple[str, Any]]:
    return ((key, part) for key in config.sub_configs if hasattr(part := getattr(config, key, None), "sub_configs"))
