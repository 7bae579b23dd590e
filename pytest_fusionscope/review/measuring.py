"""From a replacement to the figures of its review. Nothing here decides or advises."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import WorkStatus
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.benefit.estimates import Estimate, fused
from pytest_fusionscope.benefit.site import measure_site
from pytest_fusionscope.capture.boundary import Work, work_of
from pytest_fusionscope.dataflow.linking import Linker
from pytest_fusionscope.review.drift import Drift
from pytest_fusionscope.review.equal_work import WorkCheck, compare_work, names_of, removed_work
from pytest_fusionscope.review.functions import came_apart, indispensable, lost_functions
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.replacements import Replacement
from pytest_fusionscope.review.samples import Change, Partners, Sample, change
from pytest_fusionscope.review.sides import Side
from pytest_fusionscope.review.varying_load import Load, shared_load

_HIDDEN_SHARE = 0.8


class AtShape(NamedTuple):
    shape: str
    steps: int
    before_us: float
    after_us: float


@dataclass(frozen=True)
class Measurement:
    """Per site, with drift divided out. Pairs are before and after. None is unknown."""

    before: Side
    # None for a removal.
    after: Side | None
    work: WorkCheck
    time: Change
    predicted: Estimate | None
    traffic_bytes: tuple[float | None, float | None]
    shapes: tuple[AtShape, ...] = ()
    # How the load varies, where an untouched operator showed it.
    load: Load | None = None
    # The pipe that does the work: mac, or vec for a pure-Vec unit.
    core_pipe: str = "vec"
    busy: Change | None = None
    load_busy: Change | None = None
    core_busy_us: Change | None = None
    epilogue_us: tuple[float, float] | None = None
    cores: tuple[int, int] | None = None
    idle_cores: int | None = None
    # What the before side computes, and nothing after it does.
    lost_functions: tuple[str, ...] = ()

    @property
    def hidden(self) -> bool:
        return self.before.hidden_share >= _HIDDEN_SHARE

    @property
    def came_apart(self) -> tuple[str, ...]:
        """The before side's fused operators, if the after side is their unfused form."""
        return came_apart(self.before.kernels, self.after.kernels) if self.after else ()


def measure(
    replacement: Replacement,
    pairing: Pairing,
    drift: Drift,
    configuration: Configuration,
    cores_seen: Callable[[bool], int | None],
    *,
    partly_fused: bool = False,
) -> Measurement | None:
    """None if the two sides run in no kind of step that both arms have."""
    settings, by_load = configuration.settings, _shapes_vary(replacement)
    before = Side(replacement.before, pairing, by_load)
    if not replacement.after:
        return _removal(before, settings, drift.partners)
    after = Side(replacement.after, pairing, by_load, drift.times, drift.cycles)
    if not before.launches.keys() & after.launches.keys():
        return None
    work, traffic = _work(before, after)
    lost = lost_functions(before.kernels, after.kernels, operands_gone=work.operands_gone)
    if lost and work.status is WorkStatus.EQUAL:
        work = work._replace(
            status=WorkStatus.UNVERIFIED,
            why=f"nothing after computes {' or '.join(lost)}",
        )
    if after.calls != before.calls and work.status is not WorkStatus.UNEQUAL and not partly_fused:
        after = after.spread_over(before.calls)
    load = shared_load(before, after, drift.partners)

    def compared(old: Sample | None, new: Sample | None, unknown_noise_pct: float = 0.0) -> Change | None:
        if old is None or new is None:
            return None
        plain = change(old, new, settings, unknown_noise_pct, partners=drift.partners)
        level = load and change(
            old.divided(load.factors[0]), new.divided(load.factors[1]), settings, 0.0, partners=drift.partners
        )
        # If the witness itself got slower, that only looks like a heavier load. So the doubt counts as noise.
        return level.at_least(abs(level.saved - plain.saved)) if level and plain else plain

    def busy(pipe: str) -> Change | None:
        counts = compared(before.busy_cycles.get(pipe), after.busy_cycles.get(pipe))
        if (
            counts is None and before.blocks == after.blocks
        ):  # on as many cores, times serve as well as cycles
            counts = compared(before.busy_us.get(pipe), after.busy_us.get(pipe))
        return counts and counts.at_least(settings.busy_noise_pct / 100 * counts.before)

    time, duration = (
        compared(before.time, after.time, settings.shape_noise_pct),
        compared(before.duration, after.duration),
    )
    assert time and duration
    pipe = "mac" if any(kernel.is_cube for kernel in before.kernels) else "vec"
    core_us, most = compared(before.busy_us.get(pipe), after.busy_us.get(pipe)), cores_seen(pipe == "mac")
    cores = (
        (min(before.blocks, most), min(after.blocks, most))
        if before.blocks and after.blocks and most
        else None
    )
    return Measurement(
        before,
        after,
        work,
        _with_site_noise(time, before, after, duration, settings, drift.partners),
        _predicted(before, configuration),
        (_known(traffic[0] / before.calls), _known(traffic[1] / (after.shared_by or after.calls))),
        tuple(_at_each_shape(before, after)) if by_load else (),
        load,
        pipe,
        busy(pipe),
        busy("load"),
        core_us,
        (duration.before - core_us.before, duration.after - core_us.after) if core_us else None,
        cores,
        most - cores[1] if cores and most else None,
        lost,
    )


