"""Open a repeating block into a line, at a point that no unit is likely to straddle.

Every rule then works on a plain sequence, and a unit that wraps round the block's end needs no special case.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

from pytest_fusionscope.base.pattern_language import Matcher
from pytest_fusionscope.scope.graph import Graph


def best_opening(graph: Graph, matcher: Matcher) -> int:
    count = len(graph)
    text = matcher.spell(kernel.words for kernel in graph.kernels) * 2
    in_pattern = [False] * count
    for kind in ("rejoin", "vector"):
        for _, expression in matcher.expressions(kind):
            for match in expression.finditer(text):
                for position in range(match.start() + 1, match.end()):
                    in_pattern[position % count] = True
    change = [0] * (2 * count + 1)
    for links in graph.inputs:
        for link in links:
            if link.firm and graph.kernels[link.consumer].is_vector:
                change[link.producer + count + 1] += 1
                change[link.consumer + count + 1] -= 1
    straddling = list(accumulate(change))

    def cost(position: int) -> tuple[bool, bool, bool, int]:
        kernel = graph.kernels[position]
        is_boundary = kernel.family in ("attention", "fused-communication") or graph.waits[position]
        cut_links = straddling[position] + straddling[position + count]
        return not is_boundary, not kernel.is_cube, in_pattern[position], cut_links

    return min(range(count), key=cost)


def opened_at(graph: Graph, shift: int) -> Graph:
    count = len(graph)
    order = [(position + shift) % count for position in range(count)]
    return replace(
        graph,
        kernels=[graph.kernels[old] for old in order],
        inputs=[
            tuple(link.shifted(new - old) for link in graph.inputs[old]) for new, old in enumerate(order)
        ],
        waits=[graph.waits[old] for old in order],
        origins=[graph.origins[old] for old in order],
    )
