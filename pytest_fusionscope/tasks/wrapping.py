"""Break the long lines of written code, much as a formatter would."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

WIDTH = 100
_STATEMENT = re.compile(r"return |[\w, ]+ = ")
_TEXT = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""")
_CHAIN = 3


def wrapped(code: str) -> str:
    return "\n".join(part for line in code.split("\n") for part in _broken(line))


def _broken(line: str) -> list[str]:
    text = line.lstrip()
    bare = _TEXT.sub("", text)
    if len(line) <= WIDTH or "#" in bare or sum(map(bare.count, "([{")) != sum(map(bare.count, ")]}")):
        return [line]
    margin, outer = line[: -len(text)], list(_outside_brackets(text))
    head = match[0] if (match := _STATEMENT.match(text)) else ""
    commas = [at + 1 for at in outer if text[at] == "," and len(head) <= at < len(text) - 1]
    links = [at for at in outer if text[at] == "." and text[at - 1] in ")]" and at > len(head)]
    if head and (commas or len(links) + 1 >= _CHAIN):
        return [f"{margin}{head}(", *_inside(text[len(head) :], margin, links, len(head)), f"{margin})"]
    pairs = [(at, end) for at, end in pairwise(outer) if end > at + 1 and text[at] in "([{"]
    if not pairs:
        return [line]
    start, end = max(pairs, key=lambda pair: pair[1] - pair[0])
    return [margin + text[: start + 1], *_inside(text[start + 1 : end], margin), margin + text[end:]]


def _inside(text: str, margin: str, links: list[int] | None = None, shift: int = 0) -> list[str]:
    """On one line if it fits, and otherwise with a line for each argument, or each call of a chain."""
    margin += "    "
    if len(margin + text) <= WIDTH:
        return [margin + text]
    outer = list(_outside_brackets(text))
    if loops := [at for at in outer if text.startswith(" for ", at)]:  # its commas part no arguments
        return [*_broken(margin + text[: loops[0]]), margin + text[loops[0] + 1 :]]
    commas = [at + 1 for at in outer if text[at] == ","]
    cuts = commas or [at - shift for at in links or ()]
    pieces = [text[start:end].strip() for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    pieces[-1] += "," if commas and pieces[-1] else ""
    return [part for piece in pieces if piece for part in _broken(margin + piece)]


def _outside_brackets(text: str) -> Iterator[int]:
    """The places that no bracket encloses, with those of the outermost brackets themselves."""
    depth = 0
    for at, character in enumerate(_TEXT.sub(lambda match: "\0" * len(match[0]), text)):
        depth -= character in ")]}"
        if depth == 0 and character != "\0":
            yield at
        depth += character in "([{"
