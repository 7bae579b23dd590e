"""The shape symbols of a graph that a C++ file builds."""

from __future__ import annotations

import re
from collections import defaultdict

from tree_sitter import Node

from pytest_fusionscope.contracts.abi_symbols import (
    ARANGE_FIELD,
    INDEX_OPERATORS,
    SIZE_FIELD,
    NotStatic,
    is_node_name,
    names_in,
)
from pytest_fusionscope.contracts.cpp_source import (
    CppSource,
    is_integer_type,
    last_name,
    parts,
    text_of,
    walk,
)

# Their first argument is a symbol's name, or a constant.
_NAMING = ("Symbol", "CreateSizeVar", "Parse")
_PASSING = re.compile(r"\w+_cast|move|string|vector|Expression|u?int\d*(_t)?|size_t")
_ARITHMETIC = re.compile(
    r"(?i:max|min|pow|mod|abs|log|ceil\w*|floor\w*|align\w*|rational|add|sub|mul|div|neg)"
)
_CONSTANT = re.compile(r"(k(Symbol)?)?(One|Zero)", re.IGNORECASE)
_STRINGS = ("string_literal", "raw_string_literal", "concatenated_string")


def cpp_symbols(text: str) -> set[str] | None:
    graph = _Graph(CppSource(text))
    return graph.symbols() if graph.owners else None


def _string(node: Node) -> str:
    return "".join(text_of(each) for each in walk(node) if each.type.endswith("string_content"))


def _arguments(call: Node) -> list[Node]:
    return parts(call.child_by_field_name("arguments"))


