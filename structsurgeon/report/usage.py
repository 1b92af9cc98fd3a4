"""What runs a saved model: Python with its own class and library, or another runtime's commands."""

import json
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..models.source import own_auto_class
from ..models.uses import CHAT_EXAMPLE, RANKING, Use, use_of
from ..registry import MODELFILE
from .schema import Report

SENTENCE_TRANSFORMERS = "sentence-transformers"
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}
_THEIR_CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")


class Usage(NamedTuple):
    library: str  # as the Hub names it
    imports: str
    call: str


def usage_of(report: Report, folder: Path, name: str) -> Usage:
    """For the model in `folder`, which its user will know as `name`."""
    model_class, own = _classes(folder)
    arguments = repr(name) + ", trust_remote_code=True" * bool(own)
    if wrapper := _sentence_class(report, folder, model_class):
        return Usage(SENTENCE_TRANSFORMERS, f"from sentence_transformers import {wrapper}", f"{wrapper}({arguments})")
    loader = own or model_class
    return Usage("transformers", f"from transformers import {loader}", f"{loader}.from_pretrained({arguments})")


def example_of(report: Report, folder: Path, name: str) -> str:
    """The lines that try `model` on its task. There are none for a model with no known task, or no processor."""
    model_class, own = _classes(folder)
    query, *texts = RANKING.example
    if wrapper := _sentence_class(report, folder, model_class):
        calls = {
            "CrossEncoder": f"model.predict([({query!r}, {texts[1]!r})])",
            "SentenceTransformer": f"model.similarity(model.encode([{query!r}]), model.encode({texts[:2]!r}))",
        }
        return f"\nprint({calls[wrapper]})" if wrapper in calls else ""
    use, has_processor = use_of(own or model_class), any(folder.glob("*r_config.json"))
    if use is None or not has_processor:
        return ""
    given, more = repr(use.example[0]), ", trust_remote_code=True" * bool(own)
    if use.task in ("text2text-generation", "question-answering"):  # transformers has no pipeline for these.
        lines = ["from transformers import AutoTokenizer", f"tokenizer = AutoTokenizer.from_pretrained({name!r}{more})"]
        lines.append(f"inputs = tokenizer({', '.join(map(repr, use.example))}, return_tensors='pt')")
        tokens = "model.generate(**inputs, max_new_tokens=40)[0]"
        if use.task == "question-answering":
            lines.append("found = model(**inputs)")
            tokens = "inputs.input_ids[0, found.start_logits.argmax() : found.end_logits.argmax() + 1]"
        return "\n\n" + "\n".join([*lines, f"print(tokenizer.decode({tokens}, skip_special_tokens=True))"])
    if use.task == "fill-mask":
        given += ".replace('[MASK]', run.tokenizer.mask_token)"
    if use.task == "text-generation":
        given = f"{_prompt(folder, use)!r}, max_new_tokens=40"
    named = "".join(f", {part}={name!r}" for part in use.parts)
    return (
        f"\n\nfrom transformers import pipeline\nrun = pipeline({use.task!r}, model{named}{more})\nprint(run({given}))"
    )


def javascript_example(report: Report, folder: Path, name: str) -> str:
    """For an ONNX export in transformers.js. It is empty for a model with no pipeline there."""
    model_class, _ = _classes(folder)
    use = use_of(model_class)
    arguments: list[object]
    if "last_hidden_state" in report["onnx"]["outputs"] and "input_ids" in report["onnx"]["inputs"]:
        task, arguments = "feature-extraction", [RANKING.example[:2], *_pooling(folder)]
    elif use is None or _sentence_class(report, folder, model_class):
        return ""
    elif use.task == "text-generation":
        task, arguments = use.task, [_prompt(folder, use), {"max_new_tokens": 40}]
    else:
        task, arguments = use.task, [*use.example]
    return (
        'import { pipeline } from "@huggingface/transformers";\n\n'
        f"const run = await pipeline({json.dumps(task)}, {json.dumps(name if '/' in name else f'./{name}')});\n"
        f"console.log(await run({', '.join(map(json.dumps, arguments))}));"
    )


def _pooling(folder: Path) -> list[dict[str, object]]:
    """transformers.js does not read sentence-transformers' modules. With no options it gives each token's vector."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        _, pooling, *rest = json.loads((folder / "modules.json").read_bytes())
        settings = json.loads((folder / pooling["path"] / "config.json").read_bytes())
        (mode,) = [key if on is True else on for key, on in settings.items() if on and key.startswith("pooling_mode")]
        if all(module["type"].endswith("Normalize") for module in rest):
            return [{"pooling": _POOLINGS[mode.removeprefix("pooling_mode_")], "normalize": bool(rest)}]
    return []


def _prompt(folder: Path, use: Use) -> object:
    return [{"role": "user", "content": CHAT_EXAMPLE}] if (folder / "chat_template.jinja").exists() else use.example[0]


def _classes(folder: Path) -> tuple[str, str | None]:
    """The model's, and the auto class that opens it if it has code of its own."""
    config = json.loads((folder / "config.json").read_bytes())
    model_class = (config.get("architectures") or ["AutoModel"])[0]
    return model_class, own_auto_class(model_class, config.get("auto_map")) if any(folder.glob("*.py")) else None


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
