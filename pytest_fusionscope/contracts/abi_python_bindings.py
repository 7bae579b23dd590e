"""The values that a Python file gives its variables. Nothing is run."""

from __future__ import annotations

import ast
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

# A value that only a run could tell.
UNKNOWN = object()
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_CHANGING = frozenset({"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear"})
_PURE: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (zip, enumerate, sorted, reversed, list, tuple)},
    "items": dict.items,
    "keys": dict.keys,
    "values": dict.values,
    "split": str.split,
}
_LIBRARIES = sys.stdlib_module_names | {"torch", "torch_npu", "numpy", "matplotlib", "pytest"}
_MOST_VALUES = 10_000


class Each(ast.expr):
    """Every element of `value`, as a loop takes them."""

    _fields = ("value",)

    def __init__(self, value: ast.expr) -> None:
        self.value = value


class Elsewhere(ast.expr):
    """A value that comes from outside the file."""


@dataclass(eq=False)
class Variable:
    values: list[ast.expr] = field(default_factory=list)
    # A parameter really takes each of its values. Of two assignments, either may be the one in force.
    is_parameter: bool = False
    is_changed: bool = False
    is_stored: bool = False
    module: str | None = None

    @property
    def is_library(self) -> bool:
        return (self.module or "").partition(".")[0] in _LIBRARIES


def callee_of(node: ast.AST) -> str:
    match node:
        case ast.Call(ast.Attribute(attr=name) | ast.Name(name)):
            return name
    return ""


