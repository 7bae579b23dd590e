"""Check that a name which a pattern uses twice is one tensor, and that no overruled link is missed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.capture.pieces import SPAN
from pytest_fusionscope.catalogue.ready_made import LAYOUTS, Motif
from pytest_fusionscope.dataflow.graph import Link
from pytest_fusionscope.scope.flow import Flow, Node, Operand
from pytest_fusionscope.scope.search import Laid

_LONGEST_TRAIL = 4


class Agreement(NamedTuple):
    # The links that the pattern says are wrong.
    overruled: tuple[Link, ...]
    # How many of those were a result's first reading, which takes more evidence to overrule.
    cost: int
    # Pairs of kernels that it takes to read one tensor, where the links do not show that.
    assumed: tuple[tuple[int, int], ...]
    # The links that follow from that.
    implied: tuple[Link, ...]


class _Step(NamedTuple):
    """An operand on the way back through copies. `value` is what it firmly reads, if that is known."""

    operand: Operand
    value: object
    is_recorded: bool


def value_of(flow: Flow, operand: Operand) -> object:
    link = operand.link
    if operand.inner:
        return operand.inner, 0
    if flow.graph.facts and (recorded := flow.graph.tensor_read(operand.reader, operand.slot)):
        return recorded
    if link is None or not link.firm:
        return None
    if link.producer < 0 or len(flow.parts_of(link.producer)) == 1:
        return link.producer, link.output_slot
    return flow.parts_of(link.producer)[-1] if flow.source(operand) is None else flow.source(operand), 0


def agreement(flow: Flow, motif: Motif, laid: Laid) -> Agreement | None:
    """None if the graph contradicts the pattern."""
    inside = {*laid.nodes, *laid.copies}
    overruled = [
        link
        for edge in laid.edges
        if (link := edge.operand.link) and flow.source(edge.operand) is not edge.source
    ]
    trails: dict[str | None, list[list[_Step]]] = defaultdict(list)
    for name, operand in laid.inputs:
        trail = list(_trail(flow, operand, LAYOUTS | motif.through, inside))
        # An input of the pattern cannot be one of its own results.
        if flow.source(last := trail[-1].operand) in inside:
            if not last.link:
                return None
            overruled.append(last.link)
        trails[name].append(trail)
    assumed, implied = [], []
    for name, uses in trails.items():
        first, *others = sorted(uses, key=lambda trail: trail[0].operand.reader)
        for other in others if name else ():
            if _meet(first, other):
                continue
            if not (pair := _could_meet(first, other)):
                return None
            kept, moved = pair
            if not motif.distinctive and _is_far_fetched(flow, kept.operand, moved.operand, inside):
                return None
            assumed.append((first[0].operand.reader, other[0].operand.reader))
            overruled += [moved.operand.link] if moved.operand.link else []
            if kept.value is not None and (link := kept.operand.link):
                reader, slot = moved.operand[:2]
                implied.append(link._replace(consumer=reader, input_slot=slot, evidence=Evidence.SHAPE))
    wrong = tuple(dict.fromkeys(overruled))
    if any(link.firm and link.evidence is not Evidence.SHAPE for link in wrong):
        return None
    used = {member for node in inside for member in node.members} | {link.producer for link in implied}
    # A second reading of a result is only a guess: the input may as well come from outside the block.
    first_readings = [link for link in wrong if _is_first_reading(flow, link)]
    if not all(k.producer in used or _has_another_reader(flow, k) for k in first_readings):
        return None
    cost = sum(link.firm or link.producer not in used for link in first_readings)
    return Agreement(wrong, cost, tuple(assumed), tuple(implied))


def _is_first_reading(flow: Flow, link: Link) -> bool:
    readings = flow.graph.outputs[link.producer] if link.producer >= 0 else ()
    return link == next((each for each in readings if each.output_slot == link.output_slot), None)


def _trail(flow: Flow, operand: Operand, through: frozenset[str], inside: set[Node]) -> Iterator[_Step]:
    for _ in range(_LONGEST_TRAIL):
        source = flow.source(operand)
        value = None if source in inside else value_of(flow, operand)
        yield _Step(operand, value, flow.is_recorded(operand))
        if (
            value is None
            or not source
            or not source.operands
            or source.parts
            or through.isdisjoint(source.words)
        ):
            return
        operand = source.operands[0]


def _meet(one: list[_Step], other: list[_Step]) -> bool:
    return any(mine.value is not None and mine.value == theirs.value for mine in one for theirs in other)


def _could_meet(first: list[_Step], later: list[_Step]) -> tuple[_Step, _Step] | None:
    """A step to keep, and one that would read the same tensor. Best is to move one that has no firm link."""
    pairs = [
        (kept, moved)
        for one, other in ((first, later), (later, first))
        for kept in one
        for moved in other
        if (kept.operand.key == moved.operand.key or None in (kept.operand.key, moved.operand.key))
        and not (moved.operand.inner or moved.is_recorded)
        and (kept.value is None or not kept.operand.link or kept.operand.link.producer < moved.operand.reader)
        and (moved.value is None or not moved.operand.link or moved.operand.link.evidence is Evidence.SHAPE)
    ]
    return min(pairs, key=lambda pair: (pair[1].value is not None, pair[0].value is None), default=None)


def _is_far_fetched(flow: Flow, kept: Operand, moved: Operand, inside: set[Node]) -> bool:
    """The one was made in another shape than both read, or the other has a newer source of its own."""

    def is_as_made(operand: Operand) -> bool | None:
        source = flow.source(operand)
        if not (source and source.result and operand.tensor) or source in inside:
            return None
        return (source.result.shape or ())[-1:] == (operand.tensor.shape or ())[-1:]

    is_newer = bool(moved.link and moved.link.producer > kept.reader)
    return is_as_made(kept) is False or (is_newer and bool(is_as_made(moved)))


def _has_another_reader(flow: Flow, link: Link) -> bool:
    """Every result is read, so a pattern may leave one unread only if another kernel could be its reader."""
    graph = flow.graph
    if any(k.consumer != link.consumer and k.firm for k in graph.outputs[link.producer]):
        return True
    made = (graph.kernels[link.producer].outputs or ())[link.output_slot or 0]
    return any(
        operand.key == (made.dtype, made.elements)
        and not (operand.link and _is_first_reading(flow, operand.link))
        for position in range(link.producer + 1, min(len(graph), link.consumer + SPAN))
        if position != link.consumer
        for node in flow.parts_of(position)
        for operand in node.operands or ()
    )
