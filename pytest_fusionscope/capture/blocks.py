"""Cut the critical stream into blocks: what repeats, and the remainders between."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.pieces import Pooled, regrouped, side_by_side
from pytest_fusionscope.capture.repeats import (
    MIN_REPEATS,
    PeriodicStretch,
    distinct_rows,
    find_runs,
)
from pytest_fusionscope.capture.table import Integers, Mask

MAX_BLOCK_KERNELS = 4096
# A shorter period (Cast, Cast, Mul) inside a longer one does not make the longer one a microbatch.
_MIN_LAYER_KERNELS = 4
# Past this many shape variants of one operator sequence, shapes are dynamic and the variants are pooled.
_MAX_SHAPE_VARIANTS = 8
# Up to this length a stretch that runs once is analysed kernel by kernel, which takes a few seconds.
MAX_REMAINDER_KERNELS = 20_000


@dataclass(frozen=True, eq=False)
class Block:
    # One row of capture positions per repeat.
    rows: Integers
    # For each repeat, whether the next one follows it directly, in the same step.
    continues: Mask
    # For each kernel, whether compute waits for communication just before it.
    waits: Mask
    shapes_vary: bool
    # For a block of pieces that ran apart and share no tensor: the position at which each starts.
    pieces: tuple[int, ...] = ()
    # Given by `named`, once all the blocks are known.
    name: str = ""


def find_blocks(capture: Capture) -> list[Block]:
    rows = capture.critical.rows
    if not len(rows):
        return []
    tokens = capture.signatures.codes[rows]
    # A guess at where a step begins must not cut a chain in two.
    step = capture.steps.numbers[rows] if capture.steps.edges_known else np.zeros(len(rows), np.int8)
    step_starts = (np.flatnonzero(np.diff(step)) + 1).tolist()
    free = np.ones(len(rows), bool)
    may_be_cut = not capture.steps.numbered and len(capture.steps) == 1
    repeating = _tile(_layer_runs(tokens), tokens, step_starts, free, may_be_cut=may_be_cut)
    pools = _pool_shape_variants(
        [*repeating, *_remainders(tokens, step_starts, free)], capture.op.codes[rows]
    )

    waits = capture.awaited[rows] >= 0
    blocks: list[Block] = []
    for length, starts in sorted(pools, key=lambda pool: pool[1][0]):
        positions = starts[:, None] + np.arange(length)
        is_long = len(starts) == 1 and length > MAX_REMAINDER_KERNELS
        if is_long and (pooled := side_by_side(capture, rows[positions[0]])):
            blocks += _of_pieces(capture, pooled)
            continue
        continues = np.append((np.diff(starts) == length) & (np.diff(step[starts]) == 0), False)
        # A wait before the first kernel matters only to units that wrap, so only wraps vote on it.
        waited = waits[positions].mean(axis=0) >= 0.5
        waited[0] = continues.any() and waits[starts[continues] + length].mean() >= 0.5
        blocks.append(_of_repeats(capture, rows[positions], continues, waited))
    return named(blocks)


def named(blocks: Sequence[Block]) -> list[Block]:
    counts: Counter[str] = Counter()

    def name_of(block: Block) -> str:
        repeats, length = block.rows.shape
        kind = "pieces" if block.pieces else "block" if repeats >= MIN_REPEATS and length > 1 else "rest"
        counts[kind] += 1
        return f"{kind}{counts[kind]}"

    return [replace(block, name=name_of(block)) for block in blocks]


def split_by(capture: Capture, block: Block, marks: Integers) -> Iterator[Block]:
    """Blocks whose repeats have equal `marks`, which are shaped like this one's rows."""
    if block.pieces:
        yield from _of_pieces(capture, regrouped(capture, Pooled(block.rows, block.pieces), marks))
        return
    kinds = distinct_rows(marks)[1]
    continues = block.continues & (kinds == np.roll(kinds, -1))
    for kind in range(kinds.max() + 1):
        yield _of_repeats(capture, block.rows[kinds == kind], continues[kinds == kind], block.waits)


def _of_repeats(capture: Capture, rows: Integers, continues: Mask, waits: Mask) -> Block:
    codes, grows = capture.signatures
    varies = len(rows) > 1 and (grows[rows[0]].any() or (codes[rows] != codes[rows[0]]).any())
    return Block(rows, continues, waits, bool(varies))


def _of_pieces(capture: Capture, pooled: Sequence[Pooled]) -> Iterator[Block]:
    for rows, pieces in pooled:
        # Like pieces wait alike.
        yield Block(rows, np.zeros(len(rows), bool), capture.awaited[rows[0]] >= 0, len(rows) > 1, pieces)


