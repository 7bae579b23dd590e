"""The intermediates of a match that something else reads, though the call returns only its results."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.capture.pieces import SPAN
from pytest_fusionscope.catalogue.ready_made import VIEWS
from pytest_fusionscope.dataflow.graph import Graph, Link
from pytest_fusionscope.scope.flow import Node
from pytest_fusionscope.scope.matches import Match


class OutsideRead(NamedTuple):
    text: str
    # The read is proven, and is of more than a copy, whose line the model could keep beside the call.
    is_lost: bool


def outside_reads(graph: Graph, match: Match, backward_from: int) -> Iterator[OutsideRead]:
    """The backward pass is no reader: it goes away with the forward's kernels."""
    motif = match.motif
    if motif.beside or motif.is_backward or motif.in_order:
        return
    returned = {
        match.last.position,
        *(node.position for name, node in match.named.items() if name in motif.returns),
    }
    returned.update(at for name in motif.returns for at in match.operands[name].casts)
    for node in match.nodes:
        if node.position in returned or "topk" in node.words:
            continue
        source, facts = graph.kernels[node.position].op, graph.facts.get(node.position)
        is_computed = node in match.core and node.words.isdisjoint(VIEWS)
        kept = _returned_slots(graph, match, node)
        if facts and facts.escaping - kept:
            text = f"the model reads the result of {source} later, which the call does not return"
            yield OutsideRead(text, is_computed)
        for link in graph.outputs[node.position]:
            if _may_read(graph, link, kept):
                continue
            if _is_another_reader(graph, match, node, link, backward_from):
                reader, verb = graph.kernels[link.consumer].op, "reads" if link.proven else "seems to read"
                text = f"{reader} {verb} the result of {source}, which the call does not return"
                yield OutsideRead(text, is_computed and link.proven)


def is_read_by_backward(graph: Graph, link: Link, backward_from: int) -> bool:
    facts = graph.facts.get(graph.ring.fold(link.consumer))
    return facts.backward if facts else link.consumer >= backward_from


def _returned_slots(graph: Graph, match: Match, node: Node) -> set[int]:
    """A kernel that adds and norms has the sum as its last result."""
    if "sum" not in match.motif.returns or node.words.isdisjoint({"addrmsnorm", "addlayernorm"}):
        return set()
    return set(range(1, len(graph.kernels[node.position].outputs or ()))[-1:])


def _may_read(graph: Graph, link: Link, slots: set[int]) -> bool:
    """Shapes cannot tell which of two like results a kernel reads."""
    if link.output_slot in slots:
        return True
    outputs = graph.kernels[link.producer].outputs or ()
    return not link.proven and any(outputs[slot] == outputs[link.output_slot or 0] for slot in slots)


def _is_another_reader(graph: Graph, match: Match, node: Node, link: Link, backward_from: int) -> bool:
    if link.consumer in match.members or link.consumer >= len(graph):
        return False
    if is_read_by_backward(graph, link, backward_from) or _is_unread_cast(graph, link.consumer):
        return False
    # Label smoothing reads the log-probabilities, which look just like the logits.
    smooths = "logsoftmax" in node.words and "@reduction" in graph.kernels[link.consumer].words
    return link.firm or smooths or _is_the_likely_source(graph, match, link)


def _is_unread_cast(graph: Graph, position: int) -> bool:
    """PyTorch's fallback for attention casts its probabilities back, though nobody takes them."""
    facts, is_cast = graph.facts.get(position), "cast" in graph.kernels[position].words
    return bool(is_cast and facts and not facts.is_helper and not graph.needed_outside(position, ()))


def _is_the_likely_source(graph: Graph, match: Match, link: Link) -> bool:
    """The shapes only guess this link. A distinctive motif overrules that, if another source would do."""
    if link.evidence is not Evidence.SHAPE or link.consumer > match.members[-1] + SPAN:
        return False
    if not match.motif.distinctive:
        return True
    made = (graph.kernels[link.producer].outputs or ())[link.output_slot or 0]
    others = (at for at in range(max(0, link.producer - SPAN), link.consumer) if at not in match.members)
    outside = [tensor for at in (*others, match.last.position) for tensor in graph.kernels[at].outputs or ()]
    outside += [operand.tensor for operand in match.inputs.values() if operand.tensor]
    return all((each.dtype, each.elements) != (made.dtype, made.elements) for each in outside)
