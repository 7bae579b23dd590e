"""Cut a long stretch that never repeats into pieces that share no tensor, and pool the like ones.

An operator sweep, or a loop over tensors, runs the same few chains at ever new shapes and in no fixed order.
Like pieces become the repeats of a block, which is then analysed as any block with dynamic shapes is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.counters import BUSY_PIPE, IDLE_LOAD, SATURATED_VEC
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import distinct_rows, scrambled
from pytest_fusionscope.capture.table import Floats, Integers, Labels, Mask

# In a long remainder, a match further back than this is chance, and looking for it is not linear.
MAX_LOOKBACK = 256
# No operator's kernels are spread wider than this, in launch order.
SPAN = 48
# The numbers of repeats that blocks of pieces have. Pieces that fill no group go on to the next.
_REPEATS = (256, 64, 16, 4)
# A block is priced by its medians, so those of a group must come this close to its time.
_MOST_BIAS = 0.1


class _Tensors(NamedTuple):
    """One side of some kernels, without the scalars. `kernel` counts among those kernels, and ascends."""

    kernel: Integers
    elements: Integers
    width: Integers
    axes: Integers


class Pooled(NamedTuple):
    # A row of capture positions for each repeat.
    rows: Integers
    # The columns at which its pieces start.
    pieces: tuple[int, ...]


def side_by_side(capture: Capture, rows: Integers) -> list[Pooled]:
    """Blocks that together hold each of `rows` once, or none if no pieces are alike."""
    inputs, outputs = (_tensors(capture.table.text(f"{side}_shapes"), rows) for side in ("input", "output"))
    starts = np.flatnonzero(~_is_tied_to_the_one_before(capture, rows, inputs, outputs))
    lengths = np.diff(starts, append=len(rows))
    likeness = _likeness(capture, rows, starts, inputs, outputs)
    kinds = _by_time(likeness, np.add.reduceat(capture.duration_us[rows], starts))
    pooled = _pooled(capture, (rows[starts[alike, None] + np.arange(lengths[alike[0]])] for alike in kinds))
    return pooled if len(pooled[0].rows) > 1 else []


def regrouped(capture: Capture, block: Pooled, marks: Integers) -> list[Pooled]:
    """The same pieces, in groups whose `marks` are equal. Those are shaped like the block's rows."""

    def kinds() -> Iterator[Integers]:
        for start, end in pairwise((*block.pieces, block.rows.shape[1])):
            pieces = block.rows[:, start:end]
            likeness = distinct_rows(marks[:, start:end])[1]
            yield from (
                pieces[alike] for alike in _by_time(likeness, capture.duration_us[pieces].sum(axis=1))
            )

    return _pooled(capture, kinds())


def _by_time(likeness: np.ndarray, times_us: Floats) -> list[Integers]:
    """The pieces of each likeness, the briefest first."""
    order = np.lexsort((times_us, likeness))
    return np.split(order, np.flatnonzero(np.diff(likeness[order])) + 1)


def _pooled(capture: Capture, kinds: Iterable[Integers]) -> list[Pooled]:
    """Each kind has a row for each of its pieces. The block with the most repeats comes first."""
    groups: dict[int, list[Integers]] = defaultdict(list)
    for pieces in kinds:
        left = pieces
        for repeats in (count for count in _REPEATS if count <= len(pieces)):
            pooled, left = _grouped(left, repeats, capture.duration_us)
            groups[repeats] += list(pooled)
        groups[1] += list(left[:, None])
    return [_joined(found) for _, found in sorted(groups.items(), reverse=True) if found]


def _grouped(pieces: Integers, repeats: int, duration_us: Floats) -> tuple[Integers, Integers]:
    """Groups of so many neighbours among `pieces`, which are in order of their time, and the pieces left."""
    whole = len(pieces) // repeats * repeats
    groups = pieces[:whole].reshape(-1, repeats, pieces.shape[1])
    times_us = duration_us[groups]
    total_us = times_us.sum(axis=(1, 2))
    is_fair = np.abs(repeats * np.median(times_us, axis=1).sum(axis=1) - total_us) <= _MOST_BIAS * total_us
    return groups[is_fair], np.concatenate((groups[~is_fair].reshape(-1, pieces.shape[1]), pieces[whole:]))


def _joined(groups: list[Integers]) -> Pooled:
    groups = sorted((np.sort(group, axis=0) for group in groups), key=lambda group: group.item(0))
    ends = np.cumsum([group.shape[1] for group in groups]).tolist()
    return Pooled(np.concatenate(groups, axis=1), (0, *ends[:-1]))


def _tensors(shapes: Labels, rows: Integers) -> _Tensors:
    """Each distinct cell is read once, and by the column: there may be a million."""
    cells = pc.split_pattern(pc.utf8_trim(pa.array(shapes.values, pa.string()), '"'), ";")
    slots = cells.flatten()
    is_sized = pc.match_substring_regex(slots, r"^\d{1,10}(,\d{1,10})*$")
    dimensions = pc.split_pattern(slots.filter(is_sized), ",")
    sizes, bounds = _numbers(dimensions.flatten()), _numbers(dimensions.offsets)
    in_cell = np.bincount(_numbers(pc.list_parent_indices(cells).filter(is_sized)), minlength=len(cells))
    codes = shapes.codes[rows]
    counts = in_cell[codes]
    kernel = np.repeat(np.arange(len(rows)), counts)
    slot = (
        np.arange(len(kernel)) + ((np.cumsum(in_cell) - in_cell)[codes] - np.cumsum(counts) + counts)[kernel]
    )
    elements = np.multiply.reduceat(sizes, bounds[:-1])
    return _Tensors(kernel, elements[slot], sizes[bounds[1:] - 1][slot], np.diff(bounds)[slot])


