"""The gate that keeps a committed record honest."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.records import (
    CountsRecord,
    GuardRecord,
    MalformedRecord,
    RecordedReview,
    read_any_record,
)
from pytest_fusionscope.base.verdicts import (
    ACCEPTANCE_REPEATS,
    CLOSING,
    ESCALATING,
    SURELY_HIGHER,
    Facts,
    Outcome,
    State,
    Verdict,
    WorkStatus,
    possible_verdicts,
)

# Figures are stored to three decimals.
_ROUNDING_US = 0.002
_NOT_RECORDED = ("unfused", "incomparable", "hidden", "step_slower", "epilogue_grew")


def check_record(path: Path) -> list[Finding]:
    try:
        record = read_any_record(path)
    except MalformedRecord as malformed:
        return malformed.findings
    if isinstance(record, GuardRecord):
        return []
    if isinstance(record, CountsRecord):
        remedy = "rewrite the record with `pytest --fusion-update`"
        return [
            Finding("FR006", f"{fault}; {remedy}", column=field) for field, fault in _guard_faults(record)
        ]
    return [
        Finding(code, message, column=f"reviews[{index}].{field}")
        for index, review in enumerate(record.reviews)
        for code, field, message in _unsupported(review)
    ]


def _guard_faults(record: CountsRecord) -> Iterator[tuple[str, str]]:
    if not any(operator.calls for operator in record.operators):
        yield "operators", "no operator runs in its step, so it guards nothing"
    seen = set()
    for index, operator in enumerate(record.operators):
        if operator.op in seen:
            yield f"operators[{index}].op", f"{operator.op!r} is listed twice"
        if operator.most_calls < operator.calls:
            yield f"operators[{index}].most_calls", "it is under the calls of the usual step"
        if operator.noise_us is not None and record.steps < ACCEPTANCE_REPEATS:
            yield (
                f"operators[{index}].noise_us",
                f"a noise takes {ACCEPTANCE_REPEATS} steps, not {record.steps}",
            )
        seen.add(operator.op)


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
    if contradiction := _times_against_outcome(review) or _table_against_verdict(review):
        yield "FR005", "verdict", f"{contradiction}; review again"


def _times_against_outcome(review: RecordedReview) -> str | None:
    saved, outcome = review.saved_us, review.outcome
    # The first release recorded the summed times of hidden members, beside the step's outcome.
    if saved is None or outcome is Outcome.UNKNOWN or review.verdict is Verdict.HIDDEN:
        return None
    least = (review.noise_us or 0.0) - _ROUNDING_US
    most = (review.before_us or 0.0) / 2 if review.noise_us is None else review.noise_us + _ROUNDING_US
    agrees = {
        Outcome.GAIN: saved >= least,
        Outcome.LOSS: -saved >= least,
        Outcome.INDISTINGUISHABLE: abs(saved) <= most,
    }
    if agrees[outcome]:
        return None
    noise = "an unknown noise" if review.noise_us is None else f"a noise of {review.noise_us:g} us"
    return f"{review.before_us:g} to {review.after_us:g} us, with {noise}, contradicts outcome {outcome}"


def _table_against_verdict(review: RecordedReview) -> str | None:
    """A record holds only some of the facts, so any verdict that the rest could lead to stands."""
    ratio = review.busy_ratio
    work = (
        WorkStatus.EQUAL
        if review.verdict in CLOSING and review.work is WorkStatus.UNVERIFIED
        else review.work
    )
    predicted = review.predicted_us[1] if review.predicted_us else 0.0
    known = Facts(
        review.outcome,
        work,  # FR002 reports a verdict that closes without evidence
        busy_known=ratio is not None or review.verdict in CLOSING,
        busy_higher=(ratio or 0) >= SURELY_HIGHER,
        too_noisy=0 < predicted < (review.noise_us or 0),
    )
    unknown = [*_NOT_RECORDED, *(["busy_higher"] if (ratio or 0) > 1 else [])]
    if review.verdict in possible_verdicts(known, unknown):
        return None
    figures = [f"outcome {review.outcome}", f"{review.work} work"]
    figures += [] if ratio is None else [f"a busy ratio of {ratio:g}"]
    figures += [f"a noise of {review.noise_us:g} us, above the predicted benefit"] if known.too_noisy else []
    return f"{review.verdict} contradicts {', '.join(figures)}"
