"""A checkpoint's folder as it is uploaded: whole, and with no path of this machine."""

import json
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import CONFIG_MAPPING

from ..errors import UserError, explained
from ..models.health import require_finite
from ..models.source import Source
from ..recipes.file import RECIPE, write_recipe
from ..registry import MODELFILE, STUB
from ..report.card import CARD, model_card
from ..report.schema import Report, to_json
from .folder import ADAPTER, CONFIG, REPORT, edited_files, file_digest, listed_in_report, written_by_us
from .save import read_report
from .side_files import NOT_COPIED, is_from_hub, shareable_files

logger = logging.getLogger(__name__)

_NAMES_A_PATH = re.compile(r"source|data|eval_data|base_model|\w*name_or_path")
_READ_ON_LOADING = re.compile(
    r"(.*/)?(((tokenizer|\w*processor|generation|sentence_bert|adapter)_)?config|config_sentence_transformers"
    r"|tokenizer|vocab|modules|special_tokens_map|added_tokens|chat_template|.*\.index)\.json"
)
_PATH = re.compile(r"[/~\\]|\.\.[/\\]|[A-Za-z]:[/\\]")


def require_whole(folder: Path) -> None:
    """What would not load from the Hub is not sent there."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}.")
    checkpoint, files = Source(str(folder)), written_by_us(folder)
    if (report := read_report(checkpoint)) and "gguf" in report:
        return _require_gguf(folder, report, files)
    if not (report and CONFIG in files):
        checkpoint.record()
        raise UserError(f"{folder} has no report.json. Load the model in Python, and call its `push_to_hub`.")
    for name in listed_in_report(folder, "files").keys() - files:
        is_needed = name == STUB or _READ_ON_LOADING.fullmatch(name) or re.search(r"\.(safetensors|onnx.*)$", name)
        if is_needed and not name.startswith(f"{ADAPTER}/"):
            raise UserError(f"The checkpoint is damaged: {folder / name} is missing.")
    for name in files:
        with explained(f"{folder / name} is cut short or damaged", SafetensorError, ValueError, RecursionError):
            if name.endswith(".safetensors"):
                _require_numbers(folder / name)
            elif _READ_ON_LOADING.fullmatch(name):
                json.loads((folder / name).read_bytes())
    graph = sum((folder / name).stat().st_size for name in files if re.match(r"(onnx/)?model\.onnx", name))
    if "onnx" in report and graph != report["onnx"]["bytes"]["after"]:
        raise UserError(f"The ONNX file in {folder} is cut short, or was changed since the export.")
    if not isinstance(config := json.loads((folder / CONFIG).read_bytes()), dict):
        raise UserError(f"{folder / CONFIG} is damaged: it holds no object.")
    has_code = any(auto.startswith("AutoModel") for auto in config.get("auto_map") or ())  # That is not run.
    if "onnx" not in report and config.get("model_type") in CONFIG_MAPPING and not has_code:
        require_finite(checkpoint.model(), "The checkpoint")


def _require_gguf(folder: Path, report: Report, files: Collection[str]) -> None:
    name = report["gguf"]["file"]
    if name not in files or (folder / name).stat().st_size != report["bytes"]["after"]:
        raise UserError(f"{folder / name} is missing, cut short, or was changed since the conversion.")


def _require_numbers(file: Path) -> None:
    with safe_open(file, "pt") as stored:
        names = stored.keys()
        for name in names:
            if stored.get_tensor(name).isnan().any():
                raise ValueError(f"{name} holds NaN")


def public_files(folder: Path, repo: str, scratch: Path, added: Collection[str] = ()) -> dict[str, Path]:
    """Each file to upload, by its name. Those that must change for `repo` are written anew in `scratch`."""
    files, edited = {name: folder / name for name in sorted({*shareable_files(folder), *added})}, edited_files(folder)
    if others := sorted(written_by_us(folder) - files.keys()):
        logger.warning("These files may be private, and only --add-file uploads them: %s.", ", ".join(others))
    records = {}
    for name in (name for name in files if name.endswith((CONFIG, REPORT))):
        with suppress(ValueError, RecursionError):  # Another tool's file may only be named so.
            records[name] = json.loads(files[name].read_bytes())
    paths = sorted(set(_local_paths(records)), key=len, reverse=True)

    def write(name: str, text: str) -> None:
        files[name] = scratch / name
        files[name].parent.mkdir(parents=True, exist_ok=True)
        files[name].write_text(text, encoding="utf-8")

    report = _without(paths, records.pop(REPORT))
    report["added_files"] = sorted({*report.get("added_files", ()), *added} & files.keys())
    if not is_from_hub(folder) and report.get("left_out", {}).pop("files", None):  # Their names may be private too.
        report["warnings"] = [each for each in report.get("warnings", ()) if not each.startswith(NOT_COPIED)]
    for name, record in records.items():
        if (public := _without(paths, record)) != record:
            write(name, json.dumps(public, indent=2) + "\n")
    for name in {CARD, RECIPE, MODELFILE} & {*edited}:
        write(name, _without(paths, files[name].read_text(encoding="utf-8", errors="replace")))
    if CARD in files and CARD not in edited:
        write(CARD, model_card(report, folder, repo))
    if RECIPE in files and RECIPE not in edited:
        write_recipe(scratch, report["recipe"])
        files[RECIPE] = scratch / RECIPE
    report["files"] = [*files]
    report["digests"] = {
        name: digest if name in edited else file_digest(files[name])
        for name, digest in report.get("digests", {}).items()
        if name in files
    }
    write(REPORT, to_json(report, indent=2) + "\n")
    return files


def _local_paths(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict | list):
        for name, each in value.items() if isinstance(value, dict) else ((key, each) for each in value):
            yield from _local_paths(each, name)
    elif isinstance(value, str) and _NAMES_A_PATH.fullmatch(key) and _PATH.match(value) and PureWindowsPath(value).name:
        yield value


def _without(paths: list[str], value: Any) -> Any:
    """A path keeps its last name, after `./` so that nobody takes it for a name on the Hub."""
    if isinstance(value, dict):
        return {name: _without(paths, each) for name, each in value.items()}
    if isinstance(value, list):
        return [_without(paths, each) for each in value]
    if isinstance(value, str) and paths:
        whole = rf"(?<![\w<./])({'|'.join(map(re.escape, paths))})(?![\w>-])"  # `/data` is not in `</data>`.
        return re.sub(whole, lambda found: f"./{PureWindowsPath(found[0]).name}", value)
    return value
