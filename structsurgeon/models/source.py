"""Open a model by its Hub id or folder, with errors that a user can act on."""

import dataclasses
import functools
import json
import os
import pickle
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import HfApi, ModelCard, is_offline_mode
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils import cached_file
from yaml import YAMLError

from ..errors import UserError, explained, first_line, missing_package, require_choice
from ..integrations.transformers import from_config, unused_tensors
from ..recipes.recipe import DTYPES
from ..registry import METHOD, NEEDS_IMPORT
from .precision import HALVES, remember_float32
from .quantized import declared_methods, refusal, require_floats

_MERGE = "Merge it into its base with PEFT's `merge_and_unload()`, and use the model that this gives."
_CARD_KEYS = "license", "license_name", "license_link", "pipeline_tag", "library_name", "language"
_CAUSES = {
    "trust_remote_code": "it comes with code of its own. Pass --trust-remote-code if you have read and trust that.",
    "gated repo": "it is gated. Ask for access on its Hub page, then run `hf auth login` or set HF_TOKEN.",
    "mismatched": "its weights do not have the shapes that its config gives.",
    NEEDS_IMPORT: "its weights are converted, and its config has lost the `quantization_config` with their shapes.",
    "JSONDecodeError": "one of its JSON files is cut short or damaged. Fetch it again.",
    **dict.fromkeys(("while deserializing", "EOFError"), "a weight file is cut short or damaged. Fetch it again."),
}
# Buffers that older releases of transformers saved, and that a model now computes.
_CONSTANTS = re.compile(r"(att\w+\.(masked_)?bias|causal_mask|inv_freq|position_ids|position_index|coder\.version)$")


