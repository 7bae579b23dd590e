"""Open a repeating block into a line, at a point that no unit is likely to straddle.

Every rule then works on a plain sequence, and a unit that wraps round the block's end needs no special case.
"""

from __future__ import annotations

from pytest_fusionscope.dataflow.graph import Graph
from pytest_fusionscope.scope.matching import Patterns
from pytest_fusionscope.scope.run import Run


def best_opening(graph: Graph, run: Run) -> int:
    boundaries = [at for at, kernel in enumerate(graph.kernels) if kernel.is_wall or graph.waits[at]]
    in_operator = in_pattern = [0] * len(graph)
    if not boundaries:
        patterns = Patterns(graph.twice(), run)
        found = [each for each in patterns.found if not each.motif.is_alternative]
        whole = [each.members for each in found if each.holds]
        in_operator = graph.ring.cuts_crossed((members[0], members[-1]) for members in whole)
        in_pattern = graph.ring.cuts_crossed((each.members[0], each.members[-1]) for each in found)
    cut_links = graph.ring.cuts_crossed(
        (link.producer, link.consumer)
        for links in graph.inputs
        for link in links
        if link.firm and graph.kernels[link.consumer].is_vector
    )

    def cost(position: int) -> tuple[bool, bool, bool, int]:
        is_cube = graph.kernels[position].is_cube
        return in_operator[position] > 0, not is_cube, in_pattern[position] > 0, cut_links[position]

    return min(boundaries or range(len(graph)), key=cost)
