"""The error for a user's mistake, as opposed to a fault in this package."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """Bad input. The command line prints its message and exits 2."""


class WorkLost(UserError):
    """A file of work in progress is gone, or was damaged and has been deleted. Another try makes it again."""


class UnsuitableData(UserError):
    """The model cannot be run or compared on some inputs."""


def first_line(error: Exception) -> str:
    return missing_package(error) or (str(error).strip() or type(error).__name__).splitlines()[0]


def missing_package(error: Exception) -> str | None:
    """The whole of a library's advice on what to install, which takes several lines."""
    said = " ".join(str(error).split())
    return said[:600] if isinstance(error, ImportError) or re.search(r"\binstall(ed)?\b", said) else None


@contextmanager
def explained(
    what: str,
    *kinds: type[Exception],
    cause: Callable[[Exception], str] = first_line,
    raising: type[UserError] = UserError,
) -> Iterator[None]:
    """A library's error of one of these kinds becomes the user's error `what: cause`."""
    try:
        yield
    except UserError:
        raise
    except kinds as error:
        raise raising(f"{what}: {cause(error)}") from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choices nearest to `word`, or nothing where none is near."""
    near = difflib.get_close_matches(word, sorted({*choices} - {word}), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(near)}?" if near else ""


def require_choice(option: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise UserError(f"{option} must be one of {', '.join(choices)}, not {value!r}.{suggest(str(value), choices)}")
