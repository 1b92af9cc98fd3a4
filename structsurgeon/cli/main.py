"""The `structsurgeon` command."""

import contextlib
import sys
from collections.abc import Sequence

from ..errors import UserError
from ..report.schema import to_json
from .arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        from .handlers import COMMANDS  # This brings in torch, which takes seconds.

        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the result alone.
            outcome = COMMANDS[arguments.command](arguments)
    except UserError as error:
        print(f"structsurgeon: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("structsurgeon: interrupted.", file=sys.stderr)
        return 130
    if outcome is not None:
        print(to_json(outcome.result) if arguments.json else outcome.screen)
    return 0
