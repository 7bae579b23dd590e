"""The verdict record's format, and the gate that keeps a committed record honest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_json
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.gate.grammar import ACCEPTED, EXPLORATORY

RECORD_SCHEMA = 1
CLOSING = ("confirmed", "hidden", "structural-limit")
ESCALATING = ("kernel-defect", "epilogue-defect")
VERDICTS = ("not-engaged", "unequal-work", "needs-evidence", *CLOSING, *ESCALATING)
OUTCOMES = ("gain", "loss", "indistinguishable", "unknown")
ACCEPTANCE_REPEATS = 3
_FIGURES = ("before_us", "after_us", "noise_us", "busy_ratio", "actionable_us")


class LaterRecord(FusionscopeError):
    """A record that this release can neither check nor safely overwrite."""


def read_record(path: Path) -> Any:
    record = read_json(path)
    if isinstance(record, dict) and is_figure(record.get("schema")) and record["schema"] > RECORD_SCHEMA:
        raise LaterRecord(
            f"{path}: schema {record['schema']} is from a later release; upgrade pytest-fusionscope"
        )
    return record


def is_figure(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def malformed(record: Any) -> Iterator[Finding]:
    def finding(field: str, expected: str) -> Finding:
        return Finding(
            "FR001", f"it must be {expected}; rewrite the record with `pytest --fusion-update`", column=field
        )

    if not isinstance(record, dict) or record.get("schema") != RECORD_SCHEMA:
        yield finding("schema", str(RECORD_SCHEMA))
        return
    reviews = record.get("reviews")
    if not isinstance(reviews, list) or not all(isinstance(review, dict) for review in reviews):
        yield finding("reviews", "a list of objects")
        return
    for index, review in enumerate(reviews):
        choices = {
            "verdict": VERDICTS,
            "outcome": OUTCOMES,
            "work": ("equal", "unequal", "unverified"),
            "state": (EXPLORATORY, ACCEPTED),
        }
        for field, allowed in choices.items():
            if review.get(field) not in allowed:
                yield finding(f"reviews[{index}].{field}", "one of " + ", ".join(allowed))
        for field in _FIGURES:
            if review.get(field) is not None and not is_figure(review[field]):
                yield finding(f"reviews[{index}].{field}", "a number that is not negative, or null")
        for field in ("replaced", "fused"):
            if not isinstance(review.get(field), list) or not all(
                isinstance(op, str) for op in review[field]
            ):
                yield finding(f"reviews[{index}].{field}", "a list of operator names")


def check_record(record: Any) -> list[Finding]:
    return list(malformed(record)) or [
        Finding(code, message, column=f"reviews[{index}].{field}")
        for index, review in enumerate(record["reviews"])
        for code, field, message in _unsupported(review)
    ]


def _unsupported(review: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    verdict, outcome = review["verdict"], review["outcome"]
    if (
        verdict in CLOSING
        and outcome != "gain"
        and (review["work"] != "equal" or review.get("busy_ratio") is None)
    ):
        message = f"{verdict} closes a result that is no gain without an equal-work comparison of busy counts"
        yield (
            "FR002",
            "work",
            f"{message}; profile both arms with shapes and PipeUtilization, and review again",
        )
    if verdict in ESCALATING and review.get("actionable_us") is None:
        yield "FR003", "actionable_us", f"{verdict} escalates without a bound; review again to get one"
    repeats = [review.get(side) for side in ("repeats_before", "repeats_after")]
    repeated = all(isinstance(count, int) and count >= ACCEPTANCE_REPEATS for count in repeats)
    if review["state"] == ACCEPTED and not (repeated and outcome in ("gain", "loss")):
        message = f"{ACCEPTED} needs {ACCEPTANCE_REPEATS} warm repeats an arm and a result clear of the noise"
        yield "FR004", "state", f"{message}; profile more steps, or write {EXPLORATORY}"
    if (verdict == "confirmed" and outcome != "gain") or (verdict in CLOSING and review["work"] == "unequal"):
        yield (
            "FR005",
            "verdict",
            f"{verdict} contradicts outcome {outcome} with {review['work']} work; review again",
        )
