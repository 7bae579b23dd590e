"""A C++ source as a syntax tree. Nothing is compiled, and no macro is expanded."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

# tree-sitter does not preprocess, so directives are found first. A `#` in a comment or a literal is none.
_LEXEME = re.compile(
    rb"""(?P<directive>^[ \t]*(?:/\*[^*\n]*\*/[ \t]*)?\#[ \t]*(?P<word>\w*)
        (?P<rest>(?:\\\n|"(?:\\.|[^"\\\n])*"?|/\*(?s:.*?)(?:\*/|\Z)|//.*|.)*))
    |R"(?P<fence>[^\s()\\"]{0,16})\((?s:.*?)(?:\)(?P=fence)"|\Z)
    |"(?:\\(?s:.)|[^"\\\n])*"?|(?<!\w)'(?:\\.|[^'\\\n])'|//(?:\\\n|.)*|/\*(?s:.*?)(?:\*/|\Z)""",
    re.MULTILINE | re.VERBOSE,
)
_LITERAL_CONDITION = re.compile(rb"[\s(]*(?:(0+|false)|[1-9]\d*|true)[\s)]*")
_COMMENT = re.compile(rb"//.*|/\*(?s:.*?)(?:\*/|\Z)")
_SWITCHED_OFF = re.compile(rb"\s*0\s*&&[^|]*")
_INTEGER_MACRO = re.compile(rb"^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+\(?-?\d", re.MULTILINE)
_INTEGER_TYPE = re.compile(
    r"(?:(?:std::)?(?:u?int(?:8|16|32|64)_t|s?size_t)\b\s*|(?:unsigned|signed|long|short|int)\b\s*)+"
)


class CppSource:
    def __init__(self, text: str, first_line: int = 1) -> None:
        data = text.replace("\r\n", "\n").replace("\r", "\n").encode(errors="replace")
        self._first_line = first_line
        self._line_ends = [match.start() for match in re.finditer(b"\n", data)]
        self.integer_macros = {name.decode() for name in _INTEGER_MACRO.findall(data)}
        live, self._conditionals, self._directives = _live_code(data)
        self.root = Parser(Language(tree_sitter_cpp.language())).parse(live).root_node

    def line(self, node: Node) -> int:
        return self._first_line + bisect_left(self._line_ends, node.start_byte)

    def directives(self, word: str) -> Iterator[tuple[int, int, str]]:
        """The offset, line and text of each `#word` that is not switched off."""
        for match in self._directives:
            if match["word"] == word.encode():
                line = self._first_line + bisect_left(self._line_ends, match.start())
                yield match.start(), line, match["directive"].decode(errors="replace")

    def depends_on_a_macro(self, node: Node) -> bool:
        """Whether an `#if` that only the build can decide opens inside `node`."""
        return bisect_right(self._conditionals, node.start_byte) < bisect_left(
            self._conditionals, node.end_byte
        )


def _live_code(data: bytes) -> tuple[bytes, list[int], list[re.Match[bytes]]]:
    """Blank the directives and the branches that never compile.

    Also returns where undecided branches open, and the directives in force.
    """
    live, undecided, directives, dead_from = bytearray(data), [], [], None
    # For each open `#if`: whether its present branch is dead, and whether all its later ones are.
    nesting: list[tuple[bool, bool]] = []
    for match in _LEXEME.finditer(data):
        if not match["directive"]:
            continue
        word, holds, condition = match["word"], None, _COMMENT.sub(b" ", match["rest"])
        directives += [match] if dead_from is None else []
        if word in (b"if", b"elif") and (literal := _LITERAL_CONDITION.fullmatch(condition)):
            holds = not literal[1]
        elif word in (b"if", b"elif") and _SWITCHED_OFF.fullmatch(condition):
            holds = False
        if word.startswith((b"if", b"el")):
            settled = bool(nesting) and (nesting[-1][0] if word.startswith(b"if") else nesting.pop()[1])
            nesting.append((settled or holds is False, settled or holds is True))
            if holds is None and not settled and word != b"else":
                undecided.append(match.start())
        elif word == b"endif" and nesting:
            nesting.pop()
        start = match.start() if dead_from is None else dead_from
        live[start : match.end()] = b" " * (match.end() - start)
        dead_from = match.end() if nesting and nesting[-1][0] else None
    return bytes(live[:dead_from]), undecided, directives


def walk(root: Node, enter: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """Named nodes in source order. It does not recurse, since generated expressions nest deeply."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        yield node
        if enter(node):
            waiting += reversed(node.named_children)


def text_of(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def parts(node: Node | None) -> list[Node]:
    return [child for child in node.named_children if child.type != "comment"] if node else []


def last_name(node: Node | None) -> str:
    """`c` of `a::c`, `a.b->c`, `*a.c`, `c<T>`, and of a declarator such as `*&c[2]`."""
    while node and not (node.type.endswith("identifier") and not node.named_child_count):
        inner = (node.child_by_field_name(field) for field in ("field", "name", "declarator", "argument"))
        is_wrapper = node.type in (
            "reference_declarator",
            "parenthesized_declarator",
            "attributed_declarator",
        )
        node = next(filter(None, inner), None) or (next(iter(parts(node)), None) if is_wrapper else None)
    return text_of(node)


def is_integer_type(node: Node | None) -> bool:
    return bool(_INTEGER_TYPE.fullmatch(text_of(node)))
