"""What a recording shows of an operator and of its tensors, for those who check a fit or write a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from msgspec import structs

from pytest_fusionscope.base.recorded_operators import NOT_FINITE, Argument, Operator, View

_NUMBERS = frozenset(
    "alpha beta dropout_p end eps epsilon exponent fill_value group groups ignore_index k max min other p s "  # noqa: SIM905
    "scale self value weight".split()
)
_COPIES = frozenset({"to_copy", "clone", "contiguous", "npu_dtype_cast"})
# An argument that these leave out has the default of a schema that we know.
_KNOWN_SCHEMAS = ("aten.", "npu.")


@dataclass(frozen=True)
class RecordedTensor:
    """A view of the step's memory, as it is just before the operator number `moment` runs."""

    operators: Sequence[Operator] = field(repr=False, compare=False)
    moment: int
    view: View
    # What a snippet's variable holds, where that differs from the view: the same values in another shape,
    # or before a Cast. The dtype is by torch's name.
    held_shape: tuple[int, ...] | None = None
    held_dtype: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape or ()

    @property
    def maker(self) -> Recorded | None:
        """The one operator that wrote it."""
        if len(self.view.writers) != 1:
            return None
        return Recorded.at(self.operators, self.view.writers[0][0])

    @property
    def is_as_written(self) -> bool:
        """Its elements are those of its maker's result, in their order. It may be reshaped or broadcast."""
        if len(self.view.writers) != 1:
            return False
        writer, slot = self.view.writers[0]
        written = self.operators[writer].outputs[slot]
        return written is not None and written.order == self.view.order

    def before_copies(self) -> RecordedTensor:
        """The tensor that was cast or cloned to give it, however many times."""
        maker = self.maker
        if maker and maker.is_copy and self.is_as_written:
            return maker.inputs[0].before_copies()
        return self

    @property
    def is_stored(self) -> bool:
        """It is a parameter or a buffer that the step does not write, or a copy of one."""
        view = self.before_copies().view
        return not view.writers and view.source in ("parameter", "buffer")

    @property
    def is_shared(self) -> bool:
        """The forward pass uses its memory in more than one way, as with a tied weight.

        Running the same code again is one way. Two calls on one line are told apart by what follows them.
        """
        storage, operators = self.before_copies().view.storage, self.operators
        last = max((at for at, each in enumerate(operators) if each.backward), default=len(operators))
        uses = [
            Recorded.at(operators, at)
            for at, each in enumerate(operators[:last])
            if not each.backward and any(view.storage == storage for view in each.inputs)
        ]
        return len(uses) > 1 and len(set(map(_setting, uses))) > 1

    @property
    def selection(self) -> tuple[object, ...]:
        """Equal for two reads of one result that take the same elements in the same order, copies aside."""
        source = self.before_copies()
        maker = source.maker
        return (source.view.order, *(maker.inputs[0].selection if maker and maker.is_copy else ()))

    @property
    def spreads_along_rows(self) -> bool:
        """Its reader repeats each of its elements along the last axis, as for a statistic of each row."""
        return self.shape[-1:] in ((), (1,)) or self.view.strides[-1] == 0

    def is_same(self, other: RecordedTensor) -> bool:
        mine, theirs = self.view, other.view
        return (mine.storage, mine.writers, mine.order) == (theirs.storage, theirs.writers, theirs.order)

    def viewed(
        self, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
    ) -> RecordedTensor:
        start = self.view.offset if offset is None else offset
        view = structs.replace(self.view, shape=tuple(shape), strides=tuple(strides), offset=start)
        return replace(self, view=view, held_shape=None)

    def swapped(self, one: int = -2, other: int = -1) -> RecordedTensor:
        shape, strides = list(self.shape), list(self.view.strides)
        for sizes in (shape, strides):
            sizes[one], sizes[other] = sizes[other], sizes[one]
        return self.viewed(shape, strides)

    def reshaped(self, *shape: int) -> RecordedTensor:
        return replace(self, held_shape=shape)


def _of_its_kind(name: str, value: Argument) -> Any:
    """A custom operator, or a damaged file, may give a familiar name another kind of value."""
    if isinstance(value, str) and value in NOT_FINITE:
        return float(value)
    if name in _NUMBERS and not isinstance(value, int | float):
        return None
    return value


