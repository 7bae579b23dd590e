"""The step as measured, which has the last word.

It got slower if some part of it grew beyond that part's noise, and the whole rose by as much.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import Outcome
from pytest_fusionscope.capture.table import Floats, Mask
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.arms import AlikeSteps
from pytest_fusionscope.review.drift import Drift
from pytest_fusionscope.review.measuring import Measurement
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.ranks import View, views_of
from pytest_fusionscope.review.samples import Difference, Sample, difference, hiccups

Samples = tuple[Sample, Sample]
_NAMED = 3


@dataclass(frozen=True)
class Step:
    """On one rank, or on all the captures of a stage."""

    view: View
    # Elapsed compute, with the collectives that a fusion absorbed.
    compute: Difference
    # From one step's first kernel to the next one's. None if an arm has no consecutive steps.
    period: Difference | None
    period_outcome: Outcome
    repeats: tuple[int, int]
    # What was divided out of the after arm, since its cycle counts show that only the clock moved.
    clock: float
    # How it got slower, or else why it may have.
    slower: str | None = None
    in_doubt: str | None = None
    # The changes that lost account for all that it rose by.
    is_explained: bool = False
    idle_grew: bool = False


class _Part(NamedTuple):
    own: Difference
    # The compute or the period, by name and figure.
    of: str
    whole: Difference


def steps_of(
    pairing: Pairing,
    measured: Sequence[Measurement],
    drift: Drift,
    settings: Settings,
    *,
    profiled_alike: bool,
) -> list[Step]:
    times = _Times(pairing, measured)
    views = views_of(pairing, times.compute)
    found = (_Judge(times, view, drift, settings, len(views), profiled_alike).step() for view in views)
    steps = [step for step in found if step]
    steps = [
        replace(step, slower=None, in_doubt=None) if _holds_nobody_up(step, steps) else step for step in steps
    ]
    return sorted(steps, key=lambda step: step.compute.saved)


def _holds_nobody_up(step: Step, steps: Sequence[Step]) -> bool:
    """A rank may grow, as under another share of the experts' load, while another was slower still before."""
    ranks = [each for each in steps if each.view.label and each is not step]
    return bool(step.view.label) and any(
        step.compute.before < step.compute.after <= other.compute.before
        and not (step.period and other.period and step.period.after > other.period.before)
        for other in ranks
    )


class _Times:
    """Each figure for every step of both arms."""

    def __init__(self, pairing: Pairing, measured: Sequence[Measurement]) -> None:
        self.pairing, self.measured = pairing, measured
        changed: dict[AlikeSteps, Mask] = {
            group: np.zeros(group.kinds.shape[1], bool) for group in pairing.strata
        }
        for side in (side for each in measured for side in (each.before, each.after) if side):
            for group in side.sites:
                changed[group][side.places(group)] = True
        # A change that shows in some steps only leaves its kernels changed in the other steps too.
        for pair in pairing.pairs:
            for (group, tokens), (other, theirs) in (pair.sides, pair.sides[::-1]):
                wholly = np.setdiff1d(tokens[changed[group]], tokens[~changed[group]])
                changed[other] |= np.isin(theirs, wholly)
        self.compute = pairing.samples(lambda g: g.exposed_us[:, changed[g] | ~g.communication].sum(axis=1))
        self.untouched = pairing.samples(
            lambda g: g.exposed_us[:, ~changed[g] & ~g.communication].sum(axis=1)
        )
        self.waits = pairing.samples(lambda g: g.exposed_us[:, ~changed[g] & g.communication].sum(axis=1))
        spans, periods = pairing.samples(lambda g: g.span_us), pairing.samples(lambda g: g.period_us)
        # A pause that only one arm shows is no change.
        self.has_periods = not any(np.isnan(each.values).all() for each in periods)
        self.period = (
            (_with_pauses(spans[0], periods[0]), _with_pauses(spans[1], periods[1]))
            if self.has_periods
            else spans
        )
        old, new = (
            each.with_values(np.maximum(each.values - compute.values - waits.values, 0))
            for each, compute, waits in zip(self.period, self.compute, self.waits, strict=True)
        )
        self.idle = old, new
        self.collectives: set[str] = set()
        self._by_operator = {group: self._operators_in(group, ~changed[group]) for group in pairing.strata}
        self.operators = list(dict.fromkeys(op for each in self._by_operator.values() for op in each))

    def _operators_in(self, group: AlikeSteps, untouched: Mask) -> dict[str, Floats]:
        places, names = defaultdict(list), group.known.operator_names
        for place in np.flatnonzero(untouched).tolist():
            places[names[group.known.operator[group.kinds[0, place]]]].append(place)
        self.collectives.update(op for op, own in places.items() if group.communication[own[0]])
        return {op: group.exposed_us[:, own].sum(axis=1) for op, own in places.items()}

    def operator(self, op: str) -> Samples:
        """Its untouched launches."""
        return self.pairing.samples(lambda g: self._by_operator[g].get(op, np.zeros(len(g))))


