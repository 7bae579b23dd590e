"""A block's kernels, the links between them, and what no unit may do."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

from pytest_fusionscope.base.origins import Origin
from pytest_fusionscope.capture.kernels import Kernel

Evidence = Literal["declared", "code", "shape", "order"]
Members = tuple[int, ...]
MAX_MEMBERS = 32


class Link(NamedTuple):
    """A negative `producer` is in the previous repeat. A slot of None stands for the whole side."""

    producer: int
    consumer: int
    evidence: Evidence
    firm: bool
    output_slot: int | None = None
    input_slot: int | None = None

    @property
    def usable(self) -> bool:
        """Firm, or order alone, which is enough for a catalogue pattern."""
        return self.firm or self.evidence == "order"

    def shifted(self, by: int) -> Link:
        return self._replace(producer=self.producer + by, consumer=self.consumer + by)


class Objection(NamedTuple):
    code: str
    members: Members
    reason: str


@dataclass(frozen=True, eq=False)
class Graph:
    kernels: Sequence[Kernel]
    inputs: Sequence[tuple[Link, ...]]
    waits: Sequence[bool]
    origins: Sequence[Origin | None]
    # The first kernel of each decomposed norm.
    norm_entries: frozenset[int] = frozenset()

    def __len__(self) -> int:
        return len(self.kernels)

    @cached_property
    def outputs(self) -> list[tuple[Link, ...]]:
        """Each kernel's outgoing links. A consumer past the end is in the next repeat."""
        outgoing: list[tuple[Link, ...]] = [()] * len(self)
        wrapping = []
        for links in self.inputs:
            for link in links:
                if link.producer >= 0:
                    outgoing[link.producer] += (link,)
                else:
                    wrapping.append(link.shifted(len(self)))
        for link in wrapping:
            outgoing[link.producer] += (link,)
        return outgoing

    @cached_property
    def region(self) -> list[int]:
        """Kernels with equal numbers have neither attention nor awaited communication between them."""
        hard = [kernel.family in ("attention", "fused-communication") for kernel in self.kernels]
        return list(
            accumulate(int(hard[i] or (i > 0 and hard[i - 1]) or self.waits[i]) for i in range(len(self)))
        )

    def ops(self, members: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.kernels[member].op for member in members)

    def links_within(self, members: Collection[int]) -> list[Link]:
        return [link for member in members for link in self.inputs[member] if link.producer in members]

    def keeps_store(self, member: int) -> bool:
        """An Add that feeds a norm is the residual, which the next layer reads again."""
        return "add" in self.kernels[member].words and any(
            self.kernels[link.consumer % len(self)].family == "norm"
            or link.consumer % len(self) in self.norm_entries
            for link in self.outputs[member]
        )

    def objection(self, members: Members) -> Objection | None:
        """Rules 2, 2b and 4c, and convexity. `members` is in order."""
        first, last = members[0], members[-1]
        families = [self.kernels[member].family for member in members]
        if self.region[first] != self.region[last] or "attention" in families:
            for kernel in self.kernels[first : last + 1]:
                if kernel.family == "attention":
                    return Objection("crosses-attention", members, f"{kernel.op} is a hard anchor (rule 2)")
            return Objection(
                "crosses-communication", members, "compute waits for communication between them (rule 2b)"
            )
        cubes = [self.kernels[member].op for member in members if self.kernels[member].is_cube]
        if len(cubes) > 1:
            return Objection("two-cubes", members, f"{cubes[0]} and {cubes[1]} are both Cubes (rule 4c)")
        if last - first + 1 == len(members):
            return None
        inside, downstream = set(members), set()
        for position in range(first + 1, last + 1):
            for link in self.inputs[position]:
                if position in inside and link.producer in downstream:
                    outsider = self.kernels[link.producer].op
                    return Objection(
                        "not-convex", members, f"{outsider} both depends on the unit and feeds it"
                    )
                if position not in inside and (link.producer in inside or link.producer in downstream):
                    downstream.add(position)
        return None

    def twice(self) -> Graph:
        """Two repeats end to end, for chains that may start anywhere."""
        second = [tuple(link.shifted(len(self)) for link in links) for links in self.inputs]
        return replace(
            self,
            kernels=[*self.kernels, *self.kernels],
            inputs=[*self.inputs, *second],
            waits=[*self.waits, *self.waits],
            origins=[*self.origins, *self.origins],
            norm_entries=self.norm_entries | {entry + len(self) for entry in self.norm_entries},
        )


def connected_parts(members: Iterable[int], links: Iterable[Link]) -> list[Members]:
    """Split `members`, given in order, into the sets that `links` join."""
    leader = {member: member for member in members}

    def find(member: int) -> int:
        while leader[member] != member:
            leader[member] = leader[leader[member]]
            member = leader[member]
        return member

    for link in links:
        if link.producer in leader and link.consumer in leader:
            leader[find(link.consumer)] = find(link.producer)
    parts: dict[int, list[int]] = {}
    for member in list(leader):
        parts.setdefault(find(member), []).append(member)
    return [tuple(part) for part in parts.values()]
