"""Open a repeating block into a line, at a point that no unit is likely to straddle.

Every rule then works on a plain sequence, and a unit that wraps round the block's end needs no special case.
"""

from __future__ import annotations

from pytest_fusionscope.catalogue.operators import HARD_ANCHORS
from pytest_fusionscope.catalogue.pattern_language import Matcher
from pytest_fusionscope.dataflow.graph import Graph


def best_opening(graph: Graph, matcher: Matcher) -> int:
    text = matcher.spell(kernel.words for kernel in graph.kernels) * 2
    in_pattern = graph.ring.cuts_crossed(
        (match.start(), match.end() - 1)
        for kind in ("rejoin", "vector")
        for _, expression in matcher.expressions(kind)
        for match in expression.finditer(text)
    )
    cut_links = graph.ring.cuts_crossed(
        (link.producer, link.consumer)
        for links in graph.inputs
        for link in links
        if link.firm and graph.kernels[link.consumer].is_vector
    )

    def cost(position: int) -> tuple[bool, bool, bool, int]:
        kernel = graph.kernels[position]
        is_boundary = kernel.family in HARD_ANCHORS or graph.waits[position]
        return not is_boundary, not kernel.is_cube, in_pattern[position] > 0, cut_links[position]

    return min(range(len(graph)), key=cost)
