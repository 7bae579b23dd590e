"""A block's graph as the matcher sees it: operators and their operands, built only where it looks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_fusionscope.base.tensors import Tensor, Tensors, loses_values
from pytest_fusionscope.base.vocabulary import Evidence, OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.operands import Operands
from pytest_fusionscope.catalogue.words import pattern_words, words_of
from pytest_fusionscope.dataflow.graph import Graph, Link, Members
from pytest_fusionscope.dataflow.likeness import data_inputs

# How far back a pattern may look for a producer that the links do not give.
_GUESS_REACH = 16
_BINARY = frozenset({"sum", "difference", "product", "quotient", "maximum", "minimum"})
# c / x, c - x and c ** x.
_WITH_THE_NUMBER_FIRST = {
    "div": "reciprocal",
    "sub": "complement",
    "rsub": "complement",
    "pow": "exponential",
}


class Operand(NamedTuple):
    """`tensor` is None where only launch order is known. `inner` is its source inside a fused kernel."""

    reader: int
    slot: int | None
    tensor: Tensor | None
    link: Link | None = None
    inner: Node | None = None

    @property
    def key(self) -> tuple[str, int | None] | None:
        return (self.tensor.dtype, self.tensor.elements) if self.tensor else None


# Never changed, but freezing would treble the cost of making one for each kernel.
@dataclass(slots=True, eq=False)
class Node:
    """One operator: a kernel, a part of a compiler-fused kernel, or kernels that were rejoined."""

    members: Members
    words: frozenset[str]
    # None where the capture does not say how many it has.
    operands: tuple[Operand, ...] | None
    result: Tensor | None
    # For a rejoined operator, the nodes that it stands for, and what they bound.
    parts: tuple[Node, ...] = ()
    match: Operands | None = None

    @property
    def position(self) -> int:
        return self.members[-1]

    @property
    def inputs(self) -> Tensors | None:
        known = tuple(operand.tensor for operand in self.operands or () if operand.tensor)
        return known if self.operands and len(known) == len(self.operands) else None


class Flow:
    def __init__(self, graph: Graph, further_words: Mapping[int, Iterable[str]]) -> None:
        self.graph = graph
        self._further = further_words
        self._nodes: dict[int, tuple[Node, ...]] = {}
        # A node inside a rejoined operator stands for that operator if it gives its result, else for nothing.
        self._replaced: dict[Node, Node | None] = {}
        self._regions: dict[frozenset[str], set[int]] = {}
        self._rejoined: set[int] = set()
        # For a kernel that an operator holds: that operator, or None if no later pattern may take it.
        self.holder: dict[int, Node | None] = {}
        self.at_word: dict[str, list[int]] = defaultdict(list)
        alike: dict[frozenset[str], list[int]] = defaultdict(list)
        for position, kernel in enumerate(graph.kernels):
            alike[kernel.words].append(position)
            for part in kernel.launch.parts:
                alike[words_of(part)].append(position)
        for words, positions in alike.items():
            for word in pattern_words(words, None):
                self.at_word[word] += positions
        for word, reversal in _WITH_THE_NUMBER_FIRST.items():
            if word in self.at_word:
                self.at_word[reversal] += self.at_word[word]
        for position, added in further_words.items():
            for word in added:
                self.at_word[word].append(position)

    def regions_with(self, words: frozenset[str]) -> set[int]:
        if words not in self._regions:
            region = self.graph.region
            self._regions[words] = {region[at] for word in words for at in self.at_word.get(word, ())}
        return self._regions[words]

    def reads_by_its_links(self, position: int) -> bool:
        """Unlike a fused kernel, a rejoined operator, or one that has only launch order to go by."""
        kernels = self.graph.kernels
        kernel = kernels[position]
        return (
            position not in self._rejoined
            and kernels[position - 1].outputs is not None
            and not kernel.launch.parts
            and any(tensor.shape != (1,) and tensor.dtype != "INT64" for _, tensor in data_inputs(kernel))
        )

    def parts_of(self, position: int) -> tuple[Node, ...]:
        """The kernel's own operators, whatever has been made of them since."""
        return self._nodes.get(position) or self._nodes.setdefault(position, self._expanded(position))

    def nodes_at(self, position: int) -> list[Node]:
        return [node for part in self.parts_of(position) if (node := self.current(part))]

    def may_read(self, position: int, sizes: set[int | None]) -> bool:
        """False only if it cannot read tensors of all these sizes. It spares building its nodes."""
        inputs = self.graph.kernels[position].inputs
        if not inputs or sizes.issubset([tensor.elements for tensor in inputs]):
            return True
        return not self.reads_by_its_links(position)

    def current(self, node: Node | None) -> Node | None:
        while node in self._replaced:
            node = self._replaced[node]
        return node

    def result_of(self, position: int, slot: int | None) -> Node | None:
        """A fused kernel that also stores an intermediate lists its results in order."""
        parts = self.parts_of(position)
        if len(parts) == 1:
            return self.current(parts[0])
        outputs = self.graph.kernels[position].outputs or ()
        back = 1 if slot is None else min(len(parts), len(outputs) - slot)
        return self.current(parts[-back])

    def source(self, operand: Operand) -> Node | None:
        """The node that the links give for it, firmly or not."""
        if operand.inner:
            return self.current(operand.inner)
        link = operand.link
        return self.result_of(link.producer, link.output_slot) if link and link.producer >= 0 else None

    def is_recorded(self, operand: Operand) -> bool:
        return bool(self.graph.facts) and self.graph.tensor_read(operand.reader, operand.slot) is not None

    def other_sources(self, operand: Operand) -> Iterator[tuple[Node, int | None]]:
        """Earlier results that it could be reading instead, nearest first, each with its slot."""
        link, graph = operand.link, self.graph
        if operand.inner or (link and link.evidence is not Evidence.SHAPE):
            return
        is_recorded, key = self.is_recorded(operand), operand.key
        for position in range(operand.reader - 1, max(-1, operand.reader - _GUESS_REACH), -1):
            if graph.region[position] != graph.region[operand.reader]:
                return
            if is_recorded and position in graph.facts:
                continue
            outputs = graph.kernels[position].outputs
            if operand.tensor is None or outputs is None:
                slots: Iterable[int | None] = (None,)
            else:
                slots = [at for at, each in enumerate(outputs) if (each.dtype, each.elements) == key]
            for slot in slots:
                is_new = not link or (position, slot) != (link.producer, link.output_slot)
                if is_new and (node := self.result_of(position, slot)):
                    yield node, slot

    def rejoin(self, whole: Node, last: Node) -> None:
        self._replaced |= dict.fromkeys(whole.parts)
        self._replaced[last] = whole
        self.holder |= dict.fromkeys(whole.members, whole)
        self._rejoined.add(last.position)
        self._regions.clear()
        for word in whole.words:
            self.at_word[word].append(last.position)

    def withdraw(self, nodes: Sequence[Node]) -> None:
        """They belong to an operator, and no later pattern may take them."""
        self._replaced |= dict.fromkeys(nodes)
        self.holder |= dict.fromkeys(member for node in nodes for member in node.members)

    def _expanded(self, position: int) -> tuple[Node, ...]:
        kernel = self.graph.kernels[position]
        operands = self._operands(position, kernel)
        result = kernel.outputs[0] if kernel.outputs else None
        if parts := kernel.launch.parts:
            return _fused_nodes(position, kernel, parts, operands)
        words = pattern_words(kernel.words, None if operands is None else len(operands))
        if operands is None and kernel.launch.call == "Adds":
            words -= {"sum"}
        if "rsub" in words and operands:
            operands = operands[::-1]
        if self._takes_a_number_first(position, operands):
            words = _with_the_number_first(words)
        if kernel.launch.call.startswith("Inplace"):
            words |= {"@inplace"}
        if facts := self.graph.facts.get(position):
            words |= facts.words
        words = _told_apart(words.union(self._further.get(position, ())), operands, result)
        return (Node((position,), words, operands, result),)

    def _takes_a_number_first(self, position: int, operands: Sequence[Operand] | None) -> bool:
        kernel, facts = self.graph.kernels[position], self.graph.facts.get(position)
        if operands and (len(operands) > 1 or operands[0].slot):
            return len(operands) == 1
        # A trace lists no number among the inputs, and a capture without shapes lists nothing.
        if "rsub" in kernel.words or kernel.launch.call.startswith("Rsub"):
            return True
        return bool(facts and "pow" in kernel.words and [v.argument for v in facts.operands] == ["exponent"])

    def _operands(self, position: int, kernel: Kernel) -> tuple[Operand, ...] | None:
        if kernel.family is OpFamily.FILL:
            return ()
        links = {link.input_slot: link for link in self.graph.inputs[position]}
        found = [Operand(position, slot, tensor, links.get(slot)) for slot, tensor in data_inputs(kernel)]
        if kernel.family is OpFamily.ELEMENTWISE and len(found) > 1:
            # Some exports show a scalar as [1].
            found = [each for each in found if each.tensor and each.tensor.shape != (1,)] or found[:1]
        if "viewcopy" in kernel.words:  # sizes and strides stand between its target and its source
            found = [each for each in found if each.tensor and each.tensor.dtype != "INT64"]
        # Scalars are too alike to be linked by shape, so a kernel that reads nothing else has only its order.
        return tuple(found) or None


