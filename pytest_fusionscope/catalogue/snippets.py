"""The code that takes the place of a site, and the draft in which it is written.

A snippet's free names are the model's tensors, and the numbers that we do not know. A condition says where
each such number comes from. With a recording, the snippet also knows which recorded tensor each name is, so
that it can be run against the code that it replaces.
"""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple, NoReturn

from pytest_fusionscope.base.recorded_operators import View
from pytest_fusionscope.base.tensors import torch_name
from pytest_fusionscope.catalogue import gradients
from pytest_fusionscope.catalogue.operands import Bound, Operands
from pytest_fusionscope.catalogue.recorded import Recorded, RecordedTensor

_WIDTH = 100
MAKE_PARAMETERS = (
    "in training, make what is computed once a Parameter in place of its parts, and convert your checkpoints"
)
# An operator stands for the module that ran it, such as a convolution.
Taken = RecordedTensor | Recorded | tuple[RecordedTensor, ...]
Given = RecordedTensor | tuple[RecordedTensor, ...]


class Release(NamedTuple):
    """A version of the vendor's software. A later one has a higher `order`."""

    order: int
    number: str
    described: str


@dataclass(frozen=True)
class Snippet:
    code: str = ""
    # What runs once before the first step, and the classes that it needs.
    setup: str = ""
    definitions: tuple[str, ...] = ()
    # The oldest of the vendor's releases that can run it.
    release: Release | None = None
    # The rest needs a recording. The names that it reads and sets, and the numbers that were written in.
    takes: Mapping[str, Taken] = field(default_factory=dict, compare=False)
    gives: Mapping[str, Given] = field(default_factory=dict, compare=False)
    numbers: Mapping[str, object] = field(default_factory=dict, compare=False)
    # The recorded operators that it replaces.
    replaces: frozenset[int] = field(default=frozenset(), compare=False)
    # The variables that must hold each run of so many columns twice, which a task's made-up ones then do.
    twice: Mapping[str, int] = field(default_factory=dict, compare=False)

    @property
    def text(self) -> str:
        return joined({"": self})


def joined(snippets: Mapping[str, Snippet]) -> str:
    """As one piece of code, each under its heading. A class that several need is written once."""
    release = max((each.release for each in snippets.values() if each.release), default=None)
    parts = list(dict.fromkeys(part for each in snippets.values() for part in each.definitions))
    for heading, each in snippets.items():
        lines = [f"# {heading}"] if heading else []
        if each.setup:
            lines += ["# Once:", each.setup]
        if each.setup and each.code:
            lines.append("# In each step:")
        parts.append("\n".join(filter(None, (*lines, each.code))))
    text = "\n\n".join(parts)
    return f"# Needs {release.described} or later.\n{text}" if release else text


class MisfitError(Exception):
    """No right call can be written for this site. Its text says why, as a nearest miss does."""


