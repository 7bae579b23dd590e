"""A block's kernels and the links between them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from pytest_fusionscope.base.origins import Origin
from pytest_fusionscope.base.vocabulary import Evidence, OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.dataflow.facts import Facts
from pytest_fusionscope.dataflow.ring import Ring

Members = tuple[int, ...]


class Link(NamedTuple):
    """A negative `producer` is in the previous repeat. A slot of None stands for the whole side."""

    producer: int
    consumer: int
    evidence: Evidence
    firm: bool
    output_slot: int | None = None
    input_slot: int | None = None
    # A recorded link between two kernels of one call.
    helps: bool = False

    @property
    def within_call(self) -> bool:
        return self.helps or self.evidence is Evidence.CALL

    @property
    def proven(self) -> bool:
        """Shown by the model's own code."""
        return self.firm and self.evidence in (Evidence.RECORDED, Evidence.CODE)

    @property
    def usable(self) -> bool:
        """Firm, or order alone, which is enough for a catalogue pattern."""
        return self.firm or self.evidence is Evidence.ORDER

    def shifted(self, by: int) -> Link:
        return Link(self.producer + by, self.consumer + by, *self[2:])


@dataclass(frozen=True, eq=False)
class Graph:
    kernels: Sequence[Kernel]
    inputs: Sequence[tuple[Link, ...]]
    waits: Sequence[bool]
    origins: Sequence[Origin | None]
    # Whether one repeat follows another, so that the last kernels may feed the first.
    cyclic: bool = False
    # The block position of the first kernel.
    opening: int = 0
    # The first kernel of each decomposed norm.
    norm_entries: frozenset[int] = frozenset()
    # The kernels inside a ready-made operator whose result its call returns too.
    returned: frozenset[int] = frozenset()
    # For the kernels that a recording explains, which is applied once the ring is opened.
    facts: Mapping[int, Facts] = field(default_factory=dict)
    # For a block of pieces that ran apart and share no tensor: the position at which each starts.
    pieces: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.kernels)

    @cached_property
    def ring(self) -> Ring:
        return Ring(len(self), self.opening)

    @cached_property
    def piece_starts(self) -> frozenset[int]:
        return frozenset(self.pieces)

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
        """Kernels with equal numbers have neither a wall nor awaited communication between them."""
        hard = [kernel.is_wall for kernel in self.kernels]
        begins = [hard[i] or (i > 0 and hard[i - 1]) or self.waits[i] for i in range(len(self))]
        for start in self.pieces:
            begins[start] = True
        return list(accumulate(map(int, begins)))

    def ops(self, members: Iterable[int]) -> tuple[str, ...]:
        return tuple([self.kernels[member].op for member in members])

    def links_within(self, members: Collection[int]) -> list[Link]:
        return [link for member in members for link in self.inputs[member] if link.producer in members]

    def tensor_read(self, position: int, slot: int | None) -> object:
        """Equal for two reads of one tensor and unequal for others, or None if no recording says which."""
        if (facts := self.facts.get(position)) is None or slot is None:
            return None
        links = [k for k in self.inputs[position] if k.input_slot == slot and k.evidence is Evidence.RECORDED]
        return facts.tensors.get(slot) or ((links[-1].producer, links[-1].output_slot) if links else None)

    def needed_outside(self, member: int, members: Collection[int]) -> set[int | None]:
        """Its output slots that something else reads, the backward pass included."""
        slots = {k.output_slot for k in self.outputs[member] if k.firm and k.consumer not in members}
        facts = self.facts.get(member)
        return slots | facts.saved | facts.escaping if facts else slots

    def keeps_store(self, member: int) -> bool:
        """An Add that feeds a norm is the residual, which the next layer reads again."""
        if member in self.returned:
            return True
        return "add" in self.kernels[member].words and any(
            self.kernels[self.ring.fold(link.consumer)].family == OpFamily.NORM
            or self.ring.fold(link.consumer) in self.norm_entries
            for link in self.outputs[member]
        )

    def opened_at(self, opening: int) -> Graph:
        """The same ring, as a line that starts at this block position."""
        order = Ring(len(self), opening - self.opening).in_block(range(len(self)))
        return replace(
            self,
            kernels=[self.kernels[old] for old in order],
            inputs=[
                tuple(link.shifted(new - old) for link in self.inputs[old]) for new, old in enumerate(order)
            ],
            waits=[self.waits[old] for old in order],
            origins=[self.origins[old] for old in order],
            opening=opening,
        )

    def twice(self) -> Graph:
        """Two repeats end to end, for chains that may start anywhere."""
        second = [tuple(link.shifted(len(self)) for link in links) for links in self.inputs]
        return replace(
            self,
            kernels=[*self.kernels, *self.kernels],
            inputs=[*self.inputs, *second],
            waits=[*self.waits, *self.waits],
            origins=[*self.origins, *self.origins],
            facts={**self.facts, **{at + len(self): facts for at, facts in self.facts.items()}},
            norm_entries=self.norm_entries | {entry + len(self) for entry in self.norm_entries},
            returned=self.returned | {member + len(self) for member in self.returned},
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
