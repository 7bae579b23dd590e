"""Follow a recording's elements through views and copies, for calls that cut and reorder a tensor themselves.

Kernels show that a slice or a Transpose lies between two operators, and not which elements it takes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from pytest_fusionscope.base.recorded_operators import Operator, Result, View
from pytest_fusionscope.catalogue.operands import Bound, Operands
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft

# A view is linear in each axis, so a few elements tell it from any other. A prime spreads them over all axes.
_SAMPLES, _PRIME = 24, 2_654_435_761


def call_of(step: Bound) -> Recorded | None:
    """Its recorded call, unless that is of schema 1 and does not say which tensor is which."""
    return step.recorded if step.recorded and step.recorded.names_its_tensors else None


def input_of(norm: Bound) -> RecordedTensor | None:
    """What a norm reads, whether it is one kernel or written out."""
    if norm.inner:
        return norm.inner["x"].seen
    return norm.operand("self", "input", "x")


def holds(
    part: RecordedTensor, whole: RecordedTensor, place: Callable[[int], int] = lambda element: element
) -> bool:
    """Whether each element of `part` is the one of `whole` that `place` gives. Both count row by row."""
    size = math.prod(whole.shape)
    return all(
        place(element) < size and _address(part, element) == _address(whole, place(element))
        for element in _samples(part)
    )


def is_equal(one: RecordedTensor, other: RecordedTensor) -> bool:
    """The same elements in the same order, in whatever shape."""
    return math.prod(one.shape) == math.prod(other.shape) and holds(one, other)


def column(start: int, width: int, pitch: int) -> Callable[[int], int]:
    """For `holds`: the places of `[:, start : start + width]` in rows of `pitch`."""
    return lambda element: element // width * pitch + start + element % width


def rows_around(part: RecordedTensor, width: int, whole_width: int) -> RecordedTensor:
    """The rows of `whole_width` that would begin with each `width` elements of `part`."""
    part, rows = part.before_copies(), math.prod(part.shape) // width
    pitch = _offset(part.view, width) - part.view.offset if rows > 1 else whole_width
    return part.viewed((rows, whole_width), (pitch, 1))


def is_read_later(m: Operands, tensor: RecordedTensor) -> bool:
    """Whether an operator outside the match reads this result of it."""
    return not _read_outside(m).isdisjoint(_origins(tensor))


def require_nothing_lost(m: Operands, s: Draft, *given: RecordedTensor | None) -> None:
    """For a pattern with several results, of which the matcher does not know which the call returns."""
    lost = _read_outside(m).difference(*(_origins(each) for each in given if each))
    if lost:
        name = _operators(m)[min(lost)[0]].short_name
        s.refuse(f"the model reads the result of {name} later, which the call does not return")


def may_be_overwritten(m: Operands, tensor: RecordedTensor) -> bool:
    """The step made it, and no operator outside the match reads it afterwards."""
    view = tensor.view
    if not view.writers or view.distinct_elements != view.elements:
        return False
    first = min(m.operators, default=tensor.moment)
    later = (
        read
        for index, operator in enumerate(tensor.operators[first:], start=first)
        for read in operator.inputs
        if index not in m.operators and read.storage == view.storage and view.writers[0] in read.writers
    )
    offsets = [_offset(view, element) for element in _samples(tensor)]
    return not any(
        _element(read, read.offset) is None
        or _element(view, read.offset) is not None
        or any(_element(read, offset) is not None for offset in offsets)
        for read in later
    )


def _samples(tensor: RecordedTensor) -> Iterator[int]:
    size = math.prod(tensor.shape)
    if size:
        yield from (size - 1, min(1, size - 1))
        yield from (number * _PRIME % size for number in range(_SAMPLES))


def _address(tensor: RecordedTensor, element: int) -> object:
    """Where an element lay before any copy, and who wrote it there."""
    offset, maker = _offset(tensor.view, element), tensor.maker
    copy = maker.result() if maker and maker.is_copy else None
    if maker and copy and (place := _element(copy.view, offset)) is not None:
        return _address(maker.inputs[0], place)
    return tensor.view.storage, tensor.view.writers[:1], offset


def _offset(view: View, element: int) -> int:
    offset = view.offset
    for size, stride in zip(reversed(view.shape or ()), reversed(view.strides), strict=False):
        element, index = divmod(element, size or 1)
        offset += index * stride
    return offset


def _element(view: View, offset: int) -> int | None:
    """The inverse of `_offset`. None if the view does not touch that place."""
    shape, left, element = view.shape or (), offset - view.offset, 0
    for stride, axis in sorted(zip(view.strides, range(len(shape)), strict=False), reverse=True):
        if stride > 0 and shape[axis] > 1:
            index, left = divmod(left, stride)
            if not 0 <= index < shape[axis]:
                return None
            element += index * math.prod(shape[axis + 1 :])
    return None if left else element


def _origins(tensor: RecordedTensor) -> tuple[Result, ...]:
    while (maker := tensor.maker) and maker.is_copy:
        tensor = maker.inputs[0]
    return tensor.view.writers


def _operators(m: Operands) -> Sequence[Operator]:
    return next((step.seen.operators for step in m.steps if step.seen), ())


def _read_outside(m: Operands) -> set[Result]:
    """The match's results that other operators read, as they are or through copies."""
    operators, found = _operators(m), set[Result]()
    carried: dict[Result, set[Result]] = {}
    for index in range(min(m.operators, default=len(operators)), len(operators)):
        operator = operators[index]
        views = (view for view in operator.inputs if view.source != "overwritten")
        read = {origin for view in views for writer in view.writers for origin in carried.get(writer, ())}
        if (read or index in m.operators) and Recorded.at(operators, index).is_copy:
            carried[index, 0] = read
        elif index in m.operators:
            carried |= {(index, slot): {(index, slot)} for slot in range(len(operator.outputs))}
        else:
            found |= read
    return found
