"""What every command shares: exit codes, and one way to end in an error."""

from __future__ import annotations

import argparse
import errno
import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import SCHEMA, json_text
from pytest_fusionscope.base.text import printable

HOLDS, FAILS, CANNOT_RUN, IMPLAUSIBLE = 0, 1, 2, 3
_INTERRUPTED = 130
_SHOW_TRACEBACK = "FUSIONSCOPE_TRACEBACK"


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


def say(kind: str, message: object) -> None:
    """One line on stderr, if there is one to write to."""
    with suppress(OSError, ValueError):
        if sys.stderr:
            print(printable(f"{kind}: {message}"), file=sys.stderr, flush=True)


def run(command: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    if sys.stdout is None or sys.stdout.closed:
        say("error", "cannot write the output: stdout is closed")
        return CANNOT_RUN
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = command(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if os.environ.get(_SHOW_TRACEBACK) and not isinstance(error, FusionscopeError | OSError):
            raise
        message = _message(error)
    say("error", message)
    try:
        if args.json:
            print_json({"error": message})
        sys.stdout.flush()
    except OSError:  # Python would try the same bytes again at exit, and complain
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return CANNOT_RUN


def _message(error: Exception) -> str:
    if isinstance(error, FusionscopeError):
        return str(error)
    if isinstance(error, OSError):
        is_output = error.errno in (errno.EPIPE, errno.ENOSPC, errno.EBADF, errno.EFBIG, errno.EDQUOT)
        subject = error.filename or ("cannot write the output" if is_output else "cannot run here")
        return f"{subject}: {error.strerror or error}"
    if isinstance(error, MemoryError):
        return "out of memory; profile fewer steps, or give fewer --jobs"
    # Python's own exit status would be 1, which means that a check failed.
    return f"a fault in fusionscope itself: {error!r}; set {_SHOW_TRACEBACK}=1 for a traceback to report"
