"""Search a whole capture for a chain, or for what a fused operator stands for.

An analysis looks at what repeats. One layer that lost its fusion does not, so each distinct step is searched.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.capture.chips import detect_chips
from pytest_fusionscope.capture.kernels import Kernel, median_kernels
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.catalogue.operators import stem
from pytest_fusionscope.catalogue.pattern_language import Matcher
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.dataflow.linking import Linker
from pytest_fusionscope.review.kinds import Kinds
from pytest_fusionscope.review.steps import cut_into_steps
from pytest_fusionscope.scope.declared import find_chain, is_named
from pytest_fusionscope.scope.matches import Run
from pytest_fusionscope.scope.matching import Patterns


class Site(NamedTuple):
    ops: tuple[str, ...]
    # 0-based data rows.
    rows: list[int]


class Searcher:
    def __init__(self, capture: Capture, configuration: Configuration) -> None:
        self._capture, self._configuration = capture, configuration

    @cached_property
    def _lines(self) -> list[tuple[Graph, Integers]]:
        """Each distinct step's graph, and its kernels' capture positions."""
        capture = self._capture
        run = cut_into_steps(capture, Kinds([capture]))
        spans = list(dict(zip(run.contents(run.names), map(tuple, run.steps.tolist()), strict=True)).values())
        if run.inferred:  # such a step may begin in the middle of a chain, and rows may lie outside the steps
            first, length = int(run.steps[0, 0]), spans[0][1] - spans[0][0]
            last = max(int(run.steps[-1, 0]) - length, first)
            spans = [(0, first + 2 * length), (last, len(run.rows))] if last > first else [(0, len(run.rows))]
        lines = []
        for rows in (run.rows[low:high] for low, high in spans):
            beside = ~capture.on_critical_stream[rows] & ~capture.communication[rows]
            for own in (rows[~beside], rows[beside]):
                if len(own):
                    lines.append(
                        (Linker(self._configuration.clues).chain(median_kernels(capture, own[None, :])), own)
                    )
        return lines

    def runs(self, operator: str) -> bool:
        """By its type in any version, in place or not, or by its kernel's name."""
        capture = self._capture
        names = capture.table.text("name")
        named = capture.op.where(stem(op) == stem(operator) for op in capture.op.values)
        return bool(
            (capture.warm & (named | names.where(is_named(operator, name) for name in names.values))).any()
        )

    def chain(self, ops: Sequence[str]) -> list[Site]:
        def search(graph: Graph) -> Iterator[Members]:
            for site in find_chain(graph, ops, graph.ring):
                if all(
                    _may_be_joined(*pair) for pair in pairwise(graph.kernels[member] for member in site)
                ) or (len(graph.links_within(site)) >= len(site) - 1):
                    yield site

        return self._found([list(search(graph)) for graph, _ in self._lines])

    def unfused(self, operator: str) -> list[Site]:
        """Where the operator's mathematics runs as separate kernels."""
        return self._found(
            [[members for op, members in own if stem(op) == stem(operator)] for own in self._operators]
        )

    @cached_property
    def _operators(self) -> list[list[tuple[str, Members]]]:
        catalogue, chip = self._configuration.catalogue, self._configuration.chip
        matcher = Matcher(catalogue.patterns, catalogue.family)
        run = Run((chip,) if chip else detect_chips(self._capture), self._capture.trains)
        return [
            [
                *((each.ready_made.kernel, each.members) for each in patterns.found if each.ready_made),
                *(
                    (each.ready_made.split()[0], each.members)
                    for each in patterns.extended
                    if each.ready_made
                ),
            ]
            for patterns in (Patterns(graph, matcher, run, awaited={}) for graph, _ in self._lines)
        ]

    def _found(self, by_line: Sequence[Sequence[Members]]) -> list[Site]:
        sites = {
            int(positions[site[0]]): Site(
                graph.ops(site), self._capture.table.row[positions[list(site)]].tolist()
            )
            for (graph, positions), own in zip(self._lines, by_line, strict=True)
            for site in own
        }
        return [sites[first] for first in sorted(sites)]


def _may_be_joined(one: Kernel, other: Kernel) -> bool:
    """Neighbours in launch order are no chain if their shapes show that they share no tensor."""
    sizes = [{t.elements for t in (*(k.inputs or ()), *(k.outputs or ())) if t.shape} for k in (one, other)]
    return not all(sizes) or not sizes[0].isdisjoint(sizes[1])