# A sequence length, and where each repeat of it starts.
_Pool = tuple[int, Integers]


def _layer_runs(tokens: Integers) -> list[PeriodicStretch]:
    """Runs of two or more kernels, less those that are mostly made of shorter layers."""
    in_layer = np.zeros(len(tokens), bool)
    runs = []
    for run in find_runs(tokens, MAX_BLOCK_KERNELS):
        if run.period > 1 and 2 * np.count_nonzero(in_layer[run.start : run.end]) < run.end - run.start:
            runs.append(run)
        if run.period >= _MIN_LAYER_KERNELS:
            in_layer[run.start : run.end] = True
    return runs


def _tile(
    runs: list[PeriodicStretch], tokens: Integers, step_starts: list[int], free: Mask, *, may_be_cut: bool
) -> list[_Pool]:
    """Lay whole repeats over the runs, greatest coverage first, and mark them taken in `free`."""
    families = defaultdict(list)
    rotations: dict[bytes, tuple[bytes, int]] = {}
    for run in runs:
        window = tokens[run.start : run.start + run.period]
        if window.tobytes() not in rotations:
            rotations[window.tobytes()] = _least_rotation(window)
        key, offset = rotations[window.tobytes()]
        families[key].append((run, run.start + offset))

    pools = []
    for family in sorted(families.values(), key=lambda f: (-sum(run.coverage for run, _ in f), f[0][0])):
        period = family[0][0].period
        pieces = np.array(
            [
                (start, end, origin)
                for run, origin in family
                for start, end in _stretches(free, run.start, run.end, step_starts)
            ]
        ).reshape(-1, 3)
        if not len(pieces):
            continue
        start, end, origin = pieces.T
        # The phase that fits the most whole repeats; among equals, the one that most pieces start on.
        phases = [phase for phase, _ in Counter(((start - origin) % period).tolist()).most_common(8)]
        firsts = max(
            (start + (origin + phase - start) % period for phase in phases),
            key=lambda first: int(np.maximum((end - first) // period, 0).sum()),
        )
        tiles = [np.arange(first, last - period + 1, period) for first, last in zip(firsts, end, strict=True)]
        starts = np.unique(np.concatenate(tiles))
        starts = starts[np.append(True, np.diff(starts) >= period)] if len(starts) else starts
        if len(starts) < MIN_REPEATS:
            continue
        free[starts[:, None] + np.arange(period)] = False
        # Without step ids, what is left of a repeat at either end of the capture was cut off by the profiler.
        if may_be_cut and family[0][0].start == 0 and starts[0] < period:
            free[: starts[0]] = False
        if may_be_cut and family[-1][0].end == len(tokens) and len(tokens) - starts[-1] < 2 * period:
            free[starts[-1] :] = False
        pools.append((period, starts))
    return pools


def _least_rotation(window: Integers) -> tuple[bytes, int]:
    doubled = np.concatenate((window, window))
    return min(
        (doubled[at : at + len(window)].tobytes(), int(at)) for at in np.flatnonzero(window == window.min())
    )


def _stretches(free: Mask, start: int, end: int, step_starts: list[int]) -> list[tuple[int, int]]:
    """The free stretches of a range that lie within one step."""
    free_kernels = np.count_nonzero(free[start:end])
    if not free_kernels:
        return []
    first, last = bisect_right(step_starts, start), bisect_left(step_starts, end)
    cuts = {start, end, *step_starts[first:last]}
    if free_kernels < end - start:
        cuts.update((np.flatnonzero(free[start + 1 : end] != free[start : end - 1]) + start + 1).tolist())
    return [(low, high) for low, high in pairwise(sorted(cuts)) if free[low]]


def _remainders(tokens: Integers, step_starts: list[int], free: Mask) -> list[_Pool]:
    equal = defaultdict(list)
    for start, end in _stretches(free, 0, len(tokens), step_starts):
        equal[end - start, tokens[start:end].tobytes()].append(start)
    return [(length, np.array(starts)) for (length, _), starts in equal.items()]


def _pool_shape_variants(pools: list[_Pool], ops: Integers) -> list[_Pool]:
    variants = defaultdict(list)
    for length, starts in pools:
        variants[length, ops[starts[0] : starts[0] + length].tobytes()].append(starts)
    pooled: list[_Pool] = []
    for (length, _), found in variants.items():
        if len(found) > _MAX_SHAPE_VARIANTS:
            found = [np.sort(np.concatenate(found))]
        pooled += [(length, starts) for starts in found]
    return pooled
