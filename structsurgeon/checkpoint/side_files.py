"""What a model's folder holds beside its weights, which surgery does not change and so hands on."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from transformers import PreTrainedModel

from ..errors import UserError, suggest
from ..models.source import Source
from ..recipes.file import RECIPE
from ..registry import STUB
from ..report.card import CARD, PLOT
from ..report.schema import Report
from .folder import ADAPTER, CONFIG, REPORT, edited_files, listed_in_report, our_report, written_by_us
from .needed import TERMS, module_folders, needed_files

LARGEST = 10**8  # bytes, of one file or folder
NOT_COPIED = "The source's other files were not copied"
_OURS = (CARD, PLOT, RECIPE, REPORT)
_RUNTIMES = r"onnx|onnx_data|gguf|ggml|tflite|mlmodel|mlpackage|mlmodelc|engine|h5|keras|msgpack|ot|nemo"
_WEIGHTS = re.compile(rf".*\.({_RUNTIMES}|safetensors|bin|pt|pth|ckpt|pkl|pb|npz)(\.index(\.\w+)?\.json)?")
_SAME_WEIGHTS = re.compile(rf"(pytorch_|tf_|flax_)?model[-.].*|consolidated.*|.*\.({_RUNTIMES})|onnx|openvino|coreml")
_WRITTEN = re.compile(rf"model[-\w]*\.(safetensors|onnx).*|{ADAPTER}/adapter_(config\.json|model\.safetensors)")


class SideFiles(NamedTuple):
    carried: dict[str, Path]  # by their names in the result
    left: list[str]
    complete: bool = True  # False where only the cache could be seen
    added: Sequence[str] = ()  # those that the user named

    def copy_into(self, folder: Path, report: Report) -> None:
        """Over what `folder` has under the same names. The report names what stays behind."""
        for name, file in self.carried.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
        if left := [name for name in self.left if name in _OURS or not (folder / name).exists()]:
            note_left_out(report, "files", left, f"{NOT_COPIED}: {_some(left)}. --add-file copies one.")
        report["added_files"] = [*self.added]
        if not self.complete:
            warning = "The Hub was out of reach, so of the source's other files only those in the cache were copied."
            report.setdefault("warnings", []).append(warning)

    def without_the_models(self) -> "SideFiles":
        """For a file that holds the whole model: only the licence, the card, and what the user named."""
        kept = [name for name in self.carried if name in self.added or re.fullmatch(TERMS, name)]
        return self._replace(carried={name: self.carried[name] for name in kept})

    def without(self, pattern: str) -> "SideFiles":
        return self._replace(carried={name: f for name, f in self.carried.items() if not re.fullmatch(pattern, name)})


def find_side_files(source: Source, inputs: Iterable[str | Path | None] = (), add: Iterable[str] = ()) -> SideFiles:
    """They are fetched now, before the long work.

    `inputs` are this run's own paths, which may lie in the source. `add` has the patterns of `--add-file`.
    """
    sizes, complete = source.listing()
    root, converted, modules = Path(source.name).resolve(), source.is_converted(), module_folders(source)
    own = [path for given in inputs if given and root in (path := Path(given).resolve()).parents]
    entries: dict[str, dict[str, int]] = defaultdict(dict)
    for name, size in sizes.items():
        entry = PurePosixPath(name).parts[0]
        is_rewritten = entry == CONFIG or (converted and entry in (*_OURS, ADAPTER, STUB))
        if not (is_rewritten or any((root / name).is_relative_to(path) for path in own)):
            entries[entry][name] = size
    others = {name for entry, files in entries.items() if not _is_the_model(entry, files) for name in files}
    added, shareable = matching(add, others, source), others
    names, left = list[str](), edited_files(root) if converted and source.is_local else []
    if source.is_local:
        shareable = needed_files(source, sizes) | (shareable_files(root) if converted else set())
        added |= others & listed_in_report(root, "added_files").keys()
    for entry, files in sorted(entries.items()):
        if _is_the_model(entry, files):
            continue
        files = {name: size for name, size in files.items() if entry not in modules or not _has_safe_twin(name, files)}
        is_heavy = entry not in modules and (any(map(_WEIGHTS.fullmatch, files)) or sum(files.values()) > LARGEST)
        chosen = [name for name in files if name in added or (name in shareable and not is_heavy)]
        names += chosen
        left += [name for name in files if name not in chosen] if chosen else [entry]
    carried = {}
    for name in names:
        is_code = name.endswith(".py") and not source.trust_remote_code and name not in added
        if is_code or _leads_outside(source, name) or not ((file := source.fetch(name)) and os.access(file, os.R_OK)):
            left.append(name)
        else:
            carried[f"original-{name}" if name in _OURS else name] = file
    return SideFiles(carried, left, complete, sorted(added & carried.keys()))


def matching(patterns: Iterable[str], names: Collection[str], source: Source) -> set[str]:
    """Those that the patterns of `--add-file` name. Each is a file, a folder or a glob, from the top of the source."""
    found = set[str]()
    for pattern in (PurePosixPath(each).as_posix() for each in patterns):
        these = {name for name in names if f"{name}/".startswith(f"{pattern}/") or fnmatchcase(name, pattern)}
        if not these:
            advice = suggest(pattern, names) or " Hidden files, the model's weights and the run's data cannot be added."
            raise UserError(f"--add-file {pattern} names none of the other files in {source}.{advice}")
        found |= these
    return found


def shareable_files(folder: Path) -> set[str]:
    """Those that a checkpoint's report lists. Releases that wrote no `added_files` copied all of a local source."""
    files = written_by_us(folder)
    if "added_files" in our_report(folder) or is_from_hub(folder):
        return files
    written = {name for name in files if name in (*_OURS, STUB) or _WRITTEN.fullmatch(name)}
    return written | needed_files(Source(str(folder)), files)


def is_from_hub(folder: Path) -> bool:
    return "base_model" in listed_in_report(folder, "source_card")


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


def _is_the_model(entry: str, files: Iterable[str]) -> bool:
    """The weights that are converted, in any format."""
    return bool(_SAME_WEIGHTS.fullmatch(entry)) and any(map(_WEIGHTS.fullmatch, files))


def _has_safe_twin(name: str, files: Mapping[str, int]) -> bool:
    path = PurePosixPath(name)
    return path.name == "pytorch_model.bin" and str(path.with_name("model.safetensors")) in files


def _leads_outside(source: Source, name: str) -> bool:
    """A link may lead to a private file. In a folder that is made of links, as the Hub's cache is, all are followed."""
    folder = Path(source.name)
    if not source.is_local or (folder / CONFIG).is_symlink():
        return False
    return not (folder / name).resolve().is_relative_to(folder.resolve())
