"""Read the operators out of a kernel that the graph compiler fused, such as `Add_1Rsqrt_1`."""

from __future__ import annotations

import re
from functools import lru_cache

from pytest_fusionscope.catalogue.operators import VECTOR_FAMILIES, listed_family, stem

_GENERIC_TYPES = frozenset({"AutomaticBufferFusionOp", "AscBackend", "FusedAscBackend"})
# A node's name is its operator, perhaps with a number. What stands before a slash is only its scope.
_NODE = re.compile(r"([A-Za-z][A-Za-z0-9]*)(?:_\d+)*(/)?")
_CAMEL_WORD = re.compile(r"[A-Z][a-z0-9]*")
_TWO_OPERATORS = re.compile(r"[A-Z][\w/]*?[a-z\d][A-Z]")
_LONGEST_NAME = 400


def may_list_operators(name: str) -> bool:
    """A quick test that most names fail."""
    return len(name) <= _LONGEST_NAME and _TWO_OPERATORS.match(name) is not None


@lru_cache(maxsize=4096)
def fused_parts(name: str, op: str) -> tuple[str, ...]:
    """The Vec operators that the name lists, in order. Empty unless there are several and all are known."""
    if not may_list_operators(name) or _NODE.sub("", name):
        return ()
    nodes = [text for text, scope in _NODE.findall(name) if not scope]
    split = [_operators_in(text) for text in nodes]
    parts = tuple(part for each in split for part in each)
    if len(parts) < 2 or not all(split) or any(listed_family(part) not in VECTOR_FAMILIES for part in parts):
        return ()
    # The type is the first operator or a generic one. Without one, only numbers tell a list from a name.
    is_list = op in _GENERIC_TYPES or stem(op) == stem(parts[0]) or (op == name and len(nodes) > 1)
    return parts if is_list else ()


def _operators_in(text: str) -> list[str]:
    """`SquareReduceMean` gives Square and ReduceMean: the longest known name first."""
    words = _CAMEL_WORD.findall(text)
    found: list[str] = []
    if "".join(words) != text:
        return []
    while words:
        size = next((n for n in range(len(words), 0, -1) if listed_family("".join(words[:n]))), 0)
        if not size:
            return []
        found.append("".join(words[:size]))
        words = words[size:]
    return found