class Draft:
    def __init__(self, replaces: Iterable[int] = ()) -> None:
        self.conditions: list[str] = []
        # The Casts among the site's kernels that the snippet makes again, so that their time is not saved.
        self.kept_casts: set[int] = set()
        self.twice: dict[str, int] = {}
        self._setup: list[str] = []
        self._definitions: list[str] = []
        self._endings: list[str] = []
        self._releases: set[Release] = set()
        self._takes: dict[str, Taken] = {}
        self._gives: dict[str, Given] = {}
        self._numbers: dict[str, object] = {}
        self._replaces = set(replaces)
        # The results of kernels whose name says that they work in place.
        self._overwritten: set[str] = set()
        # The variables that a Cast outside the site gives, with their dtype.
        self._cast_before: dict[str, str] = {}

    def take(self, name: str, source: Bound | Taken | None, dtype: str | None = None) -> str:
        """Bind a variable to a tensor of the model. Returns it, with a Cast if it must have another dtype."""
        found = source.seen if isinstance(source, Bound) else source
        if found is not None:
            self._takes[name] = found
        if isinstance(source, Bound) and source.is_cast_outside and (held := _torch_dtype(source)):
            self._cast_before[name] = held
        code = converted(name, _torch_dtype(source), dtype)
        if code != name and isinstance(source, Bound):
            self.kept_casts.update(source.casts)
        return code

    def take_values(self, m: Operands) -> None:
        """Bind each value of a match to its own name."""
        for name, each in m.bound.items():
            if not each.words:
                self.take(name, each)

    def holds(self, name: str, tensor: RecordedTensor) -> bool:
        """Whether the variable is bound to this tensor already."""
        taken = self._takes.get(name)
        return isinstance(taken, RecordedTensor) and taken.is_same(tensor)

    def give(self, name: str, target: Bound | Given | None, dtype: str | None = None) -> None:
        """Bind a variable to a result. It is cast at the end if the call leaves it in another `dtype`."""
        found = target.seen if isinstance(target, Bound) else target
        if found is not None:
            self._gives[name] = found
        elif isinstance(target, Bound) and "@inplace" in target.words:
            self._overwritten.add(name)
        wanted = _torch_dtype(target)
        if dtype and wanted and torch_name(dtype) != wanted:
            self._endings.append(f"{name} = {name}.to(torch.{wanted})")
            self.kept_casts.update(target.casts if isinstance(target, Bound) else ())

    def number(self, name: str, value: object, meaning: str) -> str:
        """The recorded value as code. If it is None, the variable, with a condition that says what it is."""
        if value is None:
            self.condition(f"{name} is {meaning}")
            return name
        self._numbers[name] = value
        return literal(value)

    def condition(self, text: str) -> None:
        self.conditions.append(text)

    def once(self, code: str) -> None:
        self._setup.append(code)

    def define(self, code: str) -> None:
        self._definitions.append(code)

    def needs_release(self, release: Release | None) -> None:
        """For an argument or a derivative that came later than its call."""
        if release:
            self._releases.add(release)

    def also_replaces(self, operator: Recorded | None) -> None:
        """An operator beside the site, such as the MatMul whose weight the snippet packs."""
        if operator:
            self._replaces.add(operator.index)

    def refuse(self, reason: str) -> NoReturn:
        raise MisfitError(reason)

    def _check_what_runs_once(self) -> None:
        """What it makes from a tensor is kept, and does not follow that tensor afterwards."""
        names = variables("\n".join(self._setup), ast.Load)
        for name, source in self._takes.items():
            if name not in names or name in self._gives or isinstance(source, Recorded):
                continue
            tensors = source if isinstance(source, tuple) else (source,)
            if not all(each.is_stored for each in tensors):
                self.condition(
                    f"{name} is no parameter or buffer: run the lines under Once again if it changes"
                )
            if any(each.view.needs_gradient for each in tensors) and any(
                op.backward for op in tensors[0].operators
            ):
                self.condition(MAKE_PARAMETERS)

    def _check_writes_in_place(self, assigned: frozenset[str]) -> None:
        """A result that the snippet assigns is a new tensor, where the model may write into an old one."""
        for name in sorted(assigned):
            result = self._gives.get(name)
            old = self._memory_before(result) if isinstance(result, RecordedTensor) else None
            if old and isinstance(result, RecordedTensor) and _is_read_by_others(old, result.view):
                self.refuse(
                    "the code writes in place into a slice, an out= or a tensor from outside the step"
                )
            if old or name in self._overwritten:
                self.condition(
                    f"your code works in place, and {name} is a new tensor: "
                    "nothing may read the old one afterwards by another name or through a view"
                )

    def _memory_before(self, result: RecordedTensor) -> View | None:
        """What the replaced operators were given and overwrote. Any `out=` counts, as it may be a buffer."""
        given = [view for index in sorted(self._replaces) for view in result.operators[index].inputs]
        if out := next((view for view in given if view.argument == "out"), None):
            return out
        if self._replaces.isdisjoint(index for index, _ in result.view.writers):
            return None
        first = next((view for view in given if view.storage == result.view.storage), None)
        return first if first and self._replaces.isdisjoint(index for index, _ in first.writers) else None

    def _check_the_gradient(self) -> None:
        result = next((each for each in self._gives.values() if isinstance(each, RecordedTensor)), None)
        if result and gradients.changes_the_gradient(result.operators, self._replaces):
            self.refuse(gradients.CHANGES_THE_GRADIENT)
        if result and gradients.has_a_written_gradient(result.operators, self._replaces):
            self.condition(gradients.HAS_A_WRITTEN_GRADIENT)

    def finished(self, *lines: str) -> Snippet:
        self._check_the_gradient()
        self._check_what_runs_once()
        code = "\n".join(filter(None, (*lines, *self._endings)))
        self._check_writes_in_place(variables(code, ast.Store))
        casts = (
            f"# {name} is {dtype}, as the Cast before these kernels gives it. Keep that Cast.\n"
            for name, dtype in self._cast_before.items()
            if name in variables(code, ast.Load)
        )
        code = "".join(casts) + _wrapped(code)
        setup, definitions = _wrapped("\n".join(self._setup)), tuple(self._definitions)
        release = max(self._releases, default=None)
        bound = self._takes, self._gives, self._numbers, frozenset(self._replaces), self.twice
        return Snippet(code, setup, definitions, release, *bound)


