"""The settings beside the graph, in the forms that transformers.js and onnxruntime-genai read."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...data.tasks.text import longest_input
from . import DATA, FILE
from .interface import PAST, PRESENT
from .runtime import Exported

GENAI_CONFIG = "genai_config.json"
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
_LONGEST = 2**20  # tokens, for a model that names no limit


def adapt_to_transformers_js(processor: Any, folder: Path) -> None:
    """With no dtype it asks for model_quantized.onnx in a page. It does not read chat_template.jinja."""
    own = {"dtype": "fp32", "use_external_data_format": (folder / DATA).exists()}
    _update(folder / "config.json", {"transformers.js_config": own})
    if isinstance(processor, PreTrainedTokenizerBase) and isinstance(processor.chat_template, str):
        _update(folder / "tokenizer_config.json", {"chat_template": processor.chat_template})


def save_genai_config(model: PreTrainedModel, exported: Exported, folder: Path) -> None:
    """onnxruntime-genai needs an end token, and one shape for all layers' caches. Other models get no config."""
    caches = [(shape[1], shape[3]) for name, shape in exported.shapes.items() if name.startswith(PAST)]
    if len({*caches}) != 1 or model.generation_config.eos_token_id is None:
        return
    config, settings, (key_heads, head_size) = model.config.get_text_config(), model.generation_config, caches[0]
    inputs = {name: name for name in exported.shapes if not name.startswith(PAST)}
    decoder = {
        "filename": FILE,
        "num_hidden_layers": len(caches) // 2,
        "num_key_value_heads": key_heads,
        "head_size": head_size,
        "inputs": inputs | {f"past_{each}_names": f"{PAST}.%d.{each}" for each in ("key", "value")},
        "outputs": {f"present_{each}_names": f"{PRESENT}.%d.{each}" for each in ("key", "value")},
    }
    ends = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    tokens = {"eos_token_id": ends, "pad_token_id": ends[0] if settings.pad_token_id is None else settings.pad_token_id}
    sizes = {"vocab_size": config.vocab_size, "context_length": (longest := min(longest_input(model), _LONGEST))}
    search = {name: value for name in _SAMPLING if (value := getattr(settings, name)) is not None}
    search |= {"max_length": longest, "past_present_share_buffer": False}
    described = {"type": "decoder", "decoder": decoder, **tokens, **sizes}
    _write(folder / GENAI_CONFIG, {"model": described, "search": search})


def _update(file: Path, settings: dict[str, Any]) -> None:
    _write(file, json.loads(file.read_bytes()) | settings)


def _write(file: Path, settings: dict[str, Any]) -> None:
    file.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
