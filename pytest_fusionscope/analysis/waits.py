"""Which launches mostly wait for peers. Their time is no work of this device, so no share counts it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Floats, Integers, Mask
from pytest_fusionscope.catalogue.kernel_types import LISTED
from pytest_fusionscope.catalogue.name_parts import mentions
from pytest_fusionscope.catalogue.operators import stem

_POINT_TO_POINT = re.compile(r"send|recv|receive|barrier", re.IGNORECASE)
_PRODUCTS = [stem(entry.name) for entry in LISTED[OpFamily.MATMUL]]
# A launch is mostly waiting if it takes this many times as long as its like.
_WAITING_FACTOR = 10
# The same, where nothing shows that two launches are of one size.
_UNLIKE_FACTOR = 100
# Bytes a microsecond that any device exceeds: 1 GB/s leaves room for a token that goes to eight experts.
_SLOW_LINK, _SLOW_MEMORY = 1e3, 1e5
# A step has only just begun while less than this share of its compute has run.
_OPENING = 0.02


class Wait(IntEnum):
    """What shows that a launch waits."""

    NONE = 0
    # A send, a receive or a barrier.
    BY_NATURE = 1
    # It takes far longer than its like.
    STANDS_OUT = 2
    # It takes far longer than any plain kernel, and than its size needs.
    TOO_LONG = 3
    # It is the step's first meeting of the ranks, and outlasts all of the step's compute.
    OPENS_THE_STEP = 4


def wait_signs(capture: Capture) -> Integers:
    """A `Wait` for each row."""
    op, signs = capture.op, np.zeros(capture.rows, np.int8)
    for rows, sign in (*_fused_waits(capture), *_collective_waits(capture)):
        signs[rows] = sign
    by_nature = op.where(bool(_POINT_TO_POINT.search(name)) for name in op.values)
    signs[capture.communication & by_nature] = Wait.BY_NATURE
    # A collective's second row waits with it.
    waits, twins = np.flatnonzero(signs), np.flatnonzero(capture.repeated)
    if len(waits) and len(twins):
        middle_ns = (capture.table.start_ns[twins] + capture.end_ns[twins]) // 2
        latest = waits[np.maximum(np.searchsorted(capture.table.start_ns[waits], middle_ns) - 1, 0)]
        inside = (capture.table.start_ns[latest] <= middle_ns) & (middle_ns <= capture.end_ns[latest])
        signs[twins[inside]] = signs[latest[inside]]
    return signs


def usual_durations(like: Integers, duration_us: Floats, quantile: float = 0.5) -> Floats:
    """For each launch, that quantile of the launches with its number in `like`."""
    like = np.unique(like, return_inverse=True)[1]
    counts = np.bincount(like)
    at = np.cumsum(counts) - counts + (quantile * (counts - 1)).astype(np.int64)
    return np.asarray(duration_us[np.lexsort((duration_us, like))][at][like])


def stands_out(capture: Capture, rows: Integers) -> Mask:
    """Whether each takes far longer than is usual among these, for its operator and shapes."""
    duration = capture.duration_us[rows]
    return duration > _WAITING_FACTOR * usual_durations(capture.signatures.codes[rows], duration)


def _fused_waits(capture: Capture) -> Iterator[tuple[Integers, Wait]]:
    """Among the kernels that both compute and communicate."""
    fused, duration = capture.in_families(OpFamily.FUSED_COMMUNICATION), capture.duration_us
    if not len(rows := np.flatnonzero(fused)):
        return
    # One may wait in every step, and then no launch of its own is usual.
    if longest_plain := duration[~fused & ~capture.communication].max(initial=0):
        long = rows[duration[rows] > _WAITING_FACTOR * longest_plain]
        _, firsts, like = np.unique(capture.signatures.codes[long], return_index=True, return_inverse=True)
        needed_us = np.array([_most_needed_us(capture, row) for row in long[firsts].tolist()])
        yield long[duration[long] > needed_us[like]], Wait.TOO_LONG
    yield rows[stands_out(capture, rows)], Wait.STANDS_OUT


def _most_needed_us(capture: Capture, row: int) -> float:
    """Its smaller side crosses the links. The larger may be weights, or a buffer that is mostly empty."""
    sides = [sum(tensor.bytes or 0 for tensor in side or ()) for side in capture.tensors(row)]
    if mentions(capture.op[row], *_PRODUCTS):
        # A product's weights may not be listed, so only idle pipes show that it is not at work.
        counters = capture.counters(np.array([row]))
        if not np.fmax.reduce([counters.mac, counters.vec, counters.load])[0] < 1 / _WAITING_FACTOR:
            return math.inf
    return min(sides) / _SLOW_LINK + max(sides) / _SLOW_MEMORY


def _collective_waits(capture: Capture) -> Iterator[tuple[Integers, Wait]]:
    """A profiler gives no collective's size, so one that is merely long may be a large transfer."""
    rows = np.flatnonzero(capture.warm & capture.communication & ~capture.repeated)
    compute = capture.critical.rows
    if not len(rows) or not len(compute):
        return
    before = np.searchsorted(compute, rows) - 1
    yield _openers(capture, rows, before), Wait.OPENS_THE_STEP
    yield _outliers(capture, rows[before >= 0], compute[before[before >= 0]]), Wait.STANDS_OUT


