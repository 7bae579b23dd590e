"""The Casts and copies round a match that go away with it."""

from __future__ import annotations

from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.catalogue.ready_made import VIEWS, Motif
from pytest_fusionscope.scope.bindings import Agreement
from pytest_fusionscope.scope.flow import Flow, Node, Operand
from pytest_fusionscope.scope.search import Laid


def take_copies(
    flow: Flow, motif: Motif, laid: Laid, agreed: Agreement, nodes: list[Node]
) -> tuple[dict[Operand, Operand], Node]:
    """Add the copies of its inputs that stand among its kernels, and Casts to fp32 and back round it.

    Returns what each input is before those copies, and the node that gives the result after them.
    """
    root, first = laid.nodes[0], min(node.members[0] for node in nodes)
    held = {member for node in nodes for member in node.members}
    is_vector = motif.widens_inside or not any(flow.graph.kernels[member].is_cube for member in held)
    after = _cast_after(flow, root) if is_vector else None
    outer: dict[Operand, Operand] = {}
    widened: set[str] = set()
    for read in sorted((operand for _, operand in laid.inputs), key=lambda operand: operand.reader):
        operand = read
        while (copy := flow.source(operand)) and copy.operands and operand.link not in agreed.overruled:
            if copy.parts or motif.through.isdisjoint(copy.words) or not _only_for(flow, copy, held):
                break
            narrow = copy.operands[0].tensor
            widens = "cast" in copy.words and is_vector and _is_wider(copy.result, narrow)
            undone = after and after.result and narrow and after.result.dtype == narrow.dtype
            is_firm = not operand.link or operand.link.firm or first - copy.position <= 2
            # Each gradient of a backward pass gathers the incoming one for itself.
            is_own = copy.position > first or (motif.is_backward and operand.link and operand.link.helps)
            if not is_firm or not (is_own or (widens and (motif.becomes or undone))):
                break
            if len(flow.parts_of(copy.position)) > 1 and copy.position not in held:
                break
            nodes += [copy] if copy not in nodes else []
            held.add(copy.position)
            widened |= {narrow.dtype} if widens and narrow else set()
            operand = copy.operands[0]
        outer[read] = operand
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
        return outer, after
    return outer, root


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


def take_neighbours(flow: Flow, motif: Motif, nodes: list[Node], last: Node) -> Node:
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


def takes_whole_kernels(flow: Flow, nodes: list[Node]) -> bool:
    """It cannot replace half of a compiler-fused kernel, unless the other half only copies."""
    return all(
        part in nodes or flow.current(part) in (*nodes, None) or "cast" in part.words
        for node in nodes
        for member in node.members
        for part in flow.parts_of(member)
    )
