"""Ollama's Modelfile. Ollama's templates are Go's, so one is made from what the chat template puts between messages."""

import json
import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

_LAST = "eq (len (slice $.Messages $at)) 1"
_MARK = re.compile("MESSAGE[0-9]")


def modelfile(file: str, tokenizer: Any, ends: Sequence[int]) -> str:
    lines = [f"FROM ./{file}"]
    if template := getattr(tokenizer, "chat_template", None) and _go_template(tokenizer):
        lines.append(f'TEMPLATE """{template}"""')
        stops = tokenizer.convert_ids_to_tokens(ends)
        lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: Any) -> str | None:
    """None leaves the choice to Ollama, which knows the common templates."""
    turns = _gaps(tokenizer, "user", "assistant", "user")
    if turns is None:
        return None
    opening, before_answer, before_question, prompt = map(_text, turns)
    if system := _gaps(tokenizer, "system", "user"):
        with_system = _text(system[0]) + "{{ .System }}" + _text(system[1])
    else:  # It has no such role.
        with_system = opening + "{{ .System }}" + _text("\n\n")
    return (
        f"{{{{ if .System }}}}{with_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        '{{ range $at, $_ := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if {_LAST} }}}}{prompt}{{{{ else }}}}{before_answer}{{{{ end }}}}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not ({_LAST}) }}}}{before_question}{{{{ end }}}}{{{{ end }}}}{{{{ end }}}}"
    )


def _gaps(tokenizer: Any, *roles: str) -> list[str] | None:
    """What stands before, between and after such messages, but for a first token that the runtime adds itself."""
    messages = [{"role": role, "content": f"MESSAGE{at}"} for at, role in enumerate(roles)]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except (TemplateError, TypeError, ValueError):
        return None
    if _MARK.findall(text) != [each["content"] for each in messages]:
        return None
    adds_first = tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]
    return _MARK.split(text.removeprefix(tokenizer.bos_token) if adds_first else text)


def _text(text: str) -> str:
    """As a string constant, so that nothing in it is an action, or ends the Modelfile's quotes."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"
