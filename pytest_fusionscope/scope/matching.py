"""Find catalogue patterns in a graph, and name any set of kernels by the pattern that it forms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_fusionscope.base.vocabulary import OpFamily, Rule
from pytest_fusionscope.catalogue.extension_types import Pattern
from pytest_fusionscope.catalogue.pattern_language import Matcher
from pytest_fusionscope.catalogue.patterns import LAYOUT_CHAIN
from pytest_fusionscope.dataflow.graph import Graph, Members, connected_parts
from pytest_fusionscope.scope.objections import MAX_MEMBERS, objection_to

_TAKEN = " "  # a letter that no word matches


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    members: Members
    rule: Rule
    pattern: Pattern | None = None
    # Whether the pattern accounts for every member, so that its ready-made operator replaces the unit.
    whole: bool = False

    @property
    def ready_made(self) -> str | None:
        return self.pattern.operator if self.pattern and self.whole else None

    @property
    def rejoined(self) -> bool:
        return self.whole and self.pattern is not None and self.pattern.kind == "rejoin"


class Node(NamedTuple):
    """One kernel, or one rejoined chain that counts as the operator it makes up."""

    members: Members
    words: frozenset[str]


class Patterns:
    def __init__(self, graph: Graph, matcher: Matcher) -> None:
        self.graph = graph
        self.matcher = matcher
        self._letters = matcher.spell(kernel.words for kernel in graph.kernels)
        self._taken: set[int] = set()
        self._plain = [Node((position,), kernel.words) for position, kernel in enumerate(graph.kernels)]
        self._nodes = list(self._plain)

    def claim(self, kind: str) -> list[Candidate]:
        """Every match among Vec kernels that no earlier match holds."""
        found = []
        for sequence in self._sequences(kind):
            text = "".join(_TAKEN if member in self._taken else self._letters[member] for member in sequence)
            for pattern, expression in self.matcher.expressions(kind):
                start = 0
                while match := expression.search(text, start):
                    start, members = match.start() + 1, sequence[match.start() : match.end()]
                    if self._is_unit(members):
                        found.append(
                            Candidate(
                                members, Rule.REJOINED if kind == "rejoin" else Rule.VECTOR, pattern, True
                            )
                        )
                        self._taken.update(members)
                        text = text[: match.start()] + _TAKEN * len(members) + text[match.end() :]
        for candidate in found:
            if candidate.pattern and (op := candidate.pattern.becomes):
                node = Node(candidate.members, self.matcher.words_of(op))
                for member in candidate.members:
                    self._nodes[member] = node
        return found

    def _sequences(self, kind: str) -> Iterator[Members]:
        graph = self.graph
        vector = [position for position, kernel in enumerate(graph.kernels) if kernel.is_vector]
        joining = (
            link
            for position in vector
            for link in graph.inputs[position]
            if link.usable and link.producer >= 0 and graph.region[link.producer] == graph.region[position]
        )
        for part in connected_parts(vector, joining):
            if len(part) > 1:
                yield part
            if kind == "vector" and len(part) > 2:
                # A side branch may be launched between two kernels of a pattern, so follow the links too.
                inside = set(part)
                yield from (path for start in part if (path := self._detour(start, inside)))

    def _detour(self, start: int, inside: set[int]) -> Members:
        path = [start]
        while len(path) < 4 and start not in self._taken:
            onward = [k.consumer for k in self.graph.outputs[path[-1]] if k.firm and k.consumer in inside]
            if not onward or (len(path) == 1 and onward[0] == start + 1):
                break
            path.append(onward[0])
        return tuple(path) if len(path) > 1 else ()

    def _is_unit(self, members: Members) -> bool:
        return (
            1 < len(members) <= MAX_MEMBERS
            and len(connected_parts(members, self.graph.links_within(members))) == 1
            and not objection_to(self.graph, members)
            and not self._feeds_a_weight(members)
        )

    def _feeds_a_weight(self, members: Members) -> bool:
        """An Add that computes a norm's `1 + weight` looks like Add+norm, but is not the residual."""
        links = self.graph.links_within(members)
        return any(
            link.input_slot and self.graph.kernels[link.consumer].family == OpFamily.NORM for link in links
        )

    def node(self, position: int) -> Node:
        return self._nodes[position]

    def leading(self, nodes: Sequence[Node], kind: str) -> tuple[Pattern, Members] | None:
        """The first pattern that matches from the first node, and the kernels that it covers."""
        found = self.matcher.leading(tuple(node.words for node in nodes), kind)
        if found is None:
            return None
        return found[0], tuple(sorted(member for node in nodes[: found[1]] for member in node.members))

    def named(self, members: Members, rule: Rule) -> Candidate:
        kernels = [self.graph.kernels[member] for member in members]
        nodes = plain = [self._plain[member] for member in members]
        if any(self._nodes[member] is not self._plain[member] for member in members):
            inside = set(members).issuperset
            grouped = (self._nodes[m] if inside(self._nodes[m].members) else self._plain[m] for m in members)
            nodes = list(dict.fromkeys(grouped))
        if kernels[0].is_cube:
            match = self.leading(nodes, "cube")
        else:
            matches = (self.leading(plain, "rejoin"), self.leading(nodes, "vector"))
            match = next((found for found in matches if found and found[1] == members), None)
            match = None if match and self._feeds_a_weight(members) else match
        if match:
            return Candidate(members, rule, match[0], match[1] == members)
        moves_data = all(k.family in (OpFamily.LAYOUT, OpFamily.SLICE) or "cast" in k.words for k in kernels)
        return Candidate(members, rule, LAYOUT_CHAIN if moves_data else None, moves_data)
