"""Whether two arms ran one workload, in its steady state and under like conditions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.base.collected import SLOWER_WHEN_PROFILED, collected_beside
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Mask
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.arms import AlikeSteps
from pytest_fusionscope.review.drift import Drift
from pytest_fusionscope.review.pairing import Pairing, StepPair
from pytest_fusionscope.review.samples import LEFT_OUT, Sample, difference
from pytest_fusionscope.review.steps import Runs, findings_of
from pytest_fusionscope.review.work import work_of

NOT_STEADY, DRIFTED = "not-steady-state", "different-conditions"
DIFFERENT_WORKLOADS, NEEDS_NAMES, SETTINGS_DIFFER = (
    "different-workloads",
    "needs-names",
    "profiler-settings-differ",
)
# With one of these, the arms' times mean nothing.
VOIDING = (NOT_STEADY, DRIFTED, DIFFERENT_WORKLOADS, NEEDS_NAMES)
_WARM_UP = "let autotuning and compilation finish in warm-up steps, then profile again"


def conditions(
    before: Runs, after: Runs, pairing: Pairing, drift: Drift, settings: Settings
) -> Iterator[Finding]:
    for run in (*before, *after):
        longest, usual = run.steps.lengths.max(), np.median(run.steps.lengths)
        if longest >= 2 * usual + thresholds.BURST_LAUNCHES:
            message = f"one step launches {longest:,} kernels and the usual one {usual:,.0f}"
            yield Finding(NOT_STEADY, f"{run.capture.id} is not steady state: {message}; {_WARM_UP}")
        yield from findings_of(run.capture, run.steps)
    yield from _bursts(after, pairing)
    yield from _settings([run.capture for run in before], [run.capture for run in after])
    yield from _slowed_by_the_profiler(before, after, pairing)
    yield from _unpaired(pairing)
    yield from _other_loads(pairing, settings)
    yield from _other_mix(pairing, settings)
    if deeper := other_depth(pairing):
        yield warning(DIFFERENT_WORKLOADS, deeper)
    if drift.is_too_large and drift.factor:
        moved = f"the untouched kernels all moved by {drift.factor - 1:+.0%}, which no clock explains"
        yield Finding(DRIFTED, f"{moved}; profile both arms in turn, on one idle device")


def _bursts(after: Runs, pairing: Pairing) -> Iterator[Finding]:
    """An autotuner's trials come by the hundred, in one go, and in another number each time."""
    pair = pairing.pairs[0]
    for run in after:
        # The trials were taken for the steps, and the model's own kernels for what stands around them.
        stepped = run.names[slice(*run.steps.spans[0])]
        outside = np.setdiff1d(
            np.intersect1d(run.names, pair.before.known.operator[pair.before.kinds[0]]), stepped
        )
        if (
            not run.steps.numbered
            and len(run.steps) >= thresholds.BURST_LAUNCHES
            and len(outside) > len(stepped)
        ):
            message = f"it launches the same {len(stepped)} kernels {len(run.steps):,} times in a row"
            yield Finding(NOT_STEADY, f"{run.capture.id} is not steady state: {message}; {_WARM_UP}")
    if len(pair.after) > 1 and after[0].steps.numbered:
        return
    changed = [
        np.diff(np.flatnonzero(np.r_[True, pair.untouched[tokens], True])) - 1 for _, tokens in pair.sides
    ]
    was, now = (int(each.max()) for each in changed)
    is_repeated = min(np.bincount(tokens).max() for _, tokens in pair.sides) >= thresholds.BURST_LAUNCHES
    if now >= 2 * was + thresholds.BURST_LAUNCHES or (is_repeated and was == len(pair.old) and was != now):
        message = f"{was:,} launches in a row before stand against {now:,} after, as in autotuning"
        yield Finding(NOT_STEADY, f"the arms are not steady state: {message}; {_WARM_UP}")


def _settings(before: Sequence[Capture], after: Sequence[Capture]) -> Iterator[Finding]:
    differing = {
        f"{name} is {was} before and {now} after": None
        for one in before
        for other in after
        for name, was in one.profiled_with.items()
        if (now := other.profiled_with.get(name, was)) != was
    }
    if differing:
        message = f"the arms were profiled with different settings ({'; '.join(differing)})"
        yield warning(SETTINGS_DIFFER, f"{message}, which cost the host time, so their periods say nothing")


def _slowed_by_the_profiler(before: Runs, after: Runs, pairing: Pairing) -> Iterator[Finding]:
    """`collect` also times some steps without it."""
    notes = [[collected_beside(run.capture.files[0]) for run in runs] for runs in (before, after)]
    times = [[each for note in own if note for each in note.unprofiled_us] for own in notes]
    if not all(times):
        return
    old, new = (float(np.median(each)) for each in times)
    profiled = (each.centre for each in _compute(pairing))
    if any(own > SLOWER_WHEN_PROFILED * plain for own, plain in zip(profiled, (old, new), strict=True)):
        yield warning(
            "slower-when-profiled",
            "the profiler slowed the kernels, so these savings may be far off; "
            f"without it a step went from {old / 1000:,.1f} to {new / 1000:,.1f} ms",
        )


def _unpaired(pairing: Pairing) -> Iterator[Finding]:
    counts = list(zip(("before", "after"), pairing.left_out, pairing.steps, strict=True))
    which = " and ".join(f"{left} of {steps} steps {arm}" for arm, left, steps in counts if left)
    is_mostly = any(2 * left > steps for _, left, steps in counts)
    if is_mostly and pairing.steps[0] - pairing.left_out[0] < thresholds.ENOUGH_LOADS:
        yield warning(
            DIFFERENT_WORKLOADS, f"{which} are like none in the other arm; run both on the same inputs"
        )
    elif which:
        yield warning("unpaired-steps", f"{which} have no like in the other arm, and are left out")


