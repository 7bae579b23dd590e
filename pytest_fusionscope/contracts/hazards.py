"""Cases derived from a given one, each aimed at a fault that real kernels have."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pytest_fusionscope.contracts import resizing
from pytest_fusionscope.contracts.operands import HALVES, Case, Operand, dense_strides, is_real, widened

# Just past the largest block that common kernels use, and then past a more usual one.
_LONG_ROWS = (2**16 + 32, 2**13 + 32)
# Long rows are few, since float64 is slow. Past the second count of elements the case is not made.
_ENOUGH, _TOO_MANY = 2**18, 2**24
# Times the usual size. Past it, exp overflows even in float32.
_LARGE = 64
# Its square is near the epsilons that norms have.
_SMALL = 1 / 256
_FIXED_SIZE = "If the kernel or the reference is meant for one size only, make it raise on others"


@dataclass(frozen=True)
class Hazard:
    name: str
    # What a failure suggests.
    hint: str
    # Tried in turn, until both the reference and the kernel take one.
    variants: Iterable[Case]
    # Whether only the layout or the time differs, so that the given case's answers hold.
    same_values: bool = False
    # A kernel cannot refuse what it has just taken.
    refusable: bool = True
    # Whether some inputs have a wider dtype, which the kernel need not keep.
    wider: bool = False
    # The length that was changed, if one was.
    size: int = 0
    # How large a tensor the reference may make of it, where that must be watched.
    most_elements: int = 0
    # Saturated or equal values tie, which a kernel may break in its own way. So less is judged.
    judges: Literal["all", "all but indices", "finiteness"] = "all"


@dataclass(frozen=True)
class Source:
    """The given case, and what the reference showed on it."""

    case: Case
    written: Collection[str]
    has_gradients: bool
    # Whether the reference gives the same values, in any order, on another case.
    gives_the_same: Callable[[Case], bool]

    @property
    def weights(self) -> list[Operand]:
        main = self.case.main
        return [
            each
            for each in self.case.operands
            if each.is_data and each.shape != main.shape and each.name not in self.written
        ]

    def remainders(self, size: int) -> tuple[int, ...]:
        """What to add to a multiple of 16. Where order matters, as in RoPE's pairs, a length stays even."""
        odd = size % 2 or self.gives_the_same(resizing.shuffled(self.case, size))
        return (3, 2, 8) if odd else (2, 8)


def _repeats(source: Source) -> Iterator[Hazard]:
    case = source.case
    yield Hazard(
        "a later call with other values",
        "something kept from an earlier call: a cached table or result, or a buffer that is not cleared",
        [
            case.changed(
                lambda each: each.times(0.75) if each.is_data else each, "a later call with other values"
            )
        ],
        refusable=False,
    )
    for number in range(2, 10):
        name = f"call {number} on the same inputs"
        hint = "a race, unwritten memory or state kept between calls, since the first call was right"
        yield Hazard(name, hint, [replace(case, name=name)], same_values=True, refusable=False)


