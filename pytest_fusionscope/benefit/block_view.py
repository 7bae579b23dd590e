"""One block, ready to be priced: its graph, its totals and the way back to the capture's rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pytest_fusionscope.base.origins import Origin
from pytest_fusionscope.base.pattern_language import Matcher
from pytest_fusionscope.base.peaks import Peaks
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.benefit.pricing import Price, price
from pytest_fusionscope.capture.blocks import Block
from pytest_fusionscope.capture.kernels import median_kernels
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.capture.table import Integers, robust_deviation
from pytest_fusionscope.scope.graph import Graph, Members
from pytest_fusionscope.scope.links import confirmed_by_stacks, infer_links
from pytest_fusionscope.scope.matching import Candidate
from pytest_fusionscope.scope.opening import best_opening, opened_at


def block_graph(
    capture: Capture, block: Block, origins: Mapping[int, Origin], matcher: Matcher
) -> tuple[Graph, int]:
    """The block's graph, and the block position at which it starts."""
    kernels = median_kernels(capture, block.rows)
    cyclic = bool(block.continues.any())
    known = [origins.get(row) for row in block.rows[0].tolist()]
    links = infer_links(kernels, cyclic=cyclic)
    graph = Graph(
        kernels, confirmed_by_stacks(links, known) if origins else links, block.waits.tolist(), known
    )
    shift = best_opening(graph, matcher) if cyclic else 0
    return (opened_at(graph, shift) if shift else graph), shift


@dataclass(frozen=True, eq=False)
class BlockView:
    capture: Capture
    block: Block
    graph: Graph
    shift: int
    matcher: Matcher
    settings: Settings
    peaks: Peaks | None
    # From the first warm kernel's start to the last one's end, idle time and communication included.
    elapsed_us: float
    _prices: dict[Members, Price] = field(default_factory=dict)

    @property
    def priced(self) -> bool:
        return self.capture.qualified and not self.settings.structure_only

    @cached_property
    def compute_us(self) -> float:
        return sum(kernel.duration_us for kernel in self.graph.kernels)

    @cached_property
    def noise_us(self) -> float | None:
        """The least saving per repeat that a measurement of the block could show."""
        if len(self.block.rows) < MIN_REPEATS:
            known_pct = self.peaks.noise_floor_pct if self.peaks else None
            return None if known_pct is None else known_pct / 100 * self.compute_us
        times = self.capture.duration_us[self.block.rows].sum(axis=1)
        # A growing length is a trend, not noise; neighbouring repeats still differ by noise alone.
        deviation = (
            robust_deviation(np.diff(times)) / 2**0.5 if self.block.shapes_vary else robust_deviation(times)
        )
        return self.settings.noise_sigmas * deviation

    @cached_property
    def unrolled(self) -> Graph:
        """The graph, followed by a second repeat where one follows. Sites index into this."""
        return self.graph.twice() if self.block.continues.any() else self.graph

    def price(self, candidate: Candidate) -> Price:
        members = candidate.members
        if candidate.rule == "declared":
            return price(self.unrolled, members, self.settings, self.peaks, declared=True)
        if members not in self._prices:
            self._prices[members] = price(self.graph, members, self.settings, self.peaks)
        return self._prices[members]

    def ceiling_us(self, candidate: Candidate) -> float | None:
        return self.price(candidate).ceilings_us.get(self.settings.model) if self.priced else None

    def block_positions(self, members: Members) -> list[int]:
        return [(member + self.shift) % len(self.graph) for member in members]

    def positions(self, sites: Sequence[Members]) -> Integers:
        """Capture positions, a row per occurrence. A wrapping site occurs only where a repeat follows."""
        repeat, column = np.divmod(np.array(sites) + self.shift, len(self.graph))
        repeat -= repeat[:, :1]
        wraps = repeat[:, -1] > 0
        if not wraps.any():
            return self.block.rows[:, column].reshape(-1, column.shape[1])
        starts, site = np.nonzero(~wraps | self.block.continues[:, None])
        return np.asarray(self.block.rows[starts[:, None] + repeat[site], column[site]])

    def occurrences(self, members: Members) -> int:
        count = len(self.graph)
        wraps = (members[0] + self.shift) // count != (members[-1] + self.shift) // count
        return int(self.block.continues.sum()) if wraps else len(self.block.rows)
