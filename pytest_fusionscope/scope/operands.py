"""What a laid pattern has bound, in the catalogue's terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.capture.work import is_tiled
from pytest_fusionscope.catalogue.operands import Bound, Operands
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.catalogue.snippets import held_as
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.dataflow.likeness import Shape
from pytest_fusionscope.scope.bindings import value_of
from pytest_fusionscope.scope.flow import Flow, Node, Operand
from pytest_fusionscope.scope.pointwise import value_at
from pytest_fusionscope.scope.run import Run
from pytest_fusionscope.scope.search import Laid

# A pattern names these because they take a part or another order.
_VIEWING = frozenset({"@slice", "transpose"})


def recorded_at(graph: Graph, position: int) -> Recorded | None:
    facts = graph.facts.get(position)
    if not facts or not facts.recording:
        return None
    return Recorded(facts.recording.operators, facts.index, facts.arguments, facts.varying)


def recorded_operators(graph: Graph, members: Members) -> frozenset[int]:
    """A helper's operator counts only through its main kernel."""
    facts = (graph.facts[member] for member in members if member in graph.facts)
    return frozenset(each.index for each in facts if not each.is_helper)


def read_at(graph: Graph, position: int, slot: int | None) -> RecordedTensor | None:
    """What the model passed for a kernel's input, before any helper prepared it."""
    if not (recorded := recorded_at(graph, position)):
        return None
    facts = graph.facts[position]
    if slot in facts.taken:
        return recorded.inputs[facts.taken[slot]]
    if slot in facts.views:
        return RecordedTensor(recorded.operators, recorded.index, facts.views[slot])
    helper = next((link.producer for link in graph.inputs[position] if link.helps), -1)
    return read_at(graph, helper, 0) if facts.is_helper and helper >= 0 else None


def made_at(graph: Graph, position: int) -> RecordedTensor | None:
    """A kernel's first result. For a helper that prepares an input, that input."""
    if not (recorded := recorded_at(graph, position)):
        return None
    facts = graph.facts[position]
    if facts.is_helper and not facts.given and any(link.helps for link in graph.outputs[position]):
        return read_at(graph, position, 0)
    return recorded.result(facts.given.get(0, 0))


def reads_other_views(graph: Graph, motif: Motif, laid: Laid) -> bool:
    """A recording shows that a name's reads take other parts of its tensor, or take it in another order.

    Links cannot show that, since they lead to whoever wrote the memory.
    """
    if not graph.facts or motif.is_backward:  # autograd transposes what it reads, and no call is written
        return False
    selections: dict[str, object] = {}
    for name, operand in laid.inputs:
        if not name or any(operand in (n.operands or ()) for n in laid.nodes if n.words & _VIEWING):
            continue
        seen = read_at(graph, operand.reader, operand.slot)
        if seen and selections.setdefault(name, seen.selection) != seen.selection:
            return True
    return False


def first_look(flow: Flow, laid: Laid, run: Run) -> Operands:
    """Enough to tell whether it is the motif's mathematics. Most laid patterns get no further."""
    bound = {name: _value(flow, each, laid) for name, each in laid.inputs[::-1] if name}
    for name, node in (*laid.named, ("result", laid.nodes[0])):
        bound[name] = _operator(flow, node)
    words = frozenset().union(*(node.words for node in laid.nodes))
    members = tuple(sorted({member for node in (*laid.nodes, *laid.copies) for member in node.members}))
    return Operands(bound, run.chips, run.trains, words, partial(value_at, flow.graph, members))


def _value(flow: Flow, operand: Operand, laid: Laid) -> Bound:
    source = flow.source(operand) if operand.link and operand.link.firm else None
    words, result = (
        (source.words, source.result) if source and source not in laid.nodes else (frozenset(), None)
    )
    return Bound(operand.tensor, source=value_of(flow, operand), made_by=words, made_as=result)


def _operator(flow: Flow, node: Node) -> Bound:
    recorded = None if node.parts else recorded_at(flow.graph, node.position)
    return Bound(node.result, node.words, node.inputs, recorded=recorded)


def in_full(
    flow: Flow,
    motif: Motif,
    laid: Laid,
    run: Run,
    outer: Mapping[Operand, Operand],
    last: Node,
    members: Members,
) -> Operands:
    """With all that a call is written from. `outer` and `last` take in the copies round the match."""
    binder = _Binder(flow, laid, outer)
    # Of several reads of one value, only some may show the Cast before it.
    reads = sorted(laid.inputs, key=lambda read: outer.get(read[1], read[1]) == read[1])
    bound = {name: binder.value(operand) for name, operand in reversed(reads) if name}
    bound |= {name: binder.operator(node) for name, node in laid.named}
    bound |= {name: binder.returned(node) for name, node in laid.named if name in motif.returns}
    bound["result"] = binder.converted(laid.nodes[0], last)
    steps = tuple(map(binder.operator, sorted(laid.nodes, key=lambda node: node.position)))
    operands = first_look(flow, laid, run)
    facts = flow.graph.facts.get(members[0])
    return replace(
        operands,
        bound=bound,
        trains=run.trains or bool(facts and facts.recording and facts.recording.trains),
        steps=steps,
        operators=recorded_operators(flow.graph, members),
    )


