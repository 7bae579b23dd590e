"""Lay a pattern's expression over the graph, from its result back through the producers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import combinations, permutations
from typing import NamedTuple

from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.structure import Either, Expr, Op, Value
from pytest_fusionscope.scope.flow import Flow, Node, Operand
from pytest_fusionscope.scope.routes import Edge, Route, routes_from

_MOST_OPERANDS = 5
# Of a step that takes every operand. Each deepens the search's recursion.
_MOST_ALIKE = 128
# A root that has not matched after this many steps is given up, which bounds the time on any capture.
_MOST_STEPS = 3000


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


class Memo(NamedTuple):
    """What searches of one motif can share, if all or none of them may guess."""

    routes: dict[tuple[Op, Operand], list[Route]]
    possible: dict[tuple[Op, Node], bool]


@cache
def _options(expr: Expr) -> tuple[Op | Value, ...]:
    if isinstance(expr, Either):
        return tuple(option for each in expr.options for option in _options(each))
    return (expr,)


@cache
def leading_words(expr: Expr) -> frozenset[str]:
    """The operators that may give its result."""
    return frozenset().union(*(option.words for option in _options(expr) if isinstance(option, Op)))


@cache
def feeding_words(expr: Expr) -> frozenset[str]:
    """Whatever gives its result reads an operator with one of these. Empty if it may read only inputs."""
    words: set[str] = set()
    for option in _options(expr):
        operands = option.operands if isinstance(option, Op) else ()
        made = [each for each in operands if all(isinstance(form, Op) for form in _options(each))]
        if not made:
            return frozenset()
        words |= leading_words(made[0])
    return frozenset(words)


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


@cache
def _steps_in(expr: Expr) -> frozenset[Op | str]:
    """Those with one name are one step."""
    ops = [option for option in _options(expr) if isinstance(option, Op)]
    inner = (_steps_in(operand) for each in ops for operand in each.operands)
    return frozenset[Op | str](each.name or each for each in ops).union(*inner)


@cache
def reads_a_result_twice(expr: Expr) -> bool:
    """As r / sum(r) does."""
    return any(
        any(_steps_in(one) & _steps_in(other) for one, other in combinations(option.operands, 2))
        or any(map(reads_a_result_twice, option.operands))
        for option in _options(expr)
        if isinstance(option, Op)
    )


class Search:
    """For one motif on a graph that does not change meanwhile. `most_guesses` bounds the guessed edges."""

    def __init__(self, flow: Flow, motif: Motif, most_guesses: int, taken: set[Node], memo: Memo) -> None:
        self._taken = taken
        self._flow, self._through, self._most_guesses = flow, motif.through, most_guesses
        self._routes, self._possible = memo
        self._steps = 0

    def restart(self) -> None:
        """Each root has its own allowance of steps."""
        self._steps = 0

    def from_root(self, expr: Expr, node: Node, laid: Laid) -> Iterator[Laid]:
        """Every way in which `node` gives the result of `expr`."""
        for option in _options(expr):
            if isinstance(option, Op) and self._is_possible(option, node):
                yield from self._at(option, node, laid)

    def sizes_read(self, expr: Expr, laid: Laid) -> set[int | None]:
        """The sizes of the bound values that whatever gives its result reads itself."""
        if not isinstance(expr, Op) or "@slice" in self._through:
            return set()
        names = {operand.name for operand in expr.operands if isinstance(operand, Value)}
        return {read.tensor.elements for name, read in laid.inputs if name and name in names and read.tensor}

    def _at(self, expr: Op, node: Node, laid: Laid) -> Iterator[Laid]:
        self._steps += 1
        known = next((each for name, each in laid.named if name == expr.name), None)
        if known is not None or node in laid.nodes:
            # An unnamed step may be shared too, as when two results both pass through one scaling.
            if known is node or (known is None and expr is laid.steps[laid.nodes.index(node)]):
                yield laid
        elif self._steps < _MOST_STEPS and node not in self._taken:
            named = (*laid.named, (expr.name, node)) if expr.name else laid.named
            laid = Laid((*laid.nodes, node), (*laid.steps, expr), laid.copies, named, *laid[4:])
            for operands in self._arrangements(expr, node):
                exprs = expr.operands * len(operands) if expr.for_every_operand else expr.operands
                yield from self._operands(exprs, operands, laid)

    def _operands(self, exprs: Sequence[Expr], operands: Sequence[Operand], laid: Laid) -> Iterator[Laid]:
        if not exprs:
            yield laid
            return
        for further in self._operand(exprs[0], operands[0], laid):
            yield from self._operands(exprs[1:], operands[1:], further)

    def _operand(self, expr: Expr, operand: Operand, laid: Laid) -> Iterator[Laid]:
        for option in _options(expr):
            if isinstance(option, Value):
                if self._could_be(option.name, operand, laid):
                    yield laid._replace(inputs=(*laid.inputs, (option.name, operand)))
                continue
            for node, edges, copies, guesses in self._routes_to(option, operand):
                if laid.guesses + guesses <= self._most_guesses:
                    further = laid._replace(
                        copies=laid.copies + copies, edges=laid.edges + edges, guesses=laid.guesses + guesses
                    )
                    yield from self._at(option, node, further)

    def _could_be(self, name: str | None, operand: Operand, laid: Laid) -> bool:
        """A quick test of size. `bindings.py` has the whole one."""
        if not name or not operand.tensor or "@slice" in self._through:
            return True
        sizes = (each.tensor.elements for other, each in laid.inputs if other == name and each.tensor)
        return all(size == operand.tensor.elements for size in sizes)

    def _arrangements(self, expr: Op, node: Node) -> list[Sequence[Operand]]:
        if expr.for_every_operand:
            operands = node.operands or ()
            are_alike = all(self._has_a_source(expr.operands[0], operand) for operand in operands)
            return [operands] if are_alike and 0 < len(operands) <= _MOST_ALIKE else []
        count = len(expr.operands)
        if node.operands is None:
            orders: Iterable[Sequence[Operand]] = [[Operand(node.members[0], None, None)] * count]
        elif expr.any_order:
            orders = permutations(node.operands[:_MOST_OPERANDS], count)
        else:
            orders = [node.operands[:count]] if len(node.operands) >= count else []
        return [order for order in orders if all(map(self._has_a_source, expr.operands, order))]

    def _has_a_source(self, expr: Expr, operand: Operand) -> bool:
        for each in _options(expr):  # noqa: SIM110, since a generator doubles the cost of the hottest loop
            if isinstance(each, Value) or self._routes_to(each, operand):
                return True
        return False

    def _is_possible(self, expr: Op, node: Node) -> bool:
        """Whatever the names are bound to. Remembering this keeps the search from walking dead ends twice."""
        if expr.words.isdisjoint(node.words):
            return False
        if (expr, node) not in self._possible:
            self._possible[expr, node] = bool(self._arrangements(expr, node))
        return self._possible[expr, node]

    def _routes_to(self, expr: Op, operand: Operand) -> list[Route]:
        known = self._routes.get((expr, operand))
        if known is None:
            routes = routes_from(self._flow, operand, expr.words, self._through, self._most_guesses > 0)
            known = self._routes[expr, operand] = [
                each for each in routes if self._is_possible(expr, each.node)
            ]
        return known
