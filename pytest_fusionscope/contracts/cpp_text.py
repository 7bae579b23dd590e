"""Just enough C++ reading to find calls and parameter lists. Nothing is compiled or expanded."""

from __future__ import annotations

import re

STRING = r'"(?:\\.|[^"\\\n])*"'
_NOISE = re.compile(
    rf"""(?P<kept>{STRING}|(?<!\w)'(?:\\.|[^'\\\n])')|//(?:\\\n|[^\n])*|/\*.*?(?:\*/|\Z)
    |^[ \t]*\#[ \t]*if[ \t]+0\b.*?(?:^[ \t]*\#[ \t]*(?:endif|else)\b|\Z)|^[ \t]*\#(?:\\\n|[^\n])*""",
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_PUNCTUATION = re.compile(rf"{STRING}|->|[(){{}}\[\]<>,]")


def without_comments(text: str) -> str:
    """Comments, `#if 0` blocks and directives become blanks; line numbers stay."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _NOISE.sub(lambda match: match["kept"] or " " + "\n" * match[0].count("\n"), text)


def arguments(text: str, opening: int, *, templates: bool = False) -> tuple[list[str], int]:
    """The comma-separated parts of the bracket that opens at `opening`, and where it ends."""
    openers, closers = ("({[<", ")}]>") if templates else ("({[", ")}]")
    parts, depth, start = [], 0, opening + 1
    for match in _PUNCTUATION.finditer(text, opening):
        mark = match[0]
        depth += (mark in openers) - (mark in closers)
        if depth == 0 or (depth == 1 and mark == ","):
            parts.append(text[start : match.start()].strip())
            start = match.end()
        if depth == 0:
            break
    return [part for part in parts if part], start