class _Graph:
    def __init__(self, source: CppSource) -> None:
        self._source = source
        # Every value that a name is given anywhere in the file. A function's are what it returns.
        self._bound: dict[str, list[Node]] = defaultdict(list)
        self._types: dict[str, str] = {}
        self._integers = set(source.integer_macros)
        self._parameters: dict[str, list[str]] = {}
        # Each with whether its value is a symbol's name, which must then be spelled out somewhere.
        self._sizes: list[tuple[Node, bool]] = []
        self._axes: set[str] = set()
        # The graph objects, as the file spells them.
        self.owners: set[str] = set()
        calls = []
        for node in walk(source.root):
            if node.type == "call_expression":
                calls.append(node)
            else:
                self._note(node)
        for call in calls:
            self._note_call(call)

    def symbols(self) -> set[str]:
        symbols: set[str] = set()
        followed: set[tuple[int, bool]] = set()
        while self._sizes:
            node, naming = self._sizes.pop()
            if node.type in _STRINGS:
                symbols |= names_in(_string(node))
            elif (node.id, naming) not in followed:
                followed.add((node.id, naming))
                self._sizes += self._sources(node, naming)
        return symbols - self._axes

    def _note(self, node: Node) -> None:
        field = node.child_by_field_name
        if node.type in ("declaration", "parameter_declaration", "for_range_loop"):
            for declarator in node.children_by_field_name("declarator"):
                self._declare(declarator, field("type"), field("right"))
        elif node.type == "assignment_expression" and (target := field("left")) and (value := field("right")):
            name = last_name(target)
            if any(each.type == "field_expression" for each in walk(target)):
                self._sizes += [(value, False)] if self._holds_size(target, name) else []
            else:  # `+=` keeps the whole assignment, since it may build a name
                self._bound[name].append(value if text_of(field("operator")) == "=" else node)
        elif node.type in ("function_definition", "init_declarator"):
            function = node if node.type == "function_definition" else field("value")
            if function and function.type in ("function_definition", "lambda_expression"):
                self._note_function(last_name(field("declarator")), function)

    def _declare(self, declarator: Node, kind: Node | None, looped_over: Node | None) -> None:
        name, value = last_name(declarator), declarator.child_by_field_name("value") or looped_over
        self._types[name] = last_name(kind)
        # `Symbol s(name);` parses as a function that takes a `name`.
        value = value or declarator.child_by_field_name("parameters")
        if is_integer_type(kind):
            self._integers.add(name)
        elif value and self._types[name] in INDEX_OPERATORS:
            self._note_index_operator(parts(value))
        elif value and value.type != "lambda_expression":
            self._bound[name].append(value)

    def _note_function(self, name: str, function: Node) -> None:
        declared = walk(function.child_by_field_name("declarator") or function)
        listed = next((each for each in declared if each.type == "parameter_list"), None)
        self._parameters[name] = [last_name(each.child_by_field_name("declarator")) for each in parts(listed)]
        body = walk(function, lambda each: each == function or each.type != "lambda_expression")
        self._bound[f"{name}()"] += [each for each in body if each.type == "return_statement"]

    def _holds_size(self, owner: Node, field: str) -> bool:
        if not ARANGE_FIELD.fullmatch(field):
            return bool(SIZE_FIELD.fullmatch(field))
        path = re.findall(r"\w+", text_of(owner))
        return "ir_attr" in path or self._types.get(path[0]) == "Arange"

    def _note_index_operator(self, given: list[Node]) -> None:
        is_label = given and given[0].type in _STRINGS and is_node_name(_string(given[0]))
        self._sizes += [(each, False) for each in given[bool(is_label) :]]

    def _note_call(self, call: Node) -> None:
        function, given = call.child_by_field_name("function") or call, _arguments(call)
        callee, owner = last_name(function), function.child_by_field_name("argument")
        if callee in ("CreateSizeVar", "CreateAxis"):
            self.owners.add(text_of(owner))
        if callee == "CreateAxis":
            self._axes.update(_string(label) for label in given[:1] if label.type in _STRINGS)
            # The longer form also takes the axis's type, and the axes that it was made from.
            self._sizes += [(size, False) for size in (given[2:3] if len(given) > 3 else given[1:])]
        elif callee == "CreateSizeVar":
            self._sizes.append((call, False))
        elif callee in INDEX_OPERATORS:
            self._note_index_operator(given)
        elif callee in ("push_back", "emplace_back", "append") and owner:
            if owner.type != "identifier" and self._holds_size(owner, last_name(owner)):
                self._sizes += [(each, False) for each in given]
            self._bound[last_name(owner)] += [call] if callee == "append" else given
        elif self._holds_size(function, callee):
            self._sizes += [(each, False) for each in given]
        for name, value in zip(self._parameters.get(callee, ()), given, strict=False):
            if text_of(value) != name:
                self._bound[name].append(value)

    def _sources(self, node: Node, naming: bool) -> list[tuple[Node, bool]]:
        """The expressions that `node` takes its value from."""
        field, name = node.child_by_field_name, last_name(node)
        sources: list[Node] | None = parts(node)
        if node.type == "call_expression":
            return self._call_sources(node, naming)
        if node.type in ("identifier", "qualified_identifier", "type_identifier"):
            is_no_symbol = name in self._integers or name in self.owners or _CONSTANT.fullmatch(name)
            sources = self._bound.get(name) or ([] if is_no_symbol else None)
            if self._types.get(name) == "Symbol":
                return [(each, True) for each in self._known(node, sources)]
        elif node.type == "field_expression":  # another axis's or tensor's sizes are read where they are set
            sources = None if naming else []
        elif node.type == "subscript_expression":
            sources = parts(node)[:1]
        elif node.type in ("compound_literal_expression", "cast_expression"):
            sources = parts(node)[-1:]
        elif node.type == "conditional_expression":
            sources = parts(node)[1:]
        elif node.type in ("binary_expression", "assignment_expression"):
            sources = None if any(map(self._is_text, (field("left"), field("right")))) else sources
        elif node.type == "argument_list" and sources and sources[0].type == "number_literal":
            sources = []  # a constant with a name
        return [(each, naming) for each in self._known(node, None if node.is_error else sources)]

    def _call_sources(self, call: Node, naming: bool) -> list[tuple[Node, bool]]:
        function, given = call.child_by_field_name("function") or call, _arguments(call)
        callee = last_name(function) or text_of(function)
        sources: list[Node] | None = None
        if callee in _NAMING:
            sources, naming = given[:1], True
        elif callee in self._parameters:
            sources = self._bound[f"{callee}()"]
        elif _PASSING.fullmatch(callee) or _ARITHMETIC.fullmatch(callee):
            sources = given
        elif callee in ("c_str", "data", "at", "front", "back", "Simplify"):
            sources = parts(function)[:1]
        elif callee == "size" or (function.type == "field_expression" and not naming and callee != "append"):
            sources = []
        return [(each, naming) for each in self._known(call, sources)]

    def _known(self, node: Node, sources: list[Node] | None) -> list[Node]:
        if sources is None:
            raise NotStatic(self._source.line(node), text_of(node))
        return sources

    def _is_text(self, node: Node | None) -> bool:
        if node and node.type == "call_expression":
            return last_name(node.child_by_field_name("function")) == "string"
        return bool(node and node.type in _STRINGS) or self._types.get(text_of(node)) in ("string", "char")
