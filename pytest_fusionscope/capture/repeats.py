"""Find stretches in which a token sequence repeats at least three times running."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pytest_fusionscope.capture.table import Integers

MIN_REPEATS = 3
_BASE = 0x9E3779B97F4A7C15


class Run(NamedTuple):
    start: int
    end: int
    period: int

    @property
    def coverage(self) -> int:
        """Tokens in whole repeats."""
        return (self.end - self.start) // self.period * self.period


def find_runs(tokens: Integers, max_period: int) -> list[Run]:
    """Every maximal run at its shortest period, shortest periods first.

    Three repeats of length p hold two equal windows that start at multiples of p. Comparing only those
    windows, by prefix hash, costs n/p for each period and n log(max_period) in all.
    """
    count = len(tokens)
    powers = np.ones(count + 1, np.uint64)
    powers[1:] = np.cumprod(np.full(count, _BASE, np.uint64))
    prefix = np.zeros(count + 1, np.uint64)
    np.cumsum(scrambled(tokens) * powers[:-1], out=prefix[1:])
    # How far a run already found reaches from each position; a longer period inside it is a multiple.
    reach = np.zeros(count, np.int64)
    runs = []
    for period in range(1, min(max_period, count // MIN_REPEATS) + 1):
        windows = np.diff(prefix[::period])
        squares = np.flatnonzero(windows[:-1] * powers[period] == windows[1:]) * period
        squares = squares[reach[squares] < squares + 2 * period]
        if not len(squares):
            continue
        breaks = np.flatnonzero(np.diff(squares) != period)
        firsts, lasts = squares[np.append(0, breaks + 1)], squares[np.append(breaks, -1)]
        if period == 1:  # nothing to extend, so lone pairs can go at once
            firsts, lasts = firsts[lasts > firsts], lasts[lasts > firsts]
        for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
            run = _extended(tokens, first, last + 2 * period, period)
            if run and run.end - run.start >= MIN_REPEATS * period:
                runs.append(run)
                np.maximum(reach[run.start : run.end], run.end, out=reach[run.start : run.end])
    return runs


def scrambled(tokens: Integers) -> np.ndarray:
    """Spread small integers over 64 bits, so that sums of them rarely collide."""
    mixed = (tokens.astype(np.uint64) + np.uint64(1)) * np.uint64(_BASE)
    mixed ^= mixed >> np.uint64(29)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray(mixed ^ (mixed >> np.uint64(32)))


def _extended(tokens: Integers, start: int, end: int, period: int) -> Run | None:
    low, high = max(start - period, 0), min(end + period, len(tokens))
    differs = np.flatnonzero(tokens[low : high - period] != tokens[low + period : high]) + low
    before, after = differs[differs < start], differs[differs >= start]
    if len(after) and after[0] < end - period:
        return None  # a hash collision
    return Run(
        int(before[-1]) + 1 if len(before) else low, int(after[0]) + period if len(after) else high, period
    )
