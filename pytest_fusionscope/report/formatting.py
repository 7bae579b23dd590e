"""How figures are written, the same in every report. Unknown is never shown as a number."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from pytest_fusionscope.base.text import printable

UNKNOWN = "unknown"
_BASES = {
    "durations": "from durations and shapes",
    "removal": "the kernels' own time",
    "L0": "from the pipe counters (model L0)",
    "L0+": "from the pipe counters (model L0+)",
    "L1": "from the chip's peaks (model L1)",
}
_LONG_STEP_US = 20_000
# A bracket makes a link only before another, and an underscore makes emphasis only at a word's edge.
_MARKUP = re.compile(r"[\\`*|&~]|<(?![0-9])|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])")


def number(value: float | None, digits: int = 1, unit: str = "") -> str:
    return UNKNOWN if value is None else f"{value:,.{digits}f}{unit}"


def span(ends: Sequence[float] | None, digits: int = 1, unit: str = "") -> str:
    return UNKNOWN if not ends else f"{ends[0]:.{digits}f}{unit}-{ends[1]:.{digits}f}{unit}"


def percent_span(ends: Sequence[float] | None) -> str:
    return "<0.01%" if ends and 0 < ends[1] < 0.005 else span(ends, 2, "%")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class TimeUnit(NamedTuple):
    """A page writes a step's times in one unit, so that a column of them can be compared at a glance."""

    name: str
    in_us: int

    @classmethod
    def for_step(cls, period_us: float) -> TimeUnit:
        return cls("ms", 1000) if period_us >= _LONG_STEP_US else cls("us", 1)

    def bare(self, time_us: float) -> str:
        value = time_us / self.in_us
        if not value:
            return "0"
        digits = 0 if value >= 100 else 1 if value >= 10 or self.in_us == 1 else 2
        least = 10.0**-digits
        return f"<{least:g}" if 0 < value < least / 2 else f"{value:,.{digits}f}"

    def time(self, time_us: float) -> str:
        return f"{self.bare(time_us)} {self.name}"

    def span(self, ends_us: Sequence[float]) -> str:
        return f"{'-'.join(dict.fromkeys(map(self.bare, ends_us)))} {self.name}"


US = TimeUnit("us", 1)


def basis(model: str | None) -> str:
    """What a benefit model's figures come from, for a reader who does not know its name."""
    return _BASES.get(model or "", f"by the model {model}")


def sentence(text: str) -> str:
    """For a text that starts with a word of ours, since a name must keep its letter case."""
    return f"{text[:1].upper()}{text[1:]}."


def markdown_text(text: str) -> str:
    """Text that stays text inside a Markdown table cell."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))
