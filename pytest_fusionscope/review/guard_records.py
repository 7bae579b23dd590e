"""What a guard stores of a capture, and what counts as a regression against that."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median

import numpy as np

from pytest_fusionscope.base.records import GuardRecord, RecordedOperator
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import MIN_REPEATS, contents
from pytest_fusionscope.capture.signatures import stable_op
from pytest_fusionscope.capture.steps import Steps
from pytest_fusionscope.review.drift import MIN_CONTROL_KINDS, MOST_DRIFT, SAME_FACTOR
from pytest_fusionscope.review.kinds import Kinds
from pytest_fusionscope.review.records import Regression

# Every operator of a step is tested at once, so each gets twice a review's deviations, and at least this.
_LEAST_NOISE = 0.05
# A slowdown under this share of the step is not worth a failure.
_LEAST_SHARE = 0.001


def guard_record(capture: Capture, steps: Steps, settings: Settings) -> GuardRecord:
    op, rows = capture.operators, steps.rows
    codes, size = op.codes[rows], len(op.values)
    examples = steps.spans[np.unique(steps.kinds, return_index=True)[1]].tolist()
    outside = [] if steps.numbered else [(0, steps.spans[0, 0]), (steps.spans[-1, 1], len(rows))]
    calls = np.array([np.bincount(codes[low:high], minlength=size) for low, high in (*examples, *outside)])
    # The usual step is the shortest of the frequent kinds of step, at its most frequent size.
    seen = np.bincount(steps.kinds)
    usual = min(np.flatnonzero(2 * seen >= seen.max()), key=lambda kind: calls[kind].sum())
    chosen, kinds = steps.spans[steps.kinds == usual], Kinds([capture])
    loads = contents(kinds.output_elements[kinds.of[capture][rows]], chosen)
    [(load, times_seen)] = Counter(loads).most_common(1)
    if times_seen >= MIN_REPEATS:
        chosen = chosen[loads == load]
    durations = capture.duration_us[rows]
    times = np.array([np.bincount(codes[low:high], durations[low:high], size) for low, high in chosen])
    noise = 2 * settings.noise_sigmas * times.std(axis=0, ddof=1) if len(chosen) >= MIN_REPEATS else None
    collectives = set(op.codes[capture.communication].tolist())
    entries = []
    for code in np.flatnonzero(calls.any(axis=0)).tolist():
        count, time_us = int(calls[usual, code]), float(np.median(times[:, code]))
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


def steps_as_recorded(steps: Steps, recorded: GuardRecord) -> Steps:
    """Without ids, a record counts in a repeat or in the whole capture, and its size says in which."""
    if steps.repeats is None:
        return steps
    launches = sum(entry.calls for entry in recorded.operators)
    return min(steps.by_repeats(), steps.as_one(), key=lambda reading: abs(reading.lengths[0] - launches))


def without_serial_numbers(record: GuardRecord) -> GuardRecord:
    """A stored record may list one generated kernel under several numbers."""
    merged: dict[str, list[RecordedOperator]] = defaultdict(list)
    for entry in record.operators:
        merged[stable_op(entry.op)].append(entry)

    def total(times: list[float | None]) -> float | None:
        known = [time for time in times if time is not None]
        return sum(known) if known else None

    operators = (
        RecordedOperator(
            op,
            sum(entry.calls for entry in entries),
            sum(entry.most_calls for entry in entries),
            total([entry.time_us for entry in entries]),
            total([entry.noise_us for entry in entries]),
        )
        for op, entries in merged.items()
    )
    return GuardRecord(tuple(operators), record.capture, record.steps)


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
