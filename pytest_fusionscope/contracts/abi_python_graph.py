"""The shape symbols of a graph that a Python file builds."""

from __future__ import annotations

import ast
import re

from pytest_fusionscope.contracts.abi_python_bindings import Bindings, Elsewhere, Variable, callee_of
from pytest_fusionscope.contracts.abi_symbols import (
    ARANGE_FIELD,
    CONSTANT,
    INDEX_OPERATORS,
    SIZE_FIELD,
    USUAL_SYMBOL,
    NotStatic,
    Reading,
    is_node_name,
)

_CREATING = ("create_size", "create_axis")
# Their first argument is a symbol's name, or a constant.
_NAMING = frozenset({"create_size", "Symbol", "symbol", "symbols", "SizeVar"})
_BUILDING_TEXT = frozenset({"str", "repr", "chr", "format", "join", "replace", "getenv", "input", "eval"})
# They give back their owner, or a part of it.
_OF_THE_OWNER = frozenset({"get", "pop", "values", "items", "copy", "simplify", "expand"})
_GRAPH_LIBRARY = re.compile(r"autofuse|ascir|torchair|sympy|\bops$")


def python_symbols(text: str) -> Reading | None:
    graph = _Graph(Bindings(ast.parse(text)))
    return graph.read() if graph.owners else None


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