def _compute(pairing: Pairing) -> tuple[Sample, Sample]:
    return pairing.samples(lambda group: group.exposed_us[:, ~group.communication].sum(axis=1))


def _other_loads(pairing: Pairing, settings: Settings) -> Iterator[Finding]:
    """A size that varies from step to step, such as a KV cache's, must not move the step between the arms."""
    for pair in (pair for pair in pairing.pairs if pair.primary):
        paired = [pairing.strata[group] != LEFT_OUT for group, _ in pair.sides]
        # Where loads were paired, each is compared with itself, however often it ran.
        if len(np.unique(pairing.strata[pair.before][paired[0]])) != 1 or not paired[1].any():
            continue
        loads = list(_loads(pair, paired))
        step_us = pair.before.exposed_us[:, ~pair.before.communication].sum(axis=1).mean()
        if abs(sum(load.effect_us for load in loads)) > settings.total_noise_pct / 100 * step_us:
            load = max(loads, key=lambda each: abs(each.effect_us))
            differs = f"{load.op} takes {load.ratio:.2f} times as many elements after as before"
            yield warning(DIFFERENT_WORKLOADS, f"{differs}; run both arms on the same inputs")


class _Load(NamedTuple):
    op: str
    ratio: float
    # How far its time a step moved, as far as its size can explain that.
    effect_us: float


def _loads(pair: StepPair, paired: Sequence[Mask]) -> Iterator[_Load]:
    """Of each untouched kernel whose shapes vary."""
    for token in np.unique(pair.old[(pair.varying & pair.untouched)[pair.old]]).tolist():
        sizes, times_us = [], []
        for (group, tokens), steps in zip(pair.sides, paired, strict=True):
            own = np.ix_(steps, tokens == token)
            sizes.append(group.known.input_elements[group.kinds[own]].mean())
            times_us.append(group.exposed_us[own].sum(axis=1).mean())
        if sizes[0]:
            ratio, op = sizes[1] / sizes[0], pair.before.kernel(int((pair.old == token).argmax())).op
            least_us, most_us = sorted((0.0, times_us[0] * (ratio - 1)))
            yield _Load(op, ratio, min(max(times_us[1] - times_us[0], least_us), most_us))


def _other_mix(pairing: Pairing, settings: Settings) -> Iterator[Finding]:
    old, new = (each.known() for each in _compute(pairing))
    weighted = difference(old, new, settings, 0.0)
    if weighted and abs(new.centre - weighted.after) > settings.total_noise_pct / 100 * weighted.after:
        yield warning(
            "steps-in-other-proportions",
            f"the figures weight each kind of step as the before arm runs it; as the after arm does, "
            f"its compute is {new.centre:,.1f} us a step. If the change made some steps run more often, "
            "that is the figure",
        )


def other_depth(pairing: Pairing) -> str | None:
    """A change touches some kinds of kernel. With another number of layers, most run more or less often."""
    for pair in (pair for pair in pairing.pairs if pair.primary):
        shared = np.intersect1d(pair.old, pair.new)
        differing = int((~pair.untouched[shared]).sum())
        if 2 * differing > len(shared) >= thresholds.DRIFT_KINDS and not _multiply_as_much(pair):
            return (
                f"{differing} of the {len(shared)} kinds of kernel in both arms run a different "
                "number of times a step"
            )
    return None


def _multiply_as_much(pair: StepPair) -> bool:
    """By the weights. Many fusions at once touch most kinds of kernel too, but leave these products."""
    old, new = (
        sum(
            count * work_of([group.known.kernel(kind)]).dense_macs
            for kind, count in Counter(group.kinds[step].tolist()).items()
        )
        for (group, _), step in zip(pair.sides, pair.example_steps, strict=True)
    )
    return old > 0 and abs(new - old) <= thresholds.SAME_AMOUNT * old


def _calls(group: AlikeSteps) -> Counter[int]:
    return Counter(group.known.operator[group.kinds[0]].tolist())


def launched_more(pairing: Pairing, expected: set[str]) -> str | None:
    """What a step that was left out launches more often than any before, but for `expected` operators."""
    most: Counter[int] = Counter()
    for group in pairing.arms[0]:
        most |= _calls(group)
    for group, _ in pairing.unpaired(1):
        for operator, calls in _calls(group).items():
            if calls > most[operator] and (op := group.known.operator_names[operator]) not in expected:
                return (
                    f"a step of other shapes launches {op} {calls} times, "
                    f"against at most {most[operator]} before"
                )
    return None


def unpaired_and_slower(pairing: Pairing, settings: Settings) -> str | None:
    """Steps that were left out must not hide a loss. Their untouched kernels show their loads."""
    if not all(pairing.left_out):
        return None
    figures = []
    for side, steps in enumerate(pairing.left_out):
        launches, time_us = np.zeros((2, len(pairing.arms[0][0].known.operator_names)))
        for group, left in pairing.unpaired(side):
            operators = group.known.operator[group.kinds[left]].ravel()
            launches += np.bincount(operators, minlength=len(launches))
            time_us += np.bincount(operators, group.exposed_us[left].ravel(), len(launches))
        figures.append((launches / steps, time_us))
    (old_launches, old), (new_launches, new) = figures
    same = np.isclose(old_launches, new_launches)
    shares = [each[~same].sum() / each[same].sum() for each in (old, new) if each[same].sum()]
    if len(shares) == 2 and shares[0] and shares[1] > (1 + settings.shape_noise_pct / 100) * shares[0]:
        return (
            "in the steps that have no like in the other arm, "
            f"the changed kernels take {shares[1] / shares[0]:.1f} "
            "times the share that they took before; profile both arms on the same inputs"
        )
    return None
