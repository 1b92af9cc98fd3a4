"""Plain text from a file, a folder or a list of strings."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError

Data = str | os.PathLike[str] | Iterable[str]

_PASSAGE = 800  # characters, or about 200 tokens
_HELD_OUT = 0.1
_STRUCTURED = {".csv", ".tsv", ".json", ".jsonl", ".parquet", ".arrow", ".gz", ".zip", ".xlsx", ".docx", ".pdf"}


class Corpus(NamedTuple):
    name: str
    documents: list[str]

    def passages(self) -> list[str]:
        """The running text in short pieces, each cut before a space where there is one."""
        text = "\n".join(self.documents)
        length = max(2, min(_PASSAGE, len(text) // 20))
        return re.findall(rf".{{{length // 2},{length}}}(?=\s)|.{{1,{length}}}\S{{0,40}}", text, re.DOTALL)

    def examples(self) -> list[str]:
        """One text for each document, or for each line where there is only one document."""
        texts = self.documents[0].split("\n") if len(self.documents) == 1 else self.documents
        return [text.strip() for text in texts if text.strip()]


def read_corpus(data: Data) -> Corpus:
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        files = sorted(file for file in path.rglob("*") if file.suffix.lower() == ".txt") if path.is_dir() else [path]
        if not files:
            raise UserError(f"The folder {path} holds no .txt files.")
        corpus = Corpus(path.absolute().name, [_read(file) for file in files])
    else:
        corpus = Corpus("the given texts", list(data))
        if not all(isinstance(text, str) for text in corpus.documents):
            raise UserError("Data must be a path or a list of strings.")
    if not any(text.strip() for text in corpus.documents):
        raise UserError(f"There is no text in {corpus.name}.")
    return corpus


def hold_out(texts: list[str]) -> tuple[list[str], list[str]]:
    """The texts to fit on, and the last tenth to measure on."""
    cut = len(texts) - max(1, round(_HELD_OUT * len(texts)))
    return texts[:cut], texts[cut:]


def _read(file: Path) -> str:
    if file.suffix.lower() in _STRUCTURED:
        raise UserError(f"{file} is a {file.suffix} file, and only plain text can be read. Save its text as .txt.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    if "\0" in text:
        raise UserError(f"{file} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    return text.rstrip("\n")
