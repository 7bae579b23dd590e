"""Repeated measurements, and whether two arms differ by more than the uncertainty of that difference."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import Outcome
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.table import Floats, Integers, Mask, robust_deviation

# The stratum of a step that has no like in the other arm.
LEFT_OUT = -1
# The median absolute deviation of fewer values than this can be near 0 by luck.
_ROBUST_FROM = 10
# A value this many deviations of the others away from the median.
_HICCUP = 6
# A rank that takes next to no time gives nothing to divide by.
_LEAST_LEVEL = 0.01

# For each rank, the numbers of its captures in each arm.
Partners = Sequence[tuple[list[int], list[int]]]


def by_step(factors: Mapping[int, float], captures: Integers) -> Floats:
    """Each step's factor, from its capture's. A capture that has none gets 1."""
    return np.array([factors.get(n, 1.0) for n in range(int(captures.max(initial=0)) + 1)])[captures]


@dataclass(frozen=True)
class Sample:
    """One value for each step of an arm; NaN is unknown."""

    values: Floats
    # The number of the capture that each step is from.
    captures: Integers
    # Steps of one kind share a stratum, in both arms.
    strata: Integers
    # True where a stratum holds steps of several loads, whose median would stand for none of them.
    by_mean: bool = False

    @staticmethod
    def joined(parts: Sequence[Sample]) -> Sample:
        values, captures, strata = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("values", "captures", "strata")
        )
        return Sample(values, captures, strata, any(part.by_mean for part in parts))

    def __len__(self) -> int:
        return len(self.values)

    def where(self, kept: Mask) -> Sample:
        return Sample(self.values[kept], self.captures[kept], self.strata[kept], self.by_mean)

    def known(self) -> Sample:
        return self.where((self.strata != LEFT_OUT) & ~np.isnan(self.values))

    def divided(self, factor: float | Floats | None) -> Sample:
        return self if factor is None else replace(self, values=self.values / factor)

    def divided_by_capture(self, factors: Mapping[int, float] | None) -> Sample:
        return self.divided(by_step(factors, self.captures)) if factors else self

    def centres(self) -> dict[int, float]:
        """By stratum."""
        known = self.known()
        return dict(zip(np.unique(known.strata).tolist(), _Strata(known).centres.tolist(), strict=True))

    @property
    def centre(self) -> float:
        """Each kind of step weighs as often as it runs."""
        strata = _Strata(self.known())
        return float(np.average(strata.centres, weights=strata.counts))


class _Strata:
    """A sample's figures for each of its strata, in ascending order of their numbers."""

    def __init__(self, sample: Sample) -> None:
        _, stratum, self.counts = np.unique(sample.strata, return_inverse=True, return_counts=True)
        width = int(sample.captures.max()) + 1
        cells, cell, sizes = np.unique(
            stratum * width + sample.captures, return_inverse=True, return_counts=True
        )
        ordered, first = sample.values[np.lexsort((sample.values, cell))], np.cumsum(sizes) - sizes
        middles = (ordered[first + (sizes - 1) // 2] + ordered[first + sizes // 2]) / 2
        if sample.by_mean:
            middles = np.bincount(cell, sample.values) / sizes
        # The mean of the captures' medians, so that the control of A/B/A is the mean of its baselines.
        self.centres: Floats = np.bincount(cells // width, middles) / np.bincount(cells // width)
        self._sample, self._stratum = sample, stratum
        self._cell_errors = (
            middles / self._scale[cells // width] - (self.centres / self._scale)[cells // width]
        )
        self._cell_captures = cells % width

    @property
    def _scale(self) -> Floats:
        """Kinds of step differ in size, so their spreads are pooled as fractions."""
        return np.where(self.centres > 0, self.centres, 1.0)

    def deviation(self) -> float | None:
        """Of one step, as a fraction of its stratum's centre."""
        sample, stratum = self._sample, self._stratum
        freedom = len(sample) - len(self.counts)
        if freedom < MIN_REPEATS - 1:
            return None
        fractions = sample.values / self._scale[stratum]
        plenty = (self.counts >= _ROBUST_FROM)[stratum]
        if plenty.any() and not sample.by_mean:
            return robust_deviation((fractions - (self.centres / self._scale)[stratum])[plenty])
        errors = fractions - (np.bincount(stratum, fractions) / self.counts)[stratum]
        deviation = math.sqrt((errors**2).sum() / freedom)
        if freedom < MIN_REPEATS or sample.by_mean:
            return deviation
        # One hiccup hardly moves a median, so it must not set the median's noise either.
        offsets = np.sort(np.abs(fractions - (self.centres / self._scale)[stratum]))
        rest = math.sqrt((offsets[:-1] ** 2).sum() / (freedom - 1))
        return min(deviation, 2 * rest) if offsets[-1] > _HICCUP * rest else deviation

    def offsets(self) -> dict[int, float]:
        """By capture: the fraction by which it lies above the centres."""
        cells = np.bincount(self._cell_captures)
        totals = np.bincount(self._cell_captures, self._cell_errors)
        return {number: float(totals[number] / cells[number]) for number in np.flatnonzero(cells).tolist()}

    def spread_and_error(self, weights: Floats) -> tuple[float, float] | None:
        """The standard deviation of one step, and the standard error of the weighted centre."""
        deviation = self.deviation()
        if deviation is None:
            return None
        size = float(weights @ self._scale)
        error = deviation * math.sqrt(((weights * self._scale) ** 2 / self.counts).sum())
        # What sets whole captures apart does not shrink with their steps.
        offsets = np.array(list(self.offsets().values()))
        between = size * float(offsets.std(ddof=1)) if len(offsets) > 1 else 0.0
        return max(deviation * size, between), max(error, between / math.sqrt(len(offsets)))


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    # The least difference that counts. When `noise_known` is false it is a fixed allowance.
    noise: float
    noise_known: bool

    @property
    def saved(self) -> float:
        return self.before - self.after

    @property
    def ratio(self) -> float | None:
        return self.after / self.before if self.before else None

    @property
    def outcome(self) -> Outcome:
        if abs(self.saved) <= self.noise:
            return Outcome.INDISTINGUISHABLE
        return Outcome.GAIN if self.saved > 0 else Outcome.LOSS

    def at_least(self, noise: float) -> Change:
        return replace(self, noise=max(self.noise, noise))


def change(
    before: Sample,
    after: Sample,
    settings: Settings,
    unknown_noise_pct: float,
    *,
    weighted_as: Sample | None = None,
    partners: Partners = (),
) -> Change | None:
    """Both arms are weighted as the before arm runs. None if they have no kind of step in common."""
    before, after = before.known(), after.known()
    before, after = (
        one.where(np.isin(one.strata, other.strata)) for one, other in ((before, after), (after, before))
    )
    if not len(before):
        return None
    old, new = _Strata(before), _Strata(after)
    steps = np.bincount((before if weighted_as is None else weighted_as.known()).strata)[
        np.unique(before.strata)
    ]
    weights = steps / steps.sum()
    was, now = float(weights @ old.centres), float(weights @ new.centres)
    figures = [figure for each in (old, new) if (figure := each.spread_and_error(weights))]
    if len(figures) == 2:
        if levelled := _levelled(before, after, old.offsets(), partners):
            paired = [figure for each in levelled if (figure := _Strata(each).spread_and_error(weights))]
            # If pairing explains nothing, the ranks' differences did not hold in both arms.
            figures = min(figures, paired, key=lambda own: math.hypot(*(error for _, error in own)))
        spread, error = max(spread for spread, _ in figures), math.hypot(*(error for _, error in figures))
    elif len(weights) >= MIN_REPEATS and now:
        # Each load ran once, so the ratios of the paired steps show the noise.
        errors = weights * (old.centres - new.centres * was / now)
        error = math.sqrt((errors**2).sum() * len(weights) / (len(weights) - 1))
        spread = error * math.sqrt(len(weights))
    else:
        return Change(was, now, unknown_noise_pct / 100 * was, False)
    # Three steps give `noise_sigmas` deviations of a step, and n steps sqrt(3 / n) of that. More steps cannot
    # show how whole runs move, so they shrink it only to `total_noise_pct`.
    shrunk = settings.noise_sigmas * math.sqrt(MIN_REPEATS) * error
    floor = min(settings.noise_sigmas * spread, settings.total_noise_pct / 100 * was)
    return Change(was, now, max(shrunk, floor, settings.min_noise_pct / 100 * was), True)


def _levelled(
    before: Sample, after: Sample, offsets: Mapping[int, float], partners: Partners
) -> tuple[Sample, Sample] | None:
    """Both arms over each rank's level before, which leaves only how the change differs between ranks."""
    old: dict[int, float] = {}
    new: dict[int, float] = {}
    for was, now in partners:
        if own := [offsets[number] for number in was if number in offsets]:
            level = 1 + sum(own) / len(own)
            old |= dict.fromkeys(was, level)
            new |= dict.fromkeys(now, level)
    if not old or min(old.values()) < _LEAST_LEVEL:
        return None
    return before.divided_by_capture(old), after.divided_by_capture(new)
