"""Repeated measurements, their noise, and whether two of them differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import Outcome
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.table import Floats, robust_deviation

# The median absolute deviation of fewer values than this can be near 0 by luck.
_ROBUST_FROM = 10


@dataclass(frozen=True)
class Sample:
    """One value per complete step, for each capture of an arm."""

    by_capture: Sequence[Floats]

    @cached_property
    def centre(self) -> float:
        """The mean of the captures' medians, so that A/B/A's control is the mean of its baselines."""
        return fmean(float(np.median(values)) for values in self.by_capture)

    @property
    def repeats(self) -> int:
        return sum(map(len, self.by_capture))

    @cached_property
    def deviation(self) -> float | None:
        if self.repeats < MIN_REPEATS:
            return None
        values = np.concatenate(self.by_capture)
        overall = robust_deviation(values) if len(values) >= _ROBUST_FROM else float(values.std(ddof=1))
        medians = np.array([np.median(each) for each in self.by_capture])
        return max(overall, float(medians.std(ddof=1)) if len(medians) > 1 else 0.0)

    def divided(self, factor: float | None) -> Sample:
        return Sample([values / factor for values in self.by_capture]) if factor else self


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


def change(before: Sample, after: Sample, settings: Settings, unknown_noise_pct: float) -> Change:
    if before.deviation is None or after.deviation is None:
        return Change(before.centre, after.centre, unknown_noise_pct / 100 * before.centre, False)
    spread = settings.noise_sigmas * max(before.deviation, after.deviation)
    return Change(
        before.centre, after.centre, max(spread, settings.min_noise_pct / 100 * before.centre), True
    )
