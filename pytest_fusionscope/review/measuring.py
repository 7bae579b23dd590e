"""From a change to the figures of its review. Nothing here decides or advises."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.benefit.estimates import Estimate, fused
from pytest_fusionscope.benefit.site import measure_site
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.dataflow.linking import Linker
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.changes import Change
from pytest_fusionscope.review.drift import Drift
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.results import AtShape
from pytest_fusionscope.review.samples import Difference, Sample, difference
from pytest_fusionscope.review.sides import Side
from pytest_fusionscope.review.witness import Witness, witness_of


@dataclass(frozen=True)
class Counts:
    """What the pipe counters show. Pairs are before and after, and None is unknown."""

    # The pipe that does the work: mac, or vec where there is no matrix product.
    pipe: str = "vec"
    busy: Difference | None = None
    load_busy: Difference | None = None
    busy_us: Difference | None = None
    epilogue_us: tuple[float, float] | None = None
    cores: tuple[int, int] | None = None
    idle_cores: int | None = None


@dataclass(frozen=True, eq=False)
class Measurement:
    """Per site, with drift divided out."""

    change: Change
    # None for new work, and for a removal.
    before: Side | None
    after: Side | None
    time: Difference
    counts: Counts = field(default_factory=Counts)
    shapes: tuple[AtShape, ...] = ()
    witness: Witness | None = None

    @property
    def kernels(self) -> tuple[list[Kernel], list[Kernel]]:
        return self.before.kernels if self.before else [], self.after.kernels if self.after else []

    @property
    def side(self) -> Side:
        """The one whose sites the figures are of."""
        side = self.before or self.after
        assert side
        return side

    @property
    def hidden(self) -> bool:
        return self.before is not None and 1 - self.before.hidden_share <= thresholds.HIDDEN_EXPOSURE


def sides_of(change: Change, pairing: Pairing, drift: Drift) -> tuple[Side | None, Side | None]:
    by_load = _shapes_vary(change)
    old, new = (
        Side(sites, pairing, by_load, drift.times[arm], drift.cycles[arm]) if sites else None
        for arm, sites in enumerate((change.before, change.after))
    )
    return old, new


def _shapes_vary(change: Change) -> bool:
    for sites in (change.before, change.after):
        shapes = {group.known.identity[group.kinds[0, own[0]]].tobytes() for group, own in sites.items()}
        if len(shapes) > 1 or any(group.varies[np.concatenate(own)].any() for group, own in sites.items()):
            return True
    return False


def measure_alone(change: Change, side: Side, settings: Settings) -> Measurement | None:
    """A removal or new work. None if it runs in no step that the other arm has a like of."""
    nothing = side.time.with_values(0 * side.time.values)
    time = difference(side.time, nothing, settings, settings.shape_noise_pct)
    if time is None:
        return None
    if change.before:
        return Measurement(
            change, side, None, time.at_least(settings.total_noise_pct / 100 * side.duration.centre)
        )
    # Whatever it takes is more than nothing.
    return Measurement(change, None, side, Difference(0.0, side.duration.centre, 0.0, time.noise_known))


def measure(
    change: Change,
    before: Side,
    after: Side,
    drift: Drift,
    settings: Settings,
    cores_seen: Callable[[bool], int | None],
    tests: int = 1,
) -> Measurement | None:
    """None if the two sides run in no kind of step that both arms have."""
    witness = witness_of(before, after, settings)

    def compared(old: Sample | None, new: Sample | None, unknown_noise_pct: float = 0.0) -> Difference | None:
        plain = old and new and difference(old, new, settings, unknown_noise_pct, tests=tests)
        if not (old and new and plain and witness):
            return plain or None
        old, new = (
            each.with_values(each.values / load) for each, load in zip((old, new), witness.loads, strict=True)
        )
        level = difference(old, new, settings, 0.0, tests=tests) or plain
        # If the witness itself got slower, that only looks like a heavier load. So the doubt counts as noise.
        return level.at_least(abs(level.saved - plain.saved))

    time, duration = (
        compared(before.time, after.time, settings.shape_noise_pct),
        compared(before.duration, after.duration),
    )
    if time is None or duration is None:
        return None
    if not time.noise_known:
        time = _with_the_sites_spread(time, before, after, settings)
    # What sticks out from behind other work moves with that work's timing too.
    time = time.at_least(settings.total_noise_pct / 100 * (duration.before - time.before))
    if drift.factor is None and (drift.middle - 1) * time.rise > 0:
        time = time.at_least(abs(drift.middle - 1) * time.before)  # the untouched kernels moved that way too
    counts = _counts(before, after, duration, compared, cores_seen, settings)
    shapes = tuple(_at_each_shape(before, after)) if before.by_load else ()
    return Measurement(change, before, after, time, counts, shapes, witness)


def _with_the_sites_spread(time: Difference, before: Side, after: Side, settings: Settings) -> Difference:
    """A single step of many layers still shows a spread, though not how whole runs move."""
    by_site = difference(before.site_times, after.site_times, settings, 0.0)
    if by_site is None or not by_site.noise_known:
        return time
    return replace(time, noise=by_site.noise, noise_known=True).at_least(
        settings.total_noise_pct / 100 * time.before
    )


def with_borrowed_noise(
    measured: Measurement, others: Sequence[Measurement], settings: Settings
) -> Measurement:
    """One prefill among many decodes has no spread of its own, but the decodes show these kernels' spread."""
    time, side = measured.time, measured.side
    shares = [
        other.time.noise / other.time.before * math.sqrt(len(other.side.time) / len(side.time))
        for other in others
        if other.time.noise_known and other.time.before and other.side.ops == side.ops
    ]
    if time.noise_known or not shares:
        return measured
    noise = max(settings.total_noise_pct / 100, *shares) * time.before
    return (
        replace(measured, time=replace(time, noise=noise, noise_known=True))
        if noise < time.noise
        else measured
    )


