"""How figures are written, the same in every report. Unknown is never shown as a number."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from pytest_fusionscope.gate.grammar import is_invisible

UNKNOWN = "unknown"
# A bracket makes a link only before another, and an underscore makes emphasis only at a word's edge.
_MARKUP = re.compile(r"[\\`*|&~]|<(?![0-9])|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])")


def number(value: float | None, digits: int = 1, unit: str = "") -> str:
    return UNKNOWN if value is None else f"{value:,.{digits}f}{unit}"


def span(ends: Sequence[float] | None, digits: int = 1, unit: str = "") -> str:
    return UNKNOWN if not ends else f"{ends[0]:.{digits}f}{unit}-{ends[1]:.{digits}f}{unit}"


def percent_span(ends: Sequence[float] | None) -> str:
    return "<0.01%" if ends and 0 < ends[1] < 0.005 else span(ends, 2, "%")


def plain(value: Any) -> Any:
    """A value for JSON: figures rounded to four decimals, infinity as null, tuples as lists."""
    if isinstance(value, float):
        return round(float(value), 4) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value


def printable(text: str) -> str:
    """Control and invisible characters as escapes, so that a name cannot break a line or hide."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(c.encode("unicode_escape").decode() if is_invisible(c) or c == "\t" else c for c in text)


def markdown_text(text: str) -> str:
    """Text that stays text inside a Markdown table cell."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))
