"""The shape parameters of the generated tiling functions."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import NamedTuple

from tree_sitter import Node

from pytest_fusionscope.contracts.abi_symbols import USUAL_SYMBOL
from pytest_fusionscope.contracts.cpp_source import (
    CppSource,
    is_integer_type,
    last_name,
    parts,
    text_of,
    walk,
)

ENTRY_POINT = "AutofuseTiling"
# These take shapes by contract, so one that has lost them all is still checked.
_ALWAYS_SHAPED = re.compile(
    r"^AutofuseTiling(?!Data)|TilingSearch|Inductor|^CallCubeTiling|^GenerateTopnSolutions"
    r"|(?i:pgo_?(autofuse)?_?tiling$)"
)
# These take shapes if a parameter is named like a symbol: others take a workspace size or a core count.
_SIBLING = re.compile(r"(?!.*Launch).*(?i:pgo|topn|tiling)")
_CACHE_KEY = re.compile(r"cache_?key", re.IGNORECASE)
_MACRO = re.compile(r"[A-Z][A-Z0-9_]+(\(.*\))?", re.DOTALL)


class Signature(NamedTuple):
    function: str
    line: int
    # None for a parameter with no name. No list at all if the function's symbols cannot be read.
    names: list[str | None] | None
    # None where the symbols are a cache key's entries, not parameters.
    type: str | None


class Unreadable(ValueError):
    """A tiling function whose parameters only a compiler could tell."""


class _Parameter(NamedTuple):
    name: str | None
    type: str
    is_integer: bool
    # Passed by value or by const reference. Any other is an output.
    is_input: bool

    @property
    def is_tiling_data(self) -> bool:
        return "TilingData" in self.type or (self.name in ("tiling", "tiling_data") and not self.is_input)


def shape_signatures(source: CppSource, symbols: Collection[str]) -> Iterator[Signature]:
    def is_symbol(name: str | None) -> bool:
        return name in symbols or bool(USUAL_SYMBOL.fullmatch(name or ""))

    for declaration, declarator in _functions(source):
        function, line = last_name(declarator), source.line(declarator)
        listed = declarator.child_by_field_name("parameters") or declarator
        parameters = [_parameter(each) for each in parts(listed) if text_of(each) != "void"]
        # The shapes end at the tiling data, or at the list of configurations that a search takes.
        leading = list(
            takewhile(lambda each: not each.is_tiling_data and "vector" not in each.type, parameters)
        )
        shapes = [
            each
            for each in leading
            if each.is_input
            and (each.name != "topn" if each.is_integer else _is_alias(each, is_symbol(each.name)))
        ]
        body = declaration.child_by_field_name("body")
        if _CACHE_KEY.search(function):
            is_exported = _is_exported(declaration)
            entries = _key_entries(body, symbols) if body else None
            if entries is not None or (body and is_exported and parameters and not shapes):
                yield Signature(function, line, entries, None)
            if not shapes and (parameters or not is_exported or entries is not None):
                continue
            if (
                shapes
                and not is_exported
                and not any(is_symbol(each.name) or not each.name for each in shapes)
            ):
                continue
        elif _ALWAYS_SHAPED.search(function):
            _require_readable(source, function, listed)
            if not any(each.is_tiling_data for each in parameters):
                continue
        elif not (
            _SIBLING.match(function)
            and not any(text_of(each) == "static" for each in declaration.children)
            and any(each.is_tiling_data for each in parameters)
            and any(is_symbol(each.name) for each in shapes)
        ):
            continue
        if function == ENTRY_POINT:  # the front end passes shapes alone, so anything else shifts the rest
            shapes = [each for each in leading if each in shapes or not is_symbol(each.name)]
        kind = next((each.type for each in shapes if each.is_integer), "uint32_t")
        yield Signature(function, line, [each.name for each in shapes], kind)


def _functions(source: CppSource) -> Iterator[tuple[Node, Node]]:
    """Each declaration or definition, with its declarator. Inside a body, `T x(a, b);` is a variable."""
    for node in walk(source.root, lambda each: each.type != "compound_statement" or each.has_error):
        if node.type in ("declaration", "function_definition", "ERROR"):
            for declarator in node.named_children:
                while declarator.type in ("pointer_declarator", "reference_declarator"):
                    declarator = declarator.named_children[-1]
                if declarator.type == "function_declarator":
                    yield node, declarator
                elif node.is_error and declarator.type == "identifier":
                    following = declarator.next_sibling
                    if text_of(following).startswith("(") and _ALWAYS_SHAPED.search(text_of(declarator)):
                        _require_readable(source, text_of(declarator), node)


def _require_readable(source: CppSource, function: str, listed: Node) -> None:
    is_macro = any(_MACRO.fullmatch(text_of(each)) for each in parts(listed))
    if listed.has_error or is_macro or source.depends_on_a_macro(listed):
        raise Unreadable(
            f"{source.line(listed)}: the parameters of {function} hold a macro, an #if or a syntax error; "
            "give the preprocessed source (`c++ -E`)"
        )


def _parameter(node: Node) -> _Parameter:
    kind, declarator = node.child_by_field_name("type"), node.child_by_field_name("declarator")
    form = declarator.type.removeprefix("abstract_") if declarator else "identifier"
    is_const = any(text_of(each) == "const" for each in node.children)
    is_input = form in ("identifier", "attributed_declarator") or (
        form == "reference_declarator" and is_const
    )
    return _Parameter(last_name(declarator) or None, text_of(kind), is_integer_type(kind), is_input)


def _is_alias(parameter: _Parameter, is_symbol: bool) -> bool:
    """A type such as `dim_t` is declared in a header that is not read."""
    return is_symbol and not re.search(r"float|double|bool|char|string", parameter.type)


def _is_exported(declaration: Node) -> bool:
    """Whether it stands in `extern "C"`, alone or as a block."""
    above = declaration.parent
    above = above.parent if above and above.type == "declaration_list" else above
    return bool(above and above.type == "linkage_specification")


def _key_entries(body: Node, symbols: Collection[str]) -> list[str | None] | None:
    """What `key->MutableData()[0] = s0; key->SetSize(1);` stores. None if the body has another form."""
    slots: dict[int, str | None] = {}
    size = None
    for node in walk(body):
        field = node.child_by_field_name
        if node.type == "call_expression" and last_name(field("function")) == "SetSize":
            size = _whole_number(field("arguments"))
        elif node.type == "assignment_expression" and "MutableData" in text_of(field("left")):
            slot = _whole_number(parts(field("left"))[-1])
            if slot is None:
                return None
            used = {text_of(each) for each in walk(field("right") or node) if each.type == "identifier"}
            named = [name for name in used if name in symbols or USUAL_SYMBOL.fullmatch(name)]
            if len(named) != 1:
                return None
            slots[slot] = named[0]
    if not slots and size != 0:
        return None
    return [name for slot, name in sorted(slots.items()) if size is None or slot < size]


def _whole_number(bracketed: Node | None) -> int | None:
    match = re.fullmatch(r"[(\[]\s*(\d{1,9})[uUlL]*\s*[)\]]", text_of(bracketed))
    return int(match[1]) if match else None
