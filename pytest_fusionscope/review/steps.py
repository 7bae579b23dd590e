"""Cut each capture of a comparison into steps, and keep the complete ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import find_runs
from pytest_fusionscope.capture.signatures import signatures
from pytest_fusionscope.capture.table import Integers, Labels, group_rows
from pytest_fusionscope.catalogue.operators import stable_name

NOT_STEADY = "not-steady-state"
_MAX_INFERRED_STEP = 20_000
_MIN_INFERRED_COVERAGE = 0.8
# Autotuning shows as launches by the hundred that no other step or arm has.
_BURST_LAUNCHES, _BURST_FACTOR = 500, 5
_WARM_UP = "let autotuning and compilation finish in warm-up steps, then profile again"


@dataclass(frozen=True, eq=False)
class SteppedCapture:
    """A capture's warm kernels, each collective once. A kind is a full name with its shapes."""

    capture: Capture
    rows: Integers
    kinds: Integers
    # Start and end of each step, as indices into `rows`.
    steps: Integers
    inferred: bool

    def step_counts(self) -> Counter[int]:
        """Launches by kind in a typical step."""
        low, high = self.steps[
            np.argsort(self.steps[:, 1] - self.steps[:, 0], kind="stable")[len(self.steps) // 2]
        ]
        return Counter(self.kinds[low:high].tolist())


def read_runs(captures: Sequence[Capture]) -> list[SteppedCapture]:
    """Kinds are numbered alike across the captures. If one has no shapes, names alone are compared."""
    with_shapes = all(any(capture.table.text("input_shapes").values) for capture in captures)
    numbers: dict[tuple[str, str], int] = {}
    runs = []
    for capture in captures:
        capture.require_order()
        name, op = capture.table.text("name"), capture.op
        pairs, first = group_rows(name, op)
        stable = Labels.of((stable_name(name[row], op[row]) for row in first.tolist()), pairs)
        shapes = signatures(capture) if with_shapes else stable
        groups, first = group_rows(stable, shapes)
        kinds = np.array(
            [numbers.setdefault((stable[r], shapes[r]), len(numbers)) for r in first.tolist()], np.int32
        )
        rows = np.flatnonzero(capture.warm & ~capture.repeated)
        step = capture.table.number("step")[rows]
        if np.isnan(step).any():
            runs.append(
                SteppedCapture(capture, rows, kinds[groups[rows]], _inferred_steps(kinds[groups[rows]]), True)
            )
        else:
            order = np.argsort(step, kind="stable")
            edges = np.concatenate(([0], np.flatnonzero(np.diff(step[order])) + 1, [len(rows)]))
            runs.append(
                SteppedCapture(capture, rows[order], kinds[groups[rows[order]]], _spans(edges), False)
            )
    return runs


def _spans(edges: Integers) -> Integers:
    return np.stack((edges[:-1], edges[1:]), axis=1)


def _inferred_steps(kinds: Integers) -> Integers:
    run = max(find_runs(kinds, _MAX_INFERRED_STEP), key=lambda each: each.coverage, default=None)
    if run is None or run.coverage < _MIN_INFERRED_COVERAGE * len(kinds):
        return np.array([[0, len(kinds)]])
    return _spans(np.arange(run.start, run.end + 1, run.period))


def regrouped(run: SteppedCapture, steps_per_step: float) -> SteppedCapture:
    """Join inferred steps, or fall back on the whole capture where they do not divide."""
    if not run.inferred or steps_per_step == 1:
        return run
    if steps_per_step % 1 or len(run.steps) < steps_per_step:
        return replace(run, steps=np.array([[0, len(run.rows)]]))
    return replace(run, steps=_spans(np.append(run.steps[:, 0], run.steps[-1, 1])[:: int(steps_per_step)]))


def reconciled(
    before: list[SteppedCapture], after: list[SteppedCapture], named: tuple[int, int]
) -> tuple[list[SteppedCapture], list[SteppedCapture]]:
    """Make an inferred step mean the same work in both arms. `named` holds any named chains' lengths."""
    first, second = before[0].step_counts(), after[0].step_counts()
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


def complete_steps(run: SteppedCapture, findings: list[Finding]) -> SteppedCapture:
    lengths = run.steps[:, 1] - run.steps[:, 0]
    usual, times = max(Counter(lengths.tolist()).items(), key=lambda item: item[::-1])
    if lengths.max() >= 2 * np.median(lengths) + _BURST_LAUNCHES:
        message = f"one step launches {lengths.max():,} kernels and the usual one {np.median(lengths):,.0f}"
        findings.append(Finding(NOT_STEADY, f"{run.capture.id} is not steady state: {message}; {_WARM_UP}"))
    keep = lengths == usual
    if 2 * times < len(lengths):  # no usual length, so only the ends can be told to be cut short
        keep = lengths >= lengths[1:-1].min()
    if not keep.all():
        message = f"{(~keep).sum()} of {len(keep)} steps are cut short or irregular, and are left out"
        findings.append(warning("incomplete-steps", f"{run.capture.id}: {message}"))
    if run.inferred and len(lengths) > 1:
        outside = len(run.rows) - int(lengths.sum())
        message = f"no Step Id, so each of {len(lengths):,} repeats of {usual} kernels counts as a step"
        findings.append(
            warning("steps-inferred", f"{run.capture.id}: {message}; {outside} rows lie outside them")
        )
    return replace(run, steps=run.steps[keep])


def launch_bursts(before: SteppedCapture, after: SteppedCapture) -> Iterator[Finding]:
    """New launches far beyond the kernels that they could have replaced."""
    size = int(max(before.kinds.max(), after.kinds.max())) + 1
    earlier, later = (np.bincount(run.kinds, minlength=size) for run in (before, after))
    shared = (earlier > 0) & (later > 0)
    scale = 1.0
    if not (before.inferred or after.inferred):
        scale = len(after.steps) / len(before.steps)
    elif shared.any():
        scale = median(later[shared] / earlier[shared])
    excess = later - earlier * scale
    # Summed, since each trial of an autotuner may have a name or a shape of its own.
    appeared, vanished = excess[excess > 0].sum(), -excess[excess < 0].sum()
    if appeared >= _BURST_LAUNCHES and appeared > _BURST_FACTOR * vanished:
        name = after.capture.op[int(after.rows[np.argmax(after.kinds == excess.argmax())])]
        message = (
            f"{appeared:,.0f} new launches, led by {name}, are far more than the {vanished:,.0f} that went"
        )
        yield Finding(NOT_STEADY, f"{after.capture.id} is not steady state: {message}; {_WARM_UP}")
