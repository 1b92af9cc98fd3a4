"""From a table's rows to examples: which column holds what."""

import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from ...errors import UserError, explained, suggest
from ...recipes.recipe import Inputs
from ..corpus import AUDIO, HUB, IMAGE, PAIR, Corpus, Example
from .cells import answers, conversation, encodable, is_empty, nested, tagged, text

logger = logging.getLogger(__name__)

# The first group of names that a table has is the one that counts.
_TEXTS = (
    {"messages", "conversation", "conversations"},
    {"text", "instruction"},
    {
        *("text_a", "text_b", "sentence", "sentence1", "sentence2", "content", "body", "document", "article"),
        *("review", "prompt", "question", "caption", "transcript", "transcription"),
    },
)
_ANSWERS = {"output", "completion", "response", "answer", "summary", "highlights"}
_LABELS = ({"label", "labels", "class", "target"}, _ANSWERS, {"category", "sentiment"})
_MEDIA = {"image": IMAGE, "img": IMAGE, "audio": AUDIO, "file_name": None}
_PAIRS = (
    *((f"{stem}{a}", f"{stem}{b}") for stem in ("sentence", "text", "question") for a, b in ("12", ("_1", "_2"))),
    *((f"{stem}_a", f"{stem}_b") for stem in ("sentence", "text")),
    *itertools.product(("question", "query"), ("context", "passage", "document", "sentence", "positive")),
    *(("text", PAIR), ("premise", "hypothesis"), ("anchor", "positive"), ("query", "text")),
)
_PAIR_LABELS = ({"gold_label", "is_duplicate", "score", "similarity", "similarity_score", "relevance"},)
_WORDS = ({"tokens"}, {"words"})
_TAGS = ({"ner_tags"}, {"tags", "ner", "ner_labels"}, {"labels", "label"}, {"pos_tags", "upos"})
_OF_CHATS = ("system", "tools", "documents", "chat_template_kwargs")
_NUMBERING = re.compile(r"(.*[_ ])?(id|idx|index|key|no)|unnamed: \d+|__index_level_\d+__|#")
_HEAD = 100  # the rows by which the columns are chosen
_KNOWN = {"source", "input", "tokens", "ner_tags", *_MEDIA}.union(*_TEXTS, *_LABELS, *_PAIRS) - {"positive"}

Row = tuple[str, dict[str, Any]]
"""Where a row stands, for messages, and its cells."""


class Columns(NamedTuple):
    """Those that the user named."""

    text: str | None = None
    label: str | None = None
    pair: str | None = None

    @classmethod
    def of(cls, inputs: Inputs) -> Self:
        given = inputs.text_column
        texts: list[Any] = [given] if isinstance(given, str) else list(given or ())
        if len(texts) > 2 or len(set(texts)) < len(texts):
            raise UserError(f"--text-column names one column, or the two of a pair, and not {texts}.")
        first, second = [*texts, None, None][:2]
        return cls(first, inputs.label_column, second)

    def recognises(self, cell: str) -> bool:
        return _plain(cell) in _KNOWN or _plain(cell) in {_plain(name) for name in self if name}


class Table(NamedTuple):
    name: str
    rows: Iterable[Row]
    classes: dict[str, Sequence[str]] | None = None  # For a column of numbered classes, their names.
    folder: Path = Path()  # Where the files that it names lie.
    thinned: Callable[[int], Iterable[Row]] | None = None  # At least about so many rows, from all over the table.


class Reading(NamedTuple):
    examples: Iterator[Example]
    corpus: Corpus = Corpus("", [])  # What is known of them. For a `file_name` column, only the files tell the media.
    thinned: Callable[[int], Iterator[Example]] | None = None  # The same as a table's, if a scan may take too long.


