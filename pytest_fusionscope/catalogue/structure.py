"""The language of graph patterns: an expression over named values, as the mathematics is written.

A name that is used twice must be one tensor. The matcher, and not each pattern, deals with swapped
operands and with the Casts and copies in between.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.catalogue.operators import stem


@dataclass(frozen=True, eq=False)
class Value:
    """An input of the pattern, wherever it comes from. One without a name is bound to nothing."""

    name: str | None = None


@dataclass(frozen=True, eq=False)
class Op:
    """The result of an operator that one of `words` describes. Its further operands may be anything."""

    words: frozenset[str]
    operands: tuple[Expr, ...]
    # Otherwise they are its first operands, in this order.
    any_order: bool = False
    name: str | None = None
    # Its one operand here stands for each that it has, however many.
    for_every_operand: bool = False

    def named(self, name: str) -> Op:
        return replace(self, name=name)


@dataclass(frozen=True, eq=False)
class Either:
    """The first option that matches, so put the larger first."""

    options: tuple[Expr, ...]


Expr = Value | Op | Either
ANY = Value()


@dataclass(frozen=True, eq=False)
class InOrder:
    """A regular expression over kernels in launch order. `kind` is that of its `Pattern`."""

    sequence: str
    kind: Literal["rejoin", "vector", "cube", "advice"]


def _words(words: str) -> frozenset[str]:
    if not (isinstance(words, str) and re.fullmatch(r"[\w\s@:.-]+", words)):
        raise FusionscopeError(f"op takes its words first, in one string such as 'Square Pow', not {words!r}")
    return frozenset(word if word.islower() else stem(word) for word in words.split())


def op(words: str, *operands: Expr) -> Op:
    """`words` are operators (`Rsqrt`, `rsqrt`), families (`@norm`) or the words of `catalogue/words.py`."""
    return Op(_words(words), operands)


def among(words: str, *operands: Expr) -> Op:
    return Op(_words(words), operands, any_order=True)


def every(words: str, operand: Expr) -> Op:
    """All its operands are like `operand`, which must hold no name: a name stands for one tensor."""
    return Op(_words(words), (operand,), for_every_operand=True)


def either(*options: Expr) -> Either:
    return Either(options)


def maybe(step: Callable[[Expr], Expr], inner: Expr, most: int = 1) -> Expr:
    """`inner`, after up to `most` applications of `step`."""
    return either(step(maybe(step, inner, most - 1)), inner) if most else inner


add, mul = partial(among, "sum"), partial(among, "product")
sub, div = partial(op, "difference"), partial(op, "quotient")
# With a scalar, whose value a capture does not hold.
scale, shift = partial(op, "scale"), partial(op, "shift")
part_of = partial(op, "@slice")


def scaled(inner: Expr) -> Expr:
    return maybe(scale, inner, 2)


def squared(inner: Expr) -> Expr:
    return either(op("square pow", inner), mul(inner, inner))


def of_three(join: Callable[[Expr, Expr], Expr], first: Expr, second: Expr, third: Expr) -> Expr:
    """A sum or a product, however it is bracketed."""
    return either(
        join(join(first, second), third), join(join(first, third), second), join(join(second, third), first)
    )
