"""The shape parameters of the generated tiling functions."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pytest_fusionscope.contracts.cpp_text import STRING, arguments, without_comments

ENTRY_POINT = "AutofuseTiling"
_DECLARATION = re.compile(r"(?<!\w)(\w+)(?:[\s*&>]+)((?:\w+::)*)(\w+)\s*\(")
_NOT_A_TYPE = frozenset({"return", "else", "new", "throw", "case", "do", "co_return"})
_INTEGER_WORD = r"(?:(?:std::)?(?:u?int(?:8|16|32|64)_t|s?size_t)|unsigned|signed|long|short|int|const)\b"
_INTEGER = re.compile(rf"((?:{_INTEGER_WORD}\s*)+)&?\s*(\w+)?")
_TILING_DATA = re.compile(r"TilingData\w*\s*(?:const\s*)?[*&]|\*\s*tiling(?:_data)?$")
# These take shapes by contract, so one that has lost them all is still checked.
_ALWAYS_SHAPED = re.compile(r"^AutofuseTiling|TilingSearch|Inductor|(?i:pgo_?(autofuse)?_?tiling$)")
_SIBLING = re.compile(r"pgo|topn|tiling", re.IGNORECASE)
_CACHE_KEY = re.compile(r"cache_?key", re.IGNORECASE)


class Signature(NamedTuple):
    function: str
    line: int
    # None for a parameter with no name.
    names: list[str | None]
    type: str


def shape_signatures(text: str, symbols: Collection[str]) -> Iterator[Signature]:
    text = re.sub(STRING, '""', without_comments(text))
    for match in _DECLARATION.finditer(text):
        function = match[3]
        if match[1] in _NOT_A_TYPE or "->" in text[match.start() : match.end()]:
            continue
        parameters = [
            re.sub(r"\[\[.*?\]\]|=.*", "", p, flags=re.DOTALL).strip()
            for p in arguments(text, match.end() - 1, templates=True)[0]
        ]
        pointer = next((index for index, each in enumerate(parameters) if _TILING_DATA.search(each)), None)
        # A configuration path may come first; only integers passed by value are shapes.
        shapes = [found for each in parameters[:pointer] if (found := _INTEGER.fullmatch(each))]
        names = [shape[2] for shape in shapes]
        if pointer is not None:
            is_sibling = bool(shapes and _SIBLING.search(function) and "Launch" not in function)
            takes_shapes = bool(_ALWAYS_SHAPED.search(function)) or (
                is_sibling and _is_exported(text, match.start())
            )
            takes_shapes = takes_shapes or (is_sibling and any(name in symbols for name in names))
        else:
            takes_shapes = False
        if _CACHE_KEY.search(function):
            is_call = any(
                re.fullmatch(r"[\w.>-]+", each) and not _INTEGER.fullmatch(each) for each in parameters
            )
            takes_shapes = not is_call and (
                bool(shapes) or (not parameters and _is_exported(text, match.start()))
            )
        if takes_shapes:
            line = text.count("\n", 0, match.start(3)) + 1
            yield Signature(function, line, names, shapes[0][1].strip() if shapes else "uint32_t")


def _is_exported(text: str, position: int) -> bool:
    """Whether a declaration stands in `extern "C"`, alone or as a block."""
    statement = max(text.rfind(mark, 0, position) for mark in ";{}") + 1
    if 'extern ""' in re.sub(r"\s+", " ", text[statement:position]):
        return True
    return any(
        arguments(text, block.end() - 1)[1] > position
        for block in re.finditer(r'extern\s*""\s*\{', text[:position])
    )
