"""Lay the sequence of an extension's `Pattern` over kernels in launch order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.catalogue.operands import Operands
from pytest_fusionscope.catalogue.pattern_language import compiled_for
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.structure import InOrder
from pytest_fusionscope.dataflow.graph import Graph, Members, connected_parts
from pytest_fusionscope.scope.flow import Flow
from pytest_fusionscope.scope.matches import Match, weakest
from pytest_fusionscope.scope.objections import MAX_MEMBERS, objection_to, soon_after
from pytest_fusionscope.scope.run import Run

_TAKEN = " "  # a letter that no word matches


class _Operator(NamedTuple):
    """One kernel, or kernels that were rejoined. It has no words if an earlier pattern holds it."""

    members: Members
    words: frozenset[str] | None


def find_in_order(flow: Flow, motif: Motif, form: InOrder, run: Run) -> list[Match]:
    graph = flow.graph
    operators = [_operator_at(flow, position) for position in range(len(graph))]
    expression, letters = compiled_for(form.sequence, {op.words for op in operators if op.words})
    matches: list[Match] = []
    taken: set[int] = set()
    for sequence in _runs(graph, form.kind):
        line = list(dict.fromkeys(operators[member] for member in sequence))
        text = "".join(
            letters[op.words] if op.words and op.members[0] not in taken else _TAKEN for op in line
        )
        start = 0
        while start < len(text) and (found := expression.search(text, start)):
            if form.kind == "cube" and found.start():
                break
            members = tuple(
                sorted(member for op in line[found.start() : found.end()] for member in op.members)
            )
            is_free = bool(members) and _TAKEN not in found[0]
            if is_free and (form.kind == "advice" or (len(found[0]) > 1 and _is_unit(graph, members))):
                matches.append(_as_match(flow, motif, members, run))
                taken.update(members)
                start = found.end()
            else:
                start = found.start() + 1
    return sorted(matches, key=lambda match: match.members)


def _operator_at(flow: Flow, position: int) -> _Operator:
    if position not in flow.holder:
        return _Operator((position,), flow.graph.kernels[position].words)
    whole = flow.holder[position]
    return _Operator(whole.members, whole.words) if whole else _Operator((position,), None)


def _as_match(flow: Flow, motif: Motif, members: Members, run: Run) -> Match:
    nodes = tuple(node for member in members for node in flow.nodes_at(member))
    inputs = {"x": nodes[0].operands[0]} if nodes[0].operands else {}
    evidence = weakest(link.evidence for link in flow.graph.links_within(members))
    operands = Operands({}, run.chips, run.trains)
    return Match(motif, members, nodes, nodes[-1], inputs, {}, operands, nodes, (), (), evidence, ())


def _runs(graph: Graph, kind: str) -> Iterator[Members]:
    """The kernels among which a pattern of this kind may stand."""
    if kind in ("cube", "advice"):
        yield from (_downstream(graph, at) for at, kernel in enumerate(graph.kernels) if kernel.is_cube)
    if kind != "cube":
        yield from _vector_runs(graph, with_detours=kind == "vector")


def _downstream(graph: Graph, cube: int) -> Members:
    reached = [cube]
    for position in soon_after(graph, cube):
        is_fed = any(link.usable and link.producer in reached for link in graph.inputs[position])
        if is_fed and graph.kernels[position].is_vector:
            reached.append(position)
    return tuple(reached)


def _vector_runs(graph: Graph, *, with_detours: bool) -> Iterator[Members]:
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
        yield part
        if with_detours and len(part) > 2:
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
        len(members) <= MAX_MEMBERS
        and len(connected_parts(members, graph.links_within(members))) == 1
        and not objection_to(graph, members)
        and not _feeds_a_weight(graph, members)
    )


def _feeds_a_weight(graph: Graph, members: Members) -> bool:
    """An Add that computes a norm's `1 + weight` looks like Add+norm, but is not the residual."""
    links = graph.links_within(members)
    return any(link.input_slot and graph.kernels[link.consumer].family == OpFamily.NORM for link in links)
