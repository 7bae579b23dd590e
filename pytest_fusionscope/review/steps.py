"""Cut each capture of a comparison into steps, and keep the complete ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.capture.lost_rows import STEPS_DIFFER
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import find_runs, scrambled
from pytest_fusionscope.capture.table import Integers, Mask
from pytest_fusionscope.review.kinds import Kinds

NOT_STEADY = "not-steady-state"
_MAX_INFERRED_STEP = 20_000
_MIN_INFERRED_COVERAGE = 0.8
_WHOLE_STEPS_TRIED = 4
# The share of a step that an overflow of the profiler's buffer may lose.
_FEW_ROWS = 0.1
# Autotuning shows as launches by the hundred that no other step or arm has.
BURST_LAUNCHES, _BURST_FACTOR = 500, 5
WARM_UP = "let autotuning and compilation finish in warm-up steps, then profile again"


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


def complete_steps(run: SteppedCapture, findings: list[Finding]) -> SteppedCapture:
    lengths = run.steps[:, 1] - run.steps[:, 0]
    if lengths.max() >= 2 * np.median(lengths) + BURST_LAUNCHES:
        message = f"one step launches {lengths.max():,} kernels and the usual one {np.median(lengths):,.0f}"
        findings.append(Finding(NOT_STEADY, f"{run.capture.id} is not steady state: {message}; {WARM_UP}"))
    lost = _incomplete(run)
    if lost.any():
        message = f"{lost.sum()} of {len(lost)} steps are cut short or have lost rows, and are left out"
        findings.append(warning("incomplete-steps", f"{run.capture.id}: {message}"))
    whole = replace(run, steps=run.steps[~lost])
    if _differ_slightly(whole):
        message = (
            "its steps differ by a few kernels, and are taken as they stand. Unless the model branches, "
            "the profiler dropped rows, which may look like a change; profile again"
        )
        findings.append(warning(STEPS_DIFFER, f"{run.capture.id}: {message}"))
    if run.inferred and len(lengths) > 1:
        outside = len(run.rows) - int(lengths.sum())
        message = f"no Step Id, so each of {len(lengths):,} repeats of {lengths[0]} kernels counts as a step"
        findings.append(
            warning("steps-inferred", f"{run.capture.id}: {message}; {outside} rows lie outside them")
        )
    return whole


def _differ_slightly(run: SteppedCapture) -> bool:
    """No step is the usual one, so nothing says which rows are missing."""
    times = Counter(run.contents(run.names))
    if len(times) == 1 or 2 * max(times.values()) > len(run.steps):
        return False
    size = int(run.names.max()) + 1
    first, *others = (
        np.bincount(run.names[low:high], minlength=size) for low, high in run.steps[:_WHOLE_STEPS_TRIED]
    )
    apart = [int(np.abs(other - first).sum()) for other in others]
    # Steps that take turns, as under gradient accumulation, each come again.
    return min(times.values()) == 1 and 0 < max(apart) <= max(2, _FEW_ROWS * first.sum())


def _incomplete(run: SteppedCapture) -> Mask:
    """Steps, each one of its kind, that are another step with an end cut off or a few rows missing."""
    contents = run.contents(run.names)
    times, lost = Counter(contents), np.zeros(len(contents), bool)
    wholes = [contents.index(content) for content, _ in times.most_common(_WHOLE_STEPS_TRIED)]
    for index in (index for index, content in enumerate(contents) if times[content] == 1):
        own = run.names[slice(*run.steps[index])]
        for other in wholes:
            whole = run.names[slice(*run.steps[other])]
            missing = len(whole) - len(own)
            at_an_end = index in (0, len(contents) - 1)
            has_holes = times[contents[other]] > 1 and missing <= max(1, _FEW_ROWS * len(whole))
            if missing > 0 and (at_an_end or has_holes):
                ends = (whole[missing:], whole[:-missing])
                is_cut = at_an_end and any((np.sort(end) == np.sort(own)).all() for end in ends)
                lost[index] |= is_cut or (has_holes and Counter(own.tolist()) < Counter(whole.tolist()))
    return lost


def launch_bursts(before: SteppedCapture, after: SteppedCapture) -> Iterator[Finding]:
    """New launches far beyond the kernels that they could have replaced."""
    size = int(max(before.names.max(), after.names.max())) + 1
    earlier, later = (np.bincount(run.names, minlength=size) for run in (before, after))
    shared = (earlier > 0) & (later > 0)
    scale = 1.0
    if not (before.inferred or after.inferred):
        scale = len(after.steps) / len(before.steps)
    elif shared.any():
        scale = median(later[shared] / earlier[shared])
    excess = later - earlier * scale
    # Summed, since each trial of an autotuner may have a name of its own.
    appeared, vanished = excess[excess > 0].sum(), -excess[excess < 0].sum()
    # Trials come in one go, and not again in every step. A decomposed operator is spread through the model.
    in_one_go = np.diff(np.flatnonzero(np.concatenate(([True], excess[after.names] <= 0, [True])))).max()
    contents = after.contents(after.names)
    is_steady = len(contents) > 1 == len(set(contents)) and (
        not after.inferred or shared[after.names[slice(*after.steps[0])]].any()
    )
    if (
        min(appeared, 2 * in_one_go) >= BURST_LAUNCHES
        and appeared > _BURST_FACTOR * vanished
        and not is_steady
    ):
        name = after.capture.op[int(after.rows[np.argmax(after.names == excess.argmax())])]
        message = (
            f"{appeared:,.0f} new launches, led by {name}, are far more than the {vanished:,.0f} that went"
        )
        yield Finding(NOT_STEADY, f"{after.capture.id} is not steady state: {message}; {WARM_UP}")
