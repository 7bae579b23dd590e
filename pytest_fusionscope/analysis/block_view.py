"""One block, ready to be priced: its graph, its totals and the way back to the capture's rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress

import numpy as np

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.base.peaks import Peaks
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.vocabulary import Rule
from pytest_fusionscope.benefit.estimates import Estimate, fused
from pytest_fusionscope.benefit.models import DURATIONS, BenefitModel
from pytest_fusionscope.benefit.pricing import Price, price
from pytest_fusionscope.benefit.site import Site, measure_site
from pytest_fusionscope.capture.blocks import Block
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.table import Integers, Mask, robust_deviation
from pytest_fusionscope.dataflow.declared_links import bridging_links
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.scope.matching import Candidate, Patterns

_SAMPLE_SITES = 16


@dataclass(frozen=True, eq=False)
class BlockView:
    capture: Capture
    block: Block
    patterns: Patterns
    configuration: Configuration
    # The time of all steps, less the waits for peers. Every share of the step is of this.
    own_us: float
    # For each capture position, whether it mostly waits for peers.
    peer_waits: Mask
    _prices: dict[Members, Price] = field(default_factory=dict)

    @cached_property
    def graph(self) -> Graph:
        return self.patterns.graph

    @property
    def settings(self) -> Settings:
        return self.configuration.settings

    @property
    def model(self) -> BenefitModel:
        return self.configuration.model

    @property
    def peaks(self) -> Peaks | None:
        return self.configuration.peaks

    @cached_property
    def priced(self) -> bool:
        return self.capture.qualified and not self.settings.structure_only

    @cached_property
    def _working(self) -> Mask:
        """For each block position, whether it usually works. No fusion shortens a wait for peers."""
        return np.asarray(self.peer_waits[self.block.rows].mean(axis=0) < 0.5)

    @cached_property
    def compute_us(self) -> float:
        """One repeat: the sum of its working kernels' medians."""
        working = np.roll(self._working, -self.graph.opening).tolist()
        return sum((kernel.duration_us for kernel in compress(self.graph.kernels, working)), 0.0)

    @cached_property
    def noise_us(self) -> float | None:
        """The least saving per repeat that a measurement of the block could show."""
        if len(self.block.rows) < MIN_REPEATS:
            known_pct = self.peaks.noise_floor_pct if self.peaks else None
            return None if known_pct is None else known_pct / 100 * self.compute_us
        times = self.capture.duration_us[self.block.rows].sum(axis=1, where=self._working)
        # A growing length is a trend, not noise; neighbouring repeats still differ by noise alone.
        deviation = (
            robust_deviation(np.diff(times)) / 2**0.5 if self.block.shapes_vary else robust_deviation(times)
        )
        return self.settings.noise_sigmas * deviation

    @cached_property
    def unrolled(self) -> Graph:
        """The graph, followed by a second repeat where one follows. Sites index into this."""
        return self.graph.twice() if self.graph.cyclic else self.graph

    @cached_property
    def held(self) -> frozenset[int]:
        """The kernels of ready-made operators that fit."""
        return frozenset(m for each in self.patterns.found if each.holds and each.fits for m in each.members)

    @cached_property
    def has_origins(self) -> bool:
        return any(self.graph.origins)

    def price(self, candidate: Candidate) -> Price:
        if candidate.rule is Rule.DECLARED:
            site = measure_site(self.unrolled, candidate.members, self.settings, self.peaks, declared=True)
            return price(site, self.configuration.models)
        return self._price(candidate.members)

    def _price(self, members: Members) -> Price:
        known = self._prices.get(members)
        if known is None:
            site = measure_site(self.graph, members, self.settings, self.peaks)
            known = self._prices[members] = price(site, self.configuration.models if self.priced else ())
        return known

    def forget(self, sites: Iterable[Members]) -> None:
        """Drop their prices. Those of a million kernels that do not repeat would take a gigabyte."""
        for site in sites:
            self._prices.pop(site, None)

    def estimate(
        self, members: Members, estimator: Callable[[Site, BenefitModel], Estimate] = fused
    ) -> Estimate:
        """For the plan: at the tables' price, unless the members need links that the graph lacks."""
        if bridging_links(self.graph, members):
            site = measure_site(self.graph, members, self.settings, self.peaks, declared=True)
        else:
            site = self._price(members).site
        return estimator(site, self.model if self.priced else DURATIONS)

    def ceiling_us(self, candidate: Candidate) -> float | None:
        return self.price(candidate).ceilings_us.get(self.model.name) if self.priced else None

    def positions(self, sites: Sequence[Members]) -> Integers:
        """Capture positions, a row per occurrence. A wrapping site occurs only where a repeat follows."""
        if len(sites) == 1 and not self.graph.ring.wraps(sites[0]):  # spares four array operations a site
            return self.block.rows.take(self.graph.ring.in_block(sites[0]), axis=1)
        repeat, column = self.graph.ring.repeats_and_columns(sites)
        wraps = repeat[:, -1] > 0
        if not wraps.any():
            return self.block.rows[:, column].reshape(-1, column.shape[1])
        starts, site = np.nonzero(~wraps | self.block.continues[:, None])
        return np.asarray(self.block.rows[starts[:, None] + repeat[site], column[site]])

    def rows(self, sites: Sequence[Members]) -> Integers:
        """The same as 0-based data rows, in the order in which they ran."""
        positions = self.capture.recorded_sites(self.positions(sites))
        return np.asarray(self.capture.table.row[positions[np.argsort(positions[:, 0], kind="stable")]])

    def first_rows(self, sites: Sequence[Members]) -> Integers:
        """The same for a few sites only, in the first repeat."""
        sites = sites[:_SAMPLE_SITES]
        return np.asarray(self.capture.table.row[self.positions(sites)[: len(sites)]])

    def occurrences(self, members: Members) -> int:
        wraps = self.graph.ring.wraps(members)
        return int(self.block.continues.sum()) if wraps else len(self.block.rows)
