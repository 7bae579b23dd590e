"""Make a user's text safe to print."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable

# Letters and marks that draw nothing.
_BLANK_GLYPHS = re.compile("[\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0]")
# CI services obey these in a log: `::error::` at the start of a line, and `##[error]` anywhere.
_LOG_COMMAND = re.compile(r"^ *:(?=:)|#(?=#(?:vso)?\[)")


def is_invisible(character: str) -> bool:
    if character in " \t":
        return False
    return unicodedata.category(character)[0] in "CZ" or bool(_BLANK_GLYPHS.match(character))


class _Lines(str):
    """Lines that are printable already."""


def printable(text: str) -> str:
    """Control and invisible characters as escapes, so that a name cannot break a line or hide."""
    if isinstance(text, _Lines):
        return text
    if not (text.isascii() and text.isprintable()):
        text = "".join(
            c.encode("unicode_escape").decode() if is_invisible(c) or c == "\t" else c for c in text
        )
    return _LOG_COMMAND.sub(lambda match: f"{match[0][:-1]}\\x{ord(match[0][-1]):x}", text)


def as_lines(lines: Iterable[str]) -> str:
    """Join lines that may hold a user's text. The result may be one of the lines of a longer text."""
    return _Lines("\n".join(map(printable, lines)))


def literal(text: str) -> str:
    """As Python code."""
    return json.dumps(text, ensure_ascii=False)
