"""Run some of a recording's operators again, on the CPU. Each allocation is kept as a flat tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

import torch

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.recorded_operators import NOT_FINITE, Operator, View
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.dataflow.recording.allocations import Allocations, Version, last_element
from pytest_fusionscope.dataflow.recording.schemas import (
    arguments_of,
    dtype_of,
    function_of,
    is_known_namespace,
)


class Replay:
    """`site` is run at once, with the operators that lie between its own.

    What it reads from outside comes from `given`. Without that, masks, tables and indices are computed from
    their own recorded operators, and the rest is drawn at random.
    """

    def __init__(
        self,
        operators: Sequence[Operator] | Allocations,
        site: Collection[int],
        given: Callable[[Version], torch.Tensor] | None = None,
        *,
        draw: Callable[[Version, int], torch.Tensor] | None = None,
        gradients: bool = False,
        most_elements: float = math.inf,
    ) -> None:
        self._all = operators if isinstance(operators, Allocations) else Allocations(operators)
        self._operators, self._given, self._draw = self._all.operators, given, draw or standard_normal
        self._gradients, self._elements_left = gradients, most_elements
        self._memory: dict[Version, torch.Tensor] = {}
        # Results whose size is data, such as nonzero's, and that came out in another size this time.
        self._resized: dict[Version, torch.Tensor] = {}
        # What it read from outside, by the version of each allocation.
        self.inputs: dict[Version, torch.Tensor] = {}
        self.site = self._all.with_those_between(site)
        for index in self.site:
            with torch.set_grad_enabled(gradients):
                self._run(index)

    def value(self, tensor: RecordedTensor) -> torch.Tensor:
        """In memory of its own, so that whoever takes it may write into it."""
        version = self._all.version(tensor.view.storage, tensor.moment)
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
            needs_gradient = any(view.needs_gradient for view in self._all.views[version[0]])
            flat.requires_grad_(self._gradients and needs_gradient and flat.is_floating_point())
            self._memory[version] = self.inputs[version] = flat
        return self._memory[version]

    def _from_outside(self, version: Version) -> torch.Tensor:
        if self._given:
            return self._given(version)
        storage, writer = version
        views = self._all.views[storage]
        dtype, size = dtype_of(views[0]), self._size(storage)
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
        can_run = is_known_namespace(operator) and not (operator.lost or operator.backward)
        return can_run and not (dtype.is_floating_point and self._all.rests_on_weights[index])

    def _size(self, storage: int) -> int:
        """In elements of its first view's dtype."""
        views = self._all.views[storage]
        end: int = max((last_element(view) + 1) * dtype_of(view).itemsize for view in views)
        size = math.ceil(end / int(dtype_of(views[0]).itemsize))
        self._elements_left -= size
        if self._elements_left < 0:
            raise FusionscopeError("these operators take too much memory to be replayed")
        return size

    def _run(self, index: int) -> None:
        operator = self._operators[index]
        function = function_of(operator)
        written = {view.storage for view in operator.outputs if view}
        memory = {}
        for view in operator.inputs:
            if view.storage not in memory:
                flat = self._flat(self._all.version(view.storage, index))
                memory[view.storage] = flat.clone() if view.storage in written else flat
        sizes = {storage: self._size(storage) for storage in written - memory.keys()}
        arguments, keywords = [], {}
        for each, value in arguments_of(operator, lambda view: _viewed(memory[view.storage], view)):
            if not each.kwarg_only:
                arguments.append(each.default_value if value is None else value)
            elif value is not None:
                keywords[each.name] = value
        results = function(*arguments, **keywords)
        results = torch.utils._pytree.tree_leaves(results)
        for slot, made in enumerate(operator.outputs):
            if made is None or made.storage in memory:
                continue
            flat = torch.zeros(sizes[made.storage], dtype=dtype_of(made))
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


def _viewed(flat: torch.Tensor, view: View) -> torch.Tensor:
    memory = flat if flat.dtype == dtype_of(view) else flat.view(dtype_of(view))
    return memory.as_strided(view.shape, view.strides, view.offset)