def _is_read_by_others(old: View, result: View) -> bool:
    """A slice counts only if it holds the whole result: a new tensor may be filled part by part."""
    is_a_slice = old.partial and old.elements == result.elements
    return is_a_slice or old.argument == "out" or old.source in ("input", "parameter", "buffer")


@lru_cache(maxsize=1024)
def variables(code: str, use: type[ast.expr_context]) -> frozenset[str]:
    """Those that it reads, or those that it assigns. `x += y` assigns nothing."""
    nodes = list(ast.walk(ast.parse(code)))
    updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    names = (node for node in nodes if isinstance(node, ast.Name) and node not in updated)
    return frozenset(node.id for node in names if isinstance(node.ctx, use))


def _torch_dtype(source: Bound | Taken | None) -> str | None:
    if isinstance(source, Bound):
        return torch_name(source.dtype) if source.dtype else None
    if isinstance(source, RecordedTensor):
        return source.held_dtype or torch_name(source.view.dtype)
    return None


def converted(expression: str, has: str | None, needs: str | None) -> str:
    """With a Cast, if both dtypes are known and differ. Either may be spelt as a capture or as torch does."""
    have, wanted = has and torch_name(has), needs and torch_name(needs)
    if not have or not wanted or have == wanted:
        return expression
    return f"{bracketed(expression)}.to(torch.{wanted})"


def bracketed(expression: str) -> str:
    """So that a method can be called on it."""
    outermost = expression
    while (shorter := re.sub(r"\([^()]*\)|\[[^][]*\]", "", outermost)) != outermost:
        outermost = shorter
    return f"({expression})" if " " in outermost or outermost.startswith(("-", "~")) else expression


def literal(value: object) -> str:
    """Text from a recording stays text."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, list | tuple):
        listed = ", ".join(map(literal, value))
        return f"({listed})" if isinstance(value, tuple) and len(value) > 1 else f"[{listed}]"
    if isinstance(value, str) and value.isidentifier():
        return f'"{value}"'
    return repr(value)


def called(function: str, *arguments: str, **keywords: str | None) -> str:
    """A keyword whose value is None is left out."""
    named = (f"{name}={value}" for name, value in keywords.items() if value is not None)
    return f"{function}({', '.join((*arguments, *named))})"


def held_as(tensor: RecordedTensor | None, dtype: str | None) -> RecordedTensor | None:
    return tensor and replace(tensor, held_dtype=torch_name(dtype) if dtype else None)


def _wrapped(code: str) -> str:
    return "\n".join(part for line in code.split("\n") for part in _wrapped_line(line))


def _wrapped_line(line: str) -> Sequence[str]:
    """A long call gets its arguments on one line of their own, or on a line each."""
    opening = re.match(r"( *)(?:[^#(]*[\w.])\(", line)
    if len(line) <= _WIDTH or not opening:
        return [line]
    depth, start, arguments = 1, opening.end(), []
    for at in range(start, len(line)):
        depth += (line[at] in "([") - (line[at] in ")]")
        if depth == 0 or (depth == 1 and line[at] == ","):
            arguments.append(line[start:at].strip())
            start = at + 1
        if depth == 0:
            break
    indent = opening[1] + "    "
    inside = [indent + ", ".join(arguments)]
    if len(inside[0]) > _WIDTH:
        inside = [f"{indent}{argument}," for argument in arguments]
    return [line] if depth else [opening[0], *inside, opening[1] + line[start - 1 :]]
