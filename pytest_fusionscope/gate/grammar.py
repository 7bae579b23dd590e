"""The columns of fusion_scope.md, and what each may hold."""

from __future__ import annotations

import re
from typing import NamedTuple

SERIAL, NAME, DETAIL, COUNT, BENEFIT, ADVICE, NOTE = UNIT_COLUMNS = (
    "序号",
    "融合kernel名",
    "融合kernel明细",
    "次数",
    "收益预期",
    "是否建议融合",
    "说明",
)
BLOCK, BEFORE, AFTER, REDUCTION, TOTAL = SUMMARY_COLUMNS = (
    "block",
    "融合前算子数",
    "融合后算子数",
    "降幅",
    "块内收益合计",
)
DECLARED_FIELDS = ("数据", "规则版本", "收益模型")
RECOMMENDED = "建议"
STAGED = "建议分阶段融合"
# The column allows only a range, and this is the one that claims nothing.
NOT_ESTIMATED = "0%-100%"
MEMBERS_PER_LINE = 5

IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
BARE_MEMBER = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
POSITIVE_INTEGER = re.compile(r"[1-9][0-9]{0,11}")
LINE_BREAK = re.compile(r"</?br\s*/?>", re.IGNORECASE)
_PERCENT = r"([0-9]{1,9}(?:\.[0-9]{1,20})?)%"


class Figure(NamedTuple):
    value: float
    # Half a unit in the last written place.
    rounding: float


def percent(text: str) -> Figure | None:
    match = re.fullmatch(_PERCENT, text)
    return Figure(float(match[1]), 0.5 * 10.0 ** -len(match[1].partition(".")[2])) if match else None


def percent_range(text: str) -> tuple[Figure, Figure] | None:
    """The two ends as written, in whatever order."""
    if text == "0%":
        return Figure(0.0, 0.0), Figure(0.0, 0.0)
    low, high = map(percent, text.partition("-")[::2])
    return (low, high) if low and high else None


def valid_range(text: str) -> tuple[Figure, Figure] | None:
    ends = percent_range(text)
    return ends if ends and ends[0].value <= ends[1].value <= 100 else None


def wrapped(members: list[str]) -> str:
    starts = range(0, len(members), MEMBERS_PER_LINE)
    return "<br>".join("+".join(members[start : start + MEMBERS_PER_LINE]) for start in starts)
