"""The tolerance rule: a kernel may err against float64 by a small multiple of what the reference errs.

benchmarks/tolerance.py measures the false alarms and the sensitivity that these figures give.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pytest_fusionscope.contracts.references import Array

# A kernel that rounds at three or four places, where the reference rounds once, errs up to 2.5 times as much.
MULTIPLE = 4.0
# Sums in fp32 and fp64 are made in the dtype itself, so their order alone moves them by this many roundings.
SUM_ROUNDINGS = 128
# No reference is so poor that a kernel may be this far from both it and float64. It is under a tenth,
# so that a result which is scaled by 1.1 fails.
CEILING = 0.07
# Some models mask with as little as -100.
_OUTLIER = 50.0
_finfo: Any = ml_dtypes.finfo


def rounding(dtype: Any) -> float:
    """The least relative error that a result of this dtype is granted."""
    info = _finfo(dtype)
    return float(info.eps) / 2 * (SUM_ROUNDINGS if info.bits > 16 else 1)


def nudge(dtype: Any) -> float:
    """By how much inputs are moved, to see what rounding inside a kernel could do to a result."""
    return 2 * MULTIPLE * rounding(dtype)


@dataclass(frozen=True)
class Verdict:
    # Why it fails, or "" if it passes.
    reason: str
    wrong: Array
    # Each element's error, in any unit.
    errors: Array
    # The root mean square of the relative errors that would have passed.
    allowed: float = 0.0
    # How many times over the allowance it is.
    excess: float = 0.0


def _rms(values: Array) -> float:
    peak = float(np.abs(values).max(initial=0.0))
    return peak * float(np.sqrt(np.mean(np.square(values / peak)))) if 0 < peak < np.inf else peak


def _equal(one: Array, other: Array) -> Array:
    return np.asarray((one == other) | (np.isnan(one) & np.isnan(other)))


def _ordinary(exact: Array) -> Array:
    """All but a mask's fill and outliers, beside which any error would look small. A gap sets them apart."""
    sizes = np.abs(exact)
    if sizes.max() < _OUTLIER:
        return np.ones(sizes.shape, bool)
    # What is less is a zero that float64 missed.
    ranked = np.sort(sizes[np.isfinite(sizes) & (sizes > 1e-9)])
    ratios, below = ranked[1:] / ranked[:-1], np.arange(1, len(ranked))
    # Among the few least of any values, a small gap is chance.
    gaps = (ranked[1:] >= _OUTLIER) & (ratios > np.where(below >= 8, 16, 4096))
    return np.asarray(sizes < ranked[1:][gaps].min(initial=np.inf))


def _scale(exact: Array, ordinary: Array, dtype: Any) -> Array:
    """An element that is small because its terms cancel errs as much as its neighbours do."""
    sizes = np.where(ordinary, np.abs(exact), 0.0)
    rows = np.sqrt(np.square(sizes).mean(axis=-1, keepdims=True))
    typical = np.maximum(rows, max(_rms(exact[ordinary]), float(_finfo(dtype).tiny)))
    return np.asarray(np.maximum(np.where(np.isfinite(exact), np.abs(exact), 0.0), typical))


def _worst_multiple(count: int) -> float:
    """Among sums of a few rounded terms one is unlucky, and the more so the more there are."""
    return max(2 * MULTIPLE, 0.75 * float(np.log2(count)))


def noise(exact: Array, nearby: Iterable[tuple[Array, Array]], moved_by: float) -> Array:
    """Each element's usual error, from the reference's own and exact results on inputs moved a little."""
    errors, changes = zip(*((own - moved, moved - exact) for own, moved in nearby), strict=True)
    error, change = (np.sqrt(np.mean(np.square(each), axis=0)) for each in (errors, changes))
    # How far a sum moves tells the size of its terms, by which another order of summing errs.
    reordered = change / moved_by * rounding(np.float32) / 2
    return np.asarray(np.nan_to_num(np.maximum(error, reordered), posinf=0.0))


def judge_real(got: Array, own: Array, exact: Array, dtype: Any, usual: Array | None = None) -> Verdict:
    """The arrays are float64. `usual` is their `noise`."""
    unit, ordinary = rounding(dtype), _ordinary(exact)
    scale = _scale(exact, ordinary, dtype)
    if usual is not None:
        scale = np.maximum(scale, 2.5 * usual / unit)
    theirs = np.nan_to_num(np.abs(own - exact) / scale, posinf=0.0)
    mine = np.nan_to_num(np.abs(got - exact) / scale, nan=np.inf, posinf=np.inf)
    # The reference's own overflow is no fault of the kernel's.
    mine[_equal(got, exact) | (_equal(got, own) & ~np.isfinite(own - exact))] = 0.0
    mean = MULTIPLE * max(_rms(theirs[ordinary]), unit / 2)
    worst = _worst_multiple(got.size) * max(float(theirs.max()), unit)
    kind, found, their, allowed = max(
        ("worst", float(mine.max()), float(theirs.max()), worst),
        ("mean", _rms(mine[ordinary]), _rms(theirs[ordinary]), mean),
        key=lambda figures: figures[1] / figures[3],
    )
    if usual is None:
        figures = f"{found:.3g}, the reference's is {their:.3g}, and {allowed:.3g} is allowed"
        reason = f"its {kind} relative error is {figures}"
    else:
        reason = f"its {kind} error is {found / allowed:.3g} times what is allowed"
    wrong = mine > (worst if mine.max() > worst else mean)
    return Verdict(reason if found > allowed else "", wrong, mine, mean, found / allowed)


def may_be_luck(verdict: Verdict) -> bool:
    """Whether the reference's error, which is one sample, may have been small by chance.

    It varies most in a result of few elements, and somewhat in one that is made from few.
    """
    return bool(verdict.reason) and (
        verdict.errors.size < 64 or (verdict.excess < 3 and verdict.errors.size <= 2**20)
    )


def judge_distance(got: Array, own: Array, exact: Array, dtype: Any) -> Verdict:
    """The ceiling, for a result that `judge_real` has passed."""
    seen = _ordinary(exact) & np.isfinite(own) & np.isfinite(got)
    size, errors = _rms(exact[seen]), np.where(seen, np.abs(got - exact), 0.0)
    # A result that is zero but for rounding has no size to compare with.
    if size > max(_rms((own - exact)[seen]) / 10, 16 * float(_finfo(dtype).smallest_subnormal)):
        apart = min(_rms(errors[seen]) / size, _rms((got - own)[seen]) / (_rms(own[seen]) or size))
        if apart > CEILING:
            reason = f"it is {apart:.0%} or more from both the reference and float64"
            return Verdict(reason, errors > CEILING * size, errors)
    return Verdict("", np.zeros(got.shape, bool), errors)


def judge_discrete(got: Array, own: Array, exact: Array, nearby: Iterable[Array]) -> Verdict:
    """An index or a quantised value may differ only as the reference's does on inputs moved a little."""
    wrong = ~(_equal(got, own) | _equal(got, exact))
    low, high = np.minimum(own, exact), np.maximum(own, exact)
    for moved in nearby if wrong.any() else ():
        low, high = np.minimum(low, moved), np.maximum(high, moved)
        wrong &= ~((low <= got) & (got <= high))
        if not wrong.any():
            break
    reason = "neither a tie nor rounding explains it" if wrong.any() else ""
    return Verdict(reason, wrong, wrong.astype(np.float64))
