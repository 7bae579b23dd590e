"""A recorded operator as torch knows it: its function, and the value of each of its arguments.

A recording is a file that anyone may have written, so it names tensor operators or nothing.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from msgspec import structs

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.recorded_operators import NOT_FINITE, Operator, View
from pytest_fusionscope.dataflow.recording.allocations import Allocations

_NAME = re.compile(r"(aten|npu|mindiesd)\.(\w+)\.(\w+)", re.ASCII)
# These reach files, or memory outside their tensors.
_NO_TENSOR_WORK = re.compile(r"file|save|print|dump|unsafe|alias|^set_?$|^_?resize")


def is_known_namespace(operator: Operator) -> bool:
    return bool(_NAME.fullmatch(operator.name))


def function_of(operator: Operator) -> Any:
    function = _overload(operator)
    if function is None:
        raise FusionscopeError(f"{operator.name!r} is no tensor operator that is known here")
    if operator.lost:
        raise FusionscopeError(f"the recording lacks {', '.join(operator.lost)} of {operator.name}")
    if not all(view.argument for view in operator.inputs):
        raise FusionscopeError(
            f"a recording of schema 1 does not say which argument of {operator.name} each tensor was; "
            "record the step again"
        )
    return function


def _overload(operator: Operator) -> Any:
    if not (match := _NAME.fullmatch(operator.name)) or _NO_TENSOR_WORK.search(match[2]):
        return None
    packet = getattr(getattr(torch.ops, match[1]), match[2], None)
    if not isinstance(packet, torch._ops.OpOverloadPacket) or match[3] not in packet.overloads():
        return None
    function = getattr(packet, match[3])
    schema = function._schema
    gives_tensors = schema.is_mutable or any("Tensor" in str(each.type) for each in schema.returns)
    # TorchScript's own functions share the namespace, and have no kernel.
    return function if gives_tensors and torch._C._dispatch_has_kernel(function.name()) else None


def arguments_of(operator: Operator, tensor: Callable[[View], Any]) -> Iterator[tuple[Any, Any]]:
    """Each argument of its schema, with its value. That is None where it was left to its default."""
    function = function_of(operator)
    given: dict[str, Any] = {name: [None] * length for name, length in operator.lengths.items()}
    given |= {name: _constant(constant) for name, constant in operator.constants.items()}
    for view in operator.inputs:
        if view.item is None:
            given[view.argument] = tensor(view)
        else:
            given[view.argument][view.item] = tensor(view)
    for each in function._schema.arguments:
        value = given.get(each.name, operator.arguments.get(each.name))
        if isinstance(value, str) and value in NOT_FINITE and "str" not in str(each.type):
            value = float(value)
        yield each, value


def _constant(name: str) -> Any:
    found = vars(torch).get(name)
    if not isinstance(found, torch.dtype | torch.layout | torch.memory_format):
        raise FusionscopeError(f"{name!r} is no dtype, layout or memory format that torch knows")
    return found


def dtype_of(view: View) -> torch.dtype:
    dtype = vars(torch).get(view.dtype)
    if not isinstance(dtype, torch.dtype) or view.shape is None:
        raise FusionscopeError(
            f"a recorded tensor of {view.dtype!r} has no shape or no dtype that torch knows"
        )
    return dtype


def from_schema_1(operators: Sequence[Operator]) -> list[Operator]:
    """Schema 1 does not say what required a gradient. In a step that trains, what rests on weights does."""
    on_weights, trains = Allocations(operators).rests_on_weights, any(each.backward for each in operators)

    def learns(view: View) -> bool:
        rests_on_weights = view.source == "parameter" or any(on_weights[at] for at, _ in view.writers)
        return trains and rests_on_weights and "float" in view.dtype

    return [_completed(operator, learns) for operator in operators]


def _completed(operator: Operator, learns: Callable[[View], bool]) -> Operator:
    """With what schema 2 added, where the operator's signature leaves no doubt. Otherwise as it is."""
    function, result = _overload(operator), next(filter(None, operator.outputs), None)
    if function is None or result is None:
        return operator
    absent = [each for each in function._schema.arguments if each.name not in operator.arguments]
    slots = _slots([each for each in absent if "Tensor" in str(each.type)], operator)
    if slots is None:
        return operator
    inputs = tuple(
        structs.replace(view, argument=name, item=item, needs_gradient=learns(view))
        for view, (name, item) in zip(operator.inputs, slots, strict=True)
    )
    lengths = {name: item + 1 for name, item in slots if item is not None}
    constants, lost = {}, []
    for each in absent:
        kind = str(each.real_type)
        is_needed = not (each.has_default_value() or "Optional" in kind or "Tensor" in kind)
        if "ScalarType" in kind and (is_needed or not inputs or inputs[0].dtype != result.dtype):
            constants[each.name] = result.dtype
        elif is_needed:
            lost.append(each.name)
    return structs.replace(operator, inputs=inputs, lengths=lengths, constants=constants, lost=tuple(lost))


def _slots(takers: list[Any], operator: Operator) -> list[tuple[str, int | None]] | None:
    """The argument of each tensor, and its place in a list. None if they could be passed in two ways."""
    count = len(operator.inputs)
    lists = [each for each in takers if "List" in str(each.type)]
    needed = [each for each in takers if str(each.type) == "Tensor"]
    if not lists:
        chosen = takers if count == len(takers) else needed
        return [(each.name, None) for each in chosen] if count == len(chosen) else None
    if len(lists) > 1 or len(needed) + 1 < len(takers):
        return None
    length = count - len(needed)
    if operator.name == "aten.index.Tensor" and length == 1 and (axis := _indexed_axis(operator)) is not None:
        return [("self", None), ("indices", axis)]
    # A list of indices may have held None, unless it has one for every axis.
    if "Optional" in str(lists[0].type) and not (count and length == len(operator.inputs[0].shape or ())):
        return None
    slots: list[tuple[str, int | None]] = []
    for each in takers:
        slots += [(each.name, item) for item in range(length)] if each is lists[0] else [(each.name, None)]
    return slots if len(slots) == count else None


def _indexed_axis(operator: Operator) -> int | None:
    """Of `x[:, index]`, if only one axis gives its result's shape."""
    shape, index = (view.shape or () for view in operator.inputs)
    made = operator.outputs[0] and operator.outputs[0].shape
    fitting = [axis for axis in range(len(shape)) if (*shape[:axis], *index, *shape[axis + 1 :]) == made]
    return fitting[0] if len(fitting) == 1 else None
