"""The shape parameters of the generated tiling functions."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from itertools import count, takewhile
from typing import NamedTuple

from tree_sitter import Node

from pytest_fusionscope.contracts.abi_symbols import USUAL_SYMBOL
from pytest_fusionscope.contracts.cpp_linkage import Linkages, is_extern_c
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
_BY_CONTRACT = re.compile(r"AutofuseTiling(WithConfig)?|CallCubeTiling|GenerateTopnSolutions")
# What marks a file as tiling source.
TILING_FUNCTION = rf"\b({_BY_CONTRACT.pattern}|PgoTilingSearch\w*|GetSymbolTilingCacheKey)\s*\("
# So do these, unless they are a file's own helpers.
_ALWAYS_SHAPED = re.compile(
    r"^AutofuseTiling(?!Data)|TilingSearch|Inductor|^CallCubeTiling|^GenerateTopnSolutions"
    r"|(?i:pgo_?(autofuse)?_?tiling$)"
)
# These take shapes if a parameter is named like a symbol: others take a workspace size or a core count.
_SIBLING = re.compile(r"(?!.*Launch).*(?i:pgo|topn|tiling)")
_CACHE_KEY = re.compile(r"cache_?key", re.IGNORECASE)
_GIVES_KEY = re.compile(r"(?!clear|reset|free|release).*cache_?key", re.IGNORECASE)
_DECLARING_MACRO = re.compile(rf"\b({_BY_CONTRACT.pattern})\s*\([^()]{{0,2000}}TilingData")
_PREPROCESS = "give the preprocessed source (`c++ -E`)"
_MACRO = re.compile(r"[A-Z][A-Z0-9_]+(\(.*\))?", re.DOTALL)


class Signature(NamedTuple):
    function: str
    line: int
    # None for a parameter with no name. No list at all if the function's symbols cannot be read.
    names: list[str | None] | None
    # None where the symbols are a cache key's entries, not parameters.
    type: str | None
    # No other file can call it.
    is_private: bool = False
    # The file marks other functions `extern "C"`, but not this one.
    is_mangled: bool = False
    has_body: bool = False


class Unreadable(ValueError):
    """A tiling function whose parameters only a compiler could tell."""


class _Parameter(NamedTuple):
    name: str | None
    type: str
    text: str
    is_integer: bool
    is_by_value: bool
    # Passed by value or by const reference. Any other is an output.
    is_input: bool
    is_symbol: bool

    @property
    def is_shape(self) -> bool:
        return self.is_symbol or (self.is_input and self.is_integer)

    @property
    def is_tiling_data(self) -> bool:
        return "TilingData" in self.type or (self.name in ("tiling", "tiling_data") and not self.is_input)


def shape_signatures(source: CppSource, symbols: Collection[str]) -> Iterator[Signature]:
    for _, line, text in source.directives("define"):
        if _DECLARING_MACRO.search(text):
            raise Unreadable(f"{line}: a macro declares a tiling function; {_PREPROCESS}")
    functions = list(_functions(source))
    linkages = Linkages(source, functions)
    for declaration, declarator in functions:
        function, line = last_name(declarator), source.line(declarator)
        listed = declarator.child_by_field_name("parameters") or declarator
        parameters = [_parameter(each, symbols) for each in parts(listed) if text_of(each) != "void"]
        shapes = _shapes(parameters)
        has_symbol = any(each.is_symbol for each in shapes)
        has_data = any(each.is_tiling_data for each in parameters)
        is_private = linkages.is_private(declaration, declarator)
        if _CACHE_KEY.search(function):
            body = declaration.child_by_field_name("body")
            gives_key = is_extern_c(declaration) and bool(_GIVES_KEY.fullmatch(function))
            entries = _key_entries(body, symbols) if body else None
            stores = bool(body and ((gives_key and parameters) or "MutableData" in text_of(body)))
            if entries is not None or (stores and not shapes):
                yield Signature(function, line, entries, None)
            if shapes:
                is_checked = has_symbol or gives_key or not all(each.name for each in shapes)
            else:
                is_checked = gives_key and not parameters and entries is None and not stores
        elif _BY_CONTRACT.fullmatch(function):
            _require_readable(source, function, listed)
            is_checked = not all(each.is_input for each in parameters)
        elif _ALWAYS_SHAPED.search(function):
            _require_readable(source, function, listed)
            is_checked = has_symbol or (has_data and not is_private)
        else:
            is_checked = bool(_SIBLING.match(function)) and has_symbol and has_data and not is_private
        if is_checked:
            names = _entry_names(parameters, symbols) if function == ENTRY_POINT else [e.name for e in shapes]
            # One that stands after the tiling data is passed nothing.
            late = [each.name for each in parameters[len(_leading(parameters)) :] if each.is_symbol]
            names += [name for name in late if name not in symbols or name in names]
            kind = next((each.type for each in shapes if each.is_integer), "uint32_t")
            is_mangled, has_body = (
                linkages.is_mangled(declaration, declarator),
                declaration.type == "function_definition",
            )
            yield Signature(function, line, names, kind, is_private, is_mangled, has_body)


def _leading(parameters: list[_Parameter]) -> list[_Parameter]:
    """Those before the tiling data. Where its type has another name, it is the first output."""
    if any(each.is_tiling_data for each in parameters):
        return list(takewhile(lambda each: not each.is_tiling_data, parameters))
    return list(takewhile(lambda each: each.is_input or "char" in each.type, parameters))


def _shapes(parameters: list[_Parameter]) -> list[_Parameter]:
    # A search takes a list of configurations after its shapes, and then a count.
    leading = takewhile(lambda each: "vector" not in each.type, _leading(parameters))
    return [each for each in leading if each.is_shape and each.name != "topn"]


def _entry_names(parameters: list[_Parameter], symbols: Collection[str]) -> list[str | None]:
    """The front end passes shapes alone, and by value, so anything else shifts the rest."""
    leading = _leading(parameters)
    passed = [each.name for each in leading if each.is_shape and each.is_by_value]
    return [
        each.name if each.is_shape and each.is_by_value else each.name or f"`{each.text}`"
        for each in leading
        # A symbol in the wrong form is reported as missing, with the right form.
        if (each.is_shape and each.is_by_value) or each.name not in symbols or each.name in passed
    ]


def _functions(source: CppSource) -> Iterator[tuple[Node, Node]]:
    """Each declaration or definition, with its declarator. Inside a body, `T x(a, b);` is a variable."""
    for node in walk(source.root, lambda each: each.type != "compound_statement" or each.has_error):
        if node.type in ("declaration", "function_definition", "ERROR"):
            for declarator in node.named_children:
                while declarator.type in ("pointer_declarator", "reference_declarator"):
                    declarator = declarator.named_children[-1]
                if declarator.type == "function_declarator":
                    if text_of(declarator.child_by_field_name("declarator")).startswith("(*"):
                        continue  # a pointer to a function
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
            + _PREPROCESS
        )


def _parameter(node: Node, symbols: Collection[str]) -> _Parameter:
    kind, declarator = node.child_by_field_name("type"), node.child_by_field_name("declarator")
    form = declarator.type.removeprefix("abstract_") if declarator else "identifier"
    is_by_value = form in ("identifier", "attributed_declarator")
    is_const = any(text_of(each) == "const" for each in node.children)
    is_input = is_by_value or (form == "reference_declarator" and is_const)
    name, is_integer = last_name(declarator) or None, is_integer_type(kind)
    # A type such as `dim_t` is declared in a header that is not read.
    may_be_integer = is_integer or not re.search(r"float|double|bool|char|string", text_of(kind))
    is_symbol = is_input and may_be_integer and (name in symbols or bool(USUAL_SYMBOL.fullmatch(name or "")))
    return _Parameter(name, text_of(kind), text_of(node), is_integer, is_by_value, is_input, is_symbol)


def _key_entries(body: Node, symbols: Collection[str]) -> list[str | None] | None:
    """What `key->MutableData()[0] = s0; key->SetSize(1);` stores. None if the body has another form."""
    slots: dict[int, str | None] = {}
    sizes, stores = [], 0
    for node in walk(body):
        field = node.child_by_field_name
        if node.type == "call_expression" and last_name(field("function")) == "SetSize":
            sizes.append(_whole_number(field("arguments")))
        elif node.type == "field_identifier" and text_of(node) in ("MutableData", "Append", "push_back"):
            stores -= 1
        elif node.type == "assignment_expression" and "MutableData" in text_of(field("left")):
            slot = _whole_number(parts(field("left"))[-1])
            if slot is None:
                return None
            used = {text_of(each) for each in walk(field("right") or node) if each.type == "identifier"}
            named = [name for name in used if name in symbols or USUAL_SYMBOL.fullmatch(name)]
            if len(named) != 1:
                return None
            slots[slot] = named[0]
            stores += 1
    if stores or not sizes or None in sizes:
        return None
    # A path that fails may empty the key.
    size = max(filter(None, sizes), default=0)
    unset = next(slot for slot in count() if slot not in slots)
    kept = [name for slot, name in sorted(slots.items()) if slot < size]
    return [*kept, f"the unset entry {unset}"] if unset < size and len(kept) >= len(symbols) else kept


def _whole_number(bracketed: Node | None) -> int | None:
    match = re.fullmatch(r"[(\[]\s*(\d{1,9})[uUlL]*\s*[)\]]", text_of(bracketed))
    return int(match[1]) if match else None
