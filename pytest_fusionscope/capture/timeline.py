"""What overlaps what: the critical stream, repeated collectives, and communication that compute waits for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_fusionscope.capture.table import Integers, Labels, Mask

# "About nothing": timestamps of back-to-back kernels overlap a little.
_NEGLIGIBLE_OVERLAP = 0.05
# Compute that resumes this soon after a collective, or within the collective's own duration, waited for it.
_RESUME_NS = 50_000
# A look-up takes six times its input in working memory, so a large capture is done in parts.
_ROWS_AT_ONCE = 2**16


class Cover:
    """The union of intervals, given in start order."""

    def __init__(self, start: Integers, end: Integers) -> None:
        # Each interval begins where the earlier ones end, at the earliest. `_before` sums their lengths.
        self._before = np.zeros(len(start) + 1, np.int64)
        lengths = np.maximum.accumulate(end, out=self._before[1:])
        self._start = start.copy()
        np.maximum(start[1:], lengths[:-1], out=self._start[1:])
        np.subtract(lengths, self._start, out=lengths)
        np.cumsum(lengths, out=lengths)
        self.total_ns = int(self._before[-1])

    def _until(self, time: Integers) -> Integers:
        index = np.maximum(np.searchsorted(self._start, time, "right") - 1, 0)
        before = self._before[index]
        return np.asarray(np.clip(before + (time - self._start[index]), before, self._before[index + 1]))

    def overlap_ns(self, start: Integers, end: Integers) -> Integers:
        overlap = np.zeros_like(start)
        if self.total_ns:
            for low in range(0, len(start), _ROWS_AT_ONCE):
                part = slice(low, low + _ROWS_AT_ONCE)
                overlap[part] = self._until(end[part]) - self._until(start[part])
        return overlap


def uncovered_ns(start: Integers, end: Integers, layers: Sequence[Integers]) -> Integers:
    """How long each row runs with no row of an earlier layer, nor an earlier one of its own, beside it."""
    uncovered, above = np.zeros(len(start), np.int64), layers[0][:0]
    for rows in (rows for rows in layers if len(rows)):
        reach = np.maximum.accumulate(end[rows])
        begin = np.minimum(np.maximum(start[rows], np.append(start[rows[0]], reach[:-1])), reach)
        uncovered[rows] = reach - begin - Cover(start[above], end[above]).overlap_ns(begin, reach)
        above = np.sort(np.concatenate((above, rows)), kind="stable")
    return uncovered


@dataclass(frozen=True)
class CriticalStream:
    rows: Integers
    streams: tuple[str, ...]
    busy_ns: int
    runner_up: str | None = None
    runner_up_ns: int = 0


def critical_stream(stream: Labels, start: Integers, end: Integers, compute: Mask) -> CriticalStream:
    rows = np.flatnonzero(compute)
    codes, start, end = stream.codes[rows], start[rows], end[rows]
    summed = np.bincount(codes, end - start, len(stream.values))
    waiting = sorted(
        np.flatnonzero(np.bincount(codes)).tolist(), key=lambda code: (-summed[code], stream.values[code])
    )
    everything = Cover(start, end)
    if len(waiting) < 2 or everything.total_ns == summed.sum():
        return CriticalStream(rows, tuple(sorted(stream.values[c] for c in waiting)), everything.total_ns)

    own = {code: np.flatnonzero(codes == code) for code in waiting}
    groups: list[CriticalStream] = []
    # Two passes are enough: only the winner and the runner-up are reported.
    while waiting and len(groups) < 2:
        members = [waiting[0]]
        taken = own[waiting[0]]
        cover = Cover(start[taken], end[taken])
        for code in waiting[1:]:
            if cover.overlap_ns(start[own[code]], end[own[code]]).sum() <= _NEGLIGIBLE_OVERLAP * summed[code]:
                members.append(code)
                taken = np.sort(np.concatenate((taken, own[code])), kind="stable")
                cover = Cover(start[taken], end[taken])
        waiting = [code for code in waiting if code not in members]
        groups.append(
            CriticalStream(rows[taken], tuple(sorted(stream.values[c] for c in members)), cover.total_ns)
        )
    first, *rest = sorted(groups, key=lambda group: -group.busy_ns)
    if not rest:
        return first
    return CriticalStream(
        first.rows, first.streams, first.busy_ns, "+".join(rest[0].streams), rest[0].busy_ns
    )


def repeated_collectives(start: Integers, end: Integers, summary: Mask, twin: Mask, fused: Mask) -> Mask:
    """Communication rows whose time another row already states.

    A collective's `summary` row may have a `twin` on a real stream, and a `fused` kernel that computes
    and communicates may have both running inside it.
    """
    repeated = np.zeros(len(start), bool)
    for candidates, originals, share in ((twin, summary, 0.0), (summary | twin, fused, 0.5)):
        rows = np.flatnonzero(candidates)
        overlap = Cover(start[originals], end[originals]).overlap_ns(start[rows], end[rows])
        repeated[rows[overlap > share * (end[rows] - start[rows])]] = True
    rows = np.flatnonzero(summary)
    repeated[rows[1:][(np.diff(start[rows]) == 0) & (np.diff(end[rows]) == 0)]] = True
    return repeated


def blocking_collectives(
    start: Integers, end: Integers, compute: Integers, collectives: Integers
) -> tuple[Integers, Integers]:
    """Rule 2b. Returns the collectives that compute waits for, and where in `compute` it resumes."""
    if not len(compute) or not len(collectives):
        return collectives[:0], collectives[:0]
    begin, finish = start[collectives], end[collectives]
    exposed = Cover(start[compute], end[compute]).overlap_ns(begin, finish) <= _NEGLIGIBLE_OVERLAP * (
        finish - begin
    )
    resumed = np.searchsorted(start[compute], begin, "right")
    delay = start[compute[np.minimum(resumed, len(compute) - 1)]] - finish
    waited = exposed & (resumed < len(compute)) & (delay <= np.maximum(finish - begin, _RESUME_NS))
    return collectives[waited], resumed[waited]
