"""What a recording keeps of what tensors hold: the code's own constants, and a range for indices."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from pytest_fusionscope.base.recorded_operators import Plain, View
from pytest_fusionscope.dataflow.recording.storages import Storages

_INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})


class _Constant(NamedTuple):
    value: bool | int | float
    dtype: str
    # The storages that it came from. Only the end of the step shows that none is a weight, or state.
    rests_on: frozenset[int]


class Values:
    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        # What each one-element storage holds now.
        self._constants: dict[int, _Constant] = {}
        self._buffers: dict[int, bool | int | float] = {}
        self._reads: list[tuple[View, _Constant]] = []
        # Numbers that the step took out of its data with item().
        self._taken_out: set[object] = set()
        self._bounds: dict[object, tuple[int, int] | None] = {}

    def note_buffer(self, tensor: torch.Tensor, view: View) -> None:
        if _is_single(view) and not self._storages.is_written(view) and view.storage not in self._buffers:
            value = _number_in(tensor)
            if value is not None:
                self._buffers[view.storage] = value
                self._constants[view.storage] = _Constant(value, view.dtype, frozenset({view.storage}))

    def note_literal(self, tensor: torch.Tensor, view: View) -> None:
        """`torch.tensor(...)` made it. So does from_numpy, whose memory torch cannot resize."""
        # `torch.tensor([[token]])` is how a decoder is fed.
        may_be_an_id = tensor.dtype in _INTEGERS and tensor.dim() > 0
        if _is_single(view) and not may_be_an_id and tensor.untyped_storage().resizable():
            self._hold(view, _number_in(tensor), frozenset())

    def note_item(self, view: View, number: object) -> None:
        if view.storage not in self._constants and type(number) in (int, float):
            self._taken_out.add(number)

    def is_taken_out(self, argument: object) -> bool:
        """Whether item() read it out of the step's data. A whole number may well be equal by chance."""
        return isinstance(argument, float) and not argument.is_integer() and argument in self._taken_out

    def note_read(self, tensor: torch.Tensor, view: View) -> None:
        constant = self._constant_in(view)
        if constant and not tensor.requires_grad and view.source != "overwritten":
            self._reads.append((view, constant))
        if not view.writers and view.source != "overwritten":
            view.bounds = self.bounds(tensor, view)

    def note_results(
        self, func: Any, given: dict[str, Any], inputs: dict[int, View], outputs: list[View | None]
    ) -> None:
        """Constants give a constant. `inputs` is by tensor id, and `func` is None unless it is pure."""
        read = [self._constant_in(view) for view in inputs.values() if view.source != "overwritten"]
        value = None
        if func and len(outputs) == 1 and outputs[0] and _is_single(outputs[0]) and all(read):
            value = self._computed(func, given, inputs)
        rests_on = frozenset(storage for constant in read if constant for storage in constant.rests_on)
        for view in filter(None, outputs):
            self._hold(view, value, rests_on)

    def settle(self, buffers: dict[int, torch.Tensor]) -> None:
        """Give each read its value, now that `buffers` shows what the modules hold after the step."""
        changed = {
            storage
            for storage, value in self._buffers.items()
            if storage not in buffers or repr(_number_in(buffers[storage])) != repr(value)  # NaN is NaN
        }
        for view, constant in self._reads:
            if changed.isdisjoint(constant.rests_on) and all(map(self._storages.is_fixed, constant.rests_on)):
                view.value = plain_number(constant.value)

    def bounds(self, tensor: torch.Tensor, view: View) -> tuple[int, int] | None:
        """From 0 to a power of two less one, which its largest element reaches. So each is a valid index."""
        if tensor.dtype not in _INTEGERS or not view.elements or not _is_real(tensor):
            return None
        if view.distinct_elements == 1:  # even the size of a lone id would say something about it
            return 0, 0
        key = view.storage, view.dtype, view.shape, view.strides, view.offset
        if key not in self._bounds:
            with _disable_current_modes():
                largest = max(int(tensor.max()), 0)
            self._bounds[key] = 0, 2 ** ((largest + 1).bit_length() - 1) - 1
        return self._bounds[key]

    def _constant_in(self, view: View) -> _Constant | None:
        constant = self._constants.get(view.storage)
        return constant if constant and view.elements == 1 and view.dtype == constant.dtype else None

    def _hold(self, view: View, value: bool | int | float | None, rests_on: frozenset[int]) -> None:
        if value is None or value in self._taken_out:
            self._constants.pop(view.storage, None)
        else:
            self._constants[view.storage] = _Constant(value, view.dtype, rests_on | {view.storage})

    def _computed(
        self, func: Any, given: dict[str, Any], inputs: dict[int, View]
    ) -> bool | int | float | None:
        """It runs again on the CPU, since a fake or meta result holds nothing."""

        def on_cpu(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                constant = self._constant_in(inputs[id(value)])
                # Of any other tensor only the dtype is used, as in x.new_full([], 2.0).
                shape, number = (value.shape, constant.value) if constant else ((), 0)
                return torch.full(shape, number, dtype=value.dtype, device="cpu")
            return torch.device("cpu") if isinstance(value, torch.device) else value

        try:
            with _disable_current_modes():
                return _number_in(func(**tree_map(on_cpu, given)))
        except (RuntimeError, TypeError):  # the CPU lacks this operator or dtype
            return None


def plain_number(number: bool | int | float) -> Plain:
    """JSON has no infinity and no NaN."""
    if isinstance(number, float):
        return float(number) if math.isfinite(number) else str(number)
    return number


def _is_single(view: View) -> bool:
    return view.elements == 1 and not view.partial


def _is_real(tensor: torch.Tensor) -> bool:
    """A subclass may be spread over ranks, where reading it would start a collective."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta


def _number_in(tensor: Any) -> bool | int | float | None:
    if isinstance(tensor, FakeTensor):
        tensor = tensor.constant
    if not _is_real(tensor) or tensor.is_complex() or tensor.is_quantized:
        return None
    with _disable_current_modes():
        number: bool | int | float = tensor.item()
    return number
