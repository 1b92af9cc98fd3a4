"""What runs a saved model: Python with its own class and library, or another runtime's commands."""

import json
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..models.source import own_auto_class
from ..registry import MODELFILE
from .schema import Report

SENTENCE_TRANSFORMERS = "sentence-transformers"
_THEIR_CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")


class Usage(NamedTuple):
    library: str  # as the Hub names it
    imports: str
    call: str


def usage_of(report: Report, folder: Path, name: str) -> Usage:
    """For the model in `folder`, which its user will know as `name`."""
    config = json.loads((folder / "config.json").read_bytes())
    model_class = (config.get("architectures") or ["AutoModel"])[0]
    own = own_auto_class(model_class, config.get("auto_map")) if any(folder.glob("*.py")) else None
    arguments = repr(name) + ", trust_remote_code=True" * bool(own)
    if wrapper := _sentence_class(report, folder, model_class):
        return Usage(SENTENCE_TRANSFORMERS, f"from sentence_transformers import {wrapper}", f"{wrapper}({arguments})")
    loader = own or model_class
    return Usage("transformers", f"from transformers import {loader}", f"{loader}.from_pretrained({arguments})")


def runtime_commands(report: Report, folder: str) -> list[str]:
    """For the files of `--runtime gguf` or `--runtime vllm` in `folder`, and none for others."""
    folder = f"./{folder}" if folder.startswith("-") else folder
    if "gguf" not in report:
        return [shlex.join(["vllm", "serve", folder])] * (report["recipe"].get("runtime") == "vllm")
    file, use = report["gguf"]["file"], report["gguf"]["use"]
    name = re.sub("[^a-z0-9]+", "-", file.removesuffix(".gguf").lower())[:64].strip("-") or "model"
    create = shlex.join(["ollama", "create", name, "-f", f"{folder}/{MODELFILE}"])
    program, *options = {
        "chat": ["llama-cli"],
        "complete": ["llama-completion", "-n", "30", "-p", "Once upon a time"],
        "embed": ["llama-server", "--embeddings"],
    }[use]
    ollama = create if use == "embed" else f"{create} && ollama run {name}"
    return [ollama, shlex.join([program, "-m", f"{folder}/{file}", *options])]


def _sentence_class(report: Report, folder: Path, model_class: str) -> str | None:
    """Older rerankers have no modules, and only their card says whose they are."""
    reranks, has_modules = model_class.endswith("ForSequenceClassification"), (folder / "modules.json").exists()
    if not (has_modules or (reranks and report.get("source_card", {}).get("library_name") == SENTENCE_TRANSFORMERS)):
        return None
    with suppress(OSError, ValueError, LookupError, TypeError):
        stated = json.loads((folder / "config_sentence_transformers.json").read_bytes())["model_type"]
        if stated in _THEIR_CLASSES:
            return stated
    return "CrossEncoder" if reranks else "SentenceTransformer"