def _with_the_number_first(words: frozenset[str]) -> frozenset[str]:
    """It keeps only its family, so that no pattern for x - c or x / c takes it."""
    reversals = {reversal for word, reversal in _WITH_THE_NUMBER_FIRST.items() if word in words}
    kept = {word for word in words if word.startswith("@") or word == "rsub"}
    return frozenset(kept | reversals) if reversals else words


def _told_apart(
    words: frozenset[str], operands: Sequence[Operand] | None, result: Tensor | None
) -> frozenset[str]:
    """A Cast that does more than round is mathematics, and no pattern may pass over it as a copy."""
    before = operands[0].tensor if operands and "cast" in words else None
    if before and result and loses_values(before.dtype, result.dtype):
        return words - {"cast"} | {"@lossy_cast"}
    return words


def _fused_nodes(
    position: int, kernel: Kernel, parts: tuple[str, ...], operands: tuple[Operand, ...] | None
) -> tuple[Node, ...]:
    """Each operator takes the result before it. The kernel's inputs go, in order, to those that take two."""
    # A scalar keeps its slot, which tells which operator takes it.
    by_slot = {operand.slot: operand for operand in operands or ()}
    slots = iter(range(len(kernel.inputs or ())))
    nodes: list[Node] = []
    for index, part in enumerate(parts):
        own = [Operand(position, None, nodes[-1].result, inner=nodes[-1])] if nodes else []
        wanted = (2 if words_of(part, 2) & _BINARY else 1) - len(own)
        own += [by_slot[slot] for _, slot in zip(range(wanted), slots, strict=False) if slot in by_slot]
        tensors = [operand.tensor for operand in own if operand.tensor]
        result = max(tensors, key=lambda tensor: tensor.elements or 0, default=None)
        words = words_of(part, len(own) if operands else None)
        if len(own) == 1 and own[0].slot:
            words = _with_the_number_first(words)
        if kernel.outputs and (index == len(parts) - 1 or words & {"cast", "@reduction"}):
            last = kernel.outputs[-1]
            result = result._replace(dtype=last.dtype) if result and "cast" in words else last
        words = _told_apart(words, own, result)
        nodes.append(Node((position,), words, tuple(own) if operands else None, result))
    return tuple(nodes)
