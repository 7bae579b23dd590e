"""The profiler drops rows when its buffer overflows. The same kernel of another step stands in for each."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pytest_fusionscope.base.findings import warning
from pytest_fusionscope.capture.families import Strangers
from pytest_fusionscope.capture.model import Capture, StandIns
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.signatures import signatures
from pytest_fusionscope.capture.table import Floats, Integers
from pytest_fusionscope.capture.usual_step import aligned_steps, are_ragged

ROWS_LOST, STEPS_DIFFER = "rows-lost", "steps-differ"
# A few long kernels that one step lacks are likelier a branch, such as the optimiser's, than an accident.
_MOST_TIME_ADDED = 0.1
# Work that left no gap in the timeline was skipped and not lost, if it is this share of a step.
BRANCH_SHARE = 0.05


def with_lost_rows_filled(capture: Capture) -> Capture:
    """A copy whose steps are whole again, so that it has a whole capture's blocks. Or else `capture`."""
    rows = capture.critical.rows
    step = np.nan_to_num(capture.table.number("step")[rows], nan=-1)
    edges = np.concatenate(([0], np.flatnonzero(np.diff(step)) + 1, [len(rows)]))
    if len(edges) <= MIN_REPEATS:
        return capture
    tokens, duration_us = signatures(capture).codes[rows], capture.duration_us[rows]
    found = [_stand_ins(slots, duration_us, step) for slots in aligned_steps(tokens, edges)]
    found = [_with_room(capture, duration_us.sum() / (len(edges) - 1), *each) for each in found]
    added_us = sum(duration_us[donors].sum() for _, donors, _ in found)
    if any(len(each[0]) for each in found) and added_us <= _MOST_TIME_ADDED * duration_us.sum():
        before, donors, steps = map(np.concatenate, zip(*found, strict=True))
        order = np.lexsort((steps, before))
        return _filled(capture, before[order], rows[donors[order]], steps[order], added_us)
    if not are_ragged(tokens, edges):
        return capture
    message = (
        f"the steps run the same kernels, but between {np.diff(edges).min():,} and {np.diff(edges).max():,} "
        "of them, and are analysed as they stand. Unless the model branches, the profiler's buffer dropped "
        "rows and the figures are too low; profile fewer steps to be sure"
    )
    return replace(capture, findings=(*capture.findings, warning(STEPS_DIFFER, message)))


def _stand_ins(slots: Integers, duration_us: Floats, step: Floats) -> tuple[Integers, Integers, Floats]:
    """For each lost kernel: the kernel that it came before, its launch of median length, and its step."""
    present = slots >= 0
    by_length = np.argsort(np.where(present, duration_us[slots], np.inf), axis=0, kind="stable")
    columns = np.arange(slots.shape[1])
    donors = slots[by_length[present.sum(axis=0) // 2, columns], columns]
    first = slots[np.arange(len(slots)), present.argmax(axis=1)]
    before = np.maximum(np.maximum.accumulate(slots, axis=1) + 1, first[:, None])
    # What is missing at either end of the capture may never have been profiled.
    cut_off = (before == 0) | (before == len(step))
    lost = ~present & ~cut_off if (~present & cut_off).sum() > 1 or (present | cut_off).all() else ~present
    which, column = np.nonzero(lost)
    return before[lost], donors[column], step[first[which]]


def _with_room(
    capture: Capture, step_us: float, before: Integers, donors: Integers, steps: Floats
) -> tuple[Integers, Integers, Floats]:
    """Less the steps that went straight on where a long kernel is missing, which therefore never ran."""
    rows = capture.critical.rows
    room_us = capture.idle_before_ns[rows[np.minimum(before, len(rows) - 1)]] / 1000
    skipped = capture.duration_us[rows[donors]] - room_us > BRANCH_SHARE * step_us
    kept = ~np.isin(steps, steps[skipped & (before > 0) & (before < len(rows))])
    return before[kept], donors[kept], steps[kept]


def _filled(capture: Capture, before: Integers, donors: Integers, steps: Floats, added_us: float) -> Capture:
    rows, start = capture.critical.rows, capture.table.start_ns
    following = np.append(rows, capture.rows)[before]
    previous = rows[np.maximum(before - 1, 0)]
    # Each starts when the kernel before it ends, or as late as still keeps the order.
    length = (capture.end_ns - start)[donors]
    elapsed = np.cumsum(length) - length
    queued = elapsed - elapsed[np.searchsorted(before, before)]
    begins = np.minimum(
        capture.end_ns[previous] + queued, np.append(start, np.iinfo(np.int64).max)[following]
    )
    places = np.minimum(np.searchsorted(start, begins, "right"), following)
    source = np.insert(np.arange(capture.rows), places, donors)
    table = capture.table.take(source)
    numbers = {**table.numbers, "step": np.insert(capture.table.number("step"), places, steps)}
    message = (
        f"{len(donors):,} kernels that the other steps run are missing from {len(set(steps.tolist())):,} "
        "of the steps, as when the profiler's buffer drops rows. Each is counted with its median from the "
        f"other steps, {added_us:,.0f} us in all. If the model really skips them, the figures are that much "
        "too high; profile fewer steps to be sure"
    )
    return replace(
        capture,
        table=replace(table, start_ns=np.insert(start, places, begins), numbers=numbers),
        op=capture.op.take(source),
        family=capture.family.take(source),
        communication=capture.communication[source],
        repeated=capture.repeated[source],
        impossible=capture.impossible[source],
        strangers=Strangers(*(mask[source] for mask in capture.strangers)),
        findings=(*capture.findings, warning(ROWS_LOST, message)),
        stand_ins=StandIns(capture, source, np.insert(np.zeros(capture.rows, bool), places, True)),
    )
