"""The steps of a comparison's captures, with their kernels numbered alike.

Each capture brings its own `Steps`. Without ids, the other arm shows what one capture cannot: how many
repeats make a step, and where a step begins.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import MIN_REPEATS, contents, spans_between
from pytest_fusionscope.capture.steps import Steps
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.review.kinds import Kinds


@dataclass(frozen=True, eq=False)
class SteppedCapture:
    capture: Capture
    steps: Steps
    # For each of `steps.rows`: its name, and its name with its shapes, as numbers.
    names: Integers
    kinds: Integers

    @staticmethod
    def of(capture: Capture, kinds: Kinds) -> SteppedCapture:
        numbers = kinds.of[capture][capture.steps.rows]
        return SteppedCapture(capture, capture.steps, kinds.operator[numbers], kinds.identity[numbers])

    def step_counts(self) -> Counter[int]:
        """Launches in a typical step, by kind."""
        start, end = self.steps.spans[np.argsort(self.steps.lengths, kind="stable")[len(self.steps) // 2]]
        return Counter(self.kinds[start:end].tolist())

    def contents(self, numbers: Integers) -> list[int]:
        return list(contents(numbers, self.steps.spans).tolist())


Runs = list[SteppedCapture]


def findings_of(capture: Capture, steps: Steps) -> Iterator[Finding]:
    return (replace(finding, message=f"{capture.id}: {finding.message}") for finding in steps.findings)


def by_repeats(before: Runs, after: Runs) -> tuple[Runs, Runs]:
    """Repeats that may be layers count as steps, unless every capture has as many of them, as layers do."""
    if all(_are_one_step_each(before[0], run) for run in (*before, *after)):
        return before, after
    old, new = ([replace(run, steps=run.steps.by_repeats()) for run in arm] for arm in (before, after))
    return old, new


def _are_one_step_each(one: SteppedCapture, other: SteppedCapture) -> bool:
    if len(one.steps) > 1 or len(other.steps) > 1:
        return False
    repeats = [run.steps.repeats for run in (one, other) if run.steps.repeats is not None]
    # One kernel again and again is a benchmark's loop.
    if any(spans[0, 1] - spans[0, 0] == 1 for spans in repeats):
        return False
    if len(repeats) == 2 and len(repeats[0]) == len(repeats[1]):
        return True
    first, second = one.step_counts(), other.step_counts()
    agree = [
        first[kind] == second[kind] for kind in first.keys() & second.keys() if first[kind] >= MIN_REPEATS
    ]
    return 2 * sum(agree) > len(agree)


def reconciled(before: Runs, after: Runs, named: tuple[int, int]) -> tuple[Runs, Runs]:
    """Make an inferred step mean the same work in both arms. `named` holds any named chains' lengths."""
    first, second = before[0].step_counts(), after[0].step_counts()
    ratios = [second[kind] / first[kind] for kind in first.keys() & second.keys()]
    factors: list[float]
    if all(named) and (not ratios or len(first) == 1):
        factors = [
            max(length // counts.total(), _launched_together(arm[0]), 1)
            for length, counts, arm in zip(named, (first, second), (before, after), strict=True)
        ]
    elif not ratios or 2 * ratios.count(1) >= len(ratios):
        return before, after
    else:
        ratio = max(ratios)
        factors = [ratio, 1] if ratio > 1 else [1, round(1 / ratio, 6)]
    return [_joined(run, factors[0]) for run in before], [_joined(run, factors[1]) for run in after]


def _launched_together(run: SteppedCapture) -> int:
    """How many repeats overlap in time, as the rows of one launch on several streams do."""
    firsts, lasts = (run.steps.rows[run.steps.spans[:, end] - end] for end in (0, 1))
    ended = np.maximum.accumulate(run.capture.end_ns[lasts])
    alone = np.flatnonzero(np.append(True, run.capture.table.start_ns[firsts[1:]] >= ended[:-1]))
    on_streams = len(np.unique(run.capture.table.text("stream").codes[firsts]))
    return min(int(np.median(np.diff(alone, append=len(firsts)))), on_streams)


def _joined(run: SteppedCapture, repeats_a_step: float) -> SteppedCapture:
    """Join inferred steps, or fall back on the whole capture where they do not divide."""
    steps = run.steps
    if steps.numbered or repeats_a_step == 1:
        return run
    # A single step also has the kernels before and after its layers.
    if repeats_a_step % 1 or len(steps) <= repeats_a_step:
        return replace(run, steps=steps.as_one())
    edges = np.append(steps.spans[:, 0], steps.spans[-1, 1])
    return replace(run, steps=steps.cut_at(spans_between(edges[:: int(repeats_a_step)])))


def in_phase(run: SteppedCapture, model: SteppedCapture) -> SteppedCapture:
    """Shift inferred steps so that they begin where the model's do. A capture may start in mid-step."""
    if run.steps.numbered or len(run.steps) < 2:
        return run
    step, wanted = (side.names[slice(*side.steps.spans[len(side.steps) // 2])] for side in (run, model))
    size = int(max(step.max(), wanted.max())) + 1
    shared = np.bincount(step, minlength=size) == np.bincount(wanted, minlength=size)
    texts = ["".join(chr(name + 1) for name in names[shared[names]].tolist()) for names in (step, wanted)]
    turn = (2 * texts[0]).find(texts[1])
    if not texts[1] or turn < 0:
        return run
    landmarks = np.flatnonzero(shared[step])
    # The changed kernels before that landmark go with it if they lead the model's step too.
    shift = int(landmarks[turn] if shared[wanted[0]] else landmarks[turn - 1] + 1) % len(step)
    if not shift or (not turn and not shared[wanted[0]] and not shared[step[0]]):
        return run
    start, end, rows = run.steps.spans[0, 0], run.steps.spans[-1, 1], len(run.steps.rows)
    start = (start + shift) % len(step) if start < len(step) else start + shift
    end = rows if rows - end < len(step) else end
    return replace(run, steps=run.steps.cut_at(spans_between(np.arange(start, end + 1, len(step)))))