def _outliers(capture: Capture, rows: Integers, previous: Integers) -> Integers:
    """Collectives are alike if each is the n-th between two kernels of the same operators and shapes."""
    compute, step, codes = capture.critical.rows, capture.steps.numbers, capture.signatures.codes
    following = compute[np.minimum(np.searchsorted(compute, rows), len(compute) - 1)]
    ends_the_step = (following < rows) | (step[following] != step[rows])
    ordinal = np.arange(len(rows)) - np.searchsorted(previous, previous)
    place = _numbered(codes[rows], codes[previous], np.where(ends_the_step, -1, codes[following]), ordinal)
    duration = capture.duration_us[rows]
    # The upper quartile, so that where large and small transfers take turns the large ones are usual.
    usual = usual_durations(place, duration, 0.75)
    # The n-th of two steps of one kind is the same transfer, so its quickest launch shows what it needs.
    turn = np.arange(len(rows)) - np.searchsorted(step[rows], step[rows])
    quickest = usual_durations(_numbered(place, capture.steps.kinds[step[rows]], turn), duration, 0)
    shapes = capture.table.text("input_shapes")
    has_shapes = shapes.take(previous).where(map(bool, shapes.values))
    return rows[has_shapes & (duration > _WAITING_FACTOR * np.minimum(usual, quickest))]


def _numbered(*keys: Integers) -> Integers:
    return np.unique(np.column_stack(keys), axis=0, return_inverse=True)[1].ravel()


def _openers(capture: Capture, rows: Integers, before: Integers) -> Integers:
    """Before a step has computed anything, it has little to send."""
    compute, step, duration = capture.critical.rows, capture.steps.numbers, capture.duration_us
    step_us = np.bincount(step[compute], duration[compute], len(capture.steps))
    done_us = np.append(0, np.cumsum(duration[compute]))[before + 1]
    done_us -= (np.cumsum(step_us) - step_us)[step[rows]]
    firsts = np.unique(step[rows], return_index=True)[1]
    whole_us = step_us[step[rows[firsts]]]
    early = rows[firsts[(done_us[firsts] < _OPENING * whole_us) & (duration[rows[firsts]] > whole_us)]]
    others = np.setdiff1d(rows, early)
    longest_us = np.zeros(len(capture.op.values))
    np.maximum.at(longest_us, capture.op.codes[others], duration[others])
    usual_us = longest_us[capture.op.codes[early]]
    return early[(usual_us > 0) & (duration[early] > _UNLIKE_FACTOR * usual_us)]
