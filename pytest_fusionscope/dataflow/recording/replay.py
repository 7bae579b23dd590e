"""Run some of a recording's operators again, on the CPU.

A recording lists no views: each tensor is a shape, strides and an offset in a numbered allocation. So the
replay keeps each allocation as a flat tensor, with a new version after every write.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.recorded_operators import NOT_FINITE, Operator, View
from pytest_fusionscope.catalogue.recorded import RecordedTensor

# A recording is a file that anyone may have written, so it names tensor operators or nothing.
_NAMESPACES = ("aten", "npu", "mindiesd")
_NO_TENSOR_WORK = frozenset({"from_file", "save", "print"})
# An allocation's number, and the last operator that wrote into it. That is -1 before the step.
Version = tuple[int, int]


class Replay:
    """`site` is run at once, with the operators that lie between its own.

    What it reads from outside comes from `given`. Without that, masks, tables and indices are computed from
    their own recorded operators, and the rest is drawn at random.
    """

    def __init__(
        self,
        operators: Sequence[Operator],
        site: Collection[int],
        given: Callable[[Version], torch.Tensor] | None = None,
        *,
        draw: Callable[[Version, int], torch.Tensor] | None = None,
        gradients: bool = False,
    ) -> None:
        self._operators, self._given, self._draw = operators, given, draw or standard_normal
        self._gradients = gradients
        self._writers: dict[int, list[int]] = defaultdict(list)
        self._views: dict[int, list[View]] = defaultdict(list)
        self._rests_on_weights: list[bool] = []
        for index, operator in enumerate(operators):
            self._note(index, operator)
        self._memory: dict[Version, torch.Tensor] = {}
        # Results whose size is data, such as nonzero's, and that came out in another size this time.
        self._resized: dict[Version, torch.Tensor] = {}
        # What it read from outside, by the version of each allocation.
        self.inputs: dict[Version, torch.Tensor] = {}
        self.site = _with_those_between(operators, site)
        for index in self.site:
            with torch.set_grad_enabled(gradients):
                self._run(index)

    def _note(self, index: int, operator: Operator) -> None:
        for view in (*operator.inputs, *filter(None, operator.outputs)):
            self._views[view.storage].append(view)
        for storage in {view.storage for view in operator.outputs if view}:
            self._writers[storage].append(index)
        self._rests_on_weights.append(
            any(
                view.source == "parameter" or any(self._rests_on_weights[at] for at, _ in view.writers)
                for view in operator.inputs
            )
        )

    def version(self, storage: int, moment: int) -> Version:
        writers = self._writers[storage]
        place = bisect_left(writers, moment)
        return storage, writers[place - 1] if place else -1

    def value(self, tensor: RecordedTensor) -> torch.Tensor:
        """In memory of its own, so that whoever takes it may write into it."""
        version = self.version(tensor.view.storage, tensor.moment)
        if version in self._resized:
            return self._resized[version]
        with torch.set_grad_enabled(self._gradients):
            value = _viewed(self._flat(version).clone(), tensor.view)
            if tensor.held_dtype:
                value = value.to(getattr(torch, tensor.held_dtype))
            return value if tensor.held_shape is None else value.reshape(tensor.held_shape)

    def _flat(self, version: Version) -> torch.Tensor:
        if version not in self._memory:
            flat = self._from_outside(version).detach().clone()
            needs_gradient = any(view.needs_gradient for view in self._views[version[0]])
            flat.requires_grad_(self._gradients and needs_gradient and flat.is_floating_point())
            self._memory[version] = self.inputs[version] = flat
        return self._memory[version]

    def _from_outside(self, version: Version) -> torch.Tensor:
        if self._given:
            return self._given(version)
        storage, writer = version
        views = self._views[storage]
        dtype, size = _dtype(views[0]), self._size(storage)
        if writer >= 0 and self._is_worth_computing(writer, dtype):
            with torch.no_grad():
                self._run(writer)
            return self._memory[version]
        if (value := next((view.value for view in views if view.value is not None), None)) is not None:
            return torch.full((size,), float(value) if value in NOT_FINITE else value, dtype=dtype)
        if dtype.is_floating_point or dtype.is_complex:
            return self._draw(version, size).to(dtype)
        low, high = next((view.bounds for view in views if view.bounds), (0, int(dtype == torch.bool)))
        return torch.randint(low, high + 1, (size,), generator=_generator(version)).to(dtype)

    def _is_worth_computing(self, index: int, dtype: torch.dtype) -> bool:
        operator = self._operators[index]
        can_run = operator.name.partition(".")[0] in _NAMESPACES and not (operator.lost or operator.backward)
        return can_run and not (dtype.is_floating_point and self._rests_on_weights[index])

    def _size(self, storage: int) -> int:
        """In elements of its first view's dtype."""
        views = self._views[storage]
        end: int = max((_last_element(view) + 1) * _dtype(view).itemsize for view in views)
        return math.ceil(end / int(_dtype(views[0]).itemsize))

    def _run(self, index: int) -> None:
        operator = self._operators[index]
        function = _function(operator)
        written = {view.storage for view in operator.outputs if view}
        memory = {}
        for view in operator.inputs:
            if view.storage not in memory:
                flat = self._flat(self.version(view.storage, index))
                memory[view.storage] = flat.clone() if view.storage in written else flat
        arguments, keywords = _arguments(function, operator, memory)
        results = function(*arguments, **keywords)
        results = torch.utils._pytree.tree_leaves(results)
        for slot, made in enumerate(operator.outputs):
            if made is None or made.storage in memory:
                continue
            flat = torch.zeros(self._size(made.storage), dtype=_dtype(made))
            if results[slot].shape == made.shape:
                _viewed(flat, made).copy_(results[slot])
            else:
                self._resized[made.storage, index] = results[slot]
            self._memory[made.storage, index] = flat
        self._memory |= {(storage, index): memory[storage] for storage in written & memory.keys()}


