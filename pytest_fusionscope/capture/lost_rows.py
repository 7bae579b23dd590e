"""The profiler drops rows when its buffer overflows. Line the steps up, and find what each one lost."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pytest_fusionscope.capture.repeats import MIN_REPEATS, spans_between
from pytest_fusionscope.capture.table import Floats, Integers, Mask

if TYPE_CHECKING:
    from pytest_fusionscope.capture.model import Capture

# Past these shares of one step's rows and of all steps', the steps differ for some other reason.
MOST_LOST_A_STEP, FEW_ROWS = 0.1, 0.04
# Work that left no gap in the timeline was skipped and not lost, if it is this share of a step.
BRANCH_SHARE = 0.05
# A few long kernels that one step lacks are likelier a branch, such as the optimiser's, than an accident.
_MOST_TIME_ADDED = 0.1
# The chance that random losses are taken for a branch of the program.
_FALSE_ALARM = 0.001
_END = -1
_UNISON, _READ_AHEAD = 8, 256


class LostRows(NamedTuple):
    """For each lost kernel, in order."""

    # The kernel that it came before, as an index into the rows of the busiest stream.
    before: Integers
    # The capture position of the launch that stands in for it: that of median length in the other steps.
    donors: Integers
    step_ids: Floats


def find_lost_rows(capture: Capture, step_ids: Floats) -> LostRows | None:
    """Among the steps with these ids. A kernel that they all lack is not lost."""
    rows = capture.busiest_stream.rows
    step = capture.table.number("step")[rows]
    spans = spans_between(np.concatenate(([0], np.flatnonzero(np.diff(step)) + 1, [len(rows)])))
    step_us = capture.duration_us[rows].sum() / len(spans)
    spans = spans[np.isin(step[spans[:, 0]], step_ids)]
    if len(spans) < MIN_REPEATS:
        return None
    found = [
        _lost_from(slots, capture, step_us) for slots in _lined_up(capture.signatures.codes[rows], spans)
    ]
    if not any(len(lost.donors) for lost in found):
        return None
    before, donors, steps = map(np.concatenate, zip(*found, strict=True))
    if capture.duration_us[donors].sum() > _MOST_TIME_ADDED * capture.duration_us[rows].sum():
        return None
    order = np.lexsort((steps, before))
    return LostRows(before[order], donors[order], steps[order])


def places_of_stand_ins(capture: Capture, lost: LostRows) -> tuple[Integers, Integers]:
    """The capture position before which each goes, and its start.

    It starts when the kernel before it ends, or as late as still keeps the order.
    """
    rows, start = capture.busiest_stream.rows, capture.table.start_ns
    following = np.append(rows, capture.rows)[lost.before]
    previous = rows[np.maximum(lost.before - 1, 0)]
    length = capture.end_ns[lost.donors] - start[lost.donors]
    elapsed = np.cumsum(length) - length
    queued = elapsed - elapsed[np.searchsorted(lost.before, lost.before)]
    latest = np.append(start, np.iinfo(np.int64).max)[following]
    begins = np.minimum(capture.end_ns[previous] + queued, latest)
    return np.minimum(np.searchsorted(start, begins, "right"), following), begins


def _lost_from(slots: Integers, capture: Capture, step_us: float) -> LostRows:
    rows, present = capture.busiest_stream.rows, slots >= 0
    by_length = np.argsort(np.where(present, capture.duration_us[rows[slots]], np.inf), axis=0, kind="stable")
    columns = np.arange(slots.shape[1])
    medians = rows[slots[by_length[present.sum(axis=0) // 2, columns], columns]]
    first = slots[np.arange(len(slots)), present.argmax(axis=1)]
    before = np.maximum(np.maximum.accumulate(slots, axis=1) + 1, first[:, None])[~present]
    step, column = np.nonzero(~present)
    donors = medians[column]
    # A step that went straight on where a long kernel is missing never ran it.
    room_us = capture.idle_before_ns[rows[np.minimum(before, len(rows) - 1)]] / 1000
    skipped = capture.duration_us[donors] - room_us > BRANCH_SHARE * step_us
    kept = ~np.isin(step, step[skipped & (before > 0) & (before < len(rows))])
    return LostRows(before[kept], donors[kept], capture.table.number("step")[rows[first[step[kept]]]])


def _lined_up(tokens: Integers, spans: Integers) -> Iterator[Integers]:
    """For each kind of step that lost kernels: a row of indices a step, with -1 for a lost kernel."""
    lengths = spans[:, 1] - spans[:, 0]
    order = np.argsort(lengths, kind="stable")
    apart = np.diff(lengths[order]) > np.maximum(2, FEW_ROWS * lengths[order[1:]])
    for alike in map(np.sort, np.split(order, np.flatnonzero(apart) + 1)):
        starts, ends = spans[alike].T
        if len(alike) < MIN_REPEATS or _all_equal(tokens, starts, ends):
            continue
        slots = _by_majority(tokens, starts, ends)
        if slots is not None:
            # A loop that ends early leaves gaps that open anywhere but close at one place.
            slots = slots[~(_took_a_branch(slots < 0) | _took_a_branch(slots[:, ::-1] < 0))]
            slots = slots[:, (slots >= 0).any(axis=0)]
            if len(slots) >= MIN_REPEATS and 0 < (slots < 0).mean() <= FEW_ROWS:
                yield slots


def _all_equal(tokens: Integers, starts: Integers, ends: Integers) -> bool:
    first = tokens[starts[0] : ends[0]]
    return all(np.array_equal(first, tokens[start:end]) for start, end in zip(starts, ends, strict=True))


def _by_majority(tokens: Integers, starts: Integers, ends: Integers) -> Integers | None:
    """All steps are read side by side. The next kernel is the one that most show, and the others wait."""
    at, columns, last, in_unison = starts.copy(), [], _END, 0
    middle, padded = len(starts) // 2, np.append(tokens, _END)
    while True:
        shown = padded[np.where(at < ends, at, len(tokens))]
        usual = np.partition(shown, middle)[middle]
        # Most steps may have lost one of a long run of equal kernels, so the longer runs count.
        goes_on = (
            last != usual and last != _END and np.count_nonzero(shown == last) >= max(2, len(starts) / 5)
        )
        last = last if goes_on else usual
        if last == _END:
            break
        agrees = shown == last
        if not goes_on and np.count_nonzero(agrees) <= middle:
            return None
        columns.append(np.where(agrees, at, -1)[:, None])
        at += agrees
        # Few losses leave long stretches that are alike in all steps, and those are read in one go.
        in_unison = in_unison + 1 if agrees.all() else 0
        if in_unison >= _UNISON and (alike := _alike_from(tokens, at, ends)).size:
            columns.append(alike)
            at, last = alike[:, -1] + 1, tokens[alike[0, -1]]
    if not columns:
        return None
    slots = np.concatenate(columns, axis=1)
    # A step with kernels left over has some that the others lack.
    fitting = slots[(at == ends) & ((slots < 0).sum(axis=1) <= max(2, MOST_LOST_A_STEP * slots.shape[1]))]
    return fitting if len(fitting) >= MIN_REPEATS else None


def _alike_from(tokens: Integers, at: Integers, ends: Integers) -> Integers:
    ahead = at[:, None] + np.arange(min(_READ_AHEAD, (ends - at).min()))
    return np.asarray(ahead[:, np.logical_and.accumulate((tokens[ahead] == tokens[ahead[0]]).all(axis=0))])


def _took_a_branch(lost: Mask) -> Mask:
    """The steps that lack kernels at a place where losses recur more often than chance allows."""
    opens = lost & ~np.pad(lost, ((0, 0), (1, 0)))[:, :-1]
    counts = opens.sum(axis=0)
    # Equal neighbours pool their losses on one place, hence three times the rate of the other places.
    rate = 3 * (counts.sum() - counts.max()) / len(counts)
    limit, log_chance = 1, math.log(rate) - rate if rate else -math.inf
    while limit < rate or log_chance + math.log((rate or 1) / (limit + 1)) > math.log(
        _FALSE_ALARM / len(counts)
    ):
        limit += 1
        log_chance += math.log(rate / limit)  # of exactly `limit` losses, by Poisson
    return np.asarray(opens[:, counts > limit].any(axis=1))
