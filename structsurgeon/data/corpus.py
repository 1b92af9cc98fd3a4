"""A user's data in memory: texts, conversations, images or sounds."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import UserError

IMAGE, AUDIO = "image", "audio"
RANDOM_TOKENS, BUILT_IN_IMAGES = UNLIKE_REAL_DATA = "random tokens", "the built-in images"
PAIR = "text_pair"
HUB = re.compile(r"(zip://[^:]*::)?hf://datasets/[^:]+")  # a file of a Hub data set, perhaps in one of its archives
_PASSAGE = 800  # characters, or about 200 tokens
STRETCH = 32_000  # characters of running text that are sampled together: several windows, so that few are broken
LONGEST_TEXT = 100_000  # characters: far more than a window holds, and a tokenizer takes 100 bytes or more for each
_LONGEST_LABELLED = 1_000_000  # for a text with answers or tags, which cannot be cut


class Example(NamedTuple):
    text: str = ""  # With an image or a sound, its caption or transcript.
    label: str | None = None  # a class, or the text that a sequence-to-sequence model should give
    media: str | bytes | None = None  # a file's path, its address on the Hub, or its contents
    messages: tuple[tuple[str, str], ...] = ()  # a conversation's (role, content) turns
    other_texts: tuple[tuple[str, str], ...] = ()  # (name, text), by the tokenizer's names, such as `text_pair`
    answers: tuple[tuple[int, str], ...] | None = None  # as (character in `text_pair` or in a chat's `text`, text)
    words: tuple[str, ...] = ()  # `text`, as its labeller split it
    tags: tuple[str, ...] = ()  # one for each of the words
    chat: str = ""  # The whole conversation as JSON, where it has more than `messages` holds, such as tools.

    @property
    def texts(self) -> dict[str, str]:
        return {"text": self.text, **dict(self.other_texts)}

    @property
    def is_labelled(self) -> bool:
        return bool(self.label) or self.answers is not None or bool(self.tags)

    @property
    def size(self) -> int:
        """What it counts towards a limit on reading, in characters."""
        media = 0 if self.media is None else max(_PASSAGE, len(self.media) // 16)
        said = len(self.chat) or sum(len(content) for _, content in self.messages)
        return sum(map(len, self.texts.values())) + media + said

    def stretches(self, length: int = STRETCH) -> Iterator["Example"]:
        """Plain text in pieces of `length` characters and the rest of their last line."""
        pieces = re.finditer(rf"(?s)(.{{1,{length}}}[^\n]{{0,{LONGEST_TEXT}}})\n?", self.text)
        return (Example(piece[1]) for piece in pieces)

    def shortened(self) -> "Example":
        """With no more of each text than a model could read."""
        if self.size + len(self.label or "") <= LONGEST_TEXT:
            return self
        if self.answers is not None or self.words:
            if self.size <= _LONGEST_LABELLED:
                return self
            raise UserError(f"A text with answers or tags is too long: the limit is {_LONGEST_LABELLED:,} characters.")
        others = tuple((name, text[:LONGEST_TEXT]) for name, text in self.other_texts)
        label = self.label and self.label[:LONGEST_TEXT]
        return self._replace(text=self.text[:LONGEST_TEXT], label=label, other_texts=others)


class Corpus(NamedTuple):
    name: str
    rows: list[Example]
    media: str | None = None  # IMAGE or AUDIO
    classes: tuple[str, ...] = ()  # The data's own names for its numbered labels or tags.
    labels_are_folders: bool = False
    labels_are_answers: bool = False
    labels_are_of_pairs: bool = False  # such as scores, which say nothing of one text
    main_text: str | None = None  # Of a pair that was found by name, the half that can stand alone.
    is_plain: bool = False  # Each row is a whole text file or, in a sample, a stretch of one.
    is_sample: bool = False

    def without(self, other: "Corpus") -> "Corpus":
        taken = {row._replace(label=None) for row in other.rows}
        if self.is_sample and self.is_plain:
            taken |= {stretch for row in other.rows for stretch in row.stretches()}
        return self._replace(rows=[row for row in self.rows if row._replace(label=None) not in taken])

    def passages(self) -> list[Example]:
        """The running text in short pieces, each cut before a space where there is one."""
        text = "\n".join(row.text for row in self.rows)
        length = max(2, min(_PASSAGE, len(text) // 20))
        pieces = re.findall(rf".{{{length // 2},{length}}}(?=\s)|.{{1,{length}}}\S{{0,40}}", text, re.DOTALL)
        return [Example(piece) for piece in pieces]

    def examples(self) -> list[Example]:
        """One for each row, or for each line of plain text."""
        lines = (Example(line[0]) for row in self.rows for line in re.finditer(r"\S.*", row.text))
        rows = (row._replace(text=row.text.strip()) for row in (lines if self.is_plain else self.rows))
        return [row.shortened() for row in rows if row.media or row.messages or row.text]
