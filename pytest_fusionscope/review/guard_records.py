"""What a guard stores of a capture, and what counts as a regression against that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from statistics import median

import numpy as np

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.records import GuardRecord, RecordedOperator
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.table import Labels
from pytest_fusionscope.review.drift import MIN_CONTROL_KINDS, MOST_DRIFT, SAME_FACTOR
from pytest_fusionscope.review.kinds import Kinds, stable_op
from pytest_fusionscope.review.records import Regression
from pytest_fusionscope.review.steady_steps import complete_steps
from pytest_fusionscope.review.steps import cut_into_steps

# Every operator of a step is tested at once, so each gets twice a review's deviations, and at least this.
_LEAST_NOISE = 0.05
# A slowdown under this share of the step is not worth a failure.
_LEAST_SHARE = 0.001


def guard_record(capture: Capture, settings: Settings, findings: list[Finding]) -> GuardRecord:
    kinds = Kinds([capture])
    cut = cut_into_steps(capture, kinds)
    op = Labels.of(map(stable_op, capture.op.values), capture.op.codes)
    run, codes, size = complete_steps(cut, findings), op.codes[cut.rows], len(op.values)
    outside = [(0, cut.steps[0, 0]), (cut.steps[-1, 1], len(codes))]
    calls = np.array([np.bincount(codes[low:high], minlength=size) for low, high in (*run.steps, *outside)])
    # The usual step is the shortest of the frequent kinds of step, at its most frequent size.
    operators = [row.tobytes() for row in calls[: len(run.steps)]]
    seen = Counter(operators)
    frequent = [at for at, own in enumerate(operators) if 2 * seen[own] >= max(seen.values())]
    usual = operators[min(frequent, key=lambda at: calls[at].sum())]
    loads = run.contents(kinds.output_elements[kinds.of[capture][run.rows]])
    load, times_seen = Counter(
        load for load, own in zip(loads, operators, strict=True) if own == usual
    ).most_common(1)[0]
    chosen = [
        at
        for at, own in enumerate(operators)
        if own == usual and (times_seen < MIN_REPEATS or loads[at] == load)
    ]
    durations = capture.duration_us[run.rows]
    times = np.array(
        [np.bincount(codes[low:high], durations[low:high], size) for low, high in run.steps[chosen]]
    )
    noise = 2 * settings.noise_sigmas * times.std(axis=0, ddof=1) if len(chosen) >= MIN_REPEATS else None
    collectives = set(op.codes[capture.communication].tolist())
    entries = []
    for code in np.flatnonzero(calls.any(axis=0)).tolist():
        count, time_us = int(calls[chosen[0], code]), float(np.median(times[:, code]))
        timed = count and code not in collectives
        entries.append(
            RecordedOperator(
                op.values[code],
                count,
                int(calls[:, code].max()),
                round(time_us, 3) if timed else None,
                round(max(float(noise[code]), _LEAST_NOISE * time_us), 3)
                if timed and noise is not None
                else None,
            )
        )
    return GuardRecord(tuple(sorted(entries, key=lambda entry: entry.op)), capture.id, len(chosen))


def moved_calls(recorded: GuardRecord, current: GuardRecord) -> Iterator[Regression]:
    old, new = ({each.op: each for each in record.operators} for record in (recorded, current))
    for op in sorted(old.keys() | new.keys()):
        was, now = (each.get(op, RecordedOperator(op, 0, 0)) for each in (old, new))
        if was.calls != now.calls:
            yield Regression(op, "calls a step", was.calls, now.calls)
        elif now.most_calls > was.most_calls:
            yield Regression(op, "calls in an unusual step", was.most_calls, now.most_calls)


def slower_operators(recorded: GuardRecord, current: GuardRecord, settings: Settings) -> Iterator[Regression]:
    """Against the record's own noise, with clock drift divided out."""
    now = {each.op: each for each in current.operators}
    timed = [
        (each, each.time_us, time_us)
        for each in recorded.operators
        if each.time_us
        and each.op in now
        and now[each.op].calls == each.calls
        and (time_us := now[each.op].time_us)
    ]
    drift = _drift([new / old for _, old, new in timed])
    least_us = _LEAST_SHARE * sum(old for _, old, _ in timed)
    for each, old, new in timed:
        noise = settings.shape_noise_pct / 100 * old if each.noise_us is None else each.noise_us
        if new / drift - old > max(noise, least_us):
            yield Regression(each.op, "us a step", old, round(new / drift, 3))


def _drift(ratios: list[float]) -> float:
    """The factor by which most operators moved together, or 1."""
    factor = median(ratios) if ratios else 1.0
    agreeing = sum(abs(ratio / factor - 1) <= SAME_FACTOR for ratio in ratios)
    is_clock = (
        agreeing >= max(MIN_CONTROL_KINDS, 2 * len(ratios) / 3) and 1 / MOST_DRIFT <= factor <= MOST_DRIFT
    )
    return factor if is_clock else 1.0