def _numbers(array: Any) -> Integers:
    return np.asarray(pc.cast(array, pa.int64()).to_numpy())


def _is_tied_to_the_one_before(capture: Capture, rows: Integers, inputs: _Tensors, outputs: _Tensors) -> Mask:
    """Whether a link or a pattern could cross a cut just before each kernel."""
    count = len(rows)
    is_first = np.diff(inputs.kernel, prepend=-1) > 0
    projected = is_first & capture.in_families(OpFamily.MATMUL)[rows][inputs.kernel]
    projections = _Tensors(*(column[projected] for column in inputs))
    crossings = _crossings(outputs, inputs, MAX_LOOKBACK, count)
    crossings += _crossings(projections, projections, SPAN // 2, count)
    # Without shapes, a kernel is linked by its order.
    lacks_inputs = np.bincount(inputs.kernel, minlength=count) == 0
    lacks_outputs = np.bincount(outputs.kernel, minlength=count) == 0
    tied: Mask = (crossings > 0) | lacks_inputs | np.roll(lacks_outputs, 1) | (capture.awaited[rows] >= 0)
    tied[0] = False
    return tied


def _crossings(earlier: _Tensors, later: _Tensors, reach: int, count: int) -> Integers:
    """For each cut, how many later tensors have an earlier one of their size on its other side."""
    # One number orders them by size and then by kernel. Sizes that collide in it only tie more kernels.
    stride = count + reach
    earlier_keys, keys = (
        side.elements % (2**62 // stride) * stride + side.kernel for side in (earlier, later)
    )
    earlier_keys = np.append(np.sort(earlier_keys), 2**63 - 1)
    distance = np.maximum(keys - earlier_keys[np.searchsorted(earlier_keys, keys - reach)], 0)
    opened = np.bincount(later.kernel - distance + 1, minlength=count + 1)
    return np.cumsum(opened - np.bincount(later.kernel + 1, minlength=count + 1))[:count]


def _likeness(
    capture: Capture, rows: Integers, starts: Integers, inputs: _Tensors, outputs: _Tensors
) -> np.ndarray:
    """A hash that is equal for pieces with the same operators, dtypes and limits, whose sizes agree alike."""
    piece = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
    hashes = scrambled(np.arange(len(rows)) - starts[piece])
    flags = (capture.awaited[rows] >= 0, *(mask[rows] for mask in capture.strangers))
    bits = np.zeros(len(rows), np.int32)
    for flag in chain(flags, _limits(capture, rows, starts, piece)):
        bits = 2 * bits + flag
    hashes = scrambled(hashes.view(np.int64) + bits)
    described = (
        capture.table.text(f"{side}_{what}") for side in ("input", "output") for what in ("dtypes", "formats")
    )
    for labels in (capture.op, capture.family, *described):
        hashes = scrambled(hashes.view(np.int64) + labels.codes[rows])
    tensors = _Tensors(*map(np.concatenate, zip(inputs, outputs, strict=True)))
    order = np.argsort(piece[tensors.kernel], kind="stable")
    tensors = _Tensors(*(column[order] for column in tensors))
    owner = piece[tensors.kernel]
    marks = scrambled(np.arange(len(owner)) - np.searchsorted(owner, owner))
    for feature in (tensors.axes, _since_equal(tensors.elements, owner), _since_equal(tensors.width, owner)):
        marks = scrambled(marks.view(np.int64) + feature)
    np.add.at(hashes, tensors.kernel, marks)
    return np.asarray(np.add.reduceat(hashes, starts))


def _limits(capture: Capture, rows: Integers, starts: Integers, piece: Integers) -> Iterator[Mask]:
    """What the counters say limits each kernel. A median must not be taken across these lines."""
    counters = capture.counters(rows)
    yield np.isnan(counters.core_us)
    for ratio in (counters.vec, counters.mac, counters.load, counters.store):
        yield ratio >= BUSY_PIPE
    # A site is saturated by its members' sums, so these are taken over each beginning and end of a piece too.
    ends = np.append(starts[1:], len(rows)) - 1
    for margin_us in (
        counters.time_us("vec") - SATURATED_VEC * counters.core_us,
        IDLE_LOAD * counters.core_us - counters.time_us("load"),
        counters.core_us - counters.duration_us / 2,
    ):
        own = np.nan_to_num(margin_us)
        sums = np.cumsum(own)
        yield from (own >= 0, sums >= (sums - own)[starts][piece], sums[ends][piece] >= sums - own)


def _since_equal(values: Integers, owner: Integers) -> Integers:
    """How far back the last equal value of the same piece lies, or 0."""
    # With the piece first, the keys are nearly in order already.
    order = np.argsort((owner << 32) + values % (2**32 - 5), kind="stable")
    later, earlier = order[1:], order[:-1]
    distance = np.zeros(len(values), np.int64)
    distance[later] = (later - earlier) * (
        (values[later] == values[earlier]) & (owner[later] == owner[earlier])
    )
    return distance
