"""Make a user's text safe to print."""

from __future__ import annotations

import re
import unicodedata

# Letters and marks that draw nothing.
_BLANK_GLYPHS = re.compile("[\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0]")


def is_invisible(character: str) -> bool:
    if character in " \t":
        return False
    return unicodedata.category(character)[0] in "CZ" or bool(_BLANK_GLYPHS.match(character))


def printable(text: str) -> str:
    """Control and invisible characters as escapes, so that a name cannot break a line or hide."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(c.encode("unicode_escape").decode() if is_invisible(c) or c == "\t" else c for c in text)