def read_examples(table: Table, columns: Columns) -> Reading:
    """A row that lacks some of the chosen columns is an error. Those that lack all are counted, and left out."""
    rows = (row for row in _flattened(table.rows) if not all(map(is_empty, row[1].values())))
    if not (head := list(itertools.islice(rows, _HEAD))):
        return Reading(iter(()))
    sample = {name: None for _, row in head for name in row}
    sample |= {name: cell for _, row in reversed(head) for name, cell in row.items() if not is_empty(cell)}
    with explained(f"{table.name} is nested too deeply", RecursionError):
        chosen = _choose_all(table, sample | dict.fromkeys(_remarks(head, sample, columns)), columns)
    _warn_of_unread(table, sample, chosen)
    if _plain(chosen.get(PAIR, "")) == "text" and columns.pair is None:
        advice = f"To read the text alone, pass --text-column {chosen[PAIR]}."
        logger.warning("%s is read as pairs of %s. %s", table.name, [chosen["text"], chosen[PAIR]], advice)
    label, media = chosen.get("label", ""), chosen.get("media")
    corpus = Corpus(
        table.name,
        [],
        _MEDIA[_plain(media)] if media else None,
        tuple((table.classes or {}).get(chosen.get("tags", label), ())),
        labels_are_answers=_plain(label) in _ANSWERS,
        labels_are_of_pairs=PAIR in chosen and columns.label is None and _plain(label) in _PAIR_LABELS[0],
        main_text=_main_text(chosen) if PAIR in chosen and columns.pair is None else None,
    )
    optional = {"input", "context", "answers", "answer_start", *_OF_CHATS}
    optional |= {"text", PAIR} - {corpus.main_text} if corpus.main_text else set()
    needed = [name for role, name in chosen.items() if role not in optional]

    def examples() -> Iterator[Example]:
        blank = halves = 0
        for place, row in itertools.chain(head, rows):
            if not row.keys() <= sample.keys():
                _warn_of_unread(table, {name: cell for name, cell in row.items() if name not in sample}, chosen)
                sample.update(row)
            empty = [name for name in needed if is_empty(row.get(name))]
            if len(empty) == len(needed):
                blank += 1
            elif empty:
                raise UserError(f"{place} of {table.name} has nothing in the column {empty[0]}.")
            else:
                cells = {role: row.get(name) for role, name in chosen.items()}
                halves += PAIR in cells and (is_empty(cells["text"]) or is_empty(cells[PAIR]))
                place = f"{place} of {table.name}"
                try:
                    yield encodable(_example(cells, place, table.folder, corpus.labels_are_answers), place)
                except RecursionError:
                    raise UserError(f"{place} is nested too deeply.") from None
        if blank:
            logger.warning("%d rows of %s have nothing in %s, and are left out.", blank, table.name, needed)
        if halves:
            logger.warning("%d rows of %s have only one of %s.", halves, table.name, [chosen["text"], chosen[PAIR]])

    def thinned(count: int) -> Iterator[Example]:
        assert table.thinned is not None
        return read_examples(table._replace(rows=table.thinned(count)), columns).examples

    return Reading(examples(), corpus, thinned if table.thinned else None)


def _remarks(head: list[Row], sample: dict[str, Any], columns: Columns) -> list[str]:
    """The columns of no usual name that only a few rows fill with words, and not the first."""
    unusual = [name for name, cell in sample.items() if isinstance(cell, str) and not columns.recognises(name)]
    empty = {name: [is_empty(row.get(name)) for _, row in head] for name in unusual}
    return [name for name in unusual if empty[name][0] and sum(empty[name]) > len(head) / 2]


def _warn_of_unread(table: Table, cells: dict[str, Any], chosen: dict[str, str]) -> None:
    """Of columns that hold words or, where no labels were found, anything."""
    labelled = bool(chosen.keys() & {"label", "tags", "answers"})
    unread = [
        name
        for name, cell in cells.items()
        if name not in chosen.values() and not is_empty(cell) and not _NUMBERING.fullmatch(_plain(name))
        if _holds_words(cell) or isinstance(cell, dict) or not labelled
    ]
    if unread:
        read, advice = [*dict.fromkeys(chosen.values())], "" if labelled else " Labels are named with --label-column."
        logger.warning("From %s only the columns %s are read, and not %s.%s", table.name, read, unread[:8], advice)


def _main_text(chosen: dict[str, str]) -> str | None:
    """The half of a pair that has a text's usual name, where only one has, or one has the better name."""
    usual = [role for role in ("text", PAIR) if any(_plain(chosen[role]) in names for names in _TEXTS)]
    best = [role for role in usual if _plain(chosen[role]) == "text"] or usual
    return best[0] if len(best) == 1 else None


