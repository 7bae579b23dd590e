"""What every command shares: exit codes, and one way to end in an error."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import SCHEMA, json_text

HOLDS, FAILS, CANNOT_RUN, IMPLAUSIBLE = 0, 1, 2, 3
_INTERRUPTED = 130


def add_json_flag(parser: Any) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def exit_status(holds: bool, errors: Sequence[str] = ()) -> int:
    return CANNOT_RUN if errors else HOLDS if holds else FAILS


def print_json(value: dict[str, Any]) -> None:
    print_json_text(json_text({"schema": SCHEMA} | value))


def print_json_text(text: str) -> None:
    if not text.isascii() and (sys.stdout.encoding or "").lower() != "utf-8":
        # JSON's own escapes survive any locale.
        units = memoryview(text.encode("utf-16-le", "surrogatepass")).cast("H")
        text = "".join(chr(unit) if unit < 128 else f"\\u{unit:04x}" for unit in units)
    sys.stdout.write(text)


def run(command: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = command(args)
        sys.stdout.flush()
        return status
    except FusionscopeError as error:
        print(f"error: {error}", file=sys.stderr)
        if args.json:
            print_json({"error": str(error)})
        return CANNOT_RUN
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CANNOT_RUN
    except KeyboardInterrupt:
        return _INTERRUPTED
