"""Cut each capture of a comparison into steps."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import find_runs, scrambled
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.review.kinds import Kinds

_MAX_INFERRED_STEP = 20_000
_MIN_INFERRED_COVERAGE = 0.8


@dataclass(frozen=True, eq=False)
class SteppedCapture:
    """A capture's warm kernels, each collective once."""

    capture: Capture
    rows: Integers
    # For each of `rows`: its name, and its name with its shapes, as numbers.
    names: Integers
    kinds: Integers
    # Start and end of each step, as indices into `rows`.
    steps: Integers
    inferred: bool

    def step_counts(self, numbers: Integers) -> Counter[int]:
        """Launches in a typical step, by name or by kind."""
        lengths = self.steps[:, 1] - self.steps[:, 0]
        low, high = self.steps[np.argsort(lengths, kind="stable")[len(lengths) // 2]]
        return Counter(numbers[low:high].tolist())

    def contents(self, numbers: Integers) -> list[int]:
        """A hash of each step's numbers, whatever their order."""
        sums = np.concatenate((np.zeros(1, np.uint64), np.cumsum(scrambled(numbers))))
        return list((sums[self.steps[:, 1]] - sums[self.steps[:, 0]]).tolist())


def cut_into_steps(capture: Capture, kinds: Kinds) -> SteppedCapture:
    capture.require_order()
    rows = np.flatnonzero(capture.warm & ~capture.repeated)
    step = capture.table.number("step")[rows]
    inferred = bool(np.isnan(step).any())
    if not inferred:
        rows, step = rows[np.argsort(step, kind="stable")], np.sort(step)
    names, identities = kinds.name[kinds.of[capture][rows]], kinds.identity[kinds.of[capture][rows]]
    if inferred:
        steps = _inferred_steps(names, identities)
    else:
        steps = _spans(np.concatenate(([0], np.flatnonzero(np.diff(step)) + 1, [len(rows)])))
    return SteppedCapture(capture, rows, names, identities, steps, inferred)


def _spans(edges: Integers) -> Integers:
    return np.stack((edges[:-1], edges[1:]), axis=1)


def _inferred_steps(names: Integers, kinds: Integers) -> Integers:
    """What repeats with its shapes is the step. It reaches as far as its names go on repeating."""
    by_kind, by_name = (
        max(find_runs(numbers, _MAX_INFERRED_STEP), key=lambda each: each.coverage, default=None)
        for numbers in (kinds, names)
    )
    least = _MIN_INFERRED_COVERAGE * len(kinds)
    if by_name and by_name.coverage >= least:
        if not by_kind or by_kind.period % by_name.period or 2 * by_kind.coverage < len(kinds):
            by_kind = by_name
        # A step begins where the capture does, give or take whole repeats of the names.
        repeats = -(-(by_kind.start - by_name.start) // by_name.period)
        start = by_name.start + repeats * by_name.period % by_kind.period
        return _spans(np.arange(start, by_name.end + 1, by_kind.period))
    if by_kind and by_kind.coverage >= least:
        return _spans(np.arange(by_kind.start, by_kind.end + 1, by_kind.period))
    return np.array([[0, len(kinds)]])


def regrouped(run: SteppedCapture, steps_per_step: float) -> SteppedCapture:
    """Join inferred steps, or fall back on the whole capture where they do not divide."""
    if not run.inferred or steps_per_step == 1:
        return run
    # A single step also has the kernels before and after its layers.
    if steps_per_step % 1 or len(run.steps) <= steps_per_step:
        return replace(run, steps=np.array([[0, len(run.rows)]]))
    return replace(run, steps=_spans(np.append(run.steps[:, 0], run.steps[-1, 1])[:: int(steps_per_step)]))


def reconciled(
    before: list[SteppedCapture], after: list[SteppedCapture], named: tuple[int, int]
) -> tuple[list[SteppedCapture], list[SteppedCapture]]:
    """Make an inferred step mean the same work in both arms. `named` holds any named chains' lengths."""
    first, second = (run.step_counts(run.kinds) for run in (before[0], after[0]))
    ratios = [second[kind] / first[kind] for kind in first.keys() & second.keys()]
    factors: list[float]
    if all(named) and (not ratios or len(first) == 1):
        factors = [
            max(length // counts.total(), 1) for length, counts in zip(named, (first, second), strict=True)
        ]
    elif not ratios or 2 * ratios.count(1) >= len(ratios):
        return before, after
    else:
        ratio = max(ratios)
        factors = [ratio, 1] if ratio > 1 else [1, round(1 / ratio, 6)]
    return [regrouped(run, factors[0]) for run in before], [regrouped(run, factors[1]) for run in after]


def in_phase(run: SteppedCapture, model: SteppedCapture) -> SteppedCapture:
    """Shift inferred steps so that they begin where the model's do. A capture may start in mid-step."""
    own, wanted = (each.names[slice(*each.steps[len(each.steps) // 2])] for each in (run, model))
    size = int(max(own.max(), wanted.max())) + 1
    shared = np.bincount(own, minlength=size) == np.bincount(wanted, minlength=size)
    texts = ["".join(chr(name + 1) for name in names[shared[names]].tolist()) for names in (own, wanted)]
    turn = (2 * texts[0]).find(texts[1])
    if not run.inferred or len(run.steps) < 2 or not texts[1] or turn < 0:
        return run
    landmarks = np.flatnonzero(shared[own])
    # The changed kernels before that landmark go with it if they lead the model's step too.
    shift = int(landmarks[turn] if shared[wanted[0]] else landmarks[turn - 1] + 1) % len(own)
    if not shift or (not turn and not shared[wanted[0]] and not shared[own[0]]):
        return run
    first = (run.steps[0, 0] + shift) % len(own) if run.steps[0, 0] < len(own) else run.steps[0, 0] + shift
    end = len(run.rows) if len(run.rows) - run.steps[-1, 1] < len(own) else run.steps[-1, 1]
    return replace(run, steps=_spans(np.arange(first, end + 1, len(own))))