def _tails(source: Source) -> Iterator[Hazard]:
    case = source.case
    hint = f"the tail: a last, partial tile is dropped, or is read or written without its mask. {_FIXED_SIZE}"

    def variants(size: int, start: int, name: str) -> Iterator[Case]:
        shrinks = resizing.may_shrink(case, size)
        if not shrinks and not resizing.may_grow(case, size):
            return
        for remainder in source.remainders(size):
            base = start if shrinks else size
            length = base - base % (16 if remainder == 8 else 4) + remainder
            for group in resizing.groups(case, size) if length != size and (length < size) == shrinks else ():
                if lengths := resizing.lengths_for(group, length):
                    yield resizing.resized(
                        case, lengths, {size: length}, f"{name}: {length} in place of {size}"
                    )

    real = [each for each in case.operands if is_real(each.values)] or case.operands
    for size in dict.fromkeys(size for each in real for size in reversed(each.shape)):
        # An odd length leaves a tail already, and a length of 2 is more often a pair than a count.
        if size >= 4 and size % 2 == 0:
            # Just over half of a power of two leaves the last tile nearly empty, whatever its size.
            yield Hazard(
                f"a tail on the axes of {size}", hint, variants(size, size // 2, "a tail"), size=size
            )
    # In a short row, padding that is counted in weighs the most.
    if case.main.shape and (width := case.main.shape[-1]) >= 32 and resizing.may_shrink(case, width):
        yield Hazard("short rows", hint, variants(width, 16, "short rows"), size=width)


def _long_rows(source: Source) -> Iterator[Hazard]:
    case, main = source.case, source.case.main
    if not main.shape or not 1 < (width := main.shape[-1]) < _LONG_ROWS[0]:
        return

    shapes = {each.name: each.shape for each in case.operands}

    def fewer_rows(lengths: dict[resizing.Axis, int]) -> dict[resizing.Axis, int]:
        for size in sorted(set(main.shape[:-1]), reverse=True):
            if (
                math.prod(resizing.shape_after(main, lengths)) > _ENOUGH
                and size > 3
                and resizing.may_shrink(case, size)
            ):
                lengths = dict.fromkeys(resizing.groups(case, size)[0], 3) | lengths
        return lengths

    def variants() -> Iterator[Case]:
        remainders = source.remainders(width)
        for start in (each for each in _LONG_ROWS if each > width):
            # The last is for code that needs whole groups or heads.
            for length in (*(start + each for each in remainders), (start // width + 1) * width):
                for group in resizing.groups(case, width):
                    lengths = fewer_rows(resizing.lengths_for(group, length) or {})
                    total = sum(math.prod(resizing.shape_after(each, lengths)) for each in case.operands)
                    if (main.name, len(main.shape) - 1) in lengths and total <= _TOO_MANY:
                        name = f"long rows: {length} in place of {width}"
                        yield resizing.resized(case, lengths, {width: length}, name).changed(varied)

    def varied(operand: Operand) -> Operand:
        growth = max(np.divide(operand.shape, shapes[operand.name]), default=1) if operand.is_data else 1
        if growth <= 1:
            return operand
        if operand.name != main.name:
            # A product over the longer axis keeps its size, or it would saturate a softmax that follows.
            return operand.times(growth**-0.5) if len(operand.shape) > 1 else operand
        # No block of a row can stand for the whole, and the largest values come late.
        rng = np.random.default_rng(width)
        factors = rng.uniform(0.75, 1, operand.shape) * np.linspace(0.5, 1, operand.shape[-1])
        signed = (widened(main.values).real < 0).mean() > 0.25
        return operand.times(factors * rng.choice((-1, 1), operand.shape) if signed else factors)

    hint = f"a row longer than a block: a loop stops early, or a sum has a narrow dtype. {_FIXED_SIZE}"
    cases = variants() if resizing.may_grow(case, width) else ()
    yield Hazard("long rows", hint, cases, size=width, most_elements=_TOO_MANY)


def _layouts(shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...], int]]:
    """Each view's name, strides and offset. The gaps keep rows aligned, which many kernels ask for."""

    def swapped(one: int, other: int) -> tuple[int, ...]:
        order = list(range(len(shape)))
        order[one], order[other] = order[other], order[one]
        strides = dense_strides([shape[axis] for axis in order])
        return tuple(strides[axis] for axis in order)

    if len(shape) >= 2:
        yield "a slice of wider rows", dense_strides((*shape[:-1], shape[-1] + 64)), 64
        yield "transposed", swapped(-1, -2), 0
    if len(shape) >= 3:
        yield "transposed in its outer axes", swapped(-2, -3), 0
    yield "every other element of a tensor", tuple(2 * step for step in dense_strides(shape)), 0


def _views(source: Source) -> Iterator[Hazard]:
    hint = "the view: the kernel ignores a stride. Pass it the strides, call .contiguous(), or raise"
    # One input at a time, or refusing one view would hide the misreading of another.
    for operand in source.case.operands:
        for layout, strides, offset in _layouts(operand.shape) if operand.values.size > 1 else ():
            name = f"input {operand.name} is {layout}"
            view = replace(operand, strides=strides, offset=offset)
            yield Hazard(name, hint, [_with(source.case, [view], name)], same_values=True)
    if source.has_gradients:
        name = "the incoming gradients are views"
        yield Hazard(name, hint, [replace(source.case, name=name, strided_gradients=True)], same_values=True)


def _with(case: Case, operands: Iterable[Operand], name: str) -> Case:
    new = {each.name: each for each in operands}
    return case.changed(lambda each: new.get(each.name, each), name)


def _weights(source: Source) -> Iterator[Hazard]:
    """Equal values stay equal, so a table keeps its structure."""

    def near_zero(weight: Operand, name: str) -> Iterator[Case]:
        sizes = np.abs(widened(weight.values))
        kept = sizes > np.quantile(sizes, 0.05)
        if kept.any():
            yield _with(source.case, [weight.times(kept / 64)], name)
        yield _with(source.case, [weight.times(1 / 64)], name)

    hint = (
        "the kernel assumes something of this input's values: its sign, its size, or that it can divide by it"
    )
    for weight in source.weights:
        name = f"input {weight.name} is near zero"
        yield Hazard(name, hint, near_zero(weight, name))
        name = f"input {weight.name} is negated"
        yield Hazard(name, hint, [_with(source.case, [weight.times(-1)], name)])


def _magnitudes(source: Source) -> Iterator[Hazard]:
    """Values only: a saturated function's gradients are nothing but rounding."""
    main, case = source.case.main, source.case.changed(Operand.without_gradient)

    def hazard(operand: Operand, how: str, hint: str) -> Hazard:
        return together([operand], f"input {operand.name} {how}", hint)

    def together(operands: Iterable[Operand], name: str, hint: str) -> Hazard:
        changed = _with(case, map(Operand.without_gradient, operands), name)
        return Hazard(name, hint, [changed], judges="all but indices")

    data = [each for each in case.operands if each.is_data]
    for each in data:
        hint = "overflow: exp without subtracting the maximum, or squares in float16. Or a clamp is missing"
        yield hazard(each.times(_LARGE), "is large", hint)
    if main.is_data:
        hint = "an epsilon that is missing, misplaced or of another value, or underflow"
        yield hazard(main.times(_SMALL), "is small", hint)
        if len(data) > 1:  # a residual or a bias would keep a norm's input at its usual size
            yield together([each.times(_SMALL) for each in data], "every input is small", hint)
        if main.shape:
            is_kept = np.arange(main.values.size).reshape(main.shape) >= main.shape[-1]
            hint = "a division by zero: an epsilon or a clamp is missing"
            padded = [each.times(is_kept) for each in data if each.shape == main.shape]
            yield replace(together(padded, "a row is all zeros", hint), judges="finiteness")
        values = widened(main.values)
        shifted = np.asarray(values + _LARGE * values.std()).astype(main.values.dtype)
        hint = "cancellation: a variance taken as the mean of the squares less the square of the mean"
        yield hazard(replace(main, values=shifted, strides=None, offset=0), "has a large mean", hint)


def _dtypes(source: Source) -> Iterator[Hazard]:
    narrow = [each for each in source.weights if each.values.dtype.name in HALVES]
    vectors = [each for each in narrow if len(each.shape) == 1]

    def variant(weights: Iterable[Operand]) -> Case:
        wide = [each.holding(each.values.astype(np.float32)) for each in weights]
        return _with(source.case, wide, f"float32 for input {' and '.join(each.name for each in wide)}")

    if narrow:
        hint = "the dtype: the kernel misreads a float32 weight, or lets it change a result's dtype"
        choices = dict.fromkeys(tuple(each) for each in (narrow, vectors) if each)
        yield Hazard("wider weights", hint, map(variant, choices), wider=True)


FAMILIES: dict[str, Callable[[Source], Iterator[Hazard]]] = {
    "repeats": _repeats,
    "views": _views,
    "weights": _weights,
    "magnitudes": _magnitudes,
    "dtypes": _dtypes,
    "tails": _tails,
    "long-rows": _long_rows,
}
