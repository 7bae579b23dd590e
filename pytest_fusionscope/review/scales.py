"""Weigh the work of places in one pair of steps. Like sites recur in every layer, so answers are kept."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.review.equal_work import WorkCheck, compare_work
from pytest_fusionscope.review.functions import computes, unexplained
from pytest_fusionscope.review.lost_functions import lost_functions
from pytest_fusionscope.review.pairing import StepPair
from pytest_fusionscope.review.work import work_of

Places = list[int]
T = TypeVar("T")


class Scales:
    """A side is 0 for the step before, and 1 for the step after."""

    def __init__(self, pair: StepPair) -> None:
        self.pair = pair
        self._answers: dict[object, Any] = {}

    def kernels(self, side: int, places: Places) -> list[Kernel]:
        steps, step = self.pair.sides[side][0], self.pair.example_steps[side]
        return [steps.kernel(place, step) for place in places]

    def launches(self, side: int, places: Places) -> int:
        """Less the copies."""
        return sum(map(computes, self.kernels(side, places)))

    def sizes(self, removed: Places, added: Places) -> set[int]:
        before, after, (old, new) = self.pair.before, self.pair.after, self.pair.example_steps
        kinds = (*before.kinds[old, removed].tolist(), *after.kinds[new, added].tolist())
        return set().union(*map(before.known.sizes, kinds))

    def are_linked(self, side: int, one: Places, other: Places) -> bool:
        graph = self.pair.sides[side][0].graph
        ends = ((link.producer, link.consumer) for link in graph.links_within({*one, *other}))
        return any((producer in one) != (consumer in one) for producer, consumer in ends)

    def is_read_before(self, early: Places, late: Places) -> bool:
        """In the step before: whether another kernel reads a result of `early` before `late` begins."""
        links = (link for place in early for link in self.pair.before.graph.outputs[place])
        return any(link.firm and early[-1] < link.consumer < late[0] for link in links)

    def remembered(self, answer: Callable[[Scales, Places, Places], T], removed: Places, added: Places) -> T:
        old, new = self.pair.example_steps
        key = (
            answer,
            self.pair.before.kinds[old, removed].tobytes(),
            self.pair.after.kinds[new, added].tobytes(),
            # A recording tells like kernels apart by where they stand.
            *(tuple(place - places[0] for place in places) for places in (removed, added)),
        )
        if key not in self._answers:
            self._answers[key] = answer(self, removed, added)
        found: T = self._answers[key]
        return found

    def check(self, removed: Places, added: Places) -> WorkCheck:
        return self.remembered(Scales._check, removed, added)

    def _check(self, removed: Places, added: Places) -> WorkCheck:
        old, new = self.kernels(0, removed), self.kernels(1, added)
        was = self._recorded(0, removed)
        now = was and self._recorded(1, added)
        return compare_work(work_of(old, new, recorded=was), work_of(new, old, recorded=now))

    def _recorded(self, side: int, places: Places) -> tuple[Graph, Members] | None:
        """A graph has the shapes of its first step."""
        steps = self.pair.sides[side][0]
        return None if steps.varies[places].any() else steps.recorded(places)

    def lost(self, removed: Places, added: Places) -> tuple[str, ...]:
        operands_gone = bool(self.check(removed, added).unread)
        return lost_functions(self.kernels(0, removed), self.kernels(1, added), operands_gone=operands_gone)

    def misfit(self, removed: Places, added: Places) -> tuple[int, float, int]:
        """The lower, the better the two sides explain each other: by operands, and then by names."""
        gained = unexplained(self.kernels(0, removed), self.kernels(1, added))
        return *self.check(removed, added).misfit, len(self.lost(removed, added)) + gained
