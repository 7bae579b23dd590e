"""The `Pattern(sequence=...)` of extensions: regular expressions over launch order."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.catalogue.extension_types import Pattern
from pytest_fusionscope.catalogue.pattern_language import Matcher
from pytest_fusionscope.dataflow.graph import Graph, Members, connected_parts
from pytest_fusionscope.scope.objections import MAX_MEMBERS, objection_to

_TAKEN = " "  # a letter that no word matches


def find_sequences(
    graph: Graph, matcher: Matcher, kind: str, held: Collection[int]
) -> Iterator[tuple[Pattern, Members]]:
    """Every match among Vec kernels that neither `held` nor an earlier match holds."""
    if not matcher.has(kind):
        return
    letters, taken = matcher.spell(kernel.words for kernel in graph.kernels), set(held)
    for sequence in _sequences(graph, kind):
        text = "".join(_TAKEN if member in taken else letters[member] for member in sequence)
        for pattern, expression in matcher.expressions(kind):
            start = 0
            while match := expression.search(text, start):
                start, members = match.start() + 1, sequence[match.start() : match.end()]
                if _is_unit(graph, members):
                    yield pattern, members
                    taken.update(members)
                    text = text[: match.start()] + _TAKEN * len(members) + text[match.end() :]


def _sequences(graph: Graph, kind: str) -> Iterator[Members]:
    vector = [position for position, kernel in enumerate(graph.kernels) if kernel.is_vector]
    # The extension's author vouches for the chain, so a link to the kernel just before need not be firm.
    joining = (
        link
        for position in vector
        for link in graph.inputs[position]
        if (link.usable or position - link.producer <= 2)
        and link.producer >= 0
        and graph.region[link.producer] == graph.region[position]
    )
    for part in connected_parts(vector, joining):
        if len(part) > 1:
            yield part
        if kind == "vector" and len(part) > 2:
            # A side branch may be launched between two kernels of a pattern, so follow the links too.
            inside = set(part)
            yield from (path for start in part if (path := _detour(graph, start, inside)))


def _detour(graph: Graph, start: int, inside: set[int]) -> Members:
    path = [start]
    while len(path) < 4:
        onward = [k.consumer for k in graph.outputs[path[-1]] if k.firm and k.consumer in inside]
        if not onward or (len(path) == 1 and onward[0] == start + 1):
            break
        path.append(onward[0])
    return tuple(path) if len(path) > 1 else ()


def _is_unit(graph: Graph, members: Members) -> bool:
    return (
        1 < len(members) <= MAX_MEMBERS
        and len(connected_parts(members, graph.links_within(members))) == 1
        and not objection_to(graph, members)
        and not feeds_a_weight(graph, members)
    )


def feeds_a_weight(graph: Graph, members: Members) -> bool:
    """An Add that computes a norm's `1 + weight` looks like Add+norm, but is not the residual."""
    links = graph.links_within(members)
    return any(link.input_slot and graph.kernels[link.consumer].family == OpFamily.NORM for link in links)
