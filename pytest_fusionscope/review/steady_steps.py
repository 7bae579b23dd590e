"""Keep the steps that are whole, and notice a capture that is not in its steady state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import numpy as np

from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.capture.cut_steps import other_kinds_of_step
from pytest_fusionscope.capture.lost_rows import BRANCH_SHARE, STEPS_DIFFER
from pytest_fusionscope.capture.table import Mask
from pytest_fusionscope.review.steps import SteppedCapture

NOT_STEADY = "not-steady-state"
_WHOLE_STEPS_TRIED = 4
# The share of a step that an overflow of the profiler's buffer may lose.
_FEW_ROWS = 0.1
# Autotuning shows as launches by the hundred that no other step or arm has.
BURST_LAUNCHES, _BURST_FACTOR = 500, 5
WARM_UP = "let autotuning and compilation finish in warm-up steps, then profile again"


def complete_steps(run: SteppedCapture, findings: list[Finding]) -> SteppedCapture:
    lengths = run.steps[:, 1] - run.steps[:, 0]
    if lengths.max() >= 2 * np.median(lengths) + BURST_LAUNCHES:
        message = f"one step launches {lengths.max():,} kernels and the usual one {np.median(lengths):,.0f}"
        findings.append(Finding(NOT_STEADY, f"{run.capture.id} is not steady state: {message}; {WARM_UP}"))
    lost, doubted = _incomplete(run)
    if lost.any():
        message = f"{lost.sum()} of {len(lost)} steps are cut short or have lost rows, and are left out"
        findings.append(warning("incomplete-steps", f"{run.capture.id}: {message}"))
    whole = replace(run, steps=run.steps[~lost])
    if doubted.any() or _differ_slightly(whole):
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


def _incomplete(run: SteppedCapture) -> tuple[Mask, Mask]:
    """Steps, each one of its kind, that are another step with an end cut off or a few rows missing.

    The second mask has those that look so, but may as well be another kind of step, and so are kept.
    """
    contents = run.contents(run.names)
    times, (lost, doubted) = Counter(contents), np.zeros((2, len(contents)), bool)
    wholes = [contents.index(content) for content, _ in times.most_common(_WHOLE_STEPS_TRIED)]
    for index in (index for index, content in enumerate(contents) if times[content] == 1):
        own = run.names[slice(*run.steps[index])]
        for other in wholes:
            whole = run.names[slice(*run.steps[other])]
            missing = len(whole) - len(own)
            at_an_end = index in (0, len(contents) - 1)
            has_holes = times[contents[other]] > 1 and missing <= max(1, _FEW_ROWS * len(whole))
            if missing <= 0 or not (at_an_end or has_holes):
                continue
            ends = (whole[missing:], whole[:-missing])
            if at_an_end and any((np.sort(end) == np.sort(own)).all() for end in ends):
                step = run.capture.table.number("step")[run.rows[run.steps[index, 0]]]
                may_be_whole = step in other_kinds_of_step(run.capture)
            elif has_holes and Counter(own.tolist()) < Counter(whole.tolist()):
                may_be_whole = _took_a_branch(run, index, other)
            else:
                continue
            # Leaving out a prefill among decodes would hide what the change does to it.
            is_alone = _has_its_own_shapes(run, index) and not _has_its_own_shapes(run, other)
            (doubted if may_be_whole or is_alone else lost)[index] = True
    return lost, doubted & ~lost


def _has_its_own_shapes(run: SteppedCapture, index: int) -> bool:
    own = run.kinds[slice(*run.steps[index])]
    return bool((np.bincount(run.kinds)[own] == np.bincount(own)[own]).mean() > 0.5)


def _took_a_branch(run: SteppedCapture, short: int, long: int) -> bool:
    """It lacks an ending of other operators, such as the optimiser's, or long kernels that left no gap."""
    own, whole = (slice(*run.steps[index]) for index in (short, long))
    ending = run.names[whole][own.stop - own.start :]
    is_begun_alike = (np.sort(run.names[whole][: -len(ending)]) == np.sort(run.names[own])).all()
    if is_begun_alike and len(ending) > 1 and not np.isin(ending, run.names[own]).all():
        return True
    # Shapes tell a short launch from a long one of the same name, unless they change from step to step.
    numbers = run.kinds if np.isin(run.kinds[own], run.kinds[whole]).all() else run.names
    capture, size, rows = run.capture, int(numbers.max()) + 1, run.rows[whole]
    calls, fewer = (np.bincount(numbers[each], minlength=size) for each in (whole, own))
    compute_us = np.where(capture.on_critical_stream[rows], capture.duration_us[rows], 0)
    missing_us = np.bincount(numbers[whole], compute_us, size) @ ((calls - fewer) / np.maximum(calls, 1))
    idle_us, usual_us = (capture.idle_before_ns[run.rows[each][1:]].sum() / 1000 for each in (own, whole))
    return bool(missing_us - max(idle_us - usual_us, 0) > BRANCH_SHARE * compute_us.sum())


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
