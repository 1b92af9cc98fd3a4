"""What one cell of a table holds: a text, a conversation, a question's answers, or a sentence's words."""

import ast
import json
import math
import re
from contextlib import suppress
from numbers import Real
from typing import Any

from ...errors import UserError
from ..corpus import Example

_ROLES = {"human": "user", "gpt": "assistant"}
_SPELLINGS = {"role", "from", "content", "value", "text"}
_LONGEST_LITERAL = 1_000_000  # Python's parser takes a kilobyte for each item.


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str | bytes | list):
        return not (cell.strip() if isinstance(cell, str) else cell)
    return cell is None or (isinstance(cell, Real) and not isinstance(cell, int) and math.isnan(cell))


def text(cell: Any) -> str:
    if isinstance(cell, bytes):
        cell = cell.decode(errors="surrogateescape")
    return "" if is_empty(cell) else str(cell).strip()


def nested(cell: Any) -> Any:
    """The list or object that a CSV cell spells, in JSON or as Python prints it. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(cell.strip()[:_LONGEST_LITERAL])
            if repr(value).replace(" ", "") == cell.replace(" ", ""):  # NumPy's ['a' 'b'] would be ['ab'].
                return value
    return cell


def conversation(turns: Any, place: str, arguments: dict[str, Any] | None = None) -> Example:
    """From messages with a `role` and `content` or, as ShareGPT names them, `from` and `value`.

    Their other keys, and `arguments` such as `tools`, are kept for the chat template.
    """
    messages = []
    for turn in turns:
        turn = {key: cell for key, cell in turn.items() if not is_empty(cell)} if isinstance(turn, dict) else {}
        role = turn.get("role") or turn.get("from")
        content = turn.get("content", turn.get("value", turn.get("text", "")))
        if isinstance(content, list):
            parts = [part.get("text") if isinstance(part, dict) else part for part in content]
            if not all(isinstance(part, str) for part in parts):
                raise UserError(f"{place} has a message with a part that is not text, such as an image.")
            content = "".join(map(str, parts))
        if not (isinstance(role, str) and isinstance(content, str)):
            raise UserError(f"{place} is neither a text nor a list of messages that each have a role and a text.")
        role = role.strip().lower()
        more = {
            key: nested(cell) if key == "tool_calls" else cell for key, cell in turn.items() if key not in _SPELLINGS
        }
        messages.append({"role": _ROLES.get(role, role), "content": content, **more})
    if not any(message["content"] or "tool_calls" in message for message in messages):
        raise UserError(f"{place} is a conversation in which no message has any `content`.")
    chat = ""
    if arguments or any(len(message) > 2 for message in messages):
        chat = json.dumps({**(arguments or {}), "conversation": messages}, ensure_ascii=False, default=str)
    return Example(messages=tuple((message["role"], message["content"]) for message in messages), chat=chat)


def encodable(example: Example, place: str) -> Example:
    """JSON and Python can spell half of a surrogate pair, which no tokenizer takes."""
    turns = (part for turn in example.messages for part in turn)
    try:
        for each in (*example.texts.values(), example.label or "", example.chat, *example.words, *example.tags, *turns):
            each.encode()
    except UnicodeEncodeError as error:
        found = ascii(error.object[error.start])
        raise UserError(f"{place} is not valid Unicode: it holds the lone surrogate {found}. Remove it.") from None
    return example


def answers(cell: Any, context: str, place: str) -> tuple[tuple[int, str], ...]:
    """SQuAD's list of objects, or its object of lists. An answer whose start is off is moved to where it stands."""
    try:
        if isinstance(cell := nested(cell), dict) and isinstance(cell["text"], list):
            given = list(zip(cell["answer_start"], cell["text"], strict=True))
        else:
            given = [(each["answer_start"], each["text"]) for each in (cell if isinstance(cell, list) else [cell])]
        wanted = [(int(float(start)), text(answer)) for start, answer in given if text(answer)]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise UserError(f"{place} does not give each of its answers a `text` and an `answer_start`.") from None
    found = []
    for start, answer in wanted:
        near = max(0, start)
        starts = {context.find(answer, near), context.rfind(answer, 0, near + len(answer))} - {-1}
        if not starts:
            raise UserError(f"{place} has the answer {answer[:80]!r}, which is not in its context.")
        found.append((min((abs(at - start), at) for at in starts)[1], answer))
    return tuple(found)


def tagged(words: Any, tags: Any, place: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A sentence's words, and their tags unless those are None."""
    words, tags = nested(words), nested(tags)
    for cell in (words, [] if tags is None else tags):
        if not isinstance(cell, list) or not all(isinstance(each, str | Real) and each == each for each in cell):
            raise UserError(f'{place} must hold its words and its tags as lists, such as ["in", "Rome"].')
    if tags is not None and len(words) != len(tags):
        raise UserError(f"{place} has {len(words)} words and {len(tags)} tags.")
    return tuple(map(str, words)), tuple(re.sub(r"^(\d+)\.0$", r"\1", text(tag)) for tag in tags or ())
