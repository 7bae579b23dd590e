"""Lay a pattern's expression over the graph, from its result back through the producers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice, permutations
from typing import NamedTuple

from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.structure import Either, Expr, Op, Value
from pytest_fusionscope.scope.flow import Flow, Node, Operand

_MOST_COPIES, _MOST_OTHER_SOURCES = 3, 4
# Without shapes, how many kernels back an operand's producer may stand.
_ORDER_REACH = 8
# A root that has not matched after this many steps is given up, which bounds the time on any capture.
_MOST_STEPS = 3000


class Edge(NamedTuple):
    operand: Operand
    source: Node
    output_slot: int | None
    # Whether the pattern, and no firm link, says that the operand comes from there.
    guessed: bool


class Laid(NamedTuple):
    """A pattern, laid over the graph so far."""

    nodes: tuple[Node, ...] = ()
    # The step of the pattern that each node is.
    steps: tuple[Op, ...] = ()
    # The Casts and copies on its edges.
    copies: tuple[Node, ...] = ()
    named: tuple[tuple[str, Node], ...] = ()
    edges: tuple[Edge, ...] = ()
    inputs: tuple[tuple[str | None, Operand], ...] = ()
    guesses: int = 0


@cache
def leading_words(expr: Expr) -> frozenset[str] | None:
    """What may give its result. None is anything."""
    if isinstance(expr, Either):
        options = [leading_words(option) for option in expr.options]
        return None if None in options else frozenset().union(*filter(None, options))
    return expr.words if isinstance(expr, Op) else None


@cache
def needed_words(expr: Expr) -> frozenset[frozenset[str]]:
    """Sets of words. Whatever matches has a word of each."""
    if isinstance(expr, Op):
        return frozenset({expr.words}).union(*map(needed_words, expr.operands))
    if isinstance(expr, Value):
        return frozenset()
    options = [needed_words(option) for option in expr.options]
    common = frozenset.intersection(*options)
    if common or not all(options):
        return common
    return frozenset({frozenset().union(*(words for option in options for words in option - common))})


class Search:
    def __init__(self, flow: Flow, motif: Motif, most_guesses: int) -> None:
        self._flow, self._through, self._most_guesses = flow, motif.through, most_guesses
        self._steps = 0

    def at(self, expr: Expr, node: Node, laid: Laid) -> Iterator[Laid]:
        """Every way in which `node` gives the result of `expr`."""
        self._steps += 1
        if isinstance(expr, Either):
            for option in expr.options:
                yield from self.at(option, node, laid)
        elif isinstance(expr, Op) and not expr.words.isdisjoint(node.words) and self._steps < _MOST_STEPS:
            known = dict(laid.named).get(expr.name) if expr.name else None
            if known is not None or node in laid.nodes:
                # An unnamed step may be shared too, as when two results both pass through one scaling.
                if known is node or (known is None and expr is laid.steps[laid.nodes.index(node)]):
                    yield laid
                return
            named = (*laid.named, (expr.name, node)) if expr.name else laid.named
            laid = laid._replace(nodes=(*laid.nodes, node), steps=(*laid.steps, expr), named=named)
            for operands in self._arrangements(expr, node):
                yield from self._operands(expr.operands, operands, laid)

    def _arrangements(self, expr: Op, node: Node) -> Sequence[Sequence[Operand]]:
        count = len(expr.operands)
        if node.operands is None:
            return [[Operand(node.members[0], None, None)] * count]
        if len(node.operands) < count:
            return []
        return list(permutations(node.operands[:5], count)) if expr.any_order else [node.operands[:count]]

    def _operands(self, exprs: Sequence[Expr], operands: Sequence[Operand], laid: Laid) -> Iterator[Laid]:
        if not exprs:
            yield laid
            return
        for further in self._operand(exprs[0], operands[0], laid):
            yield from self._operands(exprs[1:], operands[1:], further)

    def _operand(self, expr: Expr, operand: Operand, laid: Laid) -> Iterator[Laid]:
        if isinstance(expr, Value):
            yield laid._replace(inputs=(*laid.inputs, (expr.name, operand)))
        elif isinstance(expr, Either):
            for option in expr.options:
                yield from self._operand(option, operand, laid)
        else:
            for node, further in self._sources(expr.words, operand, laid, _MOST_COPIES):
                yield from self.at(expr, node, further)

    def _sources(
        self, words: frozenset[str], operand: Operand, laid: Laid, copies: int
    ) -> Iterator[tuple[Node, Laid]]:
        """The operators that it may read, directly or through copies. The inferred link comes first."""
        self._steps += 1
        if self._steps > _MOST_STEPS:
            return
        for edge in self._edges(words, operand, laid):
            node = edge.source
            further = laid._replace(edges=(*laid.edges, edge), guesses=laid.guesses + edge.guessed)
            if not words.isdisjoint(node.words):
                yield node, further
            if copies and node.operands and not self._through.isdisjoint(node.words) and not node.parts:
                further = further._replace(copies=(*further.copies, node))
                yield from self._sources(words, node.operands[0], further, copies - 1)

    def _edges(self, words: frozenset[str], operand: Operand, laid: Laid) -> Iterator[Edge]:
        flow, link = self._flow, operand.link
        may_guess = laid.guesses < self._most_guesses
        if source := flow.source(operand):
            guessed = bool(link and not link.firm)
            if may_guess or not guessed:
                yield Edge(operand, source, link.output_slot if link else None, guessed)
        if operand.tensor is None and not operand.inner:
            yield from self._edges_by_order(words, operand)
        elif may_guess:
            wanted = words | self._through
            others = (each for each in flow.other_sources(operand) if not wanted.isdisjoint(each[0].words))
            for node, slot in islice(others, _MOST_OTHER_SOURCES):
                yield Edge(operand, node, slot, True)
        elif link is None and not operand.inner and operand.reader:
            # The kernel just before may have no shapes to link by.
            if flow.graph.kernels[operand.reader - 1].outputs is None:
                yield from islice(self._edges_by_order(words, operand), 1)

    def _edges_by_order(self, words: frozenset[str], operand: Operand) -> Iterator[Edge]:
        """Where the model's code says what a kernel reads, order adds nothing."""
        links = self._flow.graph.inputs[operand.reader]
        stated = {link.producer for link in links if link.evidence is Evidence.CODE}
        is_traced = bool(stated) and operand.reader - 1 not in {link.producer for link in links}
        for node, slot in self._flow.other_sources(operand._replace(tensor=None)):
            if node.position < operand.reader - _ORDER_REACH:
                return
            if not words.isdisjoint(node.words) and (not is_traced or node.position in stated):
                yield Edge(operand, node, slot, False)