@dataclass(frozen=True)
class Recorded:
    """One operator of a recording."""

    operators: Sequence[Operator] = field(repr=False, compare=False)
    index: int
    # Those on which all the layers that it stands for agree, and the names of the others.
    arguments: Mapping[str, Argument]
    varying: frozenset[str] = frozenset()

    @classmethod
    def at(cls, operators: Sequence[Operator], index: int) -> Recorded:
        return cls(operators, index, operators[index].known_arguments)

    @property
    def operator(self) -> Operator:
        return self.operators[self.index]

    @property
    def name(self) -> str:
        return self.operator.short_name

    @property
    def is_copy(self) -> bool:
        return self.name in _COPIES and bool(self.operator.inputs)

    @property
    def inputs(self) -> list[RecordedTensor]:
        return [RecordedTensor(self.operators, self.index, view) for view in self.operator.inputs]

    @property
    def names_its_tensors(self) -> bool:
        """A recording of schema 1 does not."""
        return all(view.argument for view in self.operator.inputs)

    def tensor(self, *arguments: str) -> RecordedTensor | None:
        """The input that has one of these names in its schema."""
        return next((each for each in self.inputs if each.view.argument in arguments), None)

    def result(self, slot: int = 0) -> RecordedTensor | None:
        view = self.operator.outputs[slot] if slot < len(self.operator.outputs) else None
        if view is None:
            return None
        return RecordedTensor(
            self.operators, self.index + 1, structs.replace(view, writers=((self.index, slot),))
        )

    def readers(self, slot: int = 0) -> list[Recorded]:
        """The operators that read one of its results."""
        later = range(self.index + 1, len(self.operators))
        return [
            Recorded.at(self.operators, at)
            for at in later
            if any((self.index, slot) in view.writers for view in self.operators[at].inputs)
        ]

    @property
    def is_overwritten_later(self) -> bool:
        results = {view.storage for view in self.operator.outputs if view}
        later = self.operators[self.index + 1 :]
        return any(view and view.storage in results for each in later for view in each.outputs)

    def argument(self, *names: str, default: Any = None) -> Any:
        """The value of the argument that has one of these names. None if it is not known."""
        for name in names:
            if name in self.arguments:
                return _of_its_kind(name, self.arguments[name])
        is_given = self.tensor(*names) or not self.varying.isdisjoint(names)
        return None if is_given or not self.operator.name.startswith(_KNOWN_SCHEMAS) else default

    @property
    def is_over_last_axis(self) -> bool:
        last = len(self._first_shape) - 1
        return self.argument("dim", default=-1 if self.name in ("sort", "topk") else None) in (
            -1,
            [-1],
            last,
            [last],
        )

    @property
    def joins_as_neighbours(self) -> bool:
        """For a stack or a cat: the elements of its inputs alternate in its result."""
        if self.name == "stack":
            return self.arguments.get("dim") in (-1, len(self._first_shape))
        return self.is_over_last_axis and self._first_shape[-1:] == (1,)

    @property
    def _first_shape(self) -> tuple[int, ...]:
        return next((each.shape for each in self.inputs if each.view.elements and each.shape), (1,))


def _setting(call: Recorded) -> object:
    """The call, the next one and its readers, each with its place and the stored tensors that it takes."""
    following = call.operators[call.index : call.index + 2]
    return tuple(
        (each.name, each.place, *(v.storage for v in each.inputs if v.source in ("parameter", "buffer")))
        for each in (*following, *(reader.operator for reader in call.readers()))
        if not each.backward
    )


class Halves(NamedTuple):
    """Two views that make up one tensor."""

    whole: RecordedTensor
    # Counted from the end, so -1 is the last.
    axis: int
    # They take every other element, and not one half each.
    interleaved: bool
    # The one that was given first starts the whole.
    in_order: bool


def halves_of(one: RecordedTensor | None, other: RecordedTensor | None) -> Halves | None:
    if one is None or other is None:
        return None
    first, second = sorted((one, other), key=lambda each: each.view.offset)
    distance = second.view.offset - first.view.offset
    shape, strides = list(first.shape), list(first.view.strides)
    if (first.view.storage, first.shape, first.view.strides) != (
        second.view.storage,
        second.shape,
        second.view.strides,
    ):
        return None
    while shape[-1:] == [1]:  # as x.reshape(..., -1, 2).chunk(2, dim=-1) leaves
        del shape[-1], strides[-1]
    for axis in range(-1, -len(shape) - 1, -1) if distance else ():
        interleaved = axis == -1 and strides[axis] == 2 * distance
        if interleaved or shape[axis] * strides[axis] == distance:
            shape[axis] *= 2
            strides[axis] = distance if interleaved else strides[axis]
            later = max(one, other, key=lambda each: each.moment)
            return Halves(later.viewed(shape, strides, first.view.offset), axis, interleaved, first is one)
    return None
