"""Find stretches in which a token sequence repeats at least three times running."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pytest_fusionscope.capture.table import Integers

MIN_REPEATS = 3
# Hashes modulo 2**64 can collide by structure, but only on windows this long.
_MAY_COLLIDE = 256
_BASE = 0x9E3779B97F4A7C15


class PeriodicStretch(NamedTuple):
    start: int
    end: int
    period: int

    @property
    def coverage(self) -> int:
        """Tokens in whole repeats."""
        return (self.end - self.start) // self.period * self.period


def find_runs(tokens: Integers, max_period: int) -> list[PeriodicStretch]:
    """Every maximal run at its shortest period, shortest periods first.

    Three repeats of length p hold two equal windows that start at multiples of p. Comparing only those
    windows, by prefix hash, costs n/p for each period and n log(max_period) in all.
    """
    count = len(tokens)
    prefix = _prefix_hashes(tokens)
    # How far a run already found reaches from each position; a longer period inside it is a multiple.
    reach = np.zeros(count, np.int32)
    runs = []
    for period in range(1, min(max_period, count // MIN_REPEATS) + 1):
        edges = prefix[::period]
        windows, shift = edges[1:] - edges[:-1], np.uint64(pow(_BASE, period, 2**64))
        squares = (windows[:-1] * shift == windows[1:]).nonzero()[0] * period
        squares = squares[reach[squares] < squares + 2 * period]
        if not len(squares):
            continue
        breaks = np.flatnonzero(np.diff(squares) != period)
        starts = squares[np.append(0, breaks + 1)]
        ends = squares[np.append(breaks, -1)] + 2 * period
        starts = starts - _agreement(tokens, starts - 1, -1, period)
        ends = ends + _agreement(tokens, ends, 1, period)
        long = ends - starts >= MIN_REPEATS * period
        for start, end in zip(starts[long].tolist(), ends[long].tolist(), strict=True):
            if period < _MAY_COLLIDE or (tokens[start : end - period] == tokens[start + period : end]).all():
                runs.append(PeriodicStretch(start, end, period))
                np.maximum(reach[start:end], end, out=reach[start:end])
        if reach[0] == count:  # one run spans everything, so every longer period is its multiple
            break
    return runs


def _prefix_hashes(tokens: Integers) -> np.ndarray:
    prefix = np.full(len(tokens) + 1, _BASE, np.uint64)
    np.cumprod(prefix, out=prefix)
    prefix[0] = 0
    prefix[1:] *= scrambled(tokens)
    return np.cumsum(prefix, out=prefix)


def contents(tokens: Integers, spans: Integers) -> np.ndarray:
    """A hash of the tokens in each span, whatever their order: streams interleave anew in each step."""
    sums = np.zeros(len(tokens) + 1, np.uint64)
    np.cumsum(scrambled(tokens), out=sums[1:])
    return np.asarray(sums[spans[:, 1]] - sums[spans[:, 0]])


def spans_between(edges: Integers) -> Integers:
    """A row for each edge but the last: that edge, and the next."""
    return np.stack((edges[:-1], edges[1:]), axis=1)


def numbered_as_they_appear(values: np.ndarray) -> Integers:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(first))[inverse])


def distinct_rows(matrix: Integers) -> tuple[Integers, Integers]:
    """The first of each kind of row, and each row's kind, in order. Hashes sort far quicker than rows."""
    if (matrix == matrix[0]).all():
        return np.zeros(1, int), np.zeros(len(matrix), int)
    hashes = scrambled(scrambled(np.arange(matrix.shape[1])).view(np.int64) + matrix).sum(axis=1)
    _, firsts, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    return np.sort(firsts), np.argsort(np.argsort(firsts))[kinds]


def scrambled(tokens: Integers) -> np.ndarray:
    """Spread small integers over 64 bits, so that sums of them rarely collide."""
    mixed = tokens.astype(np.uint64)
    mixed += np.uint64(1)
    mixed *= np.uint64(_BASE)
    mixed ^= mixed >> np.uint64(29)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(32)
    return mixed


def _agreement(tokens: Integers, edges: Integers, direction: int, period: int) -> Integers:
    """How many tokens from each edge outwards still repeat. It is under a period, or a window would have."""
    outside = edges[:, None] + direction * np.arange(period)
    inside = (outside >= 0) & (outside < len(tokens))
    same = inside & (
        tokens.take(outside, mode="clip") == tokens.take(outside - direction * period, mode="clip")
    )
    return np.asarray(np.logical_and.accumulate(same, axis=1).sum(axis=1))
