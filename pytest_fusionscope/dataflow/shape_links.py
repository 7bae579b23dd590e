"""Guess dataflow from dtypes and shapes. A capture records no addresses.

Every result is made to be read, so an input takes a result that nothing has read yet, if there is one.
A link is firm only if no other assignment explains the neighbourhood as well.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from pytest_fusionscope.base.vocabulary import Evidence, OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.dataflow.graph import Graph, Link
from pytest_fusionscope.dataflow.link_source import Clues, Linking, LinkSource
from pytest_fusionscope.dataflow.walk import Walk


def infer_links(kernels: Sequence[Kernel], *, cyclic: bool) -> list[tuple[Link, ...]]:
    """Each kernel's incoming links. A cyclic block is walked round again, so that its ends see each other."""
    count, walk = len(kernels), Walk(kernels, cyclic)
    first = -count if cyclic else 0
    for position in range(first, count):
        walk.step(position)
        if position > first and _only_order_is_known(kernels[position - 1], kernels[position]):
            links = walk.links[position]
            if all(link.producer != position - 1 for link in links):
                links.append(Link(position - 1, position, Evidence.ORDER, False))
    for position in range(count if cyclic else 0):
        # The previous repeat has met the kernels that follow it, which may have cast doubt on a link.
        doubted = {link.shifted(count) for link in walk.links[position - count] if not link.firm}
        links = walk.links[position]
        links[:] = [weak if (weak := link._replace(firm=False)) in doubted else link for link in links]
    return [tuple(walk.links[position]) for position in range(count)]


def _only_order_is_known(previous: Kernel, kernel: Kernel) -> bool:
    # A MemSet or a random-number kernel records no inputs because it has none.
    return (kernel.inputs is None or previous.outputs is None) and OpFamily.OTHER not in (
        previous.family,
        kernel.family,
    )


def _link(graph: Graph, clues: Clues) -> Linking:
    if not graph.pieces:
        return Linking(replace(graph, inputs=infer_links(graph.kernels, cyclic=graph.cyclic)))
    inputs = [
        tuple([link.shifted(start) for link in links])
        for start, end in pairwise((*graph.pieces, len(graph)))
        for links in infer_links(graph.kernels[start:end], cyclic=False)
    ]
    return Linking(replace(graph, inputs=inputs))


SHAPES = LinkSource("shapes and call names", rank=0, link=_link)