@dataclasses.dataclass(frozen=True)
class Source:
    """A Hub id or a folder, and the options of `from_pretrained`."""

    name: str
    revision: str | None = None
    dtype: str = "auto"
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        require_choice("--dtype", self.dtype, DTYPES)

    def __str__(self) -> str:
        return self.name

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def base_name(self) -> str:
        """The last part of its Hub id or of its folder's path."""
        return Path(self.name).resolve().name

    def config(self) -> PreTrainedConfig:
        path = Path(self.name)
        if not path.is_dir() and (path.exists() or self.name.startswith((".", "~", os.sep))):
            raise UserError(f"There is no folder {self}. A model is a Hub id, or a folder that holds config.json.")
        if path.is_dir() and not (path / "config.json").is_file():
            self.require_no_adapter()
            if any(path.glob("*.gguf")):
                raise UserError(f"The folder {self} holds a GGUF file, which only runtimes such as llama.cpp open.")
            raise UserError(f"The folder {self} holds no config.json, so it is not a model.")
        with self._opening():
            return transformers.AutoConfig.from_pretrained(self.name, **self._options)

    def require_no_adapter(self) -> None:
        """transformers would load it on top of the weights, and then save nothing else."""
        if self.fetch("adapter_config.json"):
            raise UserError(f"{self} holds a PEFT adapter. {_MERGE} To go without it, move adapter_config.json away.")

    def require_floats(self, model: Callable[[], PreTrainedModel], *, download: bool) -> None:
        """Unless transformers knows how the weights are quantized, they must not be. This reads only headers."""
        if (file := self.fetch("config.json", download=download)) is None:
            return
        with self._opening():
            config = json.loads(file.read_bytes())
            record = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
            is_known = record and record.get("quant_method", "bitsandbytes") in (
                *AUTO_QUANTIZER_MAPPING,
                "bitsandbytes",
            )
            if not (is_known or config.get("transformers_weights") == NEEDS_IMPORT):
                require_floats(self._stored_files(download=download), model, _CONSTANTS)

    def skeleton(self) -> PreTrainedModel:
        """The model with no weights, on the meta device."""
        config = self.config()
        dtype = config.dtype or torch.float32 if self.dtype == "auto" else getattr(torch, self.dtype)
        model_class = self._model_class(config)
        with self._opening(), torch.device("meta"):
            if hasattr(model_class, "from_config"):
                model = model_class.from_config(config, dtype=dtype, trust_remote_code=self.trust_remote_code)
            else:
                model = from_config(model_class, config, dtype)
            # T5's config class ties the head whatever the file says, and loading then finds the two weights apart.
            stated = PreTrainedConfig.get_config_dict(self.name, revision=self.revision)[0].get("tie_word_embeddings")
            if stated is False and isinstance(head := model.get_output_embeddings(), torch.nn.Linear):
                head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
        return model

    def model(self, device: str = "cpu") -> PreTrainedModel:
        return self.model_and_leftovers()[0].to(device)

    def model_and_leftovers(self) -> tuple[PreTrainedModel, list[str]]:
        """The model, mapped from its files, and the names of the tensors there that its class has no place for."""
        config = self.config()
        model_class = self._model_class(config)
        self.require_floats(self.skeleton, download=True)
        options = self._options if hasattr(model_class, "from_config") else {"revision": self.revision}
        with self._opening(), unused_tensors(PreTrainedModel) as unused:
            model, loading = model_class.from_pretrained(
                self.name, dtype=self.dtype, output_loading_info=True, **options
            )
        # Only SpecAugment reads this, which no command turns on, and many speech checkpoints leave it out.
        unread = {name for name in loading["missing_keys"] if name.endswith("masked_spec_embed")}
        for name in unread:
            model.get_parameter(name).data.zero_()
        if missing := sorted({*loading["missing_keys"]} - unread):
            raise UserError(f"The weights of {self} lack {len(missing)} of the model's tensors, such as {missing[0]}.")
        leftovers = sorted(name for name in unused if not _CONSTANTS.search(name))
        if (lost := [name for name in leftovers if name in loading["unexpected_keys"]]) and not config.architectures:
            raise UserError(f"{self} would lose {lost[0]}. Name its class under `architectures` in config.json.")
        if self.dtype == "auto" and model.dtype in HALVES:
            remember_float32(model, self._stored_files())
        return model, leftovers

    def processor(self) -> Any:
        """The model's tokenizer or processor, or None if it comes with neither."""
        try:
            processor = transformers.AutoProcessor.from_pretrained(self.name, **self._options)
        except Exception as error:  # tokenizers raises that very class for a damaged file.
            has_tokenizer = any(map(self.fetch, ("tokenizer.json", "tokenizer_config.json")))
            has_processor = any(map(self.fetch, ("preprocessor_config.json", "processor_config.json")))
            if not (has_tokenizer or has_processor):
                return None
            # A model may come with only one half of its family's processor, as Gemma 3 for text alone does.
            errors = [error]  # Only the halves' errors name a missing package: AutoProcessor hides them.
            for half in ("AutoTokenizer",) if has_tokenizer else ("AutoFeatureExtractor", "AutoImageProcessor"):
                try:
                    processor = getattr(transformers, half).from_pretrained(self.name, **self._options)
                    if not (has_tokenizer and has_processor):
                        break
                except Exception as more:
                    errors.append(more)
            else:
                cause = next(filter(None, map(missing_package, errors)), _cause(errors[-1] if has_tokenizer else error))
                raise UserError(f"Cannot open the tokenizer or processor of {self.name!r}: {cause}") from None
        # A folder with no tokenizer files can still give a tokenizer, which knows only its special tokens.
        if isinstance(processor, PreTrainedTokenizerBase) and len(processor) <= len(processor.all_special_ids) + 1:
            return None
        return processor

    def fetch(self, name: str, *, download: bool = True) -> Path | None:
        """One of the model's files, or None if it has none or cannot be reached."""
        try:
            found = self.name and cached_file(self.name, name, revision=self.revision, local_files_only=not download)
        except (OSError, ValueError):
            return None
        return Path(found) if found else None

    def listing(self) -> tuple[dict[str, int], bool]:
        """The size of each file that is not hidden, and whether those are all: offline, only the cache is seen."""
        if self.is_local:
            return _sizes_in(Path(self.name)), True
        try:
            tree = [*HfApi().list_repo_tree(self.name, recursive=True, revision=self.revision)]
        except Exception:  # The client raises the errors of whichever HTTP library it is built on.
            config = self.fetch("config.json")
            return _sizes_in(config.parent) if config else {}, False
        return {each.path: each.size for each in tree if hasattr(each, "size") and not _is_hidden(each.path)}, True

    def stored_bytes(self) -> int | None:
        """The size of the model's safetensors files, if it has such files."""
        return sum(file.stat().st_size for file in self._weight_files("model.safetensors")) or None

    def _stored_files(self, *, download: bool = True) -> list[Path]:
        """Those that transformers loads. The config may name them."""
        config = self.fetch("config.json", download=download)
        if config and (named := json.loads(config.read_bytes()).get("transformers_weights")) not in (
            None,
            NEEDS_IMPORT,
        ):
            return self._weight_files(named.removesuffix(".index.json"), download)
        return self._weight_files("model.safetensors", download) or self._weight_files("pytorch_model.bin", download)

    def _weight_files(self, whole: str, download: bool = True) -> list[Path]:
        """The file of that name, or its shards."""
        fetch = functools.partial(self.fetch, download=download)
        index = None if fetch(whole) else fetch(f"{whole}.index.json")
        with explained(f"{index} is damaged", ValueError, KeyError, TypeError, AttributeError):
            names = {*json.loads(index.read_bytes())["weight_map"].values()} if index else {whole}
        return [file for name in sorted(names) if (file := fetch(name))]

    def card_metadata(self) -> dict[str, Any]:
        """What a derived model's card should say of this one: its id, if it is on the Hub, and its own card's keys."""
        on_hub = not self.is_local and self.fetch("config.json")  # A folder may be gone since it was loaded.
        metadata: dict[str, Any] = {"base_model": self.name} if on_hub else {}
        if card := self.fetch("README.md"):
            with suppress(ValueError, TypeError, YAMLError, RecursionError):
                own = ModelCard(card.read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).data.to_dict()
                metadata |= {key: own[key] for key in _CARD_KEYS if _is_text(own.get(key))}
        return metadata

    def is_converted(self) -> bool:
        return _surgery_record(self.config()) is not None

    def record(self) -> dict[str, Any]:
        """What a converted model's config says of its conversion."""
        if (record := _surgery_record(config := self.config())) is None:
            if method := next(declared_methods(config.to_dict()), None):
                raise UserError(f"{self} is quantized as {method}, and this command needs structsurgeon's own formats.")
            raise UserError(f"{self} is not a converted checkpoint. Run `structsurgeon convert` on it first.")
        if not (isinstance(record.get("recipe"), dict) and isinstance(record.get("source", ()), str | None)):
            raise UserError(f"The config of {self} is damaged: it lacks the conversion's source or recipe.")
        return record

    def original(self, named: str | None, record: Any = None) -> "Source | None":
        """The model `named`, or else the one that this was converted from, at the revision that was used.

        An export's config does not say that, so its report is given as the `record`.
        """
        record = record or (self.record() if self.is_converted() else {})
        name = named or record.get("source")
        recipe = record.get("recipe", {}) if name == record.get("source") else {}
        dtype = recipe.get("dtype", "auto") if self.dtype == "auto" else self.dtype
        return Source(name, recipe.get("revision"), dtype, self.trust_remote_code) if name else None

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def _model_class(self, config: PreTrainedConfig) -> Any:
        """The class that the model was saved from, which keeps its task head, or the Auto class that finds it."""
        if not config.architectures:
            return transformers.AutoModel
        name = config.architectures[0]
        own = own_auto_class(name, getattr(config, "auto_map", None))
        if own and (self.trust_remote_code or not hasattr(transformers, name)):
            name = own
        if not hasattr(transformers, name):
            raise UserError(f"transformers {transformers.__version__} has no model class {name}.")
        model_class = getattr(transformers, name)
        return transformers.AutoModel if self._embeds_without_its_head(model_class) else model_class

    def _embeds_without_its_head(self, model_class: Any) -> bool:
        """A sentence-transformers model may name the class that it was trained from, as all-mpnet-base-v2 does."""
        may = model_class.__name__.endswith("ForMaskedLM") and hasattr(model_class, "base_model_prefix")
        if not (may and self.fetch("modules.json") and (file := self.fetch("model.safetensors"))):
            return False
        with self._opening(), safe_open(file, "pt") as tensors:
            return model_class.base_model_prefix not in {name.partition(".")[0] for name in tensors.offset_keys()}

    def _opening(self) -> AbstractContextManager[None]:
        general = EOFError, OSError, ValueError, RuntimeError, ImportError, TypeError, KeyError, AttributeError
        formats = SafetensorError, pickle.PickleError, StrictDataclassError, ArithmeticError
        return explained(f"Cannot open the model {self.name!r}", *general, *formats, cause=_cause)


