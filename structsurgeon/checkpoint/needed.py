"""The files that a model is known to need. Any other file in a local folder may be private."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from ..errors import explained
from ..models.source import Source

_SETTINGS = (
    r"((tokenizer|(video_)?(pre)?processor|audio_tokenizer|generation|sentence_[a-z]+|router)_)?config\.json"
    r"|(config_sentence_transformers|modules|special_tokens_map|added_tokens)\.json"
    r"|chat_template\.(json|jinja)|additional_chat_templates/[^/]+\.jinja"
)
_VOCABULARIES = (
    r"(tokenizer|tekken|(entity_|target_)?vocab|vocab-(src|tgt)|byte_maps|emoji|normalizer|word_(shape|pronunciation))"
    r"\.json|(vocab|merges|dict)\.txt|bpe\.codes|prophetnet\.tokenizer|(source|target)\.spm|[^/]+\.tiktoken"
    r"|(tokenizer|tiktoken|spiece|sentencepiece(\.bpe)?|spm(_char)?)\.model(\.v\d+)?"
)
_LICENCES = (
    r"(?i:((model|code)[-_])?(licen[cs]e|copying|notice|use_policy)"
    r"([-_.](mit|apache|bsd|model|code|weights))?(\.(md|txt|rst))?)"
)
TERMS = rf"{_LICENCES}|(original-)*README\.md"
_KNOWN = re.compile(rf"(\w+_tokenizer/)?({_SETTINGS}|{_VOCABULARIES})|{TERMS}")
_IN_A_MODULE = re.compile(
    rf".+/({_SETTINGS}|{_VOCABULARIES}|(cnn|lstm|wordembedding|\w+tokenizer)_config\.json"
    r"|model\.safetensors|pytorch_model\.bin)"
)


def needed_files(source: Source, names: Collection[str]) -> set[str]:
    """Of these files of a local folder, those that a library reads, the licence and the card. Not the main weights."""
    modules = module_folders(source)
    needed = {name for name in names if _KNOWN.fullmatch(name)}
    needed |= {name for name in names if name.partition("/")[0] in modules and _IN_A_MODULE.fullmatch(name)}
    return needed | ({*_code(Path(source.name), needed)} & {*names})


def module_folders(source: Source) -> set[str]:
    """Those of sentence-transformers, which may hold weights of their own."""
    if (file := source.fetch("modules.json")) is None:
        return set()
    with explained(f"The modules.json of {source} is damaged", ValueError, TypeError, KeyError, AttributeError):
        return {module["path"].partition("/")[0] for module in json.loads(file.read_bytes())}


def _code(folder: Path, settings: Collection[str]) -> Iterator[str]:
    """The Python files whose classes the settings name, and those that they import."""
    for name in (name for name in settings if name.endswith(("config.json", "modules.json"))):
        with suppress(OSError, ValueError, RecursionError):  # Whatever reads a damaged file reports it.
            for reference in _classes(json.loads((folder / name).read_bytes())):
                if (file := folder / f"{reference.rpartition('.')[0]}.py").is_file():
                    yield file.name
                    yield from (Path(each).name for each in get_relative_import_files(file))


def _classes(value: Any, is_reference: bool = False) -> Iterator[str]:
    """As `module.Class`."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _classes(each, is_reference or key in ("auto_map", "impl", "type"))
    elif isinstance(value, list):
        for each in value:
            yield from _classes(each, is_reference)
    elif is_reference and isinstance(value, str):
        yield value
