"""Read a user's data: text, a table or a folder of images."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from .table import TABLES, Columns, read_table

Data = str | os.PathLike[str] | Iterable[str]

_PASSAGE = 800  # characters, or about 200 tokens
_IMAGES = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}
_UNREADABLE = {".arrow", ".gz", ".zip", ".xlsx", ".docx", ".pdf"}


class Example(NamedTuple):
    content: str  # a text, or an image's path
    label: str | None = None  # a class, or the text that a sequence-to-sequence model should give


class Corpus(NamedTuple):
    name: str
    documents: list[str]
    labels: list[str] | None = None
    are_images: bool = False

    def without(self, other: "Corpus") -> "Corpus":
        taken = set(other.documents)
        kept = [at for at, document in enumerate(self.documents) if document not in taken]
        labels = None if self.labels is None else [self.labels[at] for at in kept]
        return self._replace(documents=[self.documents[at] for at in kept], labels=labels)

    def passages(self) -> list[Example]:
        """The running text in short pieces, each cut before a space where there is one."""
        text = "\n".join(self.documents)
        length = max(2, min(_PASSAGE, len(text) // 20))
        pieces = re.findall(rf".{{{length // 2},{length}}}(?=\s)|.{{1,{length}}}\S{{0,40}}", text, re.DOTALL)
        return [Example(piece) for piece in pieces]

    def examples(self) -> list[Example]:
        """One for each document, or for each line where there is only one document."""
        if self.labels is not None:
            return [Example(*pair) for pair in zip(self.documents, self.labels, strict=True)]
        texts = self.documents[0].split("\n") if len(self.documents) == 1 else self.documents
        return [Example(text.strip()) for text in texts if text.strip()]


def read_corpus(data: Data, columns: Columns | None = None) -> Corpus:
    if not isinstance(data, str | os.PathLike):
        corpus = Corpus("the given texts", list(data))
        if not all(isinstance(text, str) for text in corpus.documents):
            raise UserError("Data must be a path or a list of strings.")
    elif (path := Path(data)).is_dir():
        corpus = _read_folder(path)
    elif path.suffix.lower() in TABLES and path.is_file():
        corpus = Corpus(path.name, *read_table(path, columns or Columns()))
    else:
        corpus = Corpus(path.name, [_read_text(path)])
    if not any(text.strip() for text in corpus.documents):
        raise UserError(f"There is no text in {corpus.name}.")
    return corpus


def _read_folder(folder: Path) -> Corpus:
    """Its .txt files or its images. Images that all lie in several subfolders take their labels from those."""
    name = folder.resolve().name
    files = [file for file in sorted(folder.rglob("*")) if "/." not in f"/{file.relative_to(folder).as_posix()}"]
    texts = [file for file in files if file.suffix.lower() == ".txt"]
    images = [file for file in files if file.suffix.lower() in _IMAGES]
    if len(images) > len(texts):
        classes = [file.parent.name for file in images]
        labelled = len(set(classes)) > 1 and all(file.parent != folder for file in images)
        return Corpus(name, [str(file.resolve()) for file in images], classes if labelled else None, are_images=True)
    if not texts:
        raise UserError(f"The folder {folder} holds no .txt files and no images.")
    return Corpus(name, [*map(_read_text, texts)])


def _read_text(file: Path) -> str:
    if file.suffix.lower() in _UNREADABLE:
        raise UserError(f"A {file.suffix} file cannot be read. Save {file.name} as .txt, or as {', '.join(TABLES)}.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    if "\0" in text:
        raise UserError(f"{file} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    return text.rstrip("\n")
