"""The step as a whole, which has the last word: its compute, its period, and what grew in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import Outcome
from pytest_fusionscope.capture.table import Floats, Mask
from pytest_fusionscope.review.arms import AlikeSteps
from pytest_fusionscope.review.drift import Drift
from pytest_fusionscope.review.measuring import Measurement
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.partners import Rank
from pytest_fusionscope.review.ranks import REVIEW_IT_ALONE, noise_among_ranks, ranks_of
from pytest_fusionscope.review.samples import LEFT_OUT, Change, Sample, by_step, change
from pytest_fusionscope.review.workloads import unpaired_and_slower

# How far idle time and waits for peers move between runs of unchanged code. Public reruns show 4%.
_WAITING_NOISE = 0.1
_GROWERS_NAMED = 3
_CLEARLY_SLOWER = 0.05
# One slow step is a hiccup.
_SLOW_STEPS = 2


@dataclass(frozen=True)
class WholeStep:
    # Elapsed compute, with the collectives that a fusion absorbed.
    compute: Change
    # From one step's first kernel to the next one's. None if an arm has no consecutive steps.
    period: Change | None
    repeats: tuple[int, int]
    # How the step got slower beyond its noise and its sites' own losses, if it did.
    slower: str | None
    # Why it may have, though that is not clear of the noise.
    in_doubt: str | None
    # The doubt, if it is that one rank slowed as a whole. A mean with drift divided out does not show that.
    slowed_alone: str | None


def whole_step(
    pairing: Pairing, measured: Sequence[Measurement], drift: Drift, settings: Settings
) -> WholeStep:
    step = _Step(pairing, measured, drift, settings)
    assert step.overall
    compute, period = step.overall.busy, step.overall.whole
    measured_period = period if all(np.isfinite(g.period_us).any() for g in step.largest) else None
    slowed_alone = step.slowed_alone()
    return WholeStep(
        compute,
        measured_period,
        (len(step.compute[0].known()), len(step.compute[1].known())),
        step.slower() or step.slow_now_and_then(),
        step.in_doubt() or slowed_alone,
        slowed_alone,
    )


class _View(NamedTuple):
    """The step on one rank, or on all."""

    busy: Change
    whole: Change | None
    # The compute after the change, with its drift left in.
    recorded_us: float

    @property
    def period_fell(self) -> bool:
        return self.whole is not None and self.whole.outcome is Outcome.GAIN

    @property
    def longer_waits_us(self) -> float:
        whole = self.whole
        return (whole.after - self.recorded_us) - (whole.before - self.busy.before) if whole else 0.0


class _Step:
    def __init__(
        self, pairing: Pairing, measured: Sequence[Measurement], drift: Drift, settings: Settings
    ) -> None:
        self._pairing, self._measured, self._drift, self._settings = pairing, measured, drift, settings
        self.largest = [max(pairing.groups(side), key=len) for side in (0, 1)]
        self._members: dict[AlikeSteps, Mask] = {
            group: np.zeros(group.kinds.shape[1], bool) for group in pairing.strata
        }
        for side in (side for each in measured for side in (each.before, each.after) if side):
            for group in side.sites:
                self._members[group][side.places(group)] = True
        old, new = self._samples(lambda g: g.exposed_us[:, self._members[g] | ~g.communication].sum(axis=1))
        self._recorded, self.compute = (old, new), (old, new.divided_by_capture(drift.times))
        self.period = self._periods()
        self._ranks = ranks_of(pairing, self.compute)

    def _samples(self, value: Callable[[AlikeSteps], Floats]) -> tuple[Sample, Sample]:
        strata, mixed = self._pairing.strata, self._pairing.mixed
        old, new = (
            Sample.joined(
                [
                    Sample(value(g), g.capture_numbers, strata[g], g in mixed)
                    for g in self._pairing.groups(side)
                ]
            )
            for side in (0, 1)
        )
        return old, new

    def _periods(self) -> tuple[Sample, Sample]:
        """A last step has no period. If it is alone of its kind, it gets its span and the usual pause."""
        periods, spans = self._samples(lambda group: group.period_us), self._samples(_span_us)
        if any(np.isnan(period.values).all() for period in periods):
            return spans  # the pause that only one arm shows is no change
        filled = []
        for period, span in zip(periods, spans, strict=True):
            known = ~np.isnan(period.values)
            pause = np.median((period.values - span.values)[known])
            alone = ~np.isin(period.strata, period.strata[known])
            filled.append(replace(period, values=np.where(alone, span.values + pause, period.values)))
        return filled[0], filled[1]

    def _compared(
        self, samples: tuple[Sample, Sample], rank: Rank | None, *, by_mean: bool = False
    ) -> Change | None:
        old, new = (replace(s, by_mean=s.by_mean or by_mean) for s in (rank.of(samples) if rank else samples))
        return change(
            old,
            new,
            self._settings,
            self._settings.total_noise_pct,
            weighted_as=(rank.of(self.compute) if rank else self.compute)[0],
            partners=() if rank else self._drift.partners,
        )

    def _view(self, rank: Rank | None = None, *, by_mean: bool = False) -> _View | None:
        """The period's noise is only that of its steps, until `_with_waits`."""
        busy, whole, recorded = (
            self._compared(each, rank, by_mean=by_mean)
            for each in (self.compute, self.period, self._recorded)
        )
        if busy is None or recorded is None:
            return None
        if whole and not busy.noise_known:  # a step that is mostly its sites is no better known than they are
            busy = busy.at_least(self._a_step(lambda time: 0.0 if time.noise_known else time.noise))
        return _View(busy, whole, recorded.after)

    def _with_waits(self, view: _View) -> _View:
        busy, whole, recorded_us = view
        if whole is None:
            return view
        waiting = _WAITING_NOISE if whole.noise_known else self._settings.shape_noise_pct / 100
        drifted = max(abs(recorded_us - busy.after), self._drift_of_peers_us)
        noise = busy.noise + drifted + waiting * max(0.0, whole.before - busy.before)
        return view._replace(whole=whole.at_least(noise))

    @cached_property
    def _drift_of_peers_us(self) -> float:
        """Ranks that communicate all wait for the one whose clock slowed most."""
        if not any(group.communication.any() for group in self.largest):
            return 0.0
        delays = (v.recorded_us - max(v.busy.before, v.busy.after) for r, v in self._own_views if r.is_known)
        return max([0.0, *delays])

    @cached_property
    def overall(self) -> _View | None:
        view = self._view()
        return view and self._with_waits(view)

    @cached_property
    def _own_views(self) -> list[tuple[Rank, _View]]:
        return [(rank, view) for rank in self._ranks if (view := self._view(rank))]

    @cached_property
    def _by_rank(self) -> list[tuple[Rank, _View]]:
        """Each with the noise that testing so many ranks calls for, and the worst first."""
        views, found = self._own_views, []
        computes, periods = (
            noise_among_ranks(changes, self._drift, self._settings)
            for changes in ([(r, v.busy) for r, v in views], [(r, v.whole or v.busy) for r, v in views])
        )
        for (rank, (busy, whole, recorded_us)), compute, period in zip(views, computes, periods, strict=True):
            view = _View(busy.at_least(compute), whole and whole.at_least(period), recorded_us)
            found.append((rank, self._with_waits(view)))
        return sorted(found, key=lambda each: each[1].busy.saved)

    def _a_step(self, figure: Callable[[Change], float]) -> float:
        """A figure of each site, summed over a mean step."""
        steps = sum(map(len, self._pairing.groups(0)))
        return sum(figure(m.time) * m.before.calls * len(m.before.time) / steps for m in self._measured)

    def slower(self) -> str | None:
        # Medians pass over a step that is slow now and then, so means are asked too.
        means = self._view(by_mean=True)
        views: list[tuple[str, _View | None, Rank | None]]
        views = [("", self.overall, None), (" on average", means and self._with_waits(means), None)]
        views += [(f" on {rank.label}", view, rank) for rank, view in self._by_rank if rank.is_known]
        for where, view, rank in views:
            if view is None or view.period_fell:
                continue
            for what, figure in (("compute", view.busy), ("period", view.whole)):
                if figure and -figure.saved - self._own_losses > figure.noise:
                    aside = self._drift.aside(rank) if rank and figure is view.busy else ""
                    return (
                        f"the step's {what} rose from {figure.before:,.1f} to {figure.after:,.1f} us"
                        f"{where}{aside}; {self._what_grew(view.longer_waits_us, rank)}"
                    )
        return None

    def slow_now_and_then(self) -> str | None:
        """Slow steps at intervals widen a mean's noise as much as they raise it, so they are counted."""
        settings = self._settings
        for what, samples in (("compute", self.compute), ("period", self.period)):
            old, new = (replace(sample.known(), by_mean=True) for sample in samples)
            worst = np.full(max(old.strata.max(), new.strata.max()) + 1, np.nan)
            np.fmax.at(worst, old.strata, old.values)
            recorded = new
            if what == "period":  # a faster clock does not shorten the waits, so only a slower one counts
                slowed = {number: max(1.0, factor) for number, factor in self._drift.times.items()}
                new = new.divided_by_capture(slowed)
            slow = int((new.values > (1 + _CLEARLY_SLOWER) * worst[new.strata]).sum())
            shown = change(old, recorded, settings, 0.0, weighted_as=self.compute[0])
            mean = change(old, new, settings, settings.total_noise_pct, weighted_as=self.compute[0])
            least = mean and self._own_losses + settings.total_noise_pct / 100 * mean.before
            if (
                mean
                and shown
                and least
                and slow >= _SLOW_STEPS
                and min(slow, len(new) - slow) > 0
                and mean.after - mean.before > least
            ):
                return (
                    f"{slow} of {len(new)} steps are slower than any before, "
                    f"and the step's mean {what} rose from "
                    f"{shown.before:,.1f} to {shown.after:,.1f} us; {self._what_grew(None)}"
                )
        return None

    def in_doubt(self) -> str | None:
        assert self.overall
        busy = self.overall.busy
        if not self.overall.period_fell and -busy.saved - self._own_losses > _CLEARLY_SLOWER * busy.before:
            return (
                f"the step's compute went from {busy.before:,.1f} to {busy.after:,.1f} us, within a noise of "
                f"{busy.noise:,.1f}; {self._what_grew(None)}; profile more steps"
            )
        return unpaired_and_slower(self._pairing, self._settings) or self._slow_capture()

    def slowed_alone(self) -> str | None:
        """Dividing out one rank's drift must not hide that the job now waits for that rank."""
        for rank in self._drift.apart:
            recorded = self._compared(self._recorded, rank)
            slowed = (self._drift.of(rank) or 1) > max(1, self._drift.time or 1)
            if slowed and recorded and recorded.saved < 0:
                return (
                    f"the step's compute rose from {recorded.before:,.1f} to {recorded.after:,.1f} us on "
                    f"{rank.label}, where {self._drift.contrast(rank)}; these captures cannot say whether "
                    "its device or the change is to blame, so profile both arms again, in turn"
                )
        return None

    def _slow_capture(self) -> str | None:
        """Without rank numbers, a slow capture may be a slow rank or only a bad run."""
        for rank, view in self._by_rank:
            busy = view.busy
            if rank.is_known or view.period_fell:
                continue
            if -busy.saved - self._own_losses > max(busy.noise, _CLEARLY_SLOWER * busy.before):
                return (
                    f"the step's compute rose from {busy.before:,.1f} to {busy.after:,.1f} us "
                    f"on {rank.label}{self._drift.aside(rank)}; {self._what_grew(None, rank)}; "
                    f"{REVIEW_IT_ALONE}"
                )
        return None

    @property
    def _own_losses(self) -> float:
        return self._a_step(lambda time: -time.saved if time.outcome is Outcome.LOSS else 0.0)

    def _what_grew(self, waits_us: float | None, rank: Rank | None = None) -> str:
        old, new = self._time_by_operator(0, rank), self._time_by_operator(1, rank)
        growth = {op: new[op] - old[op] for op in new}
        collectives = {
            g.kernel(int(p)).op
            for g in self.largest
            for p in np.flatnonzero(g.communication & ~self._members[g])
        }
        idle_us = 0.0 if waits_us is None else waits_us - sum(new[op] - old[op] for op in collectives)
        named = {f"{op} ({old[op]:,.1f} to {new[op]:,.1f} us a step)": us for op, us in growth.items()}
        named[f"idle time (by {idle_us:,.1f} us a step, so look at host dispatch)"] = idle_us
        for each in self._measured:
            if each.after and each.time.outcome is not Outcome.LOSS:
                times = each.before.time, each.after.time
                times = rank.of(times) if rank else times
                if not all(map(len, times)):
                    continue
                was, now = (float(time.values.mean()) for time in times)
                named[
                    f"{'+'.join(each.after.ops)} itself ({was:,.1f} to {now:,.1f} us a site, on average)"
                ] = (now - was) * each.before.calls
        most = max(named.values())
        grown = sorted((text for text in named if named[text] >= most / 4), key=lambda text: -named[text])
        return f"what grew: {', '.join(grown[:_GROWERS_NAMED])}" if most > 0 else "no one kernel shows why"

    def _time_by_operator(self, side: int, rank: Rank | None) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        groups, strata = self._pairing.groups(side), self._pairing.strata
        kept = {
            g: (strata[g] != LEFT_OUT) & (np.isin(g.capture_numbers, rank.captures[side]) if rank else True)
            for g in groups
        }
        steps = sum(int(own.sum()) for own in kept.values())
        for group in groups:
            drift = by_step(self._drift.times if side else {}, group.capture_numbers[kept[group]])
            exposed = group.exposed_us[kept[group]]
            # A wait for peers does not run on this device's clock.
            times = np.where(group.communication, exposed.sum(axis=0), (1 / drift) @ exposed) / steps
            for place in np.flatnonzero(~self._members[group]).tolist():
                totals[group.kernel(place).op] += times[place]
        return totals


def _span_us(group: AlikeSteps) -> Floats:
    first = group.matrix(lambda capture, rows: capture.table.start_ns[rows.min(axis=1)])
    return np.asarray((group.matrix(lambda capture, rows: capture.end_ns[rows].max(axis=1)) - first) / 1000)