def _flattened(rows: Iterable[Row]) -> Iterator[Row]:
    """SQuAD's articles hold paragraphs, and those hold questions. Each question becomes a row.

    WMT's `translation` holds a text for each language. Each language becomes a column.
    """
    for place, row in rows:
        key = next((key for key in ("paragraphs", "qas") if isinstance(row.get(key), list)), "")
        if "text" in row:
            yield place, row
        elif key and all(isinstance(part, dict) and part.keys() & {"qas", "question"} for part in row[key]):
            shared = {"context": row["context"]} if "context" in row else {}
            word = "question" if key == "qas" else "paragraph"
            yield from _flattened((f"{place}, {word} {at}", shared | part) for at, part in enumerate(row[key], 1))
        elif isinstance(row.get("translation"), dict):
            yield place, {name: cell for name, cell in row.items() if name != "translation"} | row["translation"]
        else:
            yield place, row


def _choose_all(table: Table, cells: dict[str, Any], columns: Columns) -> dict[str, str]:
    """The column for each role that the table has, judged by a cell of each."""

    def choose(flag: str, asked: str | None, usual: Sequence[set[str]], among: Iterable[str] = cells) -> str | None:
        return _choose(table, [name for name in among if name not in chosen.values()], flag, asked, usual)

    chosen: dict[str, str | None] = {}
    named = {_plain(name): name for name in cells}
    chosen["media"] = next((name for name in cells if _plain(name) in _MEDIA and _is_media(cells[name], table)), None)
    lists = [name for name, cell in cells.items() if _is_flat_list(nested(cell))]
    asked = Columns(*(name and _choose(table, [*cells], "", name, ()) for name in columns))
    if asked.text in (None, *lists) and not asked.pair:
        chosen["words"] = choose("--text-column", asked.text, _WORDS, lists)
    if words := chosen.get("words"):
        chosen["tags"] = choose("--label-column", asked.label if asked.label in lists else None, _TAGS, lists)
        if chosen["tags"] or _plain(words) in set.union(*_WORDS):
            asked = Columns(None, None if asked.label in lists else asked.label)
        else:
            del chosen["words"]
    if asked.pair:
        chosen["text"], chosen[PAIR] = asked.text, asked.pair
    elif asked.text:
        chosen["text"] = asked.text
    elif not any(chosen.values()):
        chosen |= _pair({name: cell for name, cell in cells.items() if name != asked.label})
    chosen["label"] = choose("--label-column", asked.label, _LABELS + _PAIR_LABELS * (PAIR in chosen))
    chosen["text"] = chosen.get("text") or choose("--text-column", None, _TEXTS)
    if not (chosen["text"] or chosen["media"] or chosen.get("words")):
        wordy = [name for name, cell in cells.items() if name != chosen["label"] and _holds_words(cell)]
        if any(len(name.split()) > 2 or re.fullmatch(r"[-\d. ]+", name) for name in cells):
            raise UserError(f"{table.name} starts with {[*cells]}. Add a header, or name its text with --text-column.")
        if len(wordy) != 1:
            raise UserError(f"{table.name} has the columns {[*cells]}. Say which holds the text with --text-column.")
        chosen["text"] = wordy[0]
    if PAIR in chosen:
        spans = cells.get(named.get("answers", ""))
        if nested(spans) == [] or "answer_start" in str(spans):
            chosen["answers"] = named["answers"]
        elif "answer_start" in named:
            chosen["answers"] = named.get("answer") or named.get("answer_text")
            chosen["answer_start"] = chosen["answers"] and named["answer_start"]
    elif _is_conversation(cells.get(chosen["text"] or "")):
        chosen |= {role: named.get(role) for role in _OF_CHATS}
    elif _plain(chosen["text"] or "") == "instruction":
        chosen |= {role: named.get(role) for role in ("input", "context")}
    return {role: name for role, name in chosen.items() if name is not None}


def _pair(cells: dict[str, Any]) -> dict[str, str]:
    """Two columns with a pair's usual names, unless a third is more plainly the text."""
    named = {_plain(name): name for name, cell in cells.items() if not isinstance(cell, list | dict)}
    texts = next((found for names in _TEXTS if (found := names & {*map(_plain, cells)})), set())
    if "sentiment" in named:  # Collected posts often come with the search that found them.
        named.pop("query", None)
    for first, second in _PAIRS:
        if first in named and second in named and texts <= {first, second}:
            return {"text": named[first], PAIR: named[second]}
    return {}


