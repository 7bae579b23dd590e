"""Lines of Python whose variables have no names yet, and whose sizes are not yet written out.

A variable is `<number:precedence>` between two marks, so that it can give way to its expression. A size is
marked too, so that one piece of code can serve several shapes: see `sizes`.
"""

from __future__ import annotations

import builtins
import keyword
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from pytest_fusionscope.base.errors import FusionscopeError

# No literal holds these characters, since text is written in ASCII with escapes.
_VARIABLE = re.compile("‹(\\d+):(\\d+)›")
MARK = re.compile("«([sn])([^»]*)»")
# Past this, an expression is easier to read under a name.
_LONGEST_INLINED = 62
RESERVED = frozenset(
    {*keyword.kwlist, *dir(builtins), "torch", "F", "pytest", "calls", "case", "self", "once", "holding"}
    | {"reference", "candidate", "prepare"}
)


class UnwritableError(FusionscopeError):
    """No right code can be written for a site. Its text says why."""


class Binds(IntEnum):
    """How tightly an expression holds together, as in Python's table of operators."""

    ANY = 0
    COMPARISON = 1
    OR = 2
    AND = 3
    SUM = 4
    PRODUCT = 5
    UNARY = 6
    ATOM = 7


class Code(NamedTuple):
    text: str
    binds: int = Binds.ATOM

    def within(self, binds: int) -> str:
        """As an operand of an operator that binds so tightly."""
        if match := _VARIABLE.fullmatch(self.text):
            return f"‹{match[1]}:{int(binds)}›"
        return self.text if self.binds >= binds else f"({self.text})"

    def then(self, suffix: str) -> Code:
        return Code(self.within(Binds.ATOM) + suffix) if suffix else self


def size(value: int) -> str:
    """A length that should follow the inputs' shapes."""
    return f"«s{value}»" if value > 1 else str(value)


def number(value: float) -> str:
    """A constant of the code, unless it turns out to differ between the cases."""
    if not math.isfinite(value):
        return f'float("{value}")'
    return f"«n{value!r}»"


def quoted(text: str) -> str:
    return f'"{text}"' if text.isascii() and text.isidentifier() else ascii(text)


def listed(items: Iterable[str]) -> str:
    return ", ".join(items)


def unused_name(wish: str, taken: Collection[str]) -> str:
    names = (wish if count == 1 else f"{wish}_{count}" for count in range(1, len(taken) + 3))
    return next(name for name in names if name not in taken and name not in RESERVED)


@dataclass
class _Line:
    # None for a result that nothing reads. Empty for a write in place.
    targets: tuple[int | None, ...]
    code: Code


class Listing:
    """The body of one function."""

    def __init__(self, reserved: Collection[str] = ()) -> None:
        self._lines: list[_Line] = []
        self._wishes: list[str] = []
        self._names: dict[int, str] = {}
        self._reserved = set(reserved)

    def variable(self, wish: str) -> Code:
        self._wishes.append(wish)
        return Code(f"‹{len(self._wishes) - 1}:0›")

    def argument(self, name: str) -> Code:
        variable = self.variable(name)
        self._names[_number_of(variable)] = name
        return variable

    def assign(self, variables: Sequence[Code | None], code: Code) -> None:
        self._lines.append(_Line(tuple(each and _number_of(each) for each in variables), code))

    def hold(self, wish: str, code: Code) -> Code:
        self.assign([variable := self.variable(wish)], code)
        return variable

    def name(self, name: str, code: Code, *, any_name: bool = False) -> str:
        """Have the value under this name at the end. With `any_name`, one that it has already will do."""
        match = _VARIABLE.fullmatch(code.text)
        if match and ((held := self._names.setdefault(int(match[1]), name)) == name or any_name):
            return held
        self.assign([self.argument(name)], code)
        return name

    def lines(self) -> list[str]:
        uses = Counter(int(n) for line in self._lines for n, _ in _VARIABLE.findall(line.code.text))
        lines, names = self._inlined(uses), dict(self._names)
        texts = []
        for line in lines:
            for target in line.targets:
                if target is not None and target not in names and uses[target]:
                    names[target] = unused_name(self._wishes[target], {*self._reserved, *names.values()})
            targets = listed("_" if each is None else names.get(each, "_") for each in line.targets)
            text = _VARIABLE.sub(lambda match: names[int(match[1])], line.code.text)
            texts.append(f"{targets} = {text}" if targets else text)
        return texts

    def _inlined(self, uses: Counter[int]) -> list[_Line]:
        lines = [_Line(line.targets, line.code) for line in self._lines]
        kept = []
        for at, line in enumerate(lines):
            target = line.targets[0] if len(line.targets) == 1 else None
            is_single = target is not None and target not in self._names and uses[target] == 1
            if not (is_single and self._moved_into_its_reader(line, lines[at + 1 :])):
                kept.append(line)
        return kept

    def _moved_into_its_reader(self, line: _Line, later: Sequence[_Line]) -> bool:
        variable = re.compile(f"‹{line.targets[0]}:(\\d+)›")
        for reader in later:
            if not reader.targets:  # a write in place may change what it reads
                return False
            if match := variable.search(reader.code.text):
                text = reader.code.text.replace(match[0], line.code.within(int(match[1])))
                if len(_VARIABLE.sub("value", MARK.sub("00", text))) > _LONGEST_INLINED:
                    return False
                reader.code = line.code if match[0] == reader.code.text else Code(text, reader.code.binds)
                return True
        return False


def _number_of(variable: Code) -> int:
    match = _VARIABLE.fullmatch(variable.text)
    assert match
    return int(match[1])
