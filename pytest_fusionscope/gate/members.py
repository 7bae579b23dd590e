"""The member list of a `融合kernel明细` cell: how it is read, and how an operator is spelt in it."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import NamedTuple

from pytest_fusionscope.base.text import printable
from pytest_fusionscope.gate.document import Cell, is_line_break

MAX_NAME_CHARACTERS = 200
FULL_ACLNN_NAME = re.compile(r"aclnn\w*_([^_]+)", re.ASCII)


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


def member_name(op: str) -> str:
    """The operator as the table spells it."""
    if match := FULL_ACLNN_NAME.fullmatch(op):
        op = match[1]
    # Inside a table, a backslash before a pipe would be taken for the pipe's escape.
    return printable(op[:MAX_NAME_CHARACTERS]).strip().replace("\\|", "\\ |") or "?"