def _choose(table: Table, names: list[str], flag: str, asked: str | None, usual: Sequence[set[str]]) -> str | None:
    if asked in names:
        return asked
    for wanted in usual if asked is None else [{_plain(asked)}]:
        found = [name for name in names if _plain(name) in wanted]
        if len(found) > 1:
            raise UserError(f"{table.name} has the columns {found}. Choose one with {flag or 'its exact name'}.")
        if found:
            return found[0]
    if asked is not None:
        raise UserError(f"{table.name} has no column {asked!r}, only {names}.{suggest(asked, names)}")
    return None


def _example(cells: dict[str, Any], place: str, folder: Path, answered: bool) -> Example:
    first, second, label, media = (cells.get(role) for role in ("text", PAIR, "label", "media"))
    if isinstance(media, dict):
        media = media.get("bytes") or media.get("path")
    if isinstance(media, str) and not HUB.fullmatch(media):
        media = os.path.normpath(folder.absolute() / media.strip().replace("\\", "/"))
    if "media" in cells and not isinstance(media, str | bytes):
        raise UserError(f"{place} holds its image or sound neither as a file's name nor as its contents.")
    if _is_conversation(first) and PAIR not in cells:
        return _conversation(cells, place, answered)._replace(media=media)
    if isinstance(label, list | dict):
        raise UserError(f"{place} holds a list or an object as its label. Choose another --label-column.")
    if isinstance(first, list | dict) or isinstance(second, list | dict):
        raise UserError(f"{place} holds a list or an object where a text should be.")
    more = [str(cells[role]) for role in ("input", "context") if not is_empty(cells.get(role))]
    example = Example("\n".join([text(first), *more]), text(label) or None, media)
    if "words" in cells:
        words, tags = tagged(cells["words"], cells.get("tags"), place)
        return example._replace(text=example.text or " ".join(words), words=words, tags=tags)
    if "answers" in cells:
        context, spans = second if isinstance(second, str) else text(second), cells["answers"]
        if "answer_start" in cells:
            spans = {"text": spans, "answer_start": cells["answer_start"]}
        return example._replace(other_texts=((PAIR, context),), answers=answers(spans, context, place))
    return example._replace(other_texts=((PAIR, text(second)),)) if PAIR in cells else example


def _conversation(cells: dict[str, Any], place: str, answered: bool) -> Example:
    turns, label = nested(cells["text"]), cells.get("label")
    if not isinstance(turns, list):
        raise UserError(f"{place} starts as a conversation, but its list of messages is not valid JSON.")
    answer = [{"role": "assistant", "content": label}] if isinstance(label, str) and answered else []
    turns = [*turns, *(nested(label) if _is_conversation(label) and isinstance(nested(label), list) else answer)]
    if (system := text(cells.get("system"))) and isinstance(turns[0], dict) and "system" not in turns[0].values():
        turns.insert(0, {"role": "system", "content": system})
    given = {role: nested(cells[role]) for role in _OF_CHATS[1:] if not is_empty(nested(cells.get(role)))}
    if not isinstance(options := given.pop("chat_template_kwargs", {}), dict):
        raise UserError(f"{place} must hold its chat_template_kwargs as an object.")
    return conversation(turns, place, options | given)


def _is_conversation(cell: Any) -> bool:
    spelled = isinstance(cell, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", cell)
    return isinstance(cell, list) or bool(spelled)


def _plain(name: str) -> str:
    return str(name).strip().lower()


def _is_flat_list(cell: Any) -> bool:
    return isinstance(cell, list) and not any(isinstance(each, list | dict) for each in cell)


def _holds_words(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and any(map(str.isalpha, cell)))


def _is_media(cell: Any, table: Table) -> bool:
    """An address or a stray name in a table of texts is not."""
    if isinstance(cell, str):
        exists = HUB.fullmatch(cell) or os.path.isfile(table.folder / cell.strip().replace("\\", "/"))
        return bool(exists) or table.name.lower().startswith("metadata.")
    return isinstance(cell, dict | bytes)
