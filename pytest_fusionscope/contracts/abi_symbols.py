"""What counts as a shape symbol, in any language."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

# Where the generator collects symbols: sizes, repeats and strides, load and store offsets, and IndexExpr.
SIZE_FIELD = re.compile(
    r"(?:set_?)?(?:sizes?|repeats?|(?:vectorized_?)?strides?|offsets?|(?:index_?)?expr)", re.IGNORECASE
)
# These common words hold sizes on an Arange only.
ARANGE_FIELD = re.compile(r"(?:set_?)?(?:base|start|step|stop|end)", re.IGNORECASE)
INDEX_OPERATORS = ("IndexExpr", "Arange")
# How the front ends name their symbols.
USUAL_SYMBOL = re.compile(r"k?s[0-9]+")
CONSTANT = re.compile(r"(k(Symbol)?)?(One|Zero)", re.IGNORECASE)
# A range such as `s0:3`, a format or an escape would be misread as names.
_NO_EXPRESSION = re.compile(r"[:{\\]|%[ds]\b|[A-Za-z_]\w*\.", re.ASCII)
_NAME_IN_EXPRESSION = re.compile(r"(?<![\w.])[A-Za-z_]\w*\b(?!\s*\()", re.ASCII)


class NotStatic(ValueError):
    def __init__(self, line: int, code: str) -> None:
        super().__init__(
            f"line {line} takes a size from `{_excerpt(code)}`, "
            "which is known only at run time; spell each symbol's name out, or use a JSON graph"
        )


@dataclass
class Reading:
    """What a graph's source was found to hold."""

    declared: set[str] = field(default_factory=set)
    # The names inside size expressions, where an axis may stand too.
    used: set[str] = field(default_factory=set)
    axes: set[str] = field(default_factory=set)
    _seen: dict[str, int] = field(default_factory=dict)
    _unread: dict[int, str] = field(default_factory=dict)

    @property
    def symbols(self) -> set[str]:
        return self.declared | (self.used - self.axes)

    def names(self, expression: str, line: int) -> set[str]:
        if _NO_EXPRESSION.search(expression):
            raise NotStatic(line, expression)
        return names_in(expression)

    def saw(self, text: str, line: int) -> None:
        if USUAL_SYMBOL.fullmatch(text):
            self._seen.setdefault(text, line)

    def unread(self, line: int, code: str) -> None:
        self._unread.setdefault(line, _excerpt(code))

    def doubts(self) -> list[str]:
        """Where a symbol may have gone unseen."""
        known = self.symbols | self.axes
        stray = {line: name for name, line in self._seen.items() if name not in known}
        if stray and not self.symbols:  # to call it static would pass the very crash
            raise NotStatic(*min(stray.items()))
        return [
            *(f"line {line} spells {name}, but no size was traced to it" for line, name in stray.items()),
            *(f"line {line} leaves `{code}` to another file" for line, code in self._unread.items()),
        ]


def _excerpt(code: str) -> str:
    return " ".join(code.split())[:60]


def names_in(expression: str) -> set[str]:
    return set(_NAME_IN_EXPRESSION.findall(expression))


def is_node_name(text: str) -> bool:
    """A string given to IndexExpr or Arange names the node, unless it reads as a size."""
    return not any(map(USUAL_SYMBOL.fullmatch, names_in(text)))


def call_order(symbols: Iterable[str]) -> list[str]:
    names = sorted(set(symbols))
    numbered = all(re.fullmatch(r"ks[0-9]{1,18}", name) for name in names)
    return sorted(names, key=lambda name: int(name[2:])) if numbered else names
