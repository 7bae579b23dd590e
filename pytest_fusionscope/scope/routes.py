"""The operators that an operand may come from, directly or through Casts and copies."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.scope.flow import Flow, Node, Operand

_MOST_COPIES, _MOST_OTHER_SOURCES = 3, 4
# Without shapes, how many kernels back an operand's producer may stand.
_ORDER_REACH = 8


class Edge(NamedTuple):
    operand: Operand
    source: Node
    output_slot: int | None
    # Whether the pattern, and no firm link, says that the operand comes from there.
    guessed: bool


class Route(NamedTuple):
    node: Node
    edges: tuple[Edge, ...]
    copies: tuple[Node, ...]
    guesses: int


def routes_from(
    flow: Flow,
    operand: Operand,
    words: frozenset[str],
    through: frozenset[str],
    may_guess: bool,
    depth: int = 0,
) -> Iterator[Route]:
    """To operators that one of `words` describes. The inferred link comes first."""
    for edge in _edges(flow, operand, words, through, may_guess):
        node = edge.source
        if not words.isdisjoint(node.words):
            yield Route(node, (edge,), (), edge.guessed)
        if depth < _MOST_COPIES and node.operands and not through.isdisjoint(node.words) and not node.parts:
            # One guess on a route is enough: with more, any two tensors of a size could be joined.
            for end, edges, copies, guesses in routes_from(
                flow, node.operands[0], words, through, may_guess and not edge.guessed, depth + 1
            ):
                yield Route(end, (edge, *edges), (node, *copies), guesses + edge.guessed)


def _edges(
    flow: Flow, operand: Operand, words: frozenset[str], through: frozenset[str], may_guess: bool
) -> Iterator[Edge]:
    link = operand.link
    guessed = bool(link and not link.firm)
    if (source := flow.source(operand)) and (may_guess or not guessed):
        yield Edge(operand, source, link.output_slot if link else None, guessed)
    if operand.inner:
        return
    if operand.tensor is None:
        yield from _edges_by_order(flow, operand, words)
    elif link is None and flow.graph.kernels[operand.reader - 1].outputs is None:
        # The kernel just before has no shapes to link by.
        yield from (
            e for e in _edges_by_order(flow, operand, words) if e.source.position == operand.reader - 1
        )
    elif may_guess:
        wanted = words | through
        others = (
            (node, slot) for node, slot in flow.other_sources(operand) if not wanted.isdisjoint(node.words)
        )
        yield from (Edge(operand, node, slot, True) for node, slot in islice(others, _MOST_OTHER_SOURCES))


def _edges_by_order(flow: Flow, operand: Operand, words: frozenset[str]) -> Iterator[Edge]:
    """Where the model's code has said what a kernel reads, order adds nothing."""
    links = flow.graph.inputs[operand.reader]
    stated = {link.producer for link in links if link.proven}
    is_traced = bool(stated) and all(link.producer != operand.reader - 1 for link in links)
    is_traced |= any(link.evidence is Evidence.RECORDED for link in links)
    for node, slot in flow.other_sources(operand._replace(tensor=None)):
        if node.position < operand.reader - _ORDER_REACH:
            return
        if not words.isdisjoint(node.words) and (not is_traced or node.position in stated):
            yield Edge(operand, node, slot, False)