class _Binder:
    def __init__(self, flow: Flow, laid: Laid, outer: Mapping[Operand, Operand]) -> None:
        self._flow, self._laid, self._outer = flow, laid, outer
        self._sources = {edge.operand: edge.source for edge in laid.edges}
        self._names: dict[Node | Operand, str | None] = {operand: name for name, operand in laid.inputs}
        self._names |= {node: name for name, node in laid.named}
        self._operators: dict[Node, Bound] = {}

    def operator(self, node: Node) -> Bound:
        if node not in self._operators:
            # Launch order stands in for the operands of a kernel without shapes.
            operands = node.operands or [each for each in self._sources if each.reader == node.members[0]]
            self._operators[node] = _operator(self._flow, node)._replace(
                seen=self.result_of(node),
                reads=tuple(self._read(node, operand) for operand in operands),
                inner=node.match,
                name=self._names.get(node),
            )
        return self._operators[node]

    def converted(self, node: Node, last: Node) -> Bound:
        """An operator, with the result that the model holds after the Cast `last`."""
        inner_casts = node.match["result"].casts if node.match else ()
        casts = (*inner_casts, last.position) if last is not node else inner_casts
        return self.operator(node)._replace(outer=last.result, seen=self.result_of(last), casts=casts)

    def returned(self, node: Node) -> Bound:
        """A result that the call returns too. The model may keep a Cast of it instead."""
        graph = self._flow.graph
        inside = {member for each in (*self._laid.nodes, *self._laid.copies) for member in each.members}
        casts = (each for each in self._laid.copies if "cast" in each.words and each.operands)
        kept = (each for each in casts if self._sources.get((each.operands or ())[0]) is node)
        cast = next((each for each in kept if graph.needed_outside(each.position, inside)), None)
        if cast is None or graph.needed_outside(node.position, inside):
            return self.operator(node)
        return self.converted(node, cast)

    def result_of(self, node: Node) -> RecordedTensor | None:
        return node.match["result"].seen if node.match else made_at(self._flow.graph, node.position)

    def value(self, operand: Operand) -> Bound:
        before = self._outer.get(operand, operand)
        outer, casts = self._before_helpers(before), []
        copied = operand
        while copied != before and (copy := self._flow.source(copied)) and copy.operands:
            casts += [copy.position] if "cast" in copy.words else []
            copied = copy.operands[0]
        seen = held_as(read_at(self._flow.graph, operand.reader, operand.slot), outer and outer.dtype)
        bound = _value(self._flow, operand, self._laid)
        return bound._replace(outer=outer, casts=tuple(casts), seen=seen, name=self._names.get(operand))

    def _read(self, reader: Node, operand: Operand) -> Bound:
        source = self._sources.get(operand)
        while source and source not in self._laid.nodes and source.operands:  # a copy on the way
            source = self._sources.get(source.operands[0])
        if source is None or source.position > operand.reader:
            return self.value(operand)
        read = self.operator(source)._replace(seen=read_at(self._flow.graph, operand.reader, operand.slot))
        takes_a_view = not _VIEWING.isdisjoint(reader.words | source.words)
        if takes_a_view:
            return read
        return read._replace(
            is_rearranged=_is_rearranged(read), reshaped=self._reshaped(source, operand, read)
        )

    def _reshaped(self, source: Node, operand: Operand, read: Bound) -> tuple[Shape, Shape] | None:
        made = self.result_of(source)
        if made and read.seen:
            return made.shape, read.seen.shape
        # A kernel that gathers or scatters lists the whole allocation, which is flat.
        kernels = self._flow.graph.kernels
        is_flat = (kernels[operand.reader].words | source.words) & {"@slice", "viewcopy"}
        if (
            is_flat
            or not (source.result and operand.tensor)
            or is_tiled(source.result)
            or is_tiled(operand.tensor)
        ):
            return None
        return source.result.shape or (), operand.tensor.shape or ()

    def _before_helpers(self, operand: Operand) -> Tensor | None:
        """A call that casts its own operand was given it in the dtype before."""
        cast = self._flow.source(operand) if operand.link and operand.link.within_call else None
        if cast and "cast" in cast.words and cast.operands and cast.operands[0].tensor:
            return cast.operands[0].tensor
        return operand.tensor


def _is_rearranged(read: Bound) -> bool:
    made = read.inner["result"].recorded if read.inner else read.recorded
    if not (made and read.seen):
        return False
    seen = read.seen
    while (maker := seen.maker) and maker.index > made.index and maker.is_copy and seen.is_as_written:
        seen = maker.inputs[0]
    return seen.moment > made.index and not seen.is_as_written
