"""A recording as allocations, each with a new version after every write.

A recording lists no views: each tensor is a shape, strides and an offset in a numbered allocation.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec import structs

from pytest_fusionscope.base.recorded_operators import Operator, Result, View

# An allocation's number, and the last operator that wrote into it. That is -1 before the step.
Version = tuple[int, int]


class Allocations:
    def __init__(self, operators: Sequence[Operator]) -> None:
        self.operators = operators
        self.writers: dict[int, list[int]] = defaultdict(list)
        self.views: dict[int, list[View]] = defaultdict(list)
        self.readers: dict[Result, list[int]] = defaultdict(list)
        self.rests_on_weights: list[bool] = []
        for index, operator in enumerate(operators):
            self._note(index, operator)

    def _note(self, index: int, operator: Operator) -> None:
        for view in (*operator.inputs, *filter(None, operator.outputs)):
            self.views[view.storage].append(view)
        for storage in {view.storage for view in operator.outputs if view}:
            self.writers[storage].append(index)
        for result in {result for view in operator.inputs for result in view.writers}:
            self.readers[result].append(index)
        self.rests_on_weights.append(
            any(
                view.source == "parameter" or any(self.rests_on_weights[at] for at, _ in view.writers)
                for view in operator.inputs
            )
        )

    def version(self, storage: int, moment: int) -> Version:
        """As it is just before the operator number `moment` runs."""
        writers = self.writers[storage]
        place = bisect_left(writers, moment)
        return storage, writers[place - 1] if place else -1

    def with_those_between(self, site: Collection[int]) -> list[int]:
        """Such as a copy that launched no kernel."""
        operators, span = self.operators, range(min(site, default=0), max(site, default=-1) + 1)
        after, before = set(site), set(site)
        for index in span:
            if any(writer in after for view in operators[index].inputs for writer, _ in view.writers):
                after.add(index)
        for index in reversed(span):
            if index in before:
                before.update(writer for view in operators[index].inputs for writer, _ in view.writers)
        return sorted(after & before)

    def with_all_before(self, site: Collection[int]) -> set[int]:
        """What is read only for its shape does not count."""
        found, waiting = set(site), list(site)
        while waiting:
            inputs = self.operators[waiting.pop()].inputs
            new = {writer for view in inputs for writer, _ in view.writers} - found
            found |= new
            waiting += new
        return found

    def has_a_backward_pass(self, site: Collection[int]) -> bool:
        operators = self.operators
        is_forward = not any(operators[index].backward for index in site)
        needs_gradient = any(view.needs_gradient for index in site for view in operators[index].inputs)
        return is_forward and needs_gradient and any(each.backward for each in operators[max(site) :])


def in_a_set_order(operator: Operator) -> Operator:
    """Code that leaves an order open is right in any, so it is run in the one that a fused call gives."""
    if operator.name == "aten.topk.default":
        return structs.replace(operator, arguments=operator.arguments | {"sorted": True})
    if operator.name == "aten.sort.default":
        arguments = operator.arguments | {"stable": True}
        return structs.replace(operator, name="aten.sort.stable", arguments=arguments)
    return operator


def last_element(view: View) -> int:
    steps = zip(view.shape or (), view.strides, strict=True)
    return view.offset + sum(max(size - 1, 0) * stride for size, stride in steps)