def _sizes_in(folder: Path) -> dict[str, int]:
    entries = [entry for entry in folder.iterdir() if not _is_hidden(entry.name)]
    files = (file for entry in entries for file in (entry, *entry.rglob("*")) if file.is_file())
    sizes = {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
    return {name: size for name, size in sizes.items() if not _is_hidden(name)}


def _is_text(value: Any) -> bool:
    return all(isinstance(each, str) for each in (value if isinstance(value, list) else [value]))


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))


def _cause(error: Exception) -> str:
    if is_offline_mode() and "cached files" in str(error):
        return "it is not in the cache, and HF_HUB_OFFLINE is set."
    return next((cause for sign, cause in _CAUSES.items() if sign in repr(error)), first_line(error))


def own_auto_class(architecture: str, auto_map: dict[str, Any] | None) -> str | None:
    """The Auto class that reaches a model's own code, if it has any."""
    autos = [auto for auto, path in (auto_map or {}).items() if str(path).endswith(f".{architecture}")]
    return next(filter(str.isidentifier, reversed(autos)), None)


def _surgery_record(config: PreTrainedConfig) -> dict[str, Any] | None:
    record = dict(getattr(config, "quantization_config", None) or {})
    return record if record.get("quant_method") == METHOD else None


def require_unconverted(config: PreTrainedConfig) -> None:
    if _surgery_record(config):
        raise UserError("This model is already converted. Start from the original, or see `inspect --diagnose`.")
    if method := next(declared_methods(config.to_dict()), None):
        raise refusal(method)
    if 0 < getattr(config, "rescale_every", 0) < config.get_text_config().to_dict().get("num_hidden_layers", 0):
        raise UserError("This model rescales its own weights when it runs. Set `rescale_every` to 0 in its config.")


def require_no_adapter(model: PreTrainedModel) -> None:
    if any(type(module).__module__.startswith("peft.") for module in model.modules()):
        raise UserError(f"This model has a PEFT adapter. {_MERGE}")


def require_alike(model: PreTrainedModel, other: PreTrainedModel) -> None:
    """Two models can be compared only if they read the same inputs and predict the same classes."""

    def traits(model: PreTrainedModel) -> dict[str, Any]:
        head = type(model).__name__.partition("For")[2] if not model.can_generate() else "generation"
        vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
        return {"task": head, "vocabulary": vocabulary, "number of classes": model.config.num_labels}

    for (trait, ours), theirs in zip(traits(model).items(), traits(other).values(), strict=True):
        if ours != theirs:
            raise UserError(f"{other.name_or_path} and {model.name_or_path} differ in {trait}: {theirs} and {ours}.")
