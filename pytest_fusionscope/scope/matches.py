"""Turn a pattern that was laid over the graph into a match: its kernels, operands, links and doubts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.base.vocabulary import Chip, Evidence
from pytest_fusionscope.catalogue.operands import Bound, Operands, UnrecordedError
from pytest_fusionscope.catalogue.ready_made import VIEWS, Motif
from pytest_fusionscope.dataflow.graph import Link, Members
from pytest_fusionscope.scope.bindings import Agreement, agreement, value_of
from pytest_fusionscope.scope.flow import Flow, Node, Operand
from pytest_fusionscope.scope.search import Laid

# So many operators in the right order are no chance, even where shapes allow other links.
_SELF_EVIDENT = 5
_STRONGEST_FIRST = list(Evidence)


class Run(NamedTuple):
    """What is known of the whole capture."""

    chips: tuple[Chip, ...] = ()
    trains: bool = False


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
    # The links between its kernels, and those that it shows to be wrong.
    links: tuple[Link, ...]
    overruled: tuple[Link, ...]
    evidence: Evidence
    # What the links do not show, for the user to confirm.
    doubts: tuple[str, ...]


def weakest(evidence: Iterable[Evidence]) -> Evidence:
    return max(evidence, key=_STRONGEST_FIRST.index, default=Evidence.SHAPE)


def as_match(flow: Flow, motif: Motif, laid: Laid, most_guesses: int, run: Run) -> Match | None:
    if not _holds(motif, _operands(flow, laid, {}, run)) or not (agreed := agreement(flow, motif, laid)):
        return None
    guesses = max(laid.guesses, agreed.cost)
    if guesses > min(most_guesses, len(laid.nodes) - 2 + len(motif.beside)) and guesses:
        return None
    nodes = list(dict.fromkeys((*laid.nodes, *laid.copies)))
    links = [*_links(flow, laid)]
    by_order = any(link.evidence is Evidence.ORDER for link in links) or any(
        n.result is None for n in laid.nodes
    )
    inputs, last = _take_copies(flow, motif, laid, agreed, nodes)
    if by_order:
        last = _take_neighbours(flow, motif, nodes, last)
    members = tuple(sorted({member for node in nodes for member in node.members}))
    strangers = members[-1] - members[0] + 1 - len(members)
    allowed = 0 if by_order else len(members) if guesses else len(flow.graph)
    if strangers > allowed or not _takes_whole_kernels(flow, nodes):
        return None
    doubts = _doubts(flow, laid, agreed, links) if len(laid.nodes) < _SELF_EVIDENT else ()
    return Match(
        motif,
        members,
        tuple(nodes),
        last,
        inputs,
        dict(laid.named),
        _operands(flow, laid, {name: operand.tensor for name, operand in inputs.items()}, run),
        (*links, *agreed.implied),
        agreed.overruled,
        Evidence.ORDER if by_order and not links else weakest(link.evidence for link in links),
        tuple(dict.fromkeys(doubts)),
    )


def _holds(motif: Motif, operands: Operands) -> bool:
    try:
        return motif.where(operands)
    except UnrecordedError:
        return True


def _operands(flow: Flow, laid: Laid, outer: dict[str, Tensor | None], run: Run) -> Operands:
    bound = {
        name: Bound(each.tensor, source=value_of(flow, each)) for name, each in laid.inputs[::-1] if name
    }
    for name, node in (*laid.named, ("result", laid.nodes[0])):
        bound[name] = Bound(node.result, node.words, node.inputs)
    return Operands(bound, outer, *run)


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


def _take_copies(
    flow: Flow, motif: Motif, laid: Laid, agreed: Agreement, nodes: list[Node]
) -> tuple[dict[str, Operand], Node]:
    """Add the copies of its inputs that stand among its kernels, and Casts to fp32 and back round it."""
    root, first = laid.nodes[0], min(node.members[0] for node in nodes)
    held = {member for node in nodes for member in node.members}
    is_vector = not any(flow.graph.kernels[member].is_cube for member in held)
    after = _cast_after(flow, root) if is_vector else None
    inputs: dict[str, Operand] = {}
    widened: set[str] = set()
    for name, operand in sorted(laid.inputs, key=lambda each: each[1].reader):
        while (copy := flow.source(operand)) and copy.operands and operand.link not in agreed.overruled:
            if copy.parts or motif.through.isdisjoint(copy.words) or not _only_for(flow, copy, held):
                break
            narrow = copy.operands[0].tensor
            widens = "cast" in copy.words and is_vector and _is_wider(copy.result, narrow)
            undone = after and after.result and narrow and after.result.dtype == narrow.dtype
            is_firm = not operand.link or operand.link.firm or first - copy.position <= 2
            if not is_firm or not (copy.position > first or (widens and (motif.becomes or undone))):
                break
            if len(flow.parts_of(copy.position)) > 1 and copy.position not in held:
                break
            nodes += [copy] if copy not in nodes else []
            held.add(copy.position)
            widened |= {narrow.dtype} if widens and narrow else set()
            operand = copy.operands[0]
        if name:
            inputs.setdefault(name, operand)
    narrow_inputs = {operand.tensor.dtype for _, operand in laid.inputs if operand.tensor}
    if (
        after
        and after.result
        and (
            after.result.dtype in widened | (narrow_inputs if motif.becomes else set())
            or after.position == root.position
        )
    ):
        nodes.append(after)
        return inputs, after
    return inputs, root


def _is_wider(one: Tensor | None, other: Tensor | None) -> bool:
    return bool(one and other and (one.bytes or 0) > (other.bytes or 0) and "INT" not in other.dtype)


def _only_for(flow: Flow, copy: Node, held: set[int]) -> bool:
    """A much later reader is the backward pass, or chance."""
    readers = (link.consumer for link in flow.graph.outputs[copy.position] if link.firm)
    return all(reader in held or reader > max(held) + 1 for reader in readers)


def _cast_after(flow: Flow, root: Node) -> Node | None:
    parts = flow.parts_of(root.position)
    if root in parts[:-1]:
        following = flow.current(parts[parts.index(root) + 1])
    else:
        readers = [link.consumer for link in flow.graph.outputs[root.position] if link.firm]
        if not readers or readers[0] >= len(flow.graph) or len(flow.parts_of(readers[0])) > 1:
            return None
        following = flow.current(flow.parts_of(readers[0])[0])
    is_cast = following and "cast" in following.words and not following.parts
    return following if is_cast and following and _is_wider(root.result, following.result) else None


def _take_neighbours(flow: Flow, motif: Motif, nodes: list[Node], last: Node) -> Node:
    """Without shapes, the copies among its kernels are taken to be its own, and so are Casts round it."""
    held = {member for node in nodes for member in node.members}
    margin = 1 if motif.becomes else 0
    for position in range(max(0, min(held) - margin), min(len(flow.graph), max(held) + margin + 1)):
        words = (VIEWS if motif.becomes else motif.through) if min(held) < position < max(held) else {"cast"}
        for node in flow.nodes_at(position) if position not in held else ():
            if not node.parts and node.result is None and not node.words.isdisjoint(words):
                nodes.append(node)
                last = node if position > last.position else last
    return last


def _takes_whole_kernels(flow: Flow, nodes: list[Node]) -> bool:
    """It cannot replace half of a compiler-fused kernel, unless the other half only copies."""
    return all(
        part in nodes or flow.current(part) in (*nodes, None) or "cast" in part.words
        for node in nodes
        for member in node.members
        for part in flow.parts_of(member)
    )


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
        yield "confirm that each kernel reads the one before, or collect again with shapes (Level1)"
