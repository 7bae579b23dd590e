"""Everything that is recognised in a block, and the name of any set of its kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pytest_fusionscope.base.vocabulary import OpFamily, Rule
from pytest_fusionscope.catalogue.extension_types import Pattern
from pytest_fusionscope.catalogue.known import COMPOSED, DECOMPOSED, REMOVALS
from pytest_fusionscope.catalogue.pattern_language import Matcher
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.scope.finding import find
from pytest_fusionscope.scope.objections import objection_to, too_long
from pytest_fusionscope.scope.operands import Run
from pytest_fusionscope.scope.recognition import Found, Recogniser
from pytest_fusionscope.scope.sequences import feeds_a_weight, find_sequences

# Labels a unit that only moves data, whichever rule drew it.
LAYOUT_CHAIN = Motif("layout chain", ())
_UNKNOWN_RUN = Run()


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    members: Members
    rule: Rule
    pattern: Pattern | Motif | None = None
    # Whether the pattern accounts for every member, so that its ready-made operator replaces the unit.
    whole: bool = False
    # The site of a built-in pattern, with its operator and fit.
    found: Found | None = None

    @property
    def ready_made(self) -> str | None:
        """The label of the operator that replaces it."""
        if self.whole and isinstance(self.pattern, Pattern):
            return self.pattern.operator
        operator = self.found.ready_made if self.whole and self.found and self.found.fits else None
        return operator.label if operator else None

    @property
    def rejoined(self) -> bool:
        is_extension = isinstance(self.pattern, Pattern) and self.pattern.kind != "rejoin"
        return self.whole and self.pattern is not None and bool(self.pattern.becomes) and not is_extension


class Node(NamedTuple):
    """One kernel, or one rejoined chain that counts as the operator it makes up."""

    members: Members
    words: frozenset[str]


class Patterns:
    """Extensions come before the built-in patterns of their kind. `graph` has the links that matches show."""

    def __init__(
        self,
        graph: Graph,
        matcher: Matcher,
        run: Run = _UNKNOWN_RUN,
        awaited: Mapping[int, str] | None = None,
    ) -> None:
        self.matcher = matcher
        recogniser = Recogniser(graph, run, awaited or {})
        # The stretches that are better removed, by their first kernel.
        self.removals = {
            match.members[0]: (motif, match.members)
            for motif in REMOVALS
            for match in find(recogniser.flow, motif, run)
        }
        self.extended: list[Candidate] = []
        for kind, rule, entries in (("rejoin", Rule.REJOINED, DECOMPOSED), ("vector", Rule.VECTOR, COMPOSED)):
            held = {member for each in self.extended for member in each.members}
            held.update(member for each in recogniser.found for member in each.members)
            for pattern, members in find_sequences(graph, matcher, kind, held):
                self.extended.append(Candidate(members, rule, pattern, True))
                recogniser.adopt(members, matcher.words_of(pattern.becomes) if pattern.becomes else None)
            recogniser.look_for(entries)
        self.found = recogniser.found
        self._rejoined: dict[int, Node] = {}
        for members, op in (
            *((each.members, each.pattern.becomes) for each in self.extended if each.pattern),
            *((each.members, each.motif.becomes) for each in self.found),
        ):
            self._rejoined |= dict.fromkeys(members, Node(members, matcher.words_of(op))) if op else {}
        entries_of_norms = (node.members[0] for node in self._rejoined.values() if "@norm" in node.words)
        self.graph = replace(recogniser.corrected(), norm_entries=frozenset(entries_of_norms))
        self._starting_at: dict[int, list[Found]] = defaultdict(list)
        for each in self.found:
            self._starting_at[each.members[0]].append(each)
        # The kernels of operators that only exist ready-made, and so are no part of any unit.
        self.set_aside = frozenset(
            member
            for each in self.found
            if each.holds and not self.is_buildable(each)
            for member in each.members
        )

    def is_buildable(self, found: Found) -> bool:
        """Whether the rules allow it in table 1."""
        members = found.members
        first, *others = (self.graph.kernels[member] for member in members)
        is_plain = (first.is_vector or first.is_cube) and all(kernel.is_vector for kernel in others)
        return (
            bool(others)
            and not found.motif.is_alternative
            and (is_plain or bool(found.motif.becomes))
            and not (objection_to(self.graph, members) or too_long(members))
        )

    def node(self, position: int) -> Node:
        return self._rejoined.get(position) or Node((position,), self.graph.kernels[position].words)

    def words(self) -> list[frozenset[str]]:
        """Those of the node at each position."""
        words = [kernel.words for kernel in self.graph.kernels]
        for position, node in self._rejoined.items():
            words[position] = node.words
        return words

    def leading(self, nodes: Sequence[Node], kind: str) -> tuple[Pattern, Members] | None:
        """The first extension that matches from the first node, and the kernels that it covers."""
        found = self.matcher.leading(tuple(node.words for node in nodes), kind)
        if found is None:
            return None
        return found[0], tuple(sorted(member for node in nodes[: found[1]] for member in node.members))

    def led_by(self, cube: int) -> list[Found]:
        """The sites that start at this Cube and could be built, the preferred one first."""
        sites = (each for each in self._starting_at.get(cube, ()) if self.is_buildable(each))
        return sorted(
            (each for each in sites if self.set_aside.isdisjoint(each.members)), key=lambda f: not f.holds
        )

    def named(self, members: Members, rule: Rule) -> Candidate:
        """Members may run on into the next repeat, where only their being copies is recognised."""
        kernels = [self.graph.kernels[self.graph.ring.fold(member)] for member in members]
        if members[-1] < len(self.graph):
            if (match := self._extension_for(members)) and (kernels[0].is_cube or match[1] == members):
                return Candidate(members, rule, match[0], match[1] == members)
            sites = [each for each in self._starting_at.get(members[0], ()) if not each.motif.is_alternative]
            exact = sorted(
                (each for each in sites if each.members == members), key=lambda each: not each.fits
            )
            inner = (each for each in sites if kernels[0].is_cube and set(each.members) < set(members))
            if found := next(iter(exact), None) or next(inner, None):
                return Candidate(members, rule, found.motif, found.members == members, found)
        moves_data = all(k.family in (OpFamily.LAYOUT, OpFamily.SLICE) or "cast" in k.words for k in kernels)
        return Candidate(members, rule, LAYOUT_CHAIN if moves_data else None, moves_data)

    def _extension_for(self, members: Members) -> tuple[Pattern, Members] | None:
        if not self.matcher.has("cube", "rejoin", "vector"):
            return None
        plain = [Node((member,), self.graph.kernels[member].words) for member in members]
        grouped = (self.node(each.members[0]) for each in plain)
        inside = set(members).issuperset
        nodes = list(
            dict.fromkeys(g if inside(g.members) else p for g, p in zip(grouped, plain, strict=True))
        )
        if self.graph.kernels[members[0]].is_cube:
            return self.leading(nodes, "cube")
        matches = (self.leading(plain, "rejoin"), self.leading(nodes, "vector"))
        match = next((found for found in matches if found and found[1] == members), None)
        return None if match and feeds_a_weight(self.graph, members) else match