def _shapes_vary(replacement: Replacement) -> bool:
    for sites in (replacement.before, replacement.after):
        shapes = {
            group.known.identity[group.kinds[0, places[0]]].tobytes() for group, places in sites.items()
        }
        if len(shapes) > 1 or any(
            group.varies[np.concatenate(places)].any() for group, places in sites.items()
        ):
            return True
    return False


def _known(figure: float) -> float | None:
    return None if math.isnan(figure) else figure


def _removal(before: Side, settings: Settings, partners: Partners) -> Measurement | None:
    nothing, twice = replace(before.time, values=0 * before.time.values), [(was, was) for was, _ in partners]
    time = change(before.time, nothing, settings, settings.shape_noise_pct, partners=twice)
    if time is None:
        return None
    work = work_of(before.kernels)
    time = time.at_least(settings.total_noise_pct / 100 * before.duration.centre)
    return Measurement(
        before,
        None,
        removed_work(work),
        time,
        None,
        (_known(work.bytes), 0.0),
        lost_functions=indispensable(before.kernels),
    )


def _step_works(side: Side, other: Side) -> dict[int, Work]:
    """By stratum: the work of all its sites in a mean step."""
    trains = next(iter(side.sites)).capture.trains
    computes = names_of(other.kernels)
    works: dict[tuple[int, ...], Work] = {}
    totals = {}
    for stratum, (steps, launches) in side.launches.items():
        totals[stratum] = Work()
        for kinds, count in launches.items():
            if kinds not in works:
                works[kinds] = work_of(side.kernels_of(kinds), computes=computes, trains=trains)
            totals[stratum].add(works[kinds], count / steps)
    return totals


def _work(before: Side, after: Side) -> tuple[WorkCheck, tuple[float, float]]:
    """The worst answer of any kind of step, and the bytes that each side moves in a mean step."""
    old, new = _step_works(before, after), _step_works(after, before)
    strata = sorted(old.keys() & new.keys(), key=lambda stratum: -before.launches[stratum][0])
    checks = []
    for stratum in strata:
        (old_steps, olds), (new_steps, news) = before.launches[stratum], after.launches[stratum]
        calls = olds.total() / old_steps, news.total() / new_steps
        averaged = any(
            count % n for n, own in ((old_steps, olds), (new_steps, news)) for count in own.values()
        )
        checks.append(compare_work(old[stratum], new[stratum], calls, averaged=averaged))
    steps = [before.launches[stratum][0] for stratum in strata]
    was, now = (float(np.average([works[s].bytes for s in strata], weights=steps)) for works in (old, new))
    return max(checks, key=lambda check: check.misfit[0]), (was, now)


def _at_each_shape(before: Side, after: Side) -> Iterator[AtShape]:
    old, new = before.time.centres(), after.time.centres()
    for stratum in sorted(old.keys() & new.keys(), key=old.__getitem__):
        yield AtShape(before.shapes[stratum], before.launches[stratum][0], old[stratum], new[stratum])


def _with_site_noise(
    time: Change, before: Side, after: Side, duration: Change, settings: Settings, partners: Partners
) -> Change:
    """A single step of many layers still shows a spread, though not how whole runs move."""
    if not time.noise_known:
        by_site = change(
            before.site_times, after.site_times, settings, settings.shape_noise_pct, partners=partners
        )
        if by_site and by_site.noise_known:
            noise = max(by_site.noise, settings.total_noise_pct / 100 * time.before)
            time = replace(time, noise=noise, noise_known=True)
    # What sticks out from behind other work moves with that work's timing too.
    return time.at_least(settings.total_noise_pct / 100 * (duration.before - time.before))


def with_noise_of_other_shapes(
    measured: Measurement, others: Sequence[Measurement], settings: Settings
) -> Measurement:
    """One prefill among many decodes has no spread of its own, but the decodes show these kernels' spread."""
    time = measured.time
    shares = [
        other.time.noise / other.time.before * math.sqrt(len(other.before.time) / len(measured.before.time))
        for other in others
        if not time.noise_known
        and other.time.noise_known
        and other.time.before
        and other.before.ops == measured.before.ops
    ]
    noise = max([settings.total_noise_pct / 100, *shares]) * time.before
    return (
        replace(measured, time=replace(time, noise=noise, noise_known=True))
        if shares and noise < time.noise
        else measured
    )


def _predicted(before: Side, configuration: Configuration) -> Estimate | None:
    """The models price one kernel in place of a chain, which cannot hold two Cubes or a collective."""
    kernels, model = before.kernels, configuration.model
    joinable = all(kernel.family not in (OpFamily.COMMUNICATION, OpFamily.ATTENTION) for kernel in kernels)
    if len(kernels) < 2 or not joinable or sum(kernel.is_cube for kernel in kernels) > 1:
        return None
    clues = configuration.recordings.for_capture(before.capture).clues
    graph, members = Linker(clues).chain(kernels), tuple(range(len(kernels)))
    site = measure_site(graph, members, configuration.settings, configuration.peaks, declared=True)
    return fused(site, model)