class _Graph:
    def __init__(self, bindings: Bindings) -> None:
        self._bindings, self._reading = bindings, Reading()
        self._sizes: list[ast.expr] = []
        self._followed: set[Variable | str] = set()
        self._calls = [node for node in bindings.nodes if isinstance(node, ast.Call)]
        # The graph objects, as the file spells them.
        self.owners = {
            ast.unparse(call.func).rpartition(".")[0] for call in self._calls if callee_of(call) in _CREATING
        }
        self._has_star_import = any(getattr(node, "name", "") == "*" for node in bindings.nodes)

    def read(self) -> Reading:
        called = {call.func for call in self._calls}
        for node in self._bindings.nodes:
            match node:
                case ast.Attribute(attr=name) if name in _CREATING and node not in called:
                    raise NotStatic(node.lineno, ast.unparse(node))
                case ast.Call(ast.Name("exec" | "eval" | "getattr")) if "create_" in ast.unparse(node):
                    raise NotStatic(node.lineno, ast.unparse(node))
                case ast.Constant(str(text)):
                    self._reading.saw(text, node.lineno)
                case ast.Attribute(attr=field) if self._holds_size(node, field):
                    self._sizes += self._bindings.assigned.get(node, [])
                case ast.Call():
                    self._note_call(node)
        for size in self._sizes:
            self._follow(size, size)
        return self._reading

    def _holds_size(self, owner: ast.expr, field: str) -> bool:
        if not ARANGE_FIELD.fullmatch(field):
            return bool(SIZE_FIELD.fullmatch(field))
        path = ast.unparse(owner).split(".")
        return "ir_attr" in path or "Arange" in (*path, *map(callee_of, self._bindings.root(owner).values))

    def _is_foreign(self, node: ast.AST) -> bool:
        """Whether it comes from another file of the user's, which may know more symbols."""
        root = self._bindings.root(node)
        return bool(root.module and not root.is_library and not _GRAPH_LIBRARY.search(root.module))

    def _note_call(self, call: ast.Call) -> None:
        callee, given = callee_of(call), _arguments(call)
        if callee == "create_axis":
            label = next((k.value for k in call.keywords if k.arg == "name"), given[0] if given else None)
            self._reading.axes |= {
                each for each in self._bindings.values(label or call) if isinstance(each, str)
            }
            self._sizes += [argument for argument in given if argument is not label]
        elif callee == "create_size":
            self._reading.declared |= self._spelled(call)
        elif self._bindings.root(call).is_library:
            pass
        elif callee not in INDEX_OPERATORS and self._holds_size(call.func, callee):
            self._sizes += given
        else:
            self._sizes += [k.value for k in call.keywords if self._holds_size(call.func, k.arg or "")]
            if self._is_foreign(call) and self.owners & set(map(ast.unparse, given)):
                self._reading.unread(call.lineno, ast.unparse(call))
        if callee in INDEX_OPERATORS:
            is_label = call.args and isinstance(call.args[0], ast.Constant | ast.JoinedStr)
            self._sizes += call.args[bool(is_label and is_node_name(ast.unparse(call.args[0]))) :]

    def _spelled(self, call: ast.Call) -> set[str]:
        """The names in the first argument of a call that makes a symbol."""
        given = _arguments(call)
        named = next((k.value for k in call.keywords if k.arg == "name"), given[0] if given else None)
        values = self._bindings.values(named) if named else []
        if named and not all(isinstance(value, str | int | float) for value in values):
            raise NotStatic(call.lineno, ast.unparse(named))
        texts = [value for value in values if isinstance(value, str)]
        return {name for text in texts for name in self._reading.names(text, call.lineno)}

    def _follow(self, node: ast.AST, written: ast.AST) -> None:
        """`written` is the nearest expression that stands in the file as it is, for messages."""
        if hasattr(node, "lineno"):
            written = node
        sources = self._sources(node)
        if sources is None:
            raise NotStatic(getattr(written, "lineno", 1), ast.unparse(written))
        for source in sources:
            self._follow(source, written)

    def _sources(self, node: ast.AST) -> list[ast.expr] | None:
        """The expressions that `node` takes its value from. None if only a run could tell."""
        match node:
            case ast.Constant(str(text)):
                self._reading.used |= self._reading.names(text, node.lineno)
            case ast.Name(name) | ast.Attribute(attr=name):
                return self._variable_sources(node, name)
            case ast.JoinedStr() | Elsewhere():
                return None
            case ast.BinOp(left, _, right) if self._is_text(left) or self._is_text(right):
                return None
            case ast.Subscript(container):
                return [container]
            case ast.Dict(_, values):
                return values
            case ast.IfExp(_, one, other):
                return [one, other]
            case ast.Call():
                return self._call_sources(node)
            case ast.ListComp(element) | ast.GeneratorExp(element) | ast.DictComp(_, element):
                return [element]
        return [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]

    def _variable_sources(self, node: ast.Name | ast.Attribute, name: str) -> list[ast.expr] | None:
        variable = self._bindings.variable(node)
        if variable in self._followed or name in self.owners:
            return []
        if isinstance(node, ast.Attribute) and SIZE_FIELD.fullmatch(name):
            # Another axis's or tensor's sizes are read where they are set.
            return None if self._is_foreign(node) else []
        if variable.values:
            self._followed.add(variable)
            return variable.values
        if CONSTANT.fullmatch(name):
            return []
        if name.isupper() and self._bindings.root(node).module:  # most likely a plain number
            self._reading.unread(node.lineno, ast.unparse(node))
            return []
        is_given = variable.module or variable.is_parameter or variable.is_stored or self._has_star_import
        if (is_given or isinstance(node, ast.Attribute)) and not USUAL_SYMBOL.fullmatch(name):
            return None
        self._reading.used.add(name)
        return []

    def _call_sources(self, call: ast.Call) -> list[ast.expr] | None:
        callee = callee_of(call)
        match call:
            case ast.Call(_, [ast.Constant(int()), ast.Constant(str())]):  # a constant with a name
                return []
            case _ if callee in _NAMING:
                self._reading.used |= self._spelled(call)
                return []
            case _ if callee in self._bindings.functions:
                is_new = callee not in self._followed
                self._followed.add(callee)
                return self._bindings.returned(callee) if is_new else []
            case ast.Call(ast.Attribute(owner)) if callee in _OF_THE_OWNER:
                return [owner]
            case _ if callee in ("len", "create_axis", *INDEX_OPERATORS):
                return []
        is_method = isinstance(call.func, ast.Attribute) and not call.args
        return None if callee in _BUILDING_TEXT or is_method or self._is_foreign(call) else _arguments(call)

    def _is_text(self, node: ast.expr) -> bool:
        return any(isinstance(value, str) for value in self._bindings.values(node))
