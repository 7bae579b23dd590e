"""Transposes round an attention kernel that could take its tensors as they are."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.proofs import note_unless_proven
from pytest_fusionscope.analysis.proposals import Proposal, draft_at, removal, removal_at
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.snippets import MisfitError
from pytest_fusionscope.dataflow.graph import Graph
from pytest_fusionscope.scope.operands import read_at, recorded_at

_LAYOUT = removal("Give attention the layout that its tensors already have")


def attention_layouts(view: BlockView) -> Iterator[Proposal | None]:
    graph = view.graph
    for position, kernel in enumerate(graph.kernels):
        if kernel.family is not OpFamily.ATTENTION or not (transposes := _transposes(graph, position)):
            continue
        # An operand that is not transposed now would have to be, which for a cache is the whole of it.
        only_the_result = sum(end < position for end in transposes) < 3
        transposes = [end for end in transposes if end > position or not only_the_result]
        s = draft_at(view, (position, *transposes))
        try:
            code = view.capture.backend.attention_in_place(
                kernel,
                recorded_at(graph, position),
                s,
                trains=view.capture.trains,
                only_the_result=only_the_result,
            )
        except MisfitError:
            continue
        only_swap = "these Transposes only swap the heads with the sequence, for attention alone"
        for end in transposes:
            note_unless_proven(s, graph, tuple(sorted((end, position))), only_swap)
        s.condition("attention may run at another speed in that layout")
        yield from (removal_at(view, _LAYOUT, (end,), s, code) for end in transposes)


def _transposes(graph: Graph, position: int) -> list[int]:
    ends = {end for link in (*graph.inputs[position], *graph.outputs[position]) for end in link[:2]}
    found = []
    for end in sorted(end for end in ends if 0 <= end < len(graph) and _swaps_heads(graph.kernels[end])):
        facts, seen = graph.facts.get(end), read_at(graph, end, 0)
        if facts and (facts.backward or (end < position and graph.needed_outside(end, (end, position)))):
            continue
        if seen and len(seen.shape) == 4 and not seen.swapped(1, 2).view.is_contiguous and end < position:
            continue
        found.append(end)
    return found


def _swaps_heads(kernel: Kernel) -> bool:
    if "transpose" not in kernel.words or not (kernel.inputs and kernel.outputs):
        return False
    old, new = kernel.inputs[0].shape or (), kernel.outputs[0].shape or ()
    return len(old) == 4 and new == (old[0], old[2], old[1], old[3])
