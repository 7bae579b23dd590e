"""A task's functions, written once for all the cases that differ only in their sizes."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import mul
from textwrap import indent

from pytest_fusionscope.catalogue.snippets import variables
from pytest_fusionscope.tasks.code import MARK, listed
from pytest_fusionscope.tasks.wrapping import wrapped

Shapes = Mapping[str, tuple[int, ...]]
# A length up to this is more often a pair, or equal to an axis by chance, than taken from that axis.
_SMALL = 4
# A slice with an end that halves a length which follows no argument.
_HALF_A_NUMBER = re.compile(r"(?:-?\d+ )?: \d+ // 2|\b\d+ // 2 :(?: -?\d+)?")


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[str, ...]
    # With its sizes and numbers marked.
    body: str
    decorator: str = ""

    @property
    def form(self) -> Function:
        """Equal for functions that differ only in their sizes and numbers."""
        return replace(self, body=MARK.sub(r"«\1»", self.body))

    @property
    def source(self) -> str:
        body = _HALF_A_NUMBER.sub(_halved, MARK.sub(r"\2", self.body))
        text = f"def {self.name}({listed(self.parameters)}):\n{indent(body, '    ')}"
        return wrapped(f"@{self.decorator}\n{text}" if self.decorator else text)


def _halved(match: re.Match[str]) -> str:
    return re.sub(r"(\d+) // 2", lambda half: str(int(half[1]) // 2), match[0]).replace(" ", "")


def shared(functions: Sequence[Function], shapes: Sequence[Shapes]) -> Function | None:
    """One function for them all, each of which has the arguments' shapes beside it. They have one form.

    None if some number differs between them, and does not follow from those shapes.
    """
    first = functions[0]
    rebound = variables(MARK.sub(r"\2", first.body), ast.Store)
    known = dict(_lengths([name for name in first.parameters if name not in rebound], shapes))
    texts: list[str] = []
    for marks in zip(*(MARK.findall(each.body) for each in functions), strict=True):
        kind, values = marks[0][0], tuple(value for _, value in marks)
        is_constant = len(set(values)) == 1
        found = (
            text
            for text, lengths in known.items()
            if tuple(map(str, lengths)) == tuple(each.removesuffix(".0") for each in values)
        )
        if is_constant and (kind == "n" or not values[0].isdecimal() or int(values[0]) <= _SMALL):
            texts.append(values[0])
        elif text := next(found, values[0] if is_constant else None):
            texts.append(text)
        else:
            return None
    following = iter(texts)

    def written(match: re.Match[str]) -> str:
        text, before, after = next(following), first.body[: match.start()], first.body[match.end() :]
        is_an_argument = before.endswith(("(", "[", ", ")) and after.startswith((",", ")", "]"))
        return text[1:-1] if is_an_argument and text.startswith("(") else text

    return replace(first, body=MARK.sub(written, first.body))


def _lengths(names: Sequence[str], shapes: Sequence[Shapes]) -> Iterator[tuple[str, tuple[float, ...]]]:
    """Expressions in the arguments' shapes, the plainest first, with their value in each case."""
    axes = {}
    for name in names:
        rank = min(len(each[name]) for each in shapes)
        for axis in (-1, *range(rank - 1)) if rank else ():
            axes[name, axis] = tuple(each[name][axis] for each in shapes)
    yield from ((f"{name}.shape[{axis}]", lengths) for (name, axis), lengths in axes.items())
    for name in names:
        order = sorted((axis for held, axis in axes if held == name), key=lambda axis: (axis < 0, axis))
        for one, other in pairwise(order):
            products = tuple(map(mul, axes[name, one], axes[name, other]))
            yield f"({name}.shape[{one}] * {name}.shape[{other}])", products
