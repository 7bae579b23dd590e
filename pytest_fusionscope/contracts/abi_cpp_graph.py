"""The shape symbols of a graph that a C++ file builds."""

from __future__ import annotations

import re
from enum import Enum, auto

from tree_sitter import Node

from pytest_fusionscope.contracts.abi_cpp_bindings import (
    ADDING_METHODS,
    ELEMENT_METHODS,
    Bindings,
    arguments_of,
    container_of,
)
from pytest_fusionscope.contracts.abi_symbols import (
    ARANGE_FIELD,
    CONSTANT,
    INDEX_OPERATORS,
    SIZE_FIELD,
    NotStatic,
    Reading,
    is_node_name,
)
from pytest_fusionscope.contracts.cpp_source import CppSource, last_name, parts, text_of, walk

_CREATING = ("CreateSizeVar", "CreateAxis")
# Their first argument is a symbol's name, or a constant.
_NAMING = ("Symbol", "CreateSizeVar", "Parse")
_MAKING_MACRO = re.compile(r"\b(CreateSizeVar|CreateAxis|Symbol)\b")
_PASSING = re.compile(r"\w+_cast|move|string|vector|Expression|u?int\d*(_t)?|size_t")
_ARITHMETIC = re.compile(
    r"(?i:max|min|pow|mod|abs|log|ceil\w*|floor\w*|align\w*|rational|add|sub|mul|div|neg)"
)
_ROOM = re.compile(r"\(\s*\w*\s*\)|\{\s*\}")
_STRINGS = ("string_literal", "raw_string_literal", "concatenated_string")


class _Use(Enum):
    SIZE = auto()
    # A symbol's name, which must then be spelled out somewhere.
    NAME = auto()
    DECLARED_NAME = auto()


def cpp_symbols(text: str) -> Reading | None:
    graph = _Graph(CppSource(text))
    return graph.read() if graph.owners else None


def _string(node: Node) -> str:
    pieces = (each for each in walk(node) if each.type.endswith(("string_content", "escape_sequence")))
    return "".join(map(text_of, pieces))


