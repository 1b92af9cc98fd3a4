"""What we need of transformers that it does not make public. Importing this does not import transformers."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar
from unittest.mock import patch

from .guard import private

_Class = TypeVar("_Class", bound=type)
_KEY_CHECK = "_adjust_missing_and_unexpected_keys"
_private = functools.partial(private, "transformers")


def initialized(cls: _Class) -> _Class:
    """A class of modules or tensors that transformers' initializers pass by."""
    cls._is_hf_initialized = True  # type: ignore[attr-defined]
    return cls


def from_config(model_class: Any, config: Any, dtype: Any) -> Any:
    return _private(model_class, "_from_config", "Building a model without its weights")(config, dtype=dtype)


@contextmanager
def unused_tensors(base_class: type) -> Iterator[set[str]]:
    """The tensors that loading finds no place for, taken before a model's class strikes out those that it expects."""
    unused, strike_out = set[str](), _private(base_class, _KEY_CHECK, "Opening a model")

    def noting(model: Any, loading_info: Any) -> None:
        unused.update(loading_info.unexpected_keys)
        strike_out(model, loading_info)

    with patch.object(base_class, _KEY_CHECK, noting):
        yield unused


def around_key_check(model: Any, check: Callable[[Any, Callable[[Any], None]], None]) -> None:
    """Once the weights are in, `check(loading_info, strike_out)` runs in place of `strike_out(loading_info)`."""
    strike_out = _private(model, _KEY_CHECK, "Loading a converted model")

    def once(loading_info: Any) -> None:
        delattr(model, _KEY_CHECK)
        check(loading_info, strike_out)

    setattr(model, _KEY_CHECK, once)


@functools.cache
def around_saving(wrapper: Callable[..., Any]) -> None:
    """From now on, every model saves with `wrapper(save_pretrained, model, ...)`."""
    base_class = import_module("transformers").PreTrainedModel
    save = base_class.save_pretrained

    @functools.wraps(save)
    def wrapped(*args: Any, **options: Any) -> Any:
        return wrapper(save, *args, **options)

    base_class.save_pretrained = wrapped


def unsaved_names(model: Any) -> Any:
    return _private(model, "_keys_to_ignore_on_save", "Measuring a model's size") or ()


def as_saved(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """transformers saves some tensors under older names, and splits fused experts."""
    loading = import_module("transformers.core_model_loading")
    return _private(loading, "revert_weight_conversion", "Measuring a model's size")(model, tensors)


def renaming_on_load(model: Any) -> Callable[[str], str]:
    """From a tensor's name in the files to its name in this model, but for the base model's prefix."""
    loading, mapping = (import_module(f"transformers.{name}") for name in ("core_model_loading", "conversion_mapping"))
    conversions = _private(mapping, "get_model_conversion_mapping", "Loading a converted model")(model)
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    return functools.partial(
        _private(loading, "apply_renamings", "Loading a converted model"), weight_renamings=renamings
    )


def exchange_ties(model: Any, declared: Any, expanded: dict[str, str]) -> tuple[Any, dict[str, str]]:
    """Set the tied weights, as the class declares them and as full names. Gives those that the model had."""
    before = _private(model, "_tied_weights_keys", "Quantizing an embedding"), model.all_tied_weights_keys
    model._tied_weights_keys, model.all_tied_weights_keys = declared, expanded
    return before


def gate_of(experts: Any) -> Callable[..., Any]:
    return _private(experts, "_apply_gate", "Converting fused experts")


def norm_after(experts: Any) -> Callable[..., Any]:
    return _private(experts, "_apply_post_expert_norm", "Converting fused experts")


def attention_implementation(config: Any) -> Any:
    return _private(config, "_attn_implementation", "Caching a conversion's work")


def supports_sdpa(model: Any) -> bool:
    return _private(model, "_supports_sdpa", "--format onnx")


def records_outputs(hook: Any) -> bool:
    """transformers leaves these hooks on a model that was once asked for its hidden states. They idle otherwise."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def compiles_whole(model: Any) -> bool:
    return _private(model, "_can_compile_fullgraph", "--compile")


def compile_on_any_device(compile_config: Any) -> None:
    """`generate` otherwise compiles only for accelerators."""
    _private(compile_config, "_compile_all_devices", "--compile")
    compile_config._compile_all_devices = True
