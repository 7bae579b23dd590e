"""What a match has bound, and the checks that a ready-made operator makes of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_fusionscope.base.tensors import Tensor, Tensors
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor

HALVES = frozenset({"FLOAT16", "BF16"})
FLOATS = HALVES | {"FLOAT"}
# Where a recorded chain is compared with a function, and how closely: constants are often cut to five digits.
_PROBES, _CLOSE = (0.75, 2.5, -1.25), 2e-3


class UnrecordedError(Exception):
    """The capture does not hold what a check asked for. The check then becomes a condition."""


class Bound(NamedTuple):
    """A value or an operator of a match. A value has no words and no inputs."""

    tensor: Tensor | None = None
    words: frozenset[str] = frozenset()
    # Its operands that are not scalars.
    inputs: Tensors | None = None
    # Equal for two values that are known to be one tensor.
    source: object = None
    # For a value, the words of the operator that firmly gives it, and that operator's result before any view.
    made_by: frozenset[str] = frozenset()
    made_as: Tensor | None = None
    recorded: Recorded | None = None
    # The rest is filled in once the match stands, so a motif's `where` cannot use it.
    # As the model holds it: a value before the Casts that the match holds, and the result after them.
    outer: Tensor | None = None
    # Where the Casts between the two stand in the graph.
    casts: tuple[int, ...] = ()
    # In a recording: a value as its reader sees it, or an operator's result.
    seen: RecordedTensor | None = None
    # An operator's operands that are not scalars, in its kernel's order, each as that kernel sees it.
    reads: tuple[Bound, ...] = ()
    # Among `reads`: a recording shows that the reader takes a part of this result, or another order.
    is_rearranged: bool = False
    # Among `reads`: this result's shape as it was made, and as the reader takes it.
    reshaped: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    # For an operator that was rejoined from smaller ones, their match.
    inner: Operands | None = None
    # The name that the pattern gives it.
    name: str | None = None

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self.tensor.shape if self.tensor and self.tensor.elements else None

    @property
    def dtype(self) -> str | None:
        tensor = self.outer or self.tensor
        return tensor.dtype if tensor and tensor.elements else None

    @property
    def is_cast_outside(self) -> bool:
        """For a value: a Cast that the match does not hold gives it."""
        return "cast" in self.made_by and not self.casts and self.outer == self.tensor

    def is_regrouped(self, axes: int = 1) -> bool:
        """Among `reads`: a view changes so many last axes. A statistic may gain or lose an axis of 1."""
        made, read = self.reshaped or ((), ())
        if math.prod(made) != math.prod(read) or {made[-1:], read[-1:]} & {(), (1,)}:
            return False
        return made[-axes:] != read[-axes:]

    def argument(self, *names: str, default: Any = None) -> Any:
        """A recorded number, axis or word. None if it is not known."""
        return self.recorded.argument(*names, default=default) if self.recorded else None

    def known(self, *names: str, default: Any = None) -> Any:
        """The same for a check, which becomes a condition if the value is not known."""
        if (value := self.argument(*names, default=default)) is None:
            raise UnrecordedError
        return value

    @property
    def factor(self) -> float | None:
        """For a Mul or a Div with a number: what it multiplies by."""
        if (number := self.argument("other")) is None or self.argument("rounding_mode"):
            return None
        return (1 / number if number else None) if "div" in self.words else number

    def operand(self, *names: str) -> RecordedTensor | None:
        """A recorded input, by its name in the operator's schema."""
        return self.recorded.tensor(*names) if self.recorded else None

    def output(self, slot: int) -> RecordedTensor | None:
        return self.recorded.result(slot) if self.recorded else None

    def read(self, place: int) -> Bound:
        """Nothing is known of an operand that the capture does not show."""
        return self.reads[place] if -len(self.reads) <= place < len(self.reads) else Bound()


