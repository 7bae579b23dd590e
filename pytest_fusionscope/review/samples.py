"""The one comparison: two samples give a difference and its noise.

A site, an operator, a rank, the compute, the idle time and the period are all its subjects.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import Outcome
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.table import Floats, Integers, Mask
from pytest_fusionscope.review import thresholds

# The stratum of a step that has no like in the other arm.
LEFT_OUT = -1


@dataclass(frozen=True)
class Sample:
    """One value for each step of an arm; NaN is unknown."""

    values: Floats
    # The number of the capture that each step is from.
    captures: Integers
    # Steps that do the same work share a stratum, in both arms.
    strata: Integers
    # True where a median would stand for none of a stratum's steps, or would pass over the slow ones.
    by_mean: bool = False

    @staticmethod
    def joined(parts: Sequence[Sample]) -> Sample:
        return Sample(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.captures for part in parts]),
            np.concatenate([part.strata for part in parts]),
            any(part.by_mean for part in parts),
        )

    def __len__(self) -> int:
        return len(self.values)

    def where(self, kept: Mask) -> Sample:
        return Sample(self.values[kept], self.captures[kept], self.strata[kept], self.by_mean)

    def known(self) -> Sample:
        return self.where((self.strata != LEFT_OUT) & ~np.isnan(self.values))

    def with_values(self, values: Floats) -> Sample:
        return replace(self, values=values)

    def levelled(self, levels: Mapping[int, float]) -> Sample:
        """Each step over its capture's level. A capture that has none stays as it is."""
        by_number = np.array([levels.get(n, 1.0) for n in range(int(self.captures.max(initial=0)) + 1)])
        return self.with_values(self.values / by_number[self.captures])

    def centres(self) -> dict[int, float]:
        """By stratum."""
        known = self.known()
        return dict(zip(np.unique(known.strata).tolist(), _Strata(known).centres.tolist(), strict=True))

    @property
    def centre(self) -> float:
        """Each stratum weighs as often as it runs."""
        strata = _Strata(self.known())
        return float(np.average(strata.centres, weights=strata.counts))


@dataclass(frozen=True)
class Difference:
    """The saving lies within `noise` of `saved`."""

    before: float
    after: float
    noise: float
    # False where the steps were too few to show it, so that `noise` is a fixed allowance.
    noise_known: bool

    @property
    def saved(self) -> float:
        return self.before - self.after

    @property
    def rise(self) -> float:
        return self.after - self.before

    @property
    def ratio(self) -> float | None:
        return self.after / self.before if self.before else None

    @property
    def outcome(self) -> Outcome:
        if abs(self.saved) <= self.noise:
            return Outcome.INDISTINGUISHABLE
        return Outcome.GAIN if self.saved > 0 else Outcome.LOSS

    def at_least(self, noise: float) -> Difference:
        return replace(self, noise=max(self.noise, noise))


def difference(
    before: Sample, after: Sample, settings: Settings, unknown_noise_pct: float, *, tests: int = 1
) -> Difference | None:
    """Both arms are weighted as the before arm runs. None if they have no stratum in common.

    `tests` says how many such subjects are asked at once, of which one would stand out by chance.
    """
    before, after = before.known(), after.known()
    before = before.where(np.isin(before.strata, after.strata))
    after = after.where(np.isin(after.strata, before.strata))
    if not len(before):
        return None
    old, new = _Strata(before), _Strata(after)
    weights = old.counts / old.counts.sum()
    was, now = float(weights @ old.centres), float(weights @ new.centres)
    old_noise, new_noise = old.spread_and_error(weights), new.spread_and_error(weights)
    if old_noise and new_noise:
        spread, error = max(old_noise[0], new_noise[0]), math.hypot(old_noise[1], new_noise[1])
    elif len(weights) >= MIN_REPEATS and now:
        # Each load ran once, so the ratios of the paired steps show the noise.
        errors = weights * (old.centres - new.centres * was / now)
        error = math.sqrt((errors**2).sum() * len(weights) / (len(weights) - 1))
        spread = error * math.sqrt(len(weights))
    else:
        return Difference(was, now, unknown_noise_pct / 100 * was, False)
    # Three steps give `noise_sigmas` deviations of a step, and n steps sqrt(3 / n) of that.
    shrunk = _widened(settings.noise_sigmas * math.sqrt(MIN_REPEATS), tests) * error
    # More steps cannot show how whole runs move, so they shrink it only to `total_noise_pct`.
    floor = min(settings.noise_sigmas * spread, settings.total_noise_pct / 100 * was)
    return Difference(was, now, max(shrunk, floor, settings.min_noise_pct / 100 * was), True)


