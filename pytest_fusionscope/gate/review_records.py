"""The gate that keeps a committed verdict record honest."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.records import MalformedRecord, RecordedReview, read_record
from pytest_fusionscope.base.verdicts import (
    ACCEPTANCE_REPEATS,
    CLOSING,
    ESCALATING,
    Outcome,
    State,
    Verdict,
    WorkStatus,
)


def check_record(path: Path) -> list[Finding]:
    try:
        record = read_record(path)
    except MalformedRecord as malformed:
        return malformed.findings
    return [
        Finding(code, message, column=f"reviews[{index}].{field}")
        for index, review in enumerate(record.reviews)
        for code, field, message in _unsupported(review)
    ]


def _unsupported(review: RecordedReview) -> Iterator[tuple[str, str, str]]:
    verdict, outcome, work = review.verdict, review.outcome, review.work
    gained = outcome is Outcome.GAIN
    if verdict in CLOSING and not gained and (work is not WorkStatus.EQUAL or review.busy_ratio is None):
        message = f"{verdict} closes a result that is no gain without an equal-work comparison of busy counts"
        yield (
            "FR002",
            "work",
            f"{message}; profile both arms with shapes and PipeUtilization, and review again",
        )
    if verdict in ESCALATING and review.actionable_us is None:
        yield "FR003", "actionable_us", f"{verdict} escalates without a bound; review again to get one"
    repeated = min(review.repeats_before or 0, review.repeats_after or 0) >= ACCEPTANCE_REPEATS
    if review.state is State.ACCEPTED and not (repeated and outcome in (Outcome.GAIN, Outcome.LOSS)):
        message = (
            f"{review.state} needs {ACCEPTANCE_REPEATS} warm repeats an arm and a result clear of the noise"
        )
        yield "FR004", "state", f"{message}; profile more steps, or write {State.EXPLORATORY}"
    if (verdict is Verdict.CONFIRMED and not gained) or (verdict in CLOSING and work is WorkStatus.UNEQUAL):
        yield "FR005", "verdict", f"{verdict} contradicts outcome {outcome} with {work} work; review again"