def standard_normal(version: Version, size: int) -> torch.Tensor:
    return torch.randn(size, generator=_generator(version))


def _generator(version: Version) -> torch.Generator:
    return torch.Generator().manual_seed(hash(version) % 2**31)


def _with_those_between(operators: Sequence[Operator], site: Collection[int]) -> list[int]:
    """Such as a copy that launched no kernel."""
    span = range(min(site, default=0), max(site, default=-1) + 1)
    after, before = set(site), set(site)
    for index in span:
        if any(writer in after for view in operators[index].inputs for writer, _ in view.writers):
            after.add(index)
    for index in reversed(span):
        if index in before:
            before.update(writer for view in operators[index].inputs for writer, _ in view.writers)
    return sorted(after & before)


def _dtype(view: View) -> torch.dtype:
    dtype = getattr(torch, view.dtype, None)
    if not isinstance(dtype, torch.dtype) or view.shape is None:
        raise FusionscopeError(
            f"a recorded tensor of {view.dtype!r} has no shape or no dtype that torch knows"
        )
    return dtype


def _last_element(view: View) -> int:
    steps = zip(view.shape or (), view.strides, strict=True)
    return view.offset + sum(max(size - 1, 0) * stride for size, stride in steps)


def _viewed(flat: torch.Tensor, view: View) -> torch.Tensor:
    memory = flat if flat.dtype == _dtype(view) else flat.view(_dtype(view))
    return memory.as_strided(view.shape, view.strides, view.offset)


def _function(operator: Operator) -> Any:
    namespace, name, overload = (*operator.name.split("."), "", "")[:3]
    if operator.lost:
        raise FusionscopeError(f"the recording lacks {', '.join(operator.lost)} of {operator.name}")
    if not all(view.argument for view in operator.inputs):
        raise FusionscopeError("a recording of schema 1 cannot be replayed; record the step again")
    packet = getattr(getattr(torch.ops, namespace), name, None) if namespace in _NAMESPACES else None
    if packet is None or operator.short_name in _NO_TENSOR_WORK or overload not in packet.overloads():
        raise FusionscopeError(f"{operator.name!r} is no tensor operator that is known here")
    return getattr(packet, overload)


def _arguments(
    function: Any, operator: Operator, memory: dict[int, torch.Tensor]
) -> tuple[list[Any], dict[str, Any]]:
    given: dict[str, Any] = {name: [None] * length for name, length in operator.lengths.items()}
    given |= {name: getattr(torch, constant) for name, constant in operator.constants.items()}
    for view in operator.inputs:
        if view.item is None:
            given[view.argument] = _viewed(memory[view.storage], view)
        else:
            given[view.argument][view.item] = _viewed(memory[view.storage], view)
    arguments, keywords = [], {}
    for each in function._schema.arguments:
        value = given.get(each.name, operator.arguments.get(each.name))
        if isinstance(value, str) and value in NOT_FINITE and "str" not in str(each.type):
            value = float(value)
        if not each.kwarg_only:
            arguments.append(each.default_value if value is None else value)
        elif value is not None:
            keywords[each.name] = value
    return arguments, keywords
