"""CoNLL files: one word a line with its tags beside it, and an empty line after each sentence."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...errors import UserError
from .columns import Row
from .files import open_text

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_LONGEST_SENTENCE = 100_000
_ENTITY = re.compile(r"O|[BIESLU]([-_]\S+)?")
_HEADER = re.compile(r"(?i)(words?|tokens?)(\s+\w+)*\s+\w*(tag|label|ner)s?")

Sentence = list[tuple[int, list[str]]]
"""The number and the fields of each of its lines."""


def is_conll(head: list[str]) -> bool:
    """Whether a file's first lines hold single words with entity tags, whatever its name."""
    lines = [fields for sentence in _sentences(head) for _, fields in sentence]
    tagged = [fields for fields in lines if " " not in fields[0] and any(map(_ENTITY.fullmatch, fields[1:]))]
    tags = {field for fields in tagged for field in fields[1:] if _ENTITY.fullmatch(field)}
    # A few broken lines do not make it prose: reading names them.
    return len(tagged) > 0.9 * len(lines) and "O" in tags and any(len(tag) > 2 for tag in tags)


def conll_rows(file: Path, column: str | None) -> Iterator[Row]:
    """`column` is the number of the tags' column, from 1."""
    with open_text(file) as text:
        yield from _rows(_sentences(text.lines(file.name)), file.name, column)


def _rows(sentences: Iterator[Sentence], name: str, column: str | None) -> Iterator[Row]:
    if not (head := list(itertools.islice(sentences, 200))):
        return
    width = len(head[0][0][1])
    columns = [*zip(*(fields for sentence in head for _, fields in sentence if len(fields) == width), strict=True)]
    is_numbered = width > 2 and all(re.fullmatch(r"[01](-\d+)?", each[0][1][0]) for each in head)
    word = int(is_numbered)
    entities = [at for at in range(word + 1, width) if all(map(_ENTITY.fullmatch, columns[at]))]
    # CoNLL-2003 has chunks before its entities, GermEval has nested ones after them, and CoNLL-U has parts of speech.
    tag = entities[0 if word else -1] if entities else 3 if word and width == 10 else width - 1
    if width < 2:
        raise UserError(f"Line {head[0][0][0]} of {name} has a word and no tag.")
    if column is not None:
        if column not in map(str, range(word + 2, width + 1)):
            raise UserError(f"For {name}, --label-column is a column's number from {word + 2} to {width}.")
        tag = int(column) - 1
    for sentence in itertools.chain(head, sentences):
        for number, fields in sentence:
            if len(fields) != width:
                raise UserError(f"Line {number} of {name} has {len(fields)} fields, and the first word has {width}.")
        # CoNLL-U's contractions (1-2) and empty nodes (1.1) are no words.
        words = [fields for _, fields in sentence if not word or fields[0].isdigit()]
        cells = {"tokens": [each[word] for each in words], "tags": [each[tag] for each in words]}
        yield f"Line {sentence[0][0]}", cells


def _sentences(lines: Iterable[str]) -> Iterator[Sentence]:
    sentence: Sentence = []
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        line = line.strip(" \t\n")
        fields = re.split(r" *\t[ \t]*" if "\t" in line else " +", line)
        comment = re.match(r"#(\s|$)", line) and not any(map(_ENTITY.fullmatch, fields[1:2] + fields[-1:]))
        if not line.strip() or fields[0] == "-DOCSTART-":
            if sentence:
                yield sentence
            sentence = []
        elif sentence or not (comment or (number == 1 and _HEADER.fullmatch(line))):
            sentence.append((number, fields))
            if len(sentence) > _LONGEST_SENTENCE:
                raise UserError(f"Line {number} has over {_LONGEST_SENTENCE:,} words before it with no empty line.")
