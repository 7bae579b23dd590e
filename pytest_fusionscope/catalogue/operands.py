"""What a match has bound, and the checks that a ready-made operator makes of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pytest_fusionscope.base.tensors import Tensor, Tensors
from pytest_fusionscope.base.vocabulary import Chip

HALVES = frozenset({"FLOAT16", "BF16"})
FLOATS = HALVES | {"FLOAT"}
# Where a recorded chain is compared with a function, and how closely: constants are often cut to five digits.
_PROBES, _CLOSE = (0.75, 2.5, -1.25), 2e-3


class UnrecordedError(Exception):
    """The capture does not hold what a check asked for. The check then becomes a condition."""


class Strided(NamedTuple):
    """Where a recorded input lies in its allocation, in elements."""

    offset: int
    # The length and the stride of its last axis that is longer than 1.
    width: int
    step: int
    elements: int
    # Equal for views of one allocation. None for a tensor that is all of its own.
    part_of: int | None

    @property
    def is_second_half(self) -> bool:
        return bool(self.offset % 2 if self.step == 2 else self.offset // self.width % 2)


class Recorded(NamedTuple):
    """What a recording says of an operator."""

    arguments: Mapping[str, object]
    inputs: tuple[Strided, ...]
    # Of its first input.
    shape: tuple[int, ...]
    operator: str

    @property
    def is_over_last_axis(self) -> bool:
        axes = self.arguments.get("dim")
        return axes in (-1, [-1], len(self.shape) - 1, [len(self.shape) - 1])

    @property
    def joins_as_neighbours(self) -> bool:
        """For a stack or a cat: the elements of its inputs alternate in its result."""
        if self.operator == "stack":
            return self.arguments.get("dim") in (-1, len(self.shape))
        return self.is_over_last_axis and self.shape[-1] == 1


class Bound(NamedTuple):
    """A named value or operator. A value has no words and no inputs."""

    tensor: Tensor | None
    words: frozenset[str] = frozenset()
    # Its operands that are not scalars.
    inputs: Tensors | None = None
    # Equal for two values that are known to be one tensor.
    source: object = None
    # For a value, the words of the operator that firmly gives it.
    made_by: frozenset[str] = frozenset()
    recorded: Recorded | None = None
    # For a value, the result of that operator, before any view.
    made_as: Tensor | None = None


@dataclass(frozen=True)
class Operands:
    """By name. `result` is the whole match. A value is seen as the match's own kernels read it."""

    bound: Mapping[str, Bound]
    # The same values before the Casts and copies that the match holds.
    outer: Mapping[str, Tensor | None]
    chips: tuple[Chip, ...]
    trains: bool
    # The words of all its operators, those inside smaller ones included.
    words: frozenset[str] = frozenset()
    # Its first result where each row of every input holds two numbers, in equal parts. None without a
    # recording, which has the scalars.
    value_at: Callable[[float, float], float | None] = lambda number, other: None

    def recorded(self, name: str) -> Recorded | None:
        return self.bound[name].recorded if name in self.bound else None

    def computes(self, *functions: Callable[[float], float]) -> bool:
        """Whether its recorded scalars make it one of these. Raises where they are not known."""
        values = {number: self.value_at(number, number) for number in _PROBES}
        if None in values.values():
            raise UnrecordedError
        return any(
            all(math.isclose(value or 0, function(at), rel_tol=_CLOSE) for at, value in values.items())
            for function in functions
        )

    def has(self, name: str, word: str = "") -> bool:
        return name in self.bound and (not word or word in self.bound[name].words)

    def tensor(self, name: str) -> Tensor:
        return _known(self.bound[name].tensor)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensor(name).shape or ()

    def size(self, name: str) -> int:
        return math.prod(self.shape(name))

    def width(self, name: str) -> int:
        return math.prod(self.shape(name)[-1:])

    def dtype(self, name: str) -> str:
        """As the ready-made operator would be given it."""
        return _known(self.outer.get(name) or self.bound[name].tensor).dtype

    def inputs(self, name: str) -> Tensors:
        inputs = self.bound[name].inputs
        if not inputs:
            raise UnrecordedError
        return tuple(map(_known, inputs))

    def same(self, one: str, other: str) -> bool:
        return self.bound[one].source is not None and self.bound[one].source == self.bound[other].source

    def is_row_vector(self, name: str, of: str) -> bool:
        """One value for each position along the last axis."""
        return self.size(name) == self.width(name) == self.width(of)

    def is_row_statistic(self, name: str, of: str) -> bool:
        """One value for each row, taken over the last axis."""
        rows, shape = self.shape(of)[:-1], self.shape(name)
        return self.size(name) == math.prod(rows) and (shape[-1:] in ((1,), ()) or shape == rows)


def _known(tensor: Tensor | None) -> Tensor:
    if tensor is None or not tensor.elements:
        raise UnrecordedError
    return tensor


class Need(NamedTuple):
    """One thing that must hold for an operator to fit."""

    holds: Callable[[Operands], bool]
    # What to do or confirm when the capture cannot tell.
    condition: str
    # Why it does not fit. Without one, a failed check asks for the condition instead.
    miss: str | None = None
    # What a failed check changes in the snippet: this text for that.
    edit: tuple[str, str] | None = None


def caveat(
    condition: str, when: Callable[[Operands], bool] = lambda m: True, edit: tuple[str, str] | None = None
) -> Need:
    return Need(lambda m: not when(m), condition, edit=edit)


def spelt(old: str, new: str, when: Callable[[Operands], bool]) -> Need:
    """A change to the snippet that needs no word."""
    return caveat("", when, (old, new))


def over_last_axis(name: str, what: str) -> Need:
    """Only a recording shows the axis of an operator that keeps its shape."""
    return Need(
        lambda m: not (recorded := m.recorded(name)) or recorded.is_over_last_axis,
        "",
        f"{what} is not over the last axis",
    )


def dtype_in(name: str, allowed: frozenset[str], said: str) -> Need:
    return Need(lambda m: m.dtype(name) in allowed, f"the input must be {said}", f"the input is not {said}")


def half_precision(name: str) -> Need:
    return dtype_in(name, HALVES, "fp16 or bf16")


def floating(name: str) -> Need:
    return dtype_in(name, FLOATS, "fp16, bf16 or fp32")


def at_most_wide(name: str, limit: int) -> Need:
    return Need(
        lambda m: m.width(name) <= limit,
        f"the last axis may be {limit:,} wide at most",
        f"its input is wider than {limit:,}",
    )


def no_bf16_on_310p(name: str) -> Need:
    return Need(
        lambda m: Chip.ASCEND_310P not in m.chips or m.dtype(name) != "BF16",
        "a 310P takes no bf16",
        "a 310P takes no bf16",
    )


INFERENCE_ONLY = Need(lambda m: not m.trains, "inference only", "it is for inference, and the capture trains")
