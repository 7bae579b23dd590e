"""Find every place in a graph where one motif stands."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property

from pytest_fusionscope.capture.pieces import SPAN
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.structure import Expr, Op, Value
from pytest_fusionscope.scope.flow import Flow, Node
from pytest_fusionscope.scope.matches import Match, as_match
from pytest_fusionscope.scope.objections import leaves_and_returns
from pytest_fusionscope.scope.run import Run
from pytest_fusionscope.scope.search import (
    Laid,
    Memo,
    Search,
    feeding_words,
    leading_words,
    needed_words,
    reads_a_result_twice,
)
from pytest_fusionscope.scope.sequences import find_in_order

# A reading with fewer guessed edges is tried everywhere before one with more.
_GUESSES = (0, 2, 5, 10)
_MOST_SIDE_BY_SIDE = 8


def find(flow: Flow, motif: Motif, run: Run) -> list[Match]:
    """Disjoint matches, in launch order."""
    if motif.in_order:
        return find_in_order(flow, motif, motif.in_order, run)
    matches: list[Match] = []
    taken: set[Node] = set()
    for form in motif.forms:
        # Of several that stand side by side, the last finds the others.
        roots = _roots(flow, form, motif)[:: -1 if motif.beside else 1]
        memo = Memo({}, {})
        passes = len(_GUESSES) if motif.distinctive else 1 + reads_a_result_twice(form)
        for most_guesses in _GUESSES[:passes] if roots else ():
            finder = _Finder(flow, motif, run, most_guesses, taken, memo if most_guesses else Memo({}, {}))
            tried = roots if most_guesses else _firmly_fed(flow, form, motif, roots)
            for node in (node for position in tried for node in flow.nodes_at(position)):
                if node not in taken and (match := finder.match_at(form, node)):
                    taken.update(match.nodes)
                    matches.append(match)
    return sorted(matches, key=lambda match: match.members)


def _positions(flow: Flow, words: frozenset[str]) -> list[int]:
    return sorted({position for word in words for position in flow.at_word.get(word, ())})


def _roots(flow: Flow, form: Expr, motif: Motif) -> list[int]:
    """Where its result may be: at a kernel of the right kind, soon after each other kind that it needs."""
    needed = needed_words(form)
    everywhere = needed.union(*map(needed_words, motif.beside))
    if not all(any(word in flow.at_word for word in words) for words in everywhere):
        return []
    known: dict[Expr, set[int] | None] = {}
    roots, region = _positions(flow, leading_words(form)), flow.graph.region
    for regions in (_regions_for(flow, each, known) for each in (form, *motif.beside)):
        roots = [root for root in roots if regions is None or region[root] in regions]
    for words in needed - {leading_words(form)}:
        positions = _positions(flow, words)
        roots = [root for root in roots if _any_between(positions, root - SPAN // 2, root)]
    return roots


def _firmly_fed(flow: Flow, form: Expr, motif: Motif, roots: list[int]) -> list[int]:
    """Less the roots whose firm links bring no operand of the right kind. It spares building their nodes."""
    if not (words := feeding_words(form)):
        return roots
    feeders = {at for word in words | motif.through for at in flow.at_word.get(word, ())}
    return [
        root
        for root in roots
        if any(link.producer in feeders for link in flow.graph.inputs[root] if link.firm)
        or not flow.reads_by_its_links(root)
    ]


def _regions_for(flow: Flow, expr: Expr, known: dict[Expr, set[int] | None]) -> set[int] | None:
    """The regions that hold every operator of some reading of it, as no match leaves one. None for all."""
    if isinstance(expr, Value):
        return None
    if expr not in known:
        if isinstance(expr, Op):
            parts = [_regions_for(flow, each, known) for each in expr.operands]
            known[expr] = flow.regions_with(expr.words).intersection(*(p for p in parts if p is not None))
        else:
            options = [_regions_for(flow, option, known) for option in expr.options]
            known[expr] = None if None in options else set().union(*filter(None, options))
    return known[expr]


def _any_between(positions: Sequence[int], first: int, last: int) -> bool:
    at = bisect_left(positions, first)
    return at < len(positions) and positions[at] <= last


class _Finder:
    def __init__(
        self, flow: Flow, motif: Motif, run: Run, most_guesses: int, taken: set[Node], memo: Memo
    ) -> None:
        self._flow, self._motif, self._run, self._most_guesses = flow, motif, run, most_guesses
        self._taken = taken
        self._positions: dict[frozenset[str], list[int]] = {}
        self._search = Search(flow, motif, most_guesses, taken, memo)

    def match_at(self, form: Expr, root: Node) -> Match | None:
        self._search.restart()
        for core in self._search.from_root(form, root, Laid()):
            for laid in self._with_all(self._motif.beside, core):
                if match := self._checked(laid):
                    return (
                        self._grower._grown(laid, match)
                        if self._motif.repeats or self._motif.perhaps_beside
                        else match
                    )
        return None

    @cached_property
    def _grower(self) -> _Finder:
        """A further result may take guesses of its own, however many the rest took."""
        more = _GUESSES[1] if self._motif.distinctive else 0
        return _Finder(
            self._flow, self._motif, self._run, self._most_guesses + more, self._taken, Memo({}, {})
        )

    def _grown(self, laid: Laid, match: Match) -> Match:
        """With the further results that it may have."""
        motif = self._motif
        for side in motif.beside * _MOST_SIDE_BY_SIDE if motif.repeats else motif.perhaps_beside:
            self._search.restart()
            # A side that recurs binds its name afresh, so that the motif's check sees each in turn.
            start = laid._replace(named=laid.named[:1]) if motif.repeats else laid
            larger = ((each, found) for each in self._beside(side, start) if (found := self._checked(each)))
            if not (grown := next(larger, None)):
                break
            laid, match = grown
        return match

    def _checked(self, laid: Laid) -> Match | None:
        graph, match = (
            self._flow.graph,
            as_match(self._flow, self._motif, laid, self._most_guesses, self._run),
        )
        if not match or graph.region[match.members[0]] != graph.region[match.members[-1]]:
            return None
        wrong = match.overruled
        return (
            None if leaves_and_returns(graph, match.members, lambda k: k.firm and k not in wrong) else match
        )

    def _with_all(self, sides: Sequence[Expr], laid: Laid) -> Iterator[Laid]:
        if not sides:
            yield laid
            return
        for further in self._beside(sides[0], laid):
            yield from self._with_all(sides[1:], further)

    def _beside(self, side: Expr, laid: Laid) -> Iterator[Laid]:
        """A further result, among the kernels nearest to those that are laid."""
        first, last = min(node.members[0] for node in laid.nodes), max(node.position for node in laid.nodes)
        flow, words = self._flow, leading_words(side)
        if words not in self._positions:
            self._positions[words] = _positions(flow, words)
        positions, region = self._positions[words], flow.graph.region
        near = positions[bisect_left(positions, first - SPAN // 2) : bisect_left(positions, last + SPAN // 2)]
        sizes = self._search.sizes_read(side, laid)
        alike = (at for at in near if region[at] == region[last] and flow.may_read(at, sizes))
        for position in sorted(alike, key=lambda at: max(first - at, at - last)):
            for node in flow.nodes_at(position):
                if node not in laid.nodes:
                    yield from self._search.from_root(side, node, laid)
