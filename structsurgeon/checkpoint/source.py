"""Open a model by its Hub id or folder, with errors that a user can act on."""

import json
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import ModelCard
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import cached_file
from yaml import YAMLError

from ..errors import UserError, first_line
from .loader import METHOD


def load_config(source: str) -> PreTrainedConfig:
    if not Path(source).is_dir() and (Path(source).exists() or source.startswith((".", "~", os.sep))):
        raise UserError(f"There is no folder {source}. A model is a Hub id, or a folder that holds config.json.")
    if Path(source).is_dir() and not Path(source, "config.json").is_file():
        raise UserError(f"The folder {source} holds no config.json, so it is not a model.")
    with _opening(source):
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


def surgery_record(config: PreTrainedConfig) -> dict | None:
    """What a converted model's config says of its conversion. None for any other model."""
    record = dict(getattr(config, "quantization_config", None) or {})
    return record if record.get("quant_method") == METHOD else None


def require_unconverted(config: PreTrainedConfig) -> None:
    if surgery_record(config):
        raise UserError("This model is already converted. Start from the original, or see `inspect --diagnose`.")
    if record := getattr(config, "quantization_config", None):
        method = dict(record).get("quant_method", "an unknown method")
        raise UserError(f"This model is quantized ({method}). Start from its unquantized original.")


def load_skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model with no weights, on the meta device."""
    model_class = _model_class(config)
    with _opening(config.name_or_path), torch.device("meta"):
        build = getattr(model_class, "from_config", None) or model_class._from_config
        return build(config, dtype=config.dtype or torch.float32)


def load_model(source: str, device: str = "cpu") -> PreTrainedModel:
    return load_model_and_leftovers(source, device)[0]


def load_model_and_leftovers(source: str, device: str) -> tuple[PreTrainedModel, list[str]]:
    """The model, and the names of the tensors in its files that its class has no place for."""
    config = load_config(source)
    with _opening(source):
        model, loading = _model_class(config).from_pretrained(source, dtype="auto", output_loading_info=True)
    missing, leftovers = sorted(loading["missing_keys"]), sorted(loading["unexpected_keys"])
    if missing:
        raise UserError(f"The weights of {source} lack {len(missing)} of the model's tensors, such as {missing[0]}.")
    if leftovers and not config.architectures:
        raise UserError(f"{source} would lose {leftovers[0]}. Name its class under `architectures` in config.json.")
    return model.to(device), leftovers


def source_bytes(source: str) -> int | None:
    """The size of the model's safetensors files, if it has such files."""
    index = fetch(source, "model.safetensors.index.json")
    names = {*json.loads(index.read_bytes())["weight_map"].values()} if index else {"model.safetensors"}
    return sum(file.stat().st_size for name in names if (file := fetch(source, name))) or None


def load_processor(source: str) -> PreTrainedTokenizerBase | ProcessorMixin | None:
    """The model's tokenizer or processor, or None if it comes with neither."""
    try:
        processor = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, ImportError):
        return None
    # A folder with no tokenizer files can still give a tokenizer, which knows only its special tokens.
    if isinstance(processor, PreTrainedTokenizerBase) and len(processor) <= len(processor.all_special_ids) + 1:
        return None
    return processor


def fetch(source: str | None, name: str) -> Path | None:
    """One file of a model's folder or repository, or None if it has none or cannot be reached."""
    if not source:
        return None
    try:
        found = cached_file(source, name)
    except (OSError, ValueError):
        return None
    return None if found is None else Path(found)


def card_metadata(source: str | None) -> dict[str, Any]:
    """What a derived model's card should say of `source`: its id, if it is on the Hub, and its licence."""
    metadata: dict[str, Any] = {} if not source or Path(source).exists() else {"base_model": source}
    if card := fetch(source, "README.md"):
        with suppress(ValueError, YAMLError):
            own = ModelCard(card.read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).data.to_dict()
            metadata |= {key: own[key] for key in ("license", "license_name", "license_link") if key in own}
    return metadata


def require_converted(source: str) -> dict[str, Any]:
    if (record := surgery_record(load_config(source))) is None:
        raise UserError(f"{source} is not a converted checkpoint. Run `structsurgeon convert` on it first.")
    return record


def require_alike(model: PreTrainedModel, other: PreTrainedModel) -> None:
    """Two models can be compared only if they read the same inputs and predict the same classes."""

    def traits(model: PreTrainedModel) -> dict[str, Any]:
        head = type(model).__name__.partition("For")[2] if not model.can_generate() else "generation"
        vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
        return {"task": head, "vocabulary": vocabulary, "number of classes": model.config.num_labels}

    for (trait, ours), theirs in zip(traits(model).items(), traits(other).values(), strict=True):
        if ours != theirs:
            raise UserError(f"{other.name_or_path} and {model.name_or_path} differ in {trait}: {theirs} and {ours}.")


def require_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"--device {device} cannot be used: {first_line(error)}") from None


def _model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that the model was saved from, which keeps its task head."""
    if not config.architectures:
        return transformers.AutoModel
    name = config.architectures[0]
    if not hasattr(transformers, name):
        raise UserError(f"transformers {transformers.__version__} has no model class {name}.")
    return getattr(transformers, name)


@contextmanager
def _opening(source: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError, pickle.PickleError, StrictDataclassError) as error:
        cause = "its weights do not have the shapes that its config gives" if "mismatched" in str(error) else None
        raise UserError(f"Cannot open the model {source!r}: {cause or first_line(error)}") from None
