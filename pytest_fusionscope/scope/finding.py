"""Find every place in a graph where one motif stands."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.structure import Expr
from pytest_fusionscope.scope.flow import SPAN, Flow, Node
from pytest_fusionscope.scope.matches import Match, Run, as_match
from pytest_fusionscope.scope.objections import leaves_and_returns
from pytest_fusionscope.scope.search import Laid, Search, leading_words, needed_words

_MOST_GUESSES = 10
_MOST_SIDE_BY_SIDE = 8


def find(flow: Flow, motif: Motif, run: Run) -> Iterator[Match]:
    """Disjoint matches. Each form is first laid on firm links alone, and only then with guesses."""
    taken: set[Node] = set()
    for form in motif.forms:
        roots = _roots(flow, form, motif)
        for most_guesses in (0, 2, _MOST_GUESSES) if motif.distinctive else (0,):
            # Of several that stand side by side, the last finds the others. Otherwise the nearest result is best.
            for position in reversed(roots) if motif.beside else roots:
                for node in flow.nodes_at(position):
                    if node not in taken and (
                        match := _match_at(flow, motif, form, node, most_guesses, run, taken)
                    ):
                        taken.update(match.nodes)
                        yield match


def _positions(flow: Flow, words: frozenset[str] | None) -> list[int]:
    return sorted({position for word in words or () for position in flow.at_word.get(word, ())})


def _roots(flow: Flow, form: Expr, motif: Motif) -> list[int]:
    """Where its result may be: a kernel of the right kind, with every other kind that it needs not far before."""
    needed = needed_words(form)
    everywhere = needed.union(*map(needed_words, motif.beside))
    if not all(any(flow.at_word.get(word) for word in words) for words in everywhere):
        return []
    roots = _positions(flow, leading_words(form))
    for words in needed:
        positions = _positions(flow, words)
        roots = [root for root in roots if _any_between(positions, root - SPAN, root)]
    return roots


def _any_between(positions: Sequence[int], first: int, last: int) -> bool:
    at = bisect_left(positions, first)
    return at < len(positions) and positions[at] <= last


def _match_at(
    flow: Flow, motif: Motif, form: Expr, root: Node, most_guesses: int, run: Run, taken: set[Node]
) -> Match | None:
    search = Search(flow, motif, most_guesses)

    def checked(laid: Laid) -> Match | None:
        match = as_match(flow, motif, laid, most_guesses, run) if taken.isdisjoint(laid.nodes) else None
        if not match or flow.graph.region[match.members[0]] != flow.graph.region[match.members[-1]]:
            return None
        wrong = match.overruled
        return (
            None
            if leaves_and_returns(flow.graph, match.members, lambda k: k.firm and k not in wrong)
            else match
        )

    def with_all(sides: Sequence[Expr], laid: Laid) -> Iterator[Laid]:
        if not sides:
            yield laid
            return
        for further in _beside(flow, search, sides[0], laid):
            yield from with_all(sides[1:], further)

    for core in search.at(form, root, Laid()):
        for laid in with_all(motif.beside, core):
            if not (match := checked(laid)):
                continue
            for side in motif.beside * _MOST_SIDE_BY_SIDE if motif.repeats else motif.perhaps_beside:
                # A side that recurs binds its name afresh, so that the motif's check sees each in turn.
                start = laid._replace(named=laid.named[:1]) if motif.repeats else laid
                grown = (
                    (each, checked(each))
                    for each in _beside(flow, Search(flow, motif, most_guesses), side, start)
                )
                found = next(((each, larger) for each, larger in grown if larger), None)
                if found:
                    laid, match = found
                elif motif.repeats:
                    break
            return match
    return None


def _beside(flow: Flow, search: Search, side: Expr, laid: Laid) -> Iterator[Laid]:
    """A further result, among the kernels nearest to those that are laid."""
    first, last = min(node.members[0] for node in laid.nodes), max(node.position for node in laid.nodes)
    words, graph = leading_words(side) or frozenset(), flow.graph
    near = range(max(0, first - SPAN // 2), min(len(graph), last + SPAN // 2))
    for position in sorted(near, key=lambda at: max(first - at, at - last)):
        if graph.region[position] == graph.region[last]:
            for node in flow.nodes_at(position):
                if node not in laid.nodes and not words.isdisjoint(node.words):
                    yield from search.at(side, node, laid)
