"""Turn a pattern that was laid over the graph into a match: its kernels, operands, links and doubts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.catalogue.operands import Operands, UnrecordedError
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.dataflow.graph import Link, Members
from pytest_fusionscope.scope.bindings import Agreement, agreement
from pytest_fusionscope.scope.copies import take_copies, take_neighbours, takes_whole_kernels
from pytest_fusionscope.scope.flow import Flow, Node, Operand
from pytest_fusionscope.scope.operands import first_look, in_full, reads_other_views
from pytest_fusionscope.scope.run import Run
from pytest_fusionscope.scope.search import Laid

# So many operators in the right order are no chance, even where shapes allow other links.
_SELF_EVIDENT = 5
_STRONGEST_FIRST = list(Evidence)


@dataclass(frozen=True, eq=False)
class Match:
    motif: Motif
    members: Members
    nodes: tuple[Node, ...]
    # The node that gives its result, and its inputs by name.
    last: Node
    inputs: dict[str, Operand]
    named: dict[str, Node]
    operands: Operands
    # Its nodes without the copies.
    core: tuple[Node, ...]
    # The links between its kernels, and those that it shows to be wrong.
    links: tuple[Link, ...]
    overruled: tuple[Link, ...]
    evidence: Evidence
    # What the links do not show, for the user to confirm.
    doubts: tuple[str, ...]


def weakest(evidence: Iterable[Evidence]) -> Evidence:
    return max(evidence, key=_STRONGEST_FIRST.index, default=Evidence.SHAPE)


def as_match(flow: Flow, motif: Motif, laid: Laid, most_guesses: int, run: Run) -> Match | None:
    if not is_the_motif(motif, first_look(flow, laid, run)) or not (agreed := agreement(flow, motif, laid)):
        return None
    guesses = max(laid.guesses, agreed.cost)
    if guesses > min(most_guesses, _affordable(motif, laid)) or reads_other_views(flow.graph, motif, laid):
        return None
    nodes = list(dict.fromkeys((*laid.nodes, *laid.copies)))
    links = [*_links(flow, laid)]
    by_order = any(link.evidence is Evidence.ORDER for link in links) or any(
        n.result is None for n in laid.nodes
    )
    outer, last = take_copies(flow, motif, laid, agreed, nodes)
    if by_order:
        last = take_neighbours(flow, motif, nodes, last)
    members = tuple(sorted({member for node in nodes for member in node.members}))
    strangers = members[-1] - members[0] + 1 - len(members)
    allowed = 0 if by_order else len(members) if guesses else len(flow.graph)
    if strangers > allowed or not takes_whole_kernels(flow, nodes):
        return None
    inputs: dict[str, Operand] = {}
    for name, operand in sorted(laid.inputs, key=lambda each: each[1].reader):
        if name:
            inputs.setdefault(name, outer[operand])
    doubts = _doubts(flow, laid, agreed, links) if len(laid.nodes) < _SELF_EVIDENT else ()
    return Match(
        motif,
        members,
        tuple(nodes),
        last,
        inputs,
        dict(laid.named),
        in_full(flow, motif, laid, run, outer, last, members),
        tuple(laid.nodes),
        (*links, *agreed.implied),
        agreed.overruled,
        weakest(link.evidence for link in links) if links else _without_links(flow, laid, by_order),
        tuple(dict.fromkeys(doubts)),
    )


def _affordable(motif: Motif, laid: Laid) -> int:
    """How many guesses it may take. Shapes never show a second reading of a result, so any motif may ask."""
    firmly_read = {edge.source for edge in laid.edges if not edge.guessed}
    second_readings = sum(edge.guessed and edge.source in firmly_read for edge in laid.edges)
    return max(second_readings, len(laid.nodes) - 2 + len(motif.beside) if motif.distinctive else 0)


def _without_links(flow: Flow, laid: Laid, by_order: bool) -> Evidence:
    """Its kernels only share an input."""
    if all(flow.is_recorded(operand) for _, operand in laid.inputs) and laid.inputs:
        return Evidence.RECORDED
    return Evidence.ORDER if by_order else Evidence.SHAPE


def is_the_motif(motif: Motif, operands: Operands) -> bool:
    try:
        return motif.where(operands)
    except UnrecordedError:
        return True


def _links(flow: Flow, laid: Laid) -> Iterator[Link]:
    for operand, source, slot, _ in laid.edges:
        if operand.inner:
            continue
        known = (k for k in flow.graph.inputs[operand.reader] if k.producer == source.position)
        link = next((k for k in known if k.input_slot in (operand.slot, None)), None)
        if link is None:
            evidence = Evidence.SHAPE if operand.tensor and source.result else Evidence.ORDER
            link = Link(source.position, operand.reader, evidence, False, slot, operand.slot)
        yield link._replace(firm=link.evidence is not Evidence.ORDER)


def _doubts(flow: Flow, laid: Laid, agreed: Agreement, links: list[Link]) -> Iterator[str]:
    def name(position: int) -> str:
        return flow.graph.kernels[position].op

    for edge in laid.edges:
        if edge.guessed:
            reader, source = name(edge.operand.reader), name(edge.source.position)
            yield f"confirm that {reader} reads the result of {source}: the shapes allow other readings"
    for one, other in agreed.assumed:
        yield f"confirm that {name(one)} and {name(other)} read one tensor, which the capture does not show"
    kernels = flow.graph.kernels
    if any(link.evidence is Evidence.ORDER and kernels[link.consumer].inputs is None for link in links):
        yield "confirm that each kernel reads the one before, or collect again with shapes"
