"""Keep text from steering the terminal."""

import re

# Controls but for tabs and new lines, those that reorder text, and halves of surrogate pairs.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Data, a model's output and the names of files may hold any character."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)
