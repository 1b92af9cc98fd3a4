"""What a model's folder holds beside its weights, which surgery does not change and so hands on."""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from transformers import PreTrainedModel

from ..errors import explained
from ..models.source import Source
from ..recipes.file import RECIPE
from ..registry import STUB
from ..report.card import CARD, PLOT
from ..report.schema import Report
from .folder import ADAPTER, CONFIG, REPORT, edited_files

LARGEST = 10**8  # bytes, of one file or folder
_OURS = (CARD, PLOT, RECIPE, REPORT)
_RUNTIMES = r"onnx|onnx_data|gguf|ggml|tflite|mlmodel|mlpackage|mlmodelc|engine|h5|keras|msgpack|ot|nemo"
_WEIGHTS = re.compile(rf".*\.({_RUNTIMES}|safetensors|bin|pt|pth|ckpt|pkl|pb|npz)(\.index(\.\w+)?\.json)?")
_SAME_WEIGHTS = re.compile(rf"(pytorch_|tf_|flax_)?model[-.].*|consolidated.*|.*\.({_RUNTIMES})|onnx|openvino|coreml")


class SideFiles(NamedTuple):
    carried: dict[str, Path]  # by their names in the result
    left: list[str]
    complete: bool = True  # False where only the cache could be seen

    def copy_into(self, folder: Path, report: Report) -> None:
        """Over what `folder` has under the same names. The report names what stays behind."""
        for name, file in self.carried.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
        if left := [name for name in self.left if name in _OURS or not (folder / name).exists()]:
            note_left_out(report, "files", left, f"The source's other files were not copied: {_some(left)}.")
        if not self.complete:
            warning = "The Hub was out of reach, so of the source's other files only those in the cache were copied."
            report.setdefault("warnings", []).append(warning)

    def without(self, pattern: str) -> "SideFiles":
        return self._replace(carried={name: f for name, f in self.carried.items() if not re.fullmatch(pattern, name)})


def find_side_files(source: Source, inputs: Iterable[str | Path | None] = ()) -> SideFiles:
    """They are fetched now, before the long work. `inputs` are this run's own paths, which may lie in the source."""
    sizes, complete = source.listing()
    root = Path(source.name).resolve()
    own = [path for given in inputs if given and root in (path := Path(given).resolve()).parents]
    converted, modules = source.is_converted(), _module_folders(source)
    entries: dict[str, dict[str, int]] = defaultdict(dict)
    for name, size in sizes.items():
        if not any((root / name).is_relative_to(path) for path in own):
            entries[PurePosixPath(name).parts[0]][name] = size
    names, left = list[str](), edited_files(Path(source.name)) if converted and source.is_local else []
    for entry, files in sorted(entries.items()):
        if entry == CONFIG or (converted and entry in (*_OURS, ADAPTER, STUB)):
            continue
        if entry in modules:
            names += (name for name in files if not _has_safe_twin(name, files))
        elif any(map(_WEIGHTS.fullmatch, files)):
            left += [] if _SAME_WEIGHTS.fullmatch(entry) else [entry]
        elif sum(files.values()) > LARGEST:
            left.append(entry)
        else:
            names += files
    carried = {}
    for name in names:
        barred = (name.endswith(".py") and not source.trust_remote_code) or _leads_outside(source, name)
        if barred or (file := source.fetch(name)) is None or not os.access(file, os.R_OK):
            left.append(name)
        else:
            carried[f"original-{name}" if name in _OURS else name] = file
    return SideFiles(carried, left, complete)


def note_left_out(report: Report, kind: str, names: list[str], warning: str) -> None:
    report.setdefault("left_out", {}).setdefault(kind, []).extend(names)
    report.setdefault("warnings", []).append(warning)


def note_unused_tensors(report: Report, model: PreTrainedModel, names: list[str]) -> None:
    if names:
        parts = list(dict.fromkeys(re.sub(r"^([^.]+\.[^.]+)\..+", r"\1.*", name) for name in names))
        warning = f"{type(model).__name__} does not use {len(names)} of the source's tensors, so they are left out: "
        note_left_out(report, "tensors", names, f"{warning}{_some(parts)}.")


def model_to_save_again(checkpoint: Source, report: Report) -> PreTrainedModel:
    model, leftovers = checkpoint.model_and_leftovers()
    note_unused_tensors(report, model, leftovers)
    return model


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)


def _module_folders(source: Source) -> set[str]:
    """Those of sentence-transformers, which may hold weights of their own."""
    if (file := source.fetch("modules.json")) is None:
        return set()
    with explained(f"The modules.json of {source} is damaged", ValueError, TypeError, KeyError, AttributeError):
        return {module["path"].partition("/")[0] for module in json.loads(file.read_bytes())}


def _has_safe_twin(name: str, files: Mapping[str, int]) -> bool:
    path = PurePosixPath(name)
    return path.name == "pytorch_model.bin" and str(path.with_name("model.safetensors")) in files


def _leads_outside(source: Source, name: str) -> bool:
    """A link may lead to a private file. In a folder that is made of links, as the Hub's cache is, all are followed."""
    folder = Path(source.name)
    if not source.is_local or (folder / CONFIG).is_symlink():
        return False
    return not (folder / name).resolve().is_relative_to(folder.resolve())
