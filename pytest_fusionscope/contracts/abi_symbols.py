"""What counts as a shape symbol, in any language."""

from __future__ import annotations

import re
from collections.abc import Iterable

# Where the generator collects symbols: sizes, repeats and strides, load and store offsets, and IndexExpr.
SIZE_FIELD = re.compile(
    r"(?:set_?)?(?:sizes?|repeats?|(?:vectorized_?)?strides?|offsets?|(?:index_?)?expr)", re.IGNORECASE
)
# These common words hold sizes on an Arange only.
ARANGE_FIELD = re.compile(r"(?:set_?)?(?:base|start|step|stop|end)", re.IGNORECASE)
INDEX_OPERATORS = ("IndexExpr", "Arange")
# How the front ends name their symbols.
USUAL_SYMBOL = re.compile(r"k?s[0-9]+")
_NAME_IN_EXPRESSION = re.compile(r"(?<![\w.])[A-Za-z_]\w*\b(?!\s*\()", re.ASCII)


class NotStatic(ValueError):
    def __init__(self, line: int, code: str) -> None:
        super().__init__(
            f"line {line} takes a size from `{' '.join(code.split())[:60]}`, "
            "which is known only at run time; spell each symbol's name out, or use a JSON graph"
        )


def names_in(expression: str) -> set[str]:
    return set(_NAME_IN_EXPRESSION.findall(expression))


def is_node_name(text: str) -> bool:
    """A string given to IndexExpr or Arange names the node, unless it reads as a size."""
    return not any(map(USUAL_SYMBOL.fullmatch, names_in(text)))


def call_order(symbols: Iterable[str]) -> list[str]:
    names = sorted(set(symbols))
    numbered = all(re.fullmatch(r"ks[0-9]{1,18}", name) for name in names)
    return sorted(names, key=lambda name: int(name[2:])) if numbered else names
