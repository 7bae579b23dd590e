"""Check a guard's record of schema 1, as far as it goes: each operator's calls and time in the usual step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from pytest_fusionscope.base.records import CountsRecord, RecordedOperator
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import Outcome
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import MIN_REPEATS, contents
from pytest_fusionscope.capture.signatures import stable_op
from pytest_fusionscope.capture.steps import Steps
from pytest_fusionscope.review.kinds import Kinds
from pytest_fusionscope.review.results import Regression
from pytest_fusionscope.review.samples import Difference


def regressions(
    record: CountsRecord, capture: Capture, settings: Settings, *, time: bool
) -> Iterator[Regression]:
    # A record may list one generated kernel under several numbers.
    recorded: dict[str, list[RecordedOperator]] = defaultdict(list)
    for entry in record.operators:
        recorded[stable_op(entry.op)].append(entry)
    current = {entry.op: entry for entry in _counted(capture, _steps_as_recorded(capture.steps, record))}
    timed: dict[str, Difference] = {}
    for op in sorted(recorded.keys() | current.keys()):
        now = current.get(op, RecordedOperator(op, 0, 0))
        calls, most = sum(each.calls for each in recorded[op]), sum(each.most_calls for each in recorded[op])
        if calls != now.calls:
            yield Regression(op, "calls a step", calls, now.calls)
        elif now.most_calls > most:
            yield Regression(op, "calls in an unusual step", most, now.most_calls)
        elif time and now.time_us and (was_us := sum(each.time_us or 0 for each in recorded[op])):
            noise_us = sum(each.noise_us or 0 for each in recorded[op])
            timed[op] = Difference(
                was_us, now.time_us, noise_us or settings.shape_noise_pct / 100 * was_us, True
            )
    total_us = sum(each.before for each in timed.values())
    for op, own in timed.items():
        if own.at_least(settings.min_noise_pct / 100 * total_us).outcome is Outcome.LOSS:
            yield Regression(op, "us a step", own.before, own.after)
    # The operators' noises are independent, so that of their sum is less than the sum of theirs.
    noise_us = float(np.linalg.norm([each.noise for each in timed.values()]))
    total = Difference(total_us, sum(each.after for each in timed.values()), noise_us, True)
    if len(timed) > 1 and total.at_least(settings.total_noise_pct / 100 * total_us).outcome is Outcome.LOSS:
        yield Regression("all of them", "us a step", round(total.before, 3), round(total.after, 3))


def _steps_as_recorded(steps: Steps, record: CountsRecord) -> Steps:
    """Without ids, a record counts in a repeat or in the whole capture, and its size says in which."""
    if steps.repeats is None:
        return steps
    launches = sum(entry.calls for entry in record.operators)
    return min(steps.by_repeats(), steps.as_one(), key=lambda reading: abs(reading.lengths[0] - launches))


def _counted(capture: Capture, steps: Steps) -> Iterator[RecordedOperator]:
    """As such a record was written."""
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
    times = np.median(
        [np.bincount(codes[low:high], durations[low:high], size) for low, high in chosen], axis=0
    )
    for code in np.flatnonzero(calls.any(axis=0)).tolist():
        time_us = round(float(times[code]), 3)
        yield RecordedOperator(op.values[code], int(calls[usual, code]), int(calls[:, code].max()), time_us)
