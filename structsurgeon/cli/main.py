"""The `structsurgeon` command."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Sequence
from typing import TextIO

from ..errors import UserError
from ..report.escapes import harmless
from ..report.schema import to_json
from .arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if arguments.command in ("convert", "finetune"):  # torch then asks Linux for huge pages, and faults far less.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    logger, warnings = logging.getLogger("structsurgeon"), _Warnings()
    logger.addHandler(warnings)
    arguments.write = functools.partial(_show, stream=sys.stdout, end="")  # for a result that comes in parts
    try:
        from .handlers import COMMANDS  # This brings in torch, which takes seconds.

        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the result alone.
            outcome = COMMANDS[arguments.command](arguments)
    except UserError as error:
        _show(f"structsurgeon: {error}", sys.stderr)
        return 2
    except KeyboardInterrupt:
        _show("structsurgeon: interrupted.", sys.stderr)
        return 130
    finally:
        logger.removeHandler(warnings)
    if outcome is not None:
        _show(to_json(outcome.result) if arguments.json else outcome.screen, sys.stdout)
    return 0


def _show(text: str, stream: TextIO, end: str = "\n") -> None:
    """With what would steer the terminal, or what it cannot encode, written as escapes."""
    encoding = stream.encoding or "utf-8"
    print(harmless(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, end=end, flush=True)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _show(self.format(record), sys.stderr)
