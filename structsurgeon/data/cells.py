"""What one cell of a table holds: a text, a conversation, a question's answers, or a sentence's words."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from ..errors import UserError

_ROLES = {"human": "user", "gpt": "assistant"}


def is_empty(cell: Any) -> bool:
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())


def text(cell: Any) -> str:
    return "" if is_empty(cell) else (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()


def nested(cell: Any) -> Any:
    """The list or object that a CSV cell spells, in JSON or as Python prints it. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(cell.strip())
            if repr(value).replace(" ", "") == cell.replace(" ", ""):  # NumPy's ['a' 'b'] would be ['ab'].
                return value
    return cell


def conversation(turns: Any, place: str) -> tuple[tuple[str, str], ...]:
    """From messages with a `role` and `content` or, as ShareGPT names them, `from` and `value`."""
    found = []
    for turn in turns:
        turn = turn if isinstance(turn, dict) else {}
        role = turn.get("role") or turn.get("from")
        content = turn.get("content") or turn.get("value") or turn.get("text") or ""
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
            content = "".join(part["text"] for part in content)
        if not (isinstance(role, str) and isinstance(content, str)):
            raise UserError(f"{place} is neither a text nor a list of messages that each have a role and a text.")
        found.append((_ROLES.get(role, role), content))
    if not any(content for _, content in found):
        raise UserError(f"{place} is a conversation in which no message has any `content`.")
    return tuple(found)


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
        if not isinstance(cell, list) or not all(isinstance(each, str | int | float) for each in cell):
            raise UserError(f'{place} must hold its words and its tags as lists, such as ["in", "Rome"].')
    if tags is not None and len(words) != len(tags):
        raise UserError(f"{place} has {len(words)} words and {len(tags)} tags.")
    return tuple(map(str, words)), tuple(re.sub(r"^(\d+)\.0$", r"\1", text(tag)) for tag in tags or ())