def _counts(
    before: Side,
    after: Side,
    duration: Difference,
    compared: Callable[[Sample | None, Sample | None], Difference | None],
    cores_seen: Callable[[bool], int | None],
    settings: Settings,
) -> Counts:
    def busy(pipe: str) -> Difference | None:
        counts = compared(before.busy_cycles.get(pipe), after.busy_cycles.get(pipe))
        if counts is None and before.blocks == after.blocks:  # on as many cores, times serve as well
            counts = compared(before.busy_us.get(pipe), after.busy_us.get(pipe))
        return counts and counts.at_least(settings.busy_noise_pct / 100 * counts.before)

    pipe = "mac" if any(kernel.is_cube for kernel in before.kernels) else "vec"
    busy_us, most = compared(before.busy_us.get(pipe), after.busy_us.get(pipe)), cores_seen(pipe == "mac")
    epilogue_us = (duration.before - busy_us.before, duration.after - busy_us.after) if busy_us else None
    counts = Counts(pipe, busy(pipe), busy("load"), busy_us, epilogue_us)
    if not (before.blocks and after.blocks and most):
        return counts
    cores = min(before.blocks, most), min(after.blocks, most)
    return replace(counts, cores=cores, idle_cores=most - cores[1])


def _at_each_shape(before: Side, after: Side) -> Iterator[AtShape]:
    old, new = before.time.centres(), after.time.centres()
    for stratum in sorted(old.keys() & new.keys(), key=old.__getitem__):
        steps = before.launches[stratum][0]
        yield AtShape(
            shape=before.shapes[stratum], steps=steps, before_us=old[stratum], after_us=new[stratum]
        )


def predicted(before: Side, configuration: Configuration) -> Estimate | None:
    """The models price one kernel in place of a chain, which cannot hold two Cubes or a collective."""
    kernels, configuration = before.kernels, configuration.for_capture(before.capture)
    joinable = all(kernel.family not in (OpFamily.COMMUNICATION, OpFamily.ATTENTION) for kernel in kernels)
    if len(kernels) < 2 or not joinable or sum(kernel.is_cube for kernel in kernels) > 1:
        return None
    clues = configuration.recordings.for_capture(before.capture).clues
    graph, members = Linker(clues).chain(kernels), tuple(range(len(kernels)))
    site = measure_site(graph, members, configuration.settings, configuration.peaks, declared=True)
    return fused(site, configuration.model)