def _with_pauses(spans: Sample, periods: Sample) -> Sample:
    """A last step has no period and gets the usual pause: of two the shorter, as one may be a warm-up."""
    pauses = periods.values - spans.values
    known = ~np.isnan(pauses)
    for capture in np.unique(spans.captures[~known]).tolist():
        own = spans.captures == capture
        recorded = pauses[own & known] if (own & known).any() else pauses[known]
        pauses[own & ~known] = np.median(recorded) if len(recorded) > 2 else recorded.min()
    return spans.with_values(spans.values + pauses)


class _Judge:
    def __init__(
        self, times: _Times, view: View, drift: Drift, settings: Settings, views: int, profiled_alike: bool
    ) -> None:
        self._times, self._view, self._settings, self._views = times, view, settings, views
        self._profiled_alike, clock = profiled_alike, drift.clock(view.captures)
        self._clock = clock if abs(clock - 1) > settings.min_noise_pct / 100 else 1.0

    def step(self) -> Step | None:
        """None if the view's captures have no kind of step in common."""
        times = self._times
        if difference(*self._view.of(times.compute), self._settings, 0.0) is None:
            return None
        compute, period = self._wholes(by_mean=False)
        is_shown = times.has_periods and self._profiled_alike
        old, new = (len(each.known()) for each in self._view.of(times.compute))
        outcome = period.outcome if is_shown else Outcome.UNKNOWN
        shown = period if times.has_periods else None
        idle_grew = self._compared(times.idle, False, 0.0).outcome is Outcome.LOSS
        step = Step(self._view, compute, shown, outcome, (old, new), self._clock, idle_grew=idle_grew)
        # A median passes over a step that is slow now and then, so the mean is asked too.
        for by_mean in (False, True):
            compute, period = self._wholes(by_mean=by_mean)
            if period.outcome is Outcome.GAIN and self._profiled_alike:
                continue
            where = " on average" * by_mean + self._view.where
            if part := next(filter(_slows_the_step, self._parts(compute, period, by_mean)), None):
                rose = (
                    f"the step's {part.of} rose from {part.whole.before:,.1f} to {part.whole.after:,.1f} us"
                )
                said = f"{rose}{where}; {self._what_grew(part.of, by_mean)}"
                if part.own is not part.whole and part.whole.rise <= self._spread_us(part.of, by_mean):
                    return replace(step, in_doubt=f"{said}; that is within its noise, so profile more steps")
                if not self._view.is_sure:
                    return replace(step, in_doubt=f"{said}; that may be one bad run, so profile it again")
                outcome = Outcome.LOSS if part.of == "period" and is_shown and not by_mean else outcome
                is_explained = part.whole.rise - self._own_losses() <= part.own.noise
                return replace(step, slower=said, period_outcome=outcome, is_explained=is_explained)
            step = replace(step, in_doubt=step.in_doubt or self._doubt(compute, period, where, by_mean))
        return step

    def _compared(
        self, samples: Samples, by_mean: bool, unknown_noise_pct: float, tests: int = 1
    ) -> Difference:
        old, new = (each.known() for each in self._view.of(samples))
        if by_mean:
            old, new = map(_less_one_hiccup, (old, new))
        found = difference(old, new, self._settings, unknown_noise_pct, tests=tests * self._views)
        return found or Difference(0.0, 0.0, 0.0, False)

    def _on_the_device(
        self, samples: Samples, by_mean: bool, unknown_noise_pct: float, tests: int = 1
    ) -> Difference:
        at_one_clock = samples[0], samples[1].with_values(samples[1].values / self._clock)
        return self._compared(at_one_clock, by_mean, unknown_noise_pct, tests)

    def _wholes(self, *, by_mean: bool) -> tuple[Difference, Difference]:
        times, settings = self._times, self._settings
        runs_move = settings.total_noise_pct / 100
        compute = self._on_the_device(times.compute, by_mean, settings.total_noise_pct)
        untouched = self._on_the_device(times.untouched, by_mean, 0.0)
        # The untouched kernels show how far these two runs differ, as long as runs differ that much.
        if (moved := abs((untouched.ratio or 1) - 1)) <= runs_move:
            compute = compute.at_least(
                min(compute.noise + moved * compute.before, runs_move * compute.before)
            )
        if not compute.noise_known:  # a step that is mostly its sites is no better known than they are
            unknown = (each for each in times.measured if not each.time.noise_known)
            compute = compute.at_least(sum(each.time.noise * self._sites_a_step(each) for each in unknown))
        old, new = times.period
        new = new.with_values(new.values - times.compute[1].values * (1 - 1 / self._clock))
        period = self._compared((old, new), by_mean, 0.0)
        idle, waits = (
            self._compared(each, by_mean, settings.shape_noise_pct) for each in (times.idle, times.waits)
        )
        if not period.noise_known:
            period = period.at_least(compute.noise + idle.noise + waits.noise)
        parts_move = thresholds.PART_MOVES * (idle.before + waits.before)
        return compute, period.at_least(max(runs_move * period.before, parts_move))

    def _parts(self, compute: Difference, period: Difference, by_mean: bool) -> Iterator[_Part]:
        times, allowance = self._times, self._settings.shape_noise_pct
        yield _Part(compute, "compute", compute)
        if self._profiled_alike:
            yield _Part(period, "period", period)
            idle = self._compared(times.idle, by_mean, allowance)
            yield _Part(self._as_a_part(idle, period.before - self._waits_us(by_mean)), "period", period)
        if compute.rise > self._settings.min_noise_pct / 100 * compute.before:
            for op in (op for op in times.operators if op not in times.collectives):
                own = self._on_the_device(times.operator(op), by_mean, allowance, len(times.operators))
                yield _Part(self._as_a_part(own, compute.before), "compute", compute)

    def _spread_us(self, whole: str, by_mean: bool) -> float:
        """The noise that the steps themselves show, with no allowance for what moves between runs."""
        return self._compared(
            self._times.compute if whole == "compute" else self._times.period, by_mean, 0.0
        ).noise

    def _waits_us(self, by_mean: bool) -> float:
        return self._compared(self._times.waits, by_mean, 0.0).before

    def _as_a_part(self, own: Difference, whole_us: float) -> Difference:
        return own.at_least(
            max(thresholds.PART_MOVES * own.before, self._settings.min_noise_pct / 100 * whole_us)
        )

    def _doubt(self, compute: Difference, period: Difference, where: str, by_mean: bool) -> str | None:
        """No amount of noise lets a rise that matters pass."""
        runs_move = self._settings.total_noise_pct / 100
        # No measurement is surer than this, so a rise that matters may show as that much less.
        unsure = min(self._settings.min_noise_pct / 100, runs_move / 2)
        wholes = (
            ("compute", compute, runs_move),
            ("period", period, max(runs_move, thresholds.PERIOD_THAT_MATTERS)),
        )
        for name, whole, share in wholes:
            if whole.before > 0 and whole.rise >= (share - unsure) * whole.before:
                why = (
                    f"within a noise of {whole.noise:,.1f}; {self._what_grew(name, by_mean)}; "
                    "profile more steps"
                )
                if name == "period" and not self._profiled_alike:
                    why = "under other profiler settings; profile both arms alike"
                return (
                    f"the step's {name} went from {whole.before:,.1f} to {whole.after:,.1f} us{where}, {why}"
                )
        untouched = self._on_the_device(self._times.untouched, by_mean, self._settings.total_noise_pct)
        least_us = max(untouched.noise, runs_move * compute.before, compute.saved)
        if compute.outcome is not Outcome.GAIN and untouched.rise > least_us:
            return (
                f"the step did not gain, as its untouched kernels went from {untouched.before:,.1f} to "
                f"{untouched.after:,.1f} us{where}; {self._what_grew('compute', by_mean)}"
            )
        return None

    def _sites_a_step(self, measured: Measurement) -> float:
        side = measured.side
        return side.calls * len(side.time) / len(self._times.compute[measured.before is None])

    def _own_losses(self) -> float:
        lost = (each for each in self._times.measured if each.before and each.time.outcome is Outcome.LOSS)
        return sum(each.time.rise * self._sites_a_step(each) for each in lost)

    def _what_grew(self, whole: str, by_mean: bool) -> str:
        times, grown = self._times, {}
        for op in times.operators:
            compared = self._compared if op in times.collectives else self._on_the_device
            if whole == "period" or op not in times.collectives:
                own = compared(times.operator(op), by_mean, 0.0)
                grown[f"{op} ({own.before:,.1f} to {own.after:,.1f} us a step)"] = own.rise
        if whole == "period":
            idle = self._compared(times.idle, by_mean, 0.0)
            grown[
                f"idle time ({idle.before:,.1f} to {idle.after:,.1f} us a step, so look at host dispatch)"
            ] = idle.rise
        for each in (each for each in times.measured if each.after):
            assert each.after
            own = (
                self._compared((each.before.time, each.after.time), by_mean, 0.0)
                if each.before
                else each.time
            )
            ops = "+".join(list(dict.fromkeys(each.after.ops))[:_NAMED])
            grown[f"{ops} itself ({own.before:,.1f} to {own.after:,.1f} us a site)"] = (
                own.rise * self._sites_a_step(each)
            )
        most = max(grown.values(), default=0.0)
        # What is far behind the first is no cause.
        named = sorted(
            (text for text in grown if _NAMED * grown[text] >= most), key=lambda text: -grown[text]
        )
        rise = self._wholes(by_mean=by_mean)[whole == "period"].rise
        explains = most > 0 and _NAMED * sum(max(each, 0.0) for each in grown.values()) >= rise
        return f"what grew: {', '.join(named[:_NAMED])}" if explains else "no one kernel shows why"


def _slows_the_step(part: _Part) -> bool:
    return part.own.outcome is Outcome.LOSS and part.whole.rise > part.own.noise


def _less_one_hiccup(sample: Sample) -> Sample:
    """One slow step may be the machine's. Two are the code's."""
    slowest = np.where(hiccups(sample), sample.values, -np.inf) if len(sample) else sample.values
    kept = np.ones(len(sample), bool)
    if np.isfinite(slowest).any():
        kept[slowest.argmax()] = False
    return replace(sample.where(kept), by_mean=True)