class Bindings:
    def __init__(self, tree: ast.AST) -> None:
        self.nodes = list(ast.walk(tree))
        self.functions = {node.name: node for node in self.nodes if isinstance(node, ast.FunctionDef)}
        self._parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        # By the function, loop or comprehension that they live in. Attributes are known by name alone.
        self._variables: dict[tuple[ast.AST | None, str], Variable] = defaultdict(Variable)
        # What each target, as it stands at one place in the file, is given there.
        self.assigned: dict[ast.expr, list[ast.expr]] = defaultdict(list)
        self._known: dict[Variable, list[Any]] = {}
        self._results = {name: Variable(self.returned(name)) for name in self.functions}
        for note in (self._declare, self._bind):
            for node in self.nodes:
                note(node)

    def variable(self, node: ast.AST) -> Variable:
        if not isinstance(node, ast.Name):
            return self._variables[None, f".{getattr(node, 'attr', '')}"]
        scope = next((each for each in self._around(node) if (each, node.id) in self._variables), None)
        return self._variables[scope, node.id]

    def root(self, node: ast.AST) -> Variable:
        """The variable `a` of `a.b[0].c()`."""
        while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            node = node.func if isinstance(node, ast.Call) else node.value
        return self.variable(node)

    def returned(self, function: str) -> list[ast.expr]:
        body = ast.walk(self.functions[function])
        return [each.value for each in body if isinstance(each, ast.Return) and each.value]

    def values(self, node: ast.AST) -> list[Any]:
        """Every value that `node` takes, worked out from literals."""
        match node:
            case ast.Constant(value):
                return [value]
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                if not any(isinstance(item, ast.Starred) for item in items):
                    return [[self._only(item) for item in items]]
            case ast.Dict(keys, items) if None not in keys:
                return self._applied(
                    lambda *pairs: dict(pairs),
                    [ast.Tuple([key, item]) for key, item in zip(keys, items, strict=True) if key],
                )
            case ast.Name() | ast.Attribute():
                return self._of_variable(self.variable(node))
            case Each(value=ast.Call(ast.Name("range"))):
                return [math.nan]
            case Each(value=container):
                found = self.values(container)
                if all(isinstance(each, list | dict | str) for each in found):
                    return _bounded([item for each in found for item in each])
            case ast.Subscript(container, index):
                with suppress(TypeError, LookupError):
                    return [each[self._only(index)] for each in self.values(container)]
            case ast.BinOp(left, _, right):
                # Which number it is does not matter, as long as it is no name.
                if all(isinstance(each, int | float) for each in (*self.values(left), *self.values(right))):
                    return [math.nan]
            case ast.Call(ast.Name("len" | "int")):
                return [math.nan]
            case ast.Call() if callee_of(node) in self.functions:
                return self._of_variable(self._results[callee_of(node)])
            case ast.Call(function, given, []) if pure := _PURE.get(callee_of(node)):
                owner = [function.value] if isinstance(function, ast.Attribute) else []
                return self._applied(lambda *each: list(pure(*each)), [*owner, *given])
        return [UNKNOWN]

    def _only(self, node: ast.AST) -> Any:
        found = self.values(node)
        return found[0] if len(found) == 1 else UNKNOWN

    def _applied(self, function: Callable[..., Any], given: list[ast.expr]) -> list[Any]:
        try:
            return [function(*map(self._only, given))]
        except (TypeError, ValueError):
            return [UNKNOWN]

    def _of_variable(self, variable: Variable) -> list[Any]:
        if variable not in self._known:
            self._known[variable] = [UNKNOWN]  # stands if the variable depends on itself
            count = len(variable.values)
            if not variable.is_changed and (count == 1 or (count and variable.is_parameter)):
                self._known[variable] = _bounded([v for each in variable.values for v in self.values(each)])
        return self._known[variable]

    def _around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def _function_around(self, node: ast.AST) -> ast.AST | None:
        return next((each for each in self._around(node) if isinstance(each, _SCOPES)), None)

    def _declare(self, node: ast.AST) -> None:
        match node:
            case ast.arg(name):
                self._variables[self._function_around(node), name].is_parameter = True
            case ast.alias(name, alias):
                module = getattr(self._parents[node], "module", None) or name
                self._variables[None, alias or name.partition(".")[0]].module = module
            case ast.Global(names) | ast.Nonlocal(names):
                for name in names:
                    self._variables[None, name].is_changed = True
            case ast.For(target) | ast.comprehension(target):
                loop = node if isinstance(node, ast.For) else self._parents[node]
                for each in ast.walk(target):
                    if isinstance(each, ast.Name):
                        self._variables[loop, each.id] = Variable()
            case ast.Name(name, ast.Store()):
                scope = self._function_around(node)
                if not self._variables.get((None, name), Variable()).is_changed:
                    self._variables.setdefault((scope, name), Variable()).is_stored = True

    def _bind(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, value)
            case ast.AugAssign(target, operator, value):
                self._assign(target, ast.copy_location(ast.BinOp(target, operator, value), node))
            case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value) if value:
                self._assign(target, value)
            case ast.For(target, value) | ast.comprehension(target, value):
                self._assign(target, Each(value))
            case ast.Name(name, ast.Load()) if name in self.functions:
                if getattr(self._parents[node], "func", None) is not node:  # as in `map(build, names)`
                    self._call(self.functions[name], ast.Call(node, [ast.Starred(node)], []))
            case ast.Call() if callee_of(node) in self.functions:
                self._call(self.functions[callee_of(node)], node)
            case ast.Call(ast.Attribute(container, method), given) if method in _CHANGING:
                self._assign(ast.Subscript(container, node), ast.List([] if method == "pop" else given[-1:]))

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        match target, value:
            case ast.Name() | ast.Attribute(), _:
                variable = self.variable(target)
                variable.values.append(value)
                self.assigned[target].append(value)
                variable.is_changed |= variable.is_parameter
            case ast.Subscript(container) | ast.Starred(container), _:
                self._assign(container, value)
                self.variable(container).is_changed = True
            case ast.Tuple(targets) | ast.List(targets), ast.Tuple(values) if len(targets) == len(values):
                for pair in zip(targets, values, strict=True):
                    self._assign(*pair)
            case ast.Tuple(targets) | ast.List(targets), _:
                is_exact = not any(isinstance(each, ast.Starred) for each in targets)
                for at, each in enumerate(targets):
                    self._assign(each, ast.Subscript(value, ast.Constant(at) if is_exact else Elsewhere()))

    def _call(self, function: ast.FunctionDef, call: ast.Call) -> None:
        taken = function.args
        names = [each.arg for each in (*taken.posonlyargs, *taken.args) if each.arg not in ("self", "cls")]
        given: dict[str, ast.expr | None] = dict(zip(names[::-1], taken.defaults[::-1], strict=False))
        given |= dict(zip((each.arg for each in taken.kwonlyargs), taken.kw_defaults, strict=True))
        given |= zip(names, call.args, strict=False)
        given |= {each.arg or "**": each.value for each in call.keywords}
        if taken.vararg:
            given[taken.vararg.arg] = ast.List(call.args[len(names) :])
        if "**" in given or any(isinstance(each, ast.Starred) for each in call.args):
            given = dict.fromkeys((*names, *given), Elsewhere())
        for name, value in given.items():
            variable = self._variables.get((function, name))
            if variable and value and not (isinstance(value, ast.Name) and self.variable(value) is variable):
                variable.values.append(value)


def _bounded(values: list[Any]) -> list[Any]:
    return values if len(values) <= _MOST_VALUES else [UNKNOWN]
