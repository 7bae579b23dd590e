"""Read the member list of a `融合kernel明细` cell."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from pytest_fusionscope.gate.document import Cell, is_line_break


class Member(NamedTuple):
    name: str
    # True when it is exactly one code span.
    quoted: bool


def member_lines(cell: Cell) -> list[list[Member]]:
    """Members by displayed line. An empty name marks a `+` or `<br>` that has nothing on one side."""
    lines: list[list[list[Member]]] = [[[]]]
    for token in cell.tokens:
        if is_line_break(token):
            lines.append([[]])
        elif token.type == "code_inline":
            lines[-1][-1].append(Member(token.content.strip(), True))
        elif token.type == "text":
            for index, piece in enumerate(token.content.split("+")):
                if index:
                    lines[-1].append([])
                if piece.strip(" \t"):
                    lines[-1][-1].append(Member(piece.strip(" \t"), False))
    for line, following in pairwise(lines):
        # One `+` may stand at a break, on either side of it.
        if len(line) > 1 and not line[-1]:
            line.pop()
        elif len(following) > 1 and not following[0]:
            following.pop(0)
    return [
        [parts[0] if len(parts) == 1 else Member(" ".join(p.name for p in parts), False) for parts in line]
        for line in lines
    ]


def members_of(cell: Cell) -> list[Member]:
    return [member for line in member_lines(cell) for member in line]