@dataclass(frozen=True)
class Operands:
    """By name. `result` is the whole match. A value is seen as the match's own kernels read it."""

    bound: Mapping[str, Bound]
    chips: tuple[Chip, ...]
    trains: bool
    # The words of all its operators, those inside smaller ones included.
    words: frozenset[str] = frozenset()
    # Its first result where each row of every input holds two numbers, in equal parts. None without a
    # recording, which has the scalars.
    value_at: Callable[[float, float], float | None] = lambda number, other: None
    # Its operators in launch order, named or not, without the copies between them.
    steps: tuple[Bound, ...] = ()
    # The recorded operators of all its kernels.
    operators: frozenset[int] = frozenset()

    @property
    def rearranges(self) -> bool:
        return any(read.is_rearranged for step in self.steps for read in step.reads)

    @property
    def regroups(self) -> bool:
        """Its rows are not the same throughout, and an operator depends on them. Pointwise ones do not."""
        reads = [read for step in self.steps for read in step.reads]
        values = (read for read in reads if read.name and not read.words)
        widths = {((read.name, math.prod(read.shape)), read.shape[-1]) for read in values if read.shape}
        is_regrouped = len(widths) > len(dict(widths)) or any(read.is_regrouped() for read in reads)
        return is_regrouped and any(map(_depends_on_rows, self.steps))

    @property
    def cuts_a_gradient(self) -> bool:
        """A recording shows that a gradient flows along some of its links, and is cut on another."""
        # What only chooses indices has no gradient to lose.
        reads, steps = [], [self["result"]]
        while steps:
            floats = [read for read in steps.pop().reads if read.seen and "float" in read.seen.view.dtype]
            reads += floats
            steps += floats
        flows: dict[str | None, set[bool]] = {}
        for read in reads:
            needs = bool(read.seen and read.seen.view.needs_gradient)
            maker = read.inner["result"].recorded if read.inner else read.recorded
            if maker and any(view.needs_gradient for view in maker.operator.inputs):
                flows.setdefault(None, set()).add(needs)
            elif read.name and not read.words:  # a value that is read several times
                flows.setdefault(read.name, set()).add(needs)
        is_cut_everywhere = flows.get(None) == {False} and self._gives_a_gradient
        return is_cut_everywhere or any(len(each) > 1 for each in flows.values())

    @property
    def _gives_a_gradient(self) -> bool:
        last = self["result"].seen and self["result"].seen.maker
        readers = last.readers() if last else []
        read = (each for reader in readers for each in reader.inputs if each.maker == last)
        return any(each.view.needs_gradient for each in read)

    def __getitem__(self, name: str) -> Bound:
        """Nothing is known of a name that the match has not bound."""
        return self.bound.get(name, Bound())

    def recorded(self, name: str) -> Recorded | None:
        return self[name].recorded

    def computes(self, function: Callable[[float], float], within: float = _CLOSE) -> bool:
        """Whether its recorded scalars make it this function. Raises where they are not known."""
        values = {number: self.value_at(number, number) for number in _PROBES}
        if None in values.values():
            raise UnrecordedError
        return all(math.isclose(value or 0, function(at), rel_tol=within) for at, value in values.items())

    def has(self, name: str, word: str = "") -> bool:
        return name in self.bound and (not word or word in self.bound[name].words)

    def _bound(self, name: str) -> Bound:
        return self.bound[name]

    def tensor(self, name: str) -> Tensor:
        return _known(self._bound(name).tensor)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensor(name).shape or ()

    def size(self, name: str) -> int:
        return math.prod(self.shape(name))

    def width(self, name: str) -> int:
        return math.prod(self.shape(name)[-1:])

    def dtype(self, name: str) -> str:
        """As the ready-made operator would be given it."""
        return _known(self._bound(name).outer or self._bound(name).tensor).dtype

    def inputs(self, name: str) -> Tensors:
        inputs = self._bound(name).inputs
        if not inputs:
            raise UnrecordedError
        return tuple(map(_known, inputs))

    def same(self, one: str, other: str) -> bool:
        return self._bound(one).source is not None and self._bound(one).source == self._bound(other).source

    def is_row_vector(self, name: str, of: str) -> bool:
        """One value for each position along the last axis."""
        return self.size(name) == self.width(name) == self.width(of)

    def is_row_statistic(self, name: str, of: str) -> bool:
        """One value for each row, taken over the last axis."""
        rows, shape = self.shape(of)[:-1], self.shape(name)
        return self.size(name) == math.prod(rows) and (shape[-1:] in ((1,), ()) or shape == rows)


def _depends_on_rows(step: Bound) -> bool:
    sizes = {math.prod(read.shape or ()) for read in step.reads} - {1}
    return len(sizes) > 1 or step.words.isdisjoint({"@elementwise", "@activation"})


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


def caveat(condition: str, when: Callable[[Operands], bool] = lambda m: True) -> Need:
    return Need(lambda m: not when(m), condition)


def over_last_axis(name: str, what: str) -> Need:
    """Only a recording shows the axis of an operator that keeps its shape."""

    def holds(m: Operands) -> bool:
        if not (recorded := m.recorded(name)):
            raise UnrecordedError
        return recorded.is_over_last_axis

    return Need(holds, f"{what} must be over the last axis", f"{what} is not over the last axis")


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


# Without keepdim, a statistic of a square tensor is repeated down the columns.
ROW_STATISTICS = Need(
    lambda m: all(
        read.seen.spreads_along_rows
        for step in m.steps
        for read in step.reads
        if read.words and read.seen and read.name != "one_plus" and _is_smaller(read, step)
    ),
    "",
    "a row's statistic is not applied along that row",
)


def _is_smaller(read: Bound, step: Bound) -> bool:
    is_broadcast = not step.words.isdisjoint({"product", "quotient", "difference"})
    return is_broadcast and math.prod(read.shape or ()) < math.prod(step.shape or ())


INFERENCE_ONLY = Need(lambda m: not m.trains, "inference only", "it is for inference, and the capture trains")