def _widened(deviations: float, tests: int) -> float:
    """So that a false alarm in any of the tests is as rare as in a single one."""
    chance = NormalDist().cdf(-deviations) / tests
    return -NormalDist().inv_cdf(chance) if tests > 1 and chance > 0 else deviations


def hiccups(sample: Sample) -> Mask:
    """The steps that lie far from their stratum's median. They are a quarter of the steps at most."""
    offsets = np.abs(_Strata(replace(sample, by_mean=False)).offsets)
    order = np.argsort(offsets)
    kept = np.arange(len(sample) - len(sample) // (MIN_REPEATS + 1), len(sample))
    freedom = np.maximum(kept - len(np.unique(sample.strata)), 0)
    rest = np.sqrt(np.cumsum(offsets[order] ** 2)[kept - 1] / np.maximum(freedom, 1))
    stands_out = (offsets[order][kept] > thresholds.HICCUP_DEVIATIONS * rest) & (freedom >= MIN_REPEATS - 1)
    found = np.zeros(len(sample), bool)
    found[order[kept[stands_out].min(initial=len(sample)) :]] = True
    return found


class _Strata:
    """A sample's figures for each of its strata, in ascending order of their numbers."""

    def __init__(self, sample: Sample) -> None:
        _, self._stratum, self.counts = np.unique(sample.strata, return_inverse=True, return_counts=True)
        width = int(sample.captures.max()) + 1
        # A cell holds one capture's steps of one stratum.
        cells, cell, sizes = np.unique(
            self._stratum * width + sample.captures, return_inverse=True, return_counts=True
        )
        ordered, first = sample.values[np.lexsort((sample.values, cell))], np.cumsum(sizes) - sizes
        middles = (ordered[first + (sizes - 1) // 2] + ordered[first + sizes // 2]) / 2
        if sample.by_mean:
            middles = np.bincount(cell, sample.values) / sizes
        strata, self._cell_captures = np.divmod(cells, width)
        # The mean of the captures' medians, so that the control of A/B/A is the mean of its baselines.
        self.centres: Floats = np.bincount(strata, middles) / np.bincount(strata)
        # Strata differ in size, so their spreads are pooled as fractions.
        self._scale = np.where(self.centres > 0, self.centres, 1.0)
        self.offsets = (sample.values - self.centres[self._stratum]) / self._scale[self._stratum]
        self._cell_offsets = (middles - self.centres[strata]) / self._scale[strata]
        self._sample = sample

    def spread_and_error(self, weights: Floats) -> tuple[float, float] | None:
        """The standard deviation of one step, and the standard error of the weighted centre."""
        if len(self._sample) - len(self.counts) < MIN_REPEATS - 1:
            return None
        # A hiccup hardly moves a median, so it must not set the median's noise either.
        usual = np.ones(len(self._sample), bool) if self._sample.by_mean else ~hiccups(self._sample)
        _, stratum, counts = np.unique(self._stratum[usual], return_inverse=True, return_counts=True)
        errors = self.offsets[usual] - (np.bincount(stratum, self.offsets[usual]) / counts)[stratum]
        deviation = math.sqrt((errors**2).sum() / max(len(errors) - len(counts), 1))
        size = float(weights @ self._scale)
        error = deviation * math.sqrt(((weights * self._scale) ** 2 / self.counts).sum())
        # What sets whole captures apart does not shrink with their steps.
        _, capture, cells = np.unique(self._cell_captures, return_inverse=True, return_counts=True)
        levels = np.bincount(capture, self._cell_offsets) / cells
        between = size * float(levels.std(ddof=1)) if len(levels) > 1 else 0.0
        return max(deviation * size, between), max(error, between / math.sqrt(len(levels)))
