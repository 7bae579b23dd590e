"""Measure one side of a change."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pytest_fusionscope.base.tensors import describe
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.counters import Counters
from pytest_fusionscope.capture.kernels import Kernel, median_kernels
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Floats, Integers, Mask
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.arms import AlikeSteps
from pytest_fusionscope.review.changes import Sites
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.results import PIPES
from pytest_fusionscope.review.samples import LEFT_OUT, Sample
from pytest_fusionscope.review.tokens import masked


def shape_of(kernels: Sequence[Kernel]) -> str:
    return " to ".join(dict.fromkeys((describe(kernels[0].inputs), describe(kernels[-1].outputs))))


@dataclass(frozen=True)
class Side:
    """Samples hold a value for each step, shared among `shared_by` sites or else the step's own."""

    sites: Sites
    pairing: Pairing
    # False where one shape runs in every step, so that all steps compare alike.
    by_load: bool
    # By the number of the capture: how slow its untouched kernels are, in time and in cycles.
    time_levels: Mapping[int, float]
    cycle_levels: Mapping[int, float]
    # Set for an arm that does the same work in another number of calls.
    shared_by: float | None = None

    def spread_over(self, sites: float) -> Side:
        return replace(self, shared_by=sites)

    @cached_property
    def _example(self) -> tuple[Capture, Integers]:
        """The rows of the sites that are like the first, a row for each."""
        group, sites = next(iter(self.sites.items()))
        names = group.known.operator[group.kinds[0]]
        alike = np.array([site for site in sites if names[site].tolist() == names[sites[0]].tolist()])
        return group.capture, group.rows[group.capture][1][:, alike].reshape(-1, alike.shape[1])

    @property
    def capture(self) -> Capture:
        return self._example[0]

    @cached_property
    def kernels(self) -> list[Kernel]:
        return median_kernels(*self._example)

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(kernel.op for kernel in self.kernels)

    @property
    def first_rows(self) -> tuple[int, ...]:
        capture, rows = self._example
        return tuple(capture.table.row[capture.recorded_sites(rows)[0]].tolist())

    @cached_property
    def calls(self) -> float:
        """Sites in a step."""
        return sum(len(group) * len(sites) for group, sites in self.sites.items()) / sum(map(len, self.sites))

    @cached_property
    def launches(self) -> dict[int, tuple[int, Counter[tuple[int, ...]]]]:
        """By stratum: its steps, and how often each sequence of kinds runs in them."""
        steps: Counter[int] = Counter()
        counts: dict[int, Counter[tuple[int, ...]]] = defaultdict(Counter)
        for group, sites in self.sites.items():
            strata = self.strata(group).tolist()
            steps.update(strata)
            for site in sites:
                if group.varies[site].any() or self.by_load:
                    for stratum, kinds in zip(strata, group.kinds[:, site].tolist(), strict=True):
                        counts[stratum][tuple(kinds)] += 1
                else:
                    counts[strata[0]][tuple(group.kinds[0, site].tolist())] += len(group)
        return {stratum: (steps[stratum], counts[stratum]) for stratum in steps if stratum != LEFT_OUT}

    def kernels_of(self, kinds: Sequence[int]) -> list[Kernel]:
        return list(map(next(iter(self.sites)).known.kernel, kinds))

    @cached_property
    def shapes(self) -> dict[int, str]:
        """By stratum. A dimension that differs between its sites reads `*`."""
        ends = {
            stratum: dict.fromkeys((kinds[0], kinds[-1]) for kinds in own)
            for stratum, (_, own) in self.launches.items()
        }
        return {
            stratum: masked(shape_of(self.kernels_of(each)) for each in own) for stratum, own in ends.items()
        }

    @property
    def shape(self) -> str:
        return masked(self.shapes.values()) if self.shapes else shape_of(self.kernels)

    def strata(self, group: AlikeSteps) -> Integers:
        return self.pairing.strata[group] if self.by_load else np.zeros(len(group), np.int64)

    def _per_site(self, total: Callable[[AlikeSteps], Floats]) -> Sample:
        return Sample.joined(
            [
                Sample(
                    total(group) / (self.shared_by or len(sites)),
                    group.capture_numbers,
                    np.where(self._mostly_filled_in(group), LEFT_OUT, self.strata(group)),
                    self.by_load and group in self.pairing.mixed,
                )
                for group, sites in self.sites.items()
            ]
        )

    def _mostly_filled_in(self, group: AlikeSteps) -> Mask:
        """By step. A copy of another step's time is no repeat, and would shrink the noise."""

        def borrowed(capture: Capture, rows: Integers) -> Mask:
            return capture.stand_ins.borrowed[rows] if capture.stand_ins else np.zeros(rows.shape, bool)

        if not any(capture.stand_ins for capture in group.rows):
            return np.zeros(len(group), bool)
        mostly = group.matrix(borrowed, self.places(group)).mean(axis=1) >= 0.5
        return np.asarray(mostly & ~mostly.all())

    def places(self, group: AlikeSteps) -> Integers:
        return np.concatenate(self.sites[group])

    @cached_property
    def time(self) -> Sample:
        """What the step waits for. Members that overlap one another, or other work, are not summed."""
        recorded = self._per_site(lambda g: g.exposed_us[:, self.places(g)].sum(axis=1))
        return recorded.levelled(self.time_levels)

    @cached_property
    def duration(self) -> Sample:
        def total(group: AlikeSteps) -> Floats:
            return np.asarray(
                group.matrix(lambda c, rows: c.duration_us[rows], self.places(group)).sum(axis=1)
            )

        return self._per_site(total).levelled(self.time_levels)

    @cached_property
    def site_times(self) -> Sample:
        """Every site of every step on its own, for the noise of an arm with too few steps."""
        parts = [
            Sample(group.exposed_us[:, site].sum(axis=1), group.capture_numbers, self.strata(group))
            for group, sites in self.sites.items()
            for site in sites
        ]
        times = Sample.joined(parts).levelled(self.time_levels)
        return times.with_values(times.values * self.calls / (self.shared_by or self.calls))

    @property
    def hidden_share(self) -> float:
        """The share of its time that ran behind other work."""
        total = float(self.duration.values.sum())
        return max(0.0, 1 - float(self.time.values.sum()) / total) if total else 0.0

    @cached_property
    def _counters(self) -> dict[AlikeSteps, list[Counters]]:
        found = {}
        for group in self.sites:
            on_cores = self.places(group)[~group.communication[self.places(group)]]
            found[group] = [capture.counters(rows[:, on_cores]) for capture, (_, rows) in group.rows.items()]
        return found

    def _busy(
        self, figure: Callable[[Counters, str], Floats], levels: Mapping[int, float]
    ) -> Iterator[tuple[str, Sample]]:
        for pipe in (
            PIPES if any(kernel.family is not OpFamily.COMMUNICATION for kernel in self.kernels) else ()
        ):
            totals = {
                g: np.concatenate([figure(c, pipe).sum(axis=1) for c in own])
                for g, own in self._counters.items()
            }
            sample = self._per_site(totals.__getitem__).levelled(levels)
            if np.isin(sample.captures, sample.known().captures).all():
                yield pipe, sample

    @cached_property
    def busy_cycles(self) -> dict[str, Sample]:
        """By pipe. A pipe that some capture never counted is absent."""
        return dict(self._busy(Counters.busy_cycles, self.cycle_levels))

    @cached_property
    def busy_us(self) -> dict[str, Sample]:
        return dict(self._busy(Counters.time_us, self.time_levels))

    @property
    def blocks(self) -> int | None:
        capture, rows = self._example
        leading = [k.is_cube or k.family is OpFamily.FUSED_COMMUNICATION for k in self.kernels]
        leading = (
            leading if any(leading) else [kernel.family is not OpFamily.LAYOUT for kernel in self.kernels]
        )
        return int(np.nan_to_num(capture.table.number("block_dim")[rows[0][leading]]).max(initial=0)) or None


def cores_seen(captures: Sequence[Capture], *, cube: bool) -> int | None:
    """The most cores of one kind that any kernel shows to exist.

    Cycles over core time over blocks is the clock while every block has a core, and falls once blocks queue.
    """
    found = []
    for capture in captures:
        rows = np.arange(0, capture.rows, capture.rows // 20_000 + 1)
        counters, blocks = capture.counters(rows), capture.table.number("block_dim")[rows]
        usable = (counters.on_cube == cube) & (blocks > 0) & (counters.cycles > 0) & (counters.core_us > 0)
        found.append((blocks[usable], counters.cycles[usable] / counters.core_us[usable] / blocks[usable]))
    blocks, clock = map(np.concatenate, zip(*found, strict=True))
    return (
        int(blocks[clock >= (1 - thresholds.PART_MOVES) * np.percentile(clock, 90)].max())
        if len(blocks)
        else None
    )
