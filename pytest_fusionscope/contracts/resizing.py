"""A case at other sizes. Which axes must change together is a guess, which the reference confirms."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction

import numpy as np

from pytest_fusionscope.contracts.operands import Case, Operand, mapped
from pytest_fusionscope.contracts.references import Array

# An input's name and one of its axes.
Axis = tuple[str, int]
# Axes that change together, each with its length over the length that is being changed.
Group = dict[Axis, Fraction]


def groups(case: Case, size: int) -> list[Group]:
    """The ways in which the axes of this length may belong together, the likeliest first."""
    lengths = {(each.name, n): length for each in case.operands for n, length in enumerate(each.shape)}
    last = {(each.name, len(each.shape) - 1) for each in case.operands}
    equal = [axis for axis, length in lengths.items() if length == size]
    first = {name: (name, n) for name, n in reversed(equal)}
    main = case.main.name
    ways = [
        equal,
        # As many rows as columns, by chance.
        [axis for axis in equal if axis in last],
        # The inner axis of a product of square matrices.
        [axis for axis in equal if (axis in last if axis[0] == main else axis == first[axis[0]])],
        # A gate packed with its value, or a table for half of each row.
        equal
        + [
            axis
            for axis, length in lengths.items()
            if axis in last and length in (2 * size, 3 * size, size / 2)
        ],
    ]
    distinct = dict.fromkeys(tuple(way) for way in ways if way)
    return [{axis: Fraction(lengths[axis], size) for axis in way} for way in distinct]


def lengths_for(group: Group, length: int) -> dict[Axis, int] | None:
    lengths = {axis: ratio * length for axis, ratio in group.items()}
    whole = all(each.denominator == 1 for each in lengths.values())
    return {axis: int(each) for axis, each in lengths.items()} if whole else None


def shape_after(operand: Operand, lengths: Mapping[Axis, int]) -> tuple[int, ...]:
    return tuple(lengths.get((operand.name, n), old) for n, old in enumerate(operand.shape))


def may_shrink(case: Case, size: int) -> bool:
    """An index may point into any axis but its own."""
    indices = [each for each in case.operands if each.is_index]
    return not _is_counted(case, size) and (not indices or any(size in each.shape for each in indices))


def may_grow(case: Case, size: int) -> bool:
    """A longer list of indices would repeat some, and two writes to one place have no order."""
    return not _is_counted(case, size) and not any(
        size in each.shape for each in case.operands if each.is_index
    )


def _is_counted(case: Case, size: int) -> bool:
    """Whether an input looks like the lengths or offsets of sequences that fill the axis."""
    return any(
        each.is_index and each.values.size and size in (each.values.max(), each.values.sum())
        for each in case.operands
    )


def resized(case: Case, lengths: Mapping[Axis, int], sizes: Mapping[int, int], name: str) -> Case:
    """`sizes` maps old lengths to new ones for plain integers, as in `layer_norm(x, (768,))`."""

    def change(operand: Operand) -> Operand:
        values = operand.values
        for axis, length in enumerate(shape_after(operand, lengths)):
            if length != values.shape[axis]:
                values = _along(values, axis, length)
        return operand.holding(values)

    arguments = mapped(lambda _, v: sizes.get(v, v) if type(v) is int else v, case.filled(change))
    return replace(case, name=name, arguments=arguments)


def halved_and_doubled(case: Case, size: int) -> Iterator[Case]:
    for length, allowed in ((size // 2, may_shrink), (size * 2, may_grow)):
        for group in groups(case, size) if allowed(case, size) else ():
            if lengths := lengths_for(group, length):
                yield resized(case, lengths, {size: length}, case.name)


def _along(values: Array, axis: int, length: int) -> Array:
    """Keeps what a kernel may rely on: a causal mask stays one, and a rotary table its twin columns."""
    old = values.shape[axis]
    if old % 2 == length % 2 == 0:
        first, second = np.split(values, 2, axis)
        if np.array_equal(first, second):
            return np.concatenate([_along(first, axis, length // 2)] * 2, axis)
    run = 2 - old % 2
    starts = run * np.random.default_rng(old).integers(old // run, size=length)
    picks = np.concatenate((np.arange(old), (starts[:, None] + np.arange(run)).ravel()))
    return np.take(values, picks[:length], axis)


def shuffled(case: Case, size: int) -> Case:
    """The case with the axes of this length in another order."""
    order = np.random.default_rng(size).permutation(size)

    def change(operand: Operand) -> Operand:
        values = operand.values
        for axis, length in enumerate(operand.shape):
            values = np.take(values, order, axis) if length == size else values
        return operand.holding(values)

    return case.changed(change)
