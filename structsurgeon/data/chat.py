"""Conversations in a model's own format."""

import copy
import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..errors import UserError, explained
from .corpus import LONGEST_TEXT, Corpus, Example
from .readers.cells import nested

logger = logging.getLogger(__name__)

_MARK = "qzqzq"
_UNSPOKEN = {"role", "id", "tool_call_id", "weight"}

Chat = dict[str, Any]
"""The arguments of `apply_chat_template`: `conversation`, and perhaps `tools` and others."""


def with_chat_template(tokenizer: PreTrainedTokenizerBase, processor: Any) -> PreTrainedTokenizerBase:
    """A vision model keeps its template in its processor. The tokenizer that is saved must not gain it."""
    if getattr(processor, "chat_template", None) in (None, tokenizer.chat_template):
        return tokenizer
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = processor.chat_template
    return tokenizer


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.needs_parts = tokenizer, False
        # A template that expects a list of parts often gives an empty turn for a string, and no error.
        self.needs_parts = not self._shows(_MARK) and self._shows([{"type": "text", "text": _MARK}])

    def render(self, *turns: tuple[str, str], unanswered: bool = False) -> str:
        return self._render(_chat(Example(messages=turns)) | {"add_generation_prompt": unanswered})

    def examples(self, corpus: Corpus, with_answers: bool = False) -> list[Example]:
        """One for each conversation, with a warning of whatever the template leaves out."""
        examples, is_shown = [], {}
        for row in corpus.rows:
            text = self._render(chat := self._with_arguments(_chat(row)))
            for what, holder, key in _fields(chat):
                if what not in is_shown:
                    is_shown[what] = self._is_shown(chat, text, holder, key)
            whole = Example(text, answers=tuple(self._answers(chat, text)) if with_answers else None)
            examples += [whole] if len(text) <= LONGEST_TEXT else Corpus("", [whole]).passages()
        if dropped := [what for what, shown in is_shown.items() if not shown]:
            logger.warning("The model's chat template leaves out, of %s: %s.", corpus.name, ", ".join(dropped))
        return examples

    def _answers(self, chat: Chat, text: str) -> Iterator[tuple[int, str]]:
        """Where the assistant's turns stand in the text. A mark finds each, since a short one also occurs elsewhere."""
        for turn in (each for each in chat["conversation"] if each["role"] == "assistant"):
            if said := (content := turn.get("content") or "").strip():
                turn["content"] = content.replace(said, said + _MARK, 1)
                place, turn["content"] = self._render(chat).find(_MARK) - len(said), content
                if place >= 0 and text.startswith(said, place):  # A template may leave a turn out, or rewrite it.
                    yield place, said

    def _shows(self, content: Any) -> bool:
        with suppress(UserError):
            return _MARK in self._render({"conversation": [{"role": "user", "content": content}]})
        return False

    def _is_shown(self, chat: Chat, text: str, holder: dict[str, Any], key: str) -> bool:
        """Whether the text depends on `holder[key]`, which is a part of `chat`."""
        value = holder.pop(key)
        holder |= {key: _MARK} if isinstance(value, str) else {}
        try:
            return self._render(chat) != text
        except UserError:
            return True
        finally:
            holder[key] = value

    def _with_arguments(self, chat: Chat) -> Chat:
        """OpenAI's logs give a call's arguments as JSON text. Most templates expect an object, and a few that text."""
        calls = [call for message in chat["conversation"] for call in _objects(message.get("tool_calls"))]
        functions = _objects([call.get("function", call) for call in calls])
        spelled = [function for function in functions if isinstance(function.get("arguments"), str)]
        with suppress(UserError):
            if not spelled or all(function["arguments"] in self._render(chat) for function in spelled[:1]):
                return chat
        for function in spelled:
            function["arguments"] = nested(function["arguments"])
        return chat

    def _render(self, chat: Chat) -> str:
        messages = chat["conversation"]
        if self.needs_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        with explained("The model's chat template refuses a conversation", Exception):  # A template is a program.
            return str(self.tokenizer.apply_chat_template(**chat | {"conversation": messages, "tokenize": False}))


def _chat(row: Example) -> Chat:
    plain = [{"role": role, "content": content} for role, content in row.messages]
    return json.loads(row.chat) if row.chat else {"conversation": plain}


def _objects(cell: Any) -> list[dict[str, Any]]:
    return [each for each in cell if isinstance(each, dict)] if isinstance(cell, list) else []


def _fields(chat: Chat) -> Iterator[tuple[str, dict[str, Any], str]]:
    """All that a conversation says: its name for a warning, and where it stands. Many templates show only the last
    turn's reasoning, so later turns come first."""
    yield from ((f"`{key}`", chat, key) for key in [*chat] if key != "conversation")
    for message in reversed(chat["conversation"]):
        said = [key for key, value in message.items() if value and key not in _UNSPOKEN]
        yield from ((f"the {message['role']}'s `{key}`", message, key) for key in said)
