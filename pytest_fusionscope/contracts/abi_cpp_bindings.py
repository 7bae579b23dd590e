"""The values that a C++ file gives its variables. Nothing is compiled."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

from tree_sitter import Node

from pytest_fusionscope.contracts.cpp_source import is_integer_type, last_name, parts, text_of, walk

_SCOPES = (
    "compound_statement",
    "for_statement",
    "for_range_loop",
    "function_definition",
    "lambda_expression",
)
_PARAMETERS = ("parameter_declaration", "optional_parameter_declaration")
_NAMES = ("identifier", "type_identifier")
_WRAPPERS = ("subscript_expression", "parenthesized_expression", "pointer_expression")
ELEMENT_METHODS = ("at", "front", "back")
_READING_METHODS = (*ELEMENT_METHODS, "c_str", "size", "length", "empty", "cbegin", "cend")
ADDING_METHODS = ("push_back", "emplace_back", "append", "assign", "insert", "emplace")


@dataclass(eq=False)
class Variable:
    type: str = ""
    is_integer: bool = False
    is_text: bool = False
    is_const: bool = False
    is_reference: bool = False
    # Each element that a loop takes, each argument of a parameter, and whatever is assigned or added.
    values: list[Node] = field(default_factory=list)
    # After its declaration, so that its first value may no longer be the one in force.
    is_changed: bool = False


def arguments_of(call: Node) -> list[Node]:
    return parts(call.child_by_field_name("arguments"))


def container_of(node: Node) -> Node:
    """`a` of `(*a)[0]` and of `a.at(0)`."""
    while True:
        function = node.child_by_field_name("function")
        if function and last_name(function) in ELEMENT_METHODS and len(parts(function)) > 1:
            node = parts(function)[0]
        elif node.type in _WRAPPERS and parts(node):
            node = parts(node)[0]
        else:
            return node


class Bindings:
    def __init__(self, root: Node, only_reading: tuple[str, ...]) -> None:
        """`only_reading` names the functions of other files that leave their arguments as they are."""
        self.nodes = list(walk(root))
        self.returned: dict[str, list[Node]] = {}
        self._parameters: dict[str, list[list[tuple[Variable, Node | None]]]] = defaultdict(list)
        # Globals, and fields, which are known by name alone.
        self._outermost: dict[str, Variable] = defaultdict(Variable)
        self._resolved: dict[int, Variable] = {}
        self._only_reading = only_reading
        self._resolve()
        for note in (self._note_function, self._bind):
            for node in self.nodes:
                note(node)

    def variable(self, node: Node) -> Variable:
        return self._resolved.get(node.id) or self._outermost[last_name(node)]

    def _resolve(self) -> None:
        """Tie each name to the innermost declaration before it."""
        visible: dict[str, list[tuple[int, Variable]]] = defaultdict(list)
        ends: list[int] = []
        for node in self.nodes:
            while ends and ends[-1] <= node.start_byte:
                ends.pop()
            if node.type in _SCOPES:
                ends.append(node.end_byte)
            if node.type in _NAMES:
                found = visible[text_of(node)]
                while found and found[-1][0] <= node.start_byte:
                    found.pop()
                if found:
                    self._resolved[node.id] = found[-1][1]
            elif node.type in ("declaration", "field_declaration", "for_range_loop", *_PARAMETERS):
                for declarator in node.children_by_field_name("declarator"):
                    name = last_name(declarator)
                    is_local = bool(ends) and node.type != "field_declaration"
                    is_own = is_local or node.type in _PARAMETERS
                    variable = self._resolved[declarator.id] = Variable() if is_own else self._outermost[name]
                    _declare(variable, node, declarator)
                    visible[name] += [(ends[-1], variable)] if is_local else []

    def _note_function(self, node: Node) -> None:
        function = node.child_by_field_name("value") if node.type == "init_declarator" else node
        if function and (node.type, function.type) in (
            ("function_definition", "function_definition"),
            ("init_declarator", "lambda_expression"),
        ):
            name = last_name(node.child_by_field_name("declarator"))
            declared = walk(function.child_by_field_name("declarator") or function)
            listed = next((each for each in declared if each.type == "parameter_list"), None)
            self._parameters[name].append(
                [
                    (
                        self.variable(each.child_by_field_name("declarator") or each),
                        each.child_by_field_name("default_value"),
                    )
                    for each in parts(listed)
                ]
            )
            body = walk(function, lambda each: each == function or each.type != "lambda_expression")
            self.returned.setdefault(name, []).extend(e for e in body if e.type == "return_statement")

    def _bind(self, node: Node) -> None:
        field = node.child_by_field_name
        if node.type == "assignment_expression" and (target := field("left")) and (value := field("right")):
            # `+=` keeps the whole assignment, since it may build a name.
            self._change(target, [value if text_of(field("operator")) == "=" else node])
        elif node.type == "update_expression" or text_of(field("operator")) == ">>":
            self._change(field("right") or field("argument"), [])
        elif node.type == "call_expression":
            self._bind_call(node)

    def _bind_call(self, call: Node) -> None:
        function, given = call.child_by_field_name("function") or call, arguments_of(call)
        callee, owner = last_name(function), function.child_by_field_name("argument")
        if owner and callee not in _READING_METHODS:
            added = [call] if callee == "append" else given[callee in ("insert", "emplace") :]
            self._change(owner, added if callee in ADDING_METHODS else [])
        for parameters in self._parameters.get(callee, ()):
            for at, (parameter, default) in enumerate(parameters):
                value = given[at] if at < len(given) else default
                if value and not (value.type in _NAMES and self.variable(value) is parameter):
                    parameter.values.append(value)
                    if parameter.is_reference and not parameter.is_const:
                        self._lend(value)
        if callee not in self._parameters and callee not in self._only_reading:
            for value in given:
                self._lend(value)

    def _lend(self, value: Node) -> None:
        if container_of(value).type in _NAMES and not self.variable(container_of(value)).is_const:
            self._change(value, [])

    def _change(self, target: Node | None, values: list[Node]) -> None:
        if target:
            variable = self.variable(container_of(target))
            variable.values += values
            variable.is_changed = True


def _declare(variable: Variable, declaration: Node, declarator: Node) -> None:
    kind = declaration.child_by_field_name("type")
    variable.type, variable.is_integer = last_name(kind), is_integer_type(kind)
    variable.is_text = bool(re.search(r"\b(string|string_view|char)\b", text_of(kind)))
    variable.is_const = any(text_of(each) in ("const", "constexpr") for each in declaration.children)
    variable.is_reference = declarator.type in ("reference_declarator", "pointer_declarator")
    value = (
        declarator.child_by_field_name("value")
        # `Symbol s(name);` parses as a function that takes a `name`.
        or declarator.child_by_field_name("parameters")
        or declaration.child_by_field_name("right")
        or (declaration.child_by_field_name("default_value") if declaration.type not in _PARAMETERS else None)
    )
    if value and value.type != "lambda_expression":
        variable.values.append(value)