class _Graph:
    def __init__(self, source: CppSource) -> None:
        self._source, self._reading = source, Reading()
        self._bindings = Bindings(source.root, (*_NAMING, *_CREATING))
        self._sizes: list[tuple[Node, _Use]] = []
        functions = (node.child_by_field_name("function") for node in self._bindings.nodes)
        # The graph objects, as the file spells them.
        self.owners = {
            text_of(each.child_by_field_name("argument"))
            for each in functions
            if each and last_name(each) in _CREATING
        }

    def read(self) -> Reading:
        self._note_directives()
        for node in self._bindings.nodes:
            self._note(node)
        followed: set[tuple[int, _Use]] = set()
        while self._sizes:
            node, use = self._sizes.pop()
            if node.type in _STRINGS:
                found = self._reading.declared if use is _Use.DECLARED_NAME else self._reading.used
                found |= self._reading.names(_string(node), self._source.line(node))
            elif (node.id, use) not in followed:
                followed.add((node.id, use))
                self._sizes += self._sources(node, use)
        return self._reading

    def _note_directives(self) -> None:
        used = {text_of(node) for node in self._bindings.nodes if node.type.endswith("identifier")}
        for _, line, text in self._source.directives("define"):
            if _MAKING_MACRO.search(text) and re.findall(r"\w+", text.partition("define")[2])[0] in used:
                raise NotStatic(line, text)
        for offset, line, text in self._source.directives("include"):
            around = self._source.root.descendant_for_byte_range(offset, offset + 1)
            if around and around.type == "compound_statement":
                self._reading.unread(line, text)

    def _note(self, node: Node) -> None:
        field = node.child_by_field_name
        if node.type in _STRINGS:
            self._reading.saw(_string(node), self._source.line(node))
        elif node.type == "call_expression":
            self._note_call(node)
        elif node.type == "declaration" and last_name(field("type")) in INDEX_OPERATORS:
            for declarator in node.children_by_field_name("declarator"):
                for given in self._bindings.variable(declarator).values[:1]:
                    self._note_index_operator(parts(given))
        elif node.type == "assignment_expression" and (target := field("left")) and (value := field("right")):
            self._note_stored(target, [value])

    def _note_stored(self, target: Node, values: list[Node]) -> None:
        target = container_of(target)
        if target.type == "field_expression" and self._holds_size(target, last_name(target)):
            self._note_sizes(values)

    def _note_sizes(self, sizes: list[Node]) -> None:
        self._sizes += [(each, _Use.SIZE) for each in sizes]

    def _holds_size(self, owner: Node, field: str) -> bool:
        if not ARANGE_FIELD.fullmatch(field):
            return bool(SIZE_FIELD.fullmatch(field))
        root = next((each for each in walk(owner) if each.type == "identifier"), owner)
        return "ir_attr" in text_of(owner) or self._bindings.variable(root).type == "Arange"

    def _note_index_operator(self, given: list[Node]) -> None:
        is_label = given and given[0].type in _STRINGS and is_node_name(_string(given[0]))
        self._note_sizes(given[bool(is_label) :])

    def _note_call(self, call: Node) -> None:
        function, given = call.child_by_field_name("function") or call, arguments_of(call)
        callee, owner = last_name(function), function.child_by_field_name("argument")
        if callee == "CreateAxis":
            self._reading.axes.update(_string(label) for label in given[:1] if label.type in _STRINGS)
            # The longer form also takes the axis's type, and the axes that it was made from.
            self._note_sizes(given[2:3] if len(given) > 3 else given[1:])
        elif callee == "CreateSizeVar":
            self._sizes += [(each, _Use.DECLARED_NAME) for each in given[:1]]
        elif callee in INDEX_OPERATORS:
            self._note_index_operator(given)
        elif callee in ADDING_METHODS and owner:
            self._note_stored(owner, given[callee in ("insert", "emplace") :])
        elif self._holds_size(function, callee):
            self._note_sizes(given)
        elif (
            function.type == "identifier"
            and callee not in self._bindings.returned
            and self.owners & {text_of(container_of(each)) for each in given}
        ):
            self._reading.unread(self._source.line(call), text_of(call))

    def _sources(self, node: Node, use: _Use) -> list[tuple[Node, _Use]]:
        """The expressions that `node` takes its value from."""
        field, naming = node.child_by_field_name, use is not _Use.SIZE
        sources: list[Node] | None = parts(node)
        if node.type == "call_expression":
            return self._call_sources(node, use)
        if node.type == "field_expression" and not naming and SIZE_FIELD.fullmatch(last_name(node)):
            sources = []  # another axis's or tensor's sizes are read where they are set
        elif node.type in ("identifier", "qualified_identifier", "type_identifier", "field_expression"):
            return self._variable_sources(node, use)
        elif node.type == "subscript_expression":
            sources = self._element(node) if naming else parts(node)[:1]
        elif node.type in ("compound_literal_expression", "cast_expression"):
            sources = parts(node)[-1:]
        elif node.type == "sizeof_expression":
            sources = []
        elif node.type == "conditional_expression":
            sources = None if naming and self._is_text(node) else parts(node)[1:]
        elif node.type in ("binary_expression", "assignment_expression"):
            sources = None if any(map(self._is_text, (field("left"), field("right")))) else sources
        elif node.type == "argument_list" and sources and sources[0].type == "number_literal":
            sources = [each for each in sources if each.type not in _STRINGS]  # a constant with a name
        return [(each, use) for each in self._known(node, None if node.is_error else sources)]

    def _variable_sources(self, node: Node, use: _Use) -> list[tuple[Node, _Use]]:
        name, variable = last_name(node), self._bindings.variable(node)
        if variable.is_integer or name in self._source.integer_macros or name in self.owners:
            return []
        if variable.type in INDEX_OPERATORS or (not variable.values and CONSTANT.fullmatch(name)):
            return []
        if variable.type == "Symbol":
            use = _Use.NAME if use is _Use.SIZE else use
        elif use is not _Use.SIZE and variable.is_changed and self._is_text(node):
            self._known(node, None)
        # `vector<Expression> sizes(2)` holds nothing yet.
        given = [e for e in variable.values if variable.type != "vector" or not _ROOM.fullmatch(text_of(e))]
        return [(each, use) for each in self._known(node, given or None)]

    def _element(self, subscript: Node) -> list[Node] | None:
        """One of a list of names. Which one must be plain to see."""
        container, index = parts(subscript)[0], text_of(parts(subscript)[-1]).strip("[] uU")
        if not self._is_text(container):
            return [container]
        variable = self._bindings.variable(container)
        if variable.is_changed or [each.type for each in variable.values] != ["initializer_list"]:
            return None
        return parts(variable.values[0])[int(index) :][:1] if index.isdecimal() else None

    def _call_sources(self, call: Node, use: _Use) -> list[tuple[Node, _Use]]:
        function, given = call.child_by_field_name("function") or call, arguments_of(call)
        callee = last_name(function) or text_of(function)
        sources: list[Node] | None = None
        if callee in _NAMING:
            sources, use = given[:1], _Use.NAME if use is _Use.SIZE else use
        elif callee in self._bindings.returned:
            sources = self._bindings.returned[callee]
        elif _PASSING.fullmatch(callee) or _ARITHMETIC.fullmatch(callee):
            sources = given
        elif callee in ("c_str", "data", "Simplify") or (callee in ELEMENT_METHODS and use is _Use.SIZE):
            sources = parts(function)[:1]
        elif callee == "size" or text_of(function.child_by_field_name("argument")) in self.owners - {""}:
            sources = []
        return [(each, use) for each in self._known(call, sources)]

    def _known(self, node: Node, sources: list[Node] | None) -> list[Node]:
        if sources is None:
            raise NotStatic(self._source.line(node), text_of(node))
        return sources

    def _is_text(self, node: Node | None) -> bool:
        """Whether a string, as against a symbol or a number, flows into `node`."""
        waiting, seen = [node] if node else [], set()
        while waiting:
            node = waiting.pop()
            callee = last_name(node.child_by_field_name("function"))
            if node.type in _STRINGS or callee in ("string", "to_string"):
                return True
            if node.type in ("identifier", "field_expression"):
                variable = self._bindings.variable(node)
                if variable.is_text:
                    return True
                if variable not in seen and variable.type not in ("Symbol", "Expression"):
                    seen.add(variable)
                    waiting += variable.values
            elif node.type not in ("call_expression", "binary_expression"):  # these are judged in their turn
                waiting += parts(node)
        return False
