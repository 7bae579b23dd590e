"""How figures are written, the same in every report. Unknown is never shown as a number."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_fusionscope.base.text import printable

UNKNOWN = "unknown"
# A bracket makes a link only before another, and an underscore makes emphasis only at a word's edge.
_MARKUP = re.compile(r"[\\`*|&~]|<(?![0-9])|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])")


def number(value: float | None, digits: int = 1, unit: str = "") -> str:
    return UNKNOWN if value is None else f"{value:,.{digits}f}{unit}"


def span(ends: Sequence[float] | None, digits: int = 1, unit: str = "") -> str:
    return UNKNOWN if not ends else f"{ends[0]:.{digits}f}{unit}-{ends[1]:.{digits}f}{unit}"


def percent_span(ends: Sequence[float] | None) -> str:
    return "<0.01%" if ends and 0 < ends[1] < 0.005 else span(ends, 2, "%")


def markdown_text(text: str) -> str:
    """Text that stays text inside a Markdown table cell."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))
