"""Clock drift: untouched kernels that all moved by one factor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pytest_fusionscope.capture.table import Floats, Integers, column_medians
from pytest_fusionscope.review.arms import AlikeSteps
from pytest_fusionscope.review.pairing import Pairing

MIN_CONTROL_KINDS = 5
SAME_FACTOR = 0.05
_SAME_PIPE_RATIO = 0.1
_SHARE_THAT_MUST_AGREE = 0.8
_STEPS_SAMPLED = 32
# Past this factor the arms ran under different conditions, or the change itself slows everything.
MOST_DRIFT = 1.25


@dataclass(frozen=True)
class Drift:
    """Factors are after over before; None where the controls cannot say."""

    time: float | None
    cycles: float | None
    note: str

    @property
    def is_too_large(self) -> bool:
        return self.time is not None and not 1 / MOST_DRIFT <= self.time <= MOST_DRIFT


def find_drift(pairing: Pairing) -> Drift:
    olds, news, kinds = [], [], set()
    for pair in (pair for pair in pairing.pairs if pair.primary):
        controls = pair.untouched & ~pair.varying
        controls[pair.old[pair.before.communication]] = False
        own = np.unique(pair.old[controls[pair.old]])
        kinds.update(own.tolist())
        olds.append(_figures(pair.before, pair.old, own))
        news.append(_figures(pair.after, pair.new, own))
    if len(kinds) < MIN_CONTROL_KINDS:
        return Drift(
            None, None, f"unknown: {len(kinds)} untouched kinds of kernel, and it takes {MIN_CONTROL_KINDS}"
        )
    old, new = np.concatenate(olds, axis=1), np.concatenate(news, axis=1)
    timed = (old[0] > 0) & (new[0] > 0)
    old, new = old[:, timed], new[:, timed]
    if not timed.any():
        return Drift(None, None, "unknown: the untouched kernels have no duration")
    ratios = new[0] / old[0]
    order = np.argsort(ratios)
    factor = float(ratios[order[np.searchsorted(np.cumsum(old[0][order]), old[0].sum() / 2)]])
    agree = (np.abs(ratios / factor - 1) <= SAME_FACTOR) & ~(
        np.abs(new[2:] - old[2:]) > _SAME_PIPE_RATIO
    ).any(axis=0)
    if agree.sum() < MIN_CONTROL_KINDS or old[0][agree].sum() < _SHARE_THAT_MUST_AGREE * old[0].sum():
        return Drift(None, None, "none divided out: the untouched kernels did not move as one")
    factor = float(np.median(ratios[agree]))
    counted = agree & (old[1] > 0) & (new[1] > 0)
    cycles = float(np.median(new[1][counted] / old[1][counted])) if counted.any() else None
    return Drift(
        factor,
        cycles,
        f"{len(kinds)} untouched kinds of kernel moved by {100 * (factor - 1):+.1f}%; divided out",
    )


def _figures(group: AlikeSteps, tokens: Integers, kinds: Integers) -> Floats:
    """Rows of time, cycles and pipe ratios; a column per kind."""
    places = np.flatnonzero(np.isin(tokens, kinds))
    column = np.searchsorted(kinds, tokens[places])
    launches = np.bincount(column, minlength=len(kinds))
    by_capture = []
    for capture, (_, rows) in group.rows.items():
        c = capture.counters(rows[:: -(-len(rows) // _STEPS_SAMPLED), places])
        sums = [
            np.bincount(column, column_medians(v), len(kinds))
            for v in (c.duration_us, c.cycles, c.mac, c.vec, c.load)
        ]
        by_capture.append([*sums[:2], *(each / launches for each in sums[2:])])
    return np.asarray(np.mean(by_capture, axis=0))
