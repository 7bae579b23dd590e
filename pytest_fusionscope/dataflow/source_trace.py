"""Turn each function of a model file into kernel steps with dataflow. The file is parsed, never imported."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_text
from pytest_fusionscope.base.origins import Frame
from pytest_fusionscope.dataflow import source_ops as ops

MAX_SOURCE_BYTES = 4 * 2**20
_MAX_CALL_DEPTH = 6
_MAX_STEPS = 512
# Expressions visited, helpers' included. Calls that fan out multiply them, however short the file is.
_MAX_VISITS_A_PATH, _MAX_VISITS_A_FILE = 50_000, 3_000_000
# Both arms are tried for this many `if`s of a function; later ones take their first arm.
_BRANCHES_TRIED = 4
_PLAIN_TYPES = ("int", "float", "bool", "str")


class Step(NamedTuple):
    words: frozenset[str]
    optional: bool
    # Earlier steps whose results it reads.
    reads: frozenset[int]
    frames: tuple[Frame, ...]


@dataclass(frozen=True)
class Traced:
    """One path through one function."""

    function: str
    steps: tuple[Step, ...]


class _Value(NamedTuple):
    """`is_tensor` is None for an attribute, which may be a weight or a number."""

    is_tensor: bool | None
    made_by: frozenset[int] = frozenset()
    items: tuple[_Value, ...] = ()


_PLAIN, _UNSURE, _TENSOR = _Value(False), _Value(None), _Value(True)


def trace_source(path: Path) -> list[Traced]:
    try:
        module = _Module(ast.parse(read_text(path, MAX_SOURCE_BYTES)), path.name)
        traced = []
        for name, function in module.functions.items():
            if function.name.startswith("__") and function.name != "__call__":
                continue
            taken = None
            for choices in product((True, False), repeat=_BRANCHES_TRIED):
                if taken is not None and choices[: len(taken)] == taken:
                    continue  # it differs only at branches that the last path never reached
                tracer = _Tracer(module, iter(choices))
                tracer.call(name, [], {})
                taken = choices[: _BRANCHES_TRIED - len(list(tracer.choices))]
                traced.append(Traced(name, tuple(tracer.steps)))
        return [each for each in dict.fromkeys(traced) if sum(not step.optional for step in each.steps) >= 2]
    except SyntaxError as error:
        raise FusionscopeError(f"{path}:{error.lineno}: not valid Python: {error.msg}") from error
    except (RecursionError, MemoryError, ValueError) as error:
        raise FusionscopeError(f"{path}: cannot be parsed as Python: {error!r}") from error


class _Module:
    def __init__(self, tree: ast.Module, file: str) -> None:
        self.file = file
        self.visits = 0
        self.functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
        # "Class.attribute" to the name of the class that it is an instance of.
        self.submodules: dict[str, str] = {}
        for owner in (node for node in tree.body if isinstance(node, ast.ClassDef)):
            self.functions |= {
                f"{owner.name}.{f.name}": f for f in owner.body if isinstance(f, ast.FunctionDef)
            }
            for node in ast.walk(owner):
                match node:
                    case ast.Assign([ast.Attribute(ast.Name("self"), attribute)], ast.Call(callee)):
                        self.submodules[f"{owner.name}.{attribute}"] = _last_name(callee)


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


class _Tracer:
    def __init__(self, module: _Module, choices: Iterator[bool]) -> None:
        self.module, self.choices = module, choices
        self.steps: list[Step] = []
        self.callers: tuple[Frame, ...] = ()
        self.function = ""
        self.most_visits = min(module.visits + _MAX_VISITS_A_PATH, _MAX_VISITS_A_FILE)
        self.names: dict[str, _Value] = {}

    def call(
        self, name: str, positional: Sequence[_Value], named: dict[str, _Value], line: int = 0
    ) -> _Value:
        saved = self.callers, self.function, self.names
        definition = self.module.functions[name]
        if self.function:
            self.callers += (Frame(self.function, self.module.file, line),)
        self.function, self.names = name, _parameters(definition, positional, named)
        result = self._block(definition.body)
        self.callers, self.function, self.names = saved
        return result or _PLAIN

    def _block(self, statements: Sequence[ast.stmt]) -> _Value | None:
        """Returns the function's result, once a statement returns."""
        for statement in statements:
            result = None
            match statement:
                case ast.Return(value):
                    return self._value(value) if value else _PLAIN
                case ast.Assign(targets, value):
                    computed = self._value(value)
                    for target in targets:
                        self._bind(target, computed)
                case ast.AnnAssign(target, _, value) if value:
                    self._bind(target, self._value(value))
                case ast.AugAssign(target, operator, value):
                    operands = [self._value(target), self._value(value)]
                    self._bind(target, self._apply(ops.OPERATORS.get(type(operator)), operands, statement))
                case ast.Expr(ast.Call(ast.Attribute(ast.Name() as target, method)) as call) if (
                    method.endswith("_")
                ):
                    self._bind(target, self._value(call))
                case ast.Expr(value):
                    self._value(value)
                case ast.If(_, body, otherwise):
                    raises = isinstance(body[-1], ast.Raise)
                    result = self._block(body if not raises and next(self.choices, True) else otherwise)
                case ast.With(body=body) | ast.For(body=body) | ast.Try(body=body):
                    result = self._block(body)
            if result:
                return result
        return None

    def _bind(self, target: ast.expr, value: _Value) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            items = value.items if len(value.items) == len(target.elts) else [value] * len(target.elts)
            for element, item in zip(target.elts, items, strict=True):
                self._bind(element, item)

    def _value(self, node: ast.expr) -> _Value:
        self.module.visits += 1
        if self.module.visits > self.most_visits:
            raise FusionscopeError(
                f"{self.module.file}:{node.lineno}: its calls unfold past the limit of "
                f"{_MAX_VISITS_A_PATH:,} expressions a function or {_MAX_VISITS_A_FILE:,} a file; "
                "give --source the layers' code alone"
            )
        match node:
            case ast.Name(name):
                return self.names.get(name, _PLAIN)
            case ast.Attribute(ast.Name("self")):
                return _UNSURE
            case ast.Attribute(value, attribute):
                owner = self._value(value)
                return _PLAIN if attribute in ops.PLAIN_VALUES else owner
            case ast.Subscript(value, index):
                whole = self._value(value)
                position = index.value if isinstance(index, ast.Constant) else None
                return (
                    whole.items[position]
                    if isinstance(position, int) and position < len(whole.items)
                    else whole
                )
            case ast.Tuple(elements) | ast.List(elements):
                items = tuple(map(self._value, elements))
                return _merged(items)._replace(items=items)
            case ast.BinOp(left, operator, right):
                return self._apply(
                    ops.OPERATORS.get(type(operator)), [self._value(left), self._value(right)], node
                )
            case ast.UnaryOp(operator, operand):
                return self._apply(ops.OPERATORS.get(type(operator)), [self._value(operand)], node)
            case ast.IfExp(_, body, otherwise):
                return self._value(body if next(self.choices, True) else otherwise)
            case ast.Starred(value):
                return self._value(value)
            case ast.Call():
                return self._call(node)
        return _PLAIN

    def _call(self, node: ast.Call) -> _Value:
        name, receiver = _last_name(node.func), _PLAIN
        helper = name if isinstance(node.func, ast.Name) else ""
        match node.func:
            case ast.Attribute(ast.Name("self")):
                helper = f"{self.function.split('.')[0]}.{name}"
                if helper in self.module.submodules:
                    name = self.module.submodules[helper]
                    helper = f"{name}.forward"
            case ast.Attribute(ast.Name("math")):
                return _PLAIN
            case ast.Attribute(value):
                receiver = self._value(value)
        positional = [self._value(argument) for argument in node.args]
        named = {keyword.arg or "": self._value(keyword.value) for keyword in node.keywords}
        active = [self.function, *(frame.function for frame in self.callers)]
        within_budget = len(active) < _MAX_CALL_DEPTH and len(self.steps) < _MAX_STEPS
        if helper in self.module.functions and helper not in active and within_budget:
            return self.call(helper, positional, named, node.lineno)
        key = ops.call_key(name)
        if key in ops.PLAIN_VALUES or helper in _PLAIN_TYPES:
            return _PLAIN
        if key in ops.VIEWS:
            return _merged([receiver if receiver.is_tensor is not False else _merged(positional[:1])])
        operands = [receiver, *positional, *named.values()]
        # `x.type_as(y)` reads y's dtype, not its data.
        return self._apply(key, operands[:1] if key in ("to", "typeas") else operands, node)

    def _apply(self, key: str | None, operands: Sequence[_Value], node: ast.stmt | ast.expr) -> _Value:
        merged = _merged(operands)
        if key is None or merged.is_tensor is False:
            return merged
        words = ops.KERNEL_WORDS.get(key) or ops.OPTIONAL_WORDS.get(key) or ops.UNKNOWN_CALL_WORDS
        optional = key in ops.OPTIONAL_WORDS or merged.is_tensor is None
        frames = (*self.callers, Frame(self.function, self.module.file, node.lineno))
        self.steps.append(Step(words, optional, merged.made_by, frames))
        return _Value(merged.is_tensor, frozenset({len(self.steps) - 1}))


def _merged(values: Sequence[_Value]) -> _Value:
    kinds = {value.is_tensor for value in values}
    is_tensor = True if True in kinds else None if None in kinds else False
    return _Value(is_tensor, frozenset().union(*(value.made_by for value in values)))


def _parameters(
    function: ast.FunctionDef, positional: Sequence[_Value], named: dict[str, _Value]
) -> dict[str, _Value]:
    """Parameters that the caller leaves open are tensors, unless their type or default says otherwise."""
    signature = function.args
    ordered = [*signature.posonlyargs, *signature.args]
    defaults = [
        *[None] * (len(ordered) - len(signature.defaults)),
        *signature.defaults,
        *signature.kw_defaults,
    ]
    values = {}
    for parameter, default in zip([*ordered, *signature.kwonlyargs], defaults, strict=True):
        plain_type = parameter.annotation and ast.unparse(parameter.annotation).startswith(_PLAIN_TYPES)
        plain_default = default is not None and ast.unparse(default) != "None"
        if parameter.arg not in ("self", "cls", "ctx"):
            values[parameter.arg] = _PLAIN if plain_type or plain_default else _TENSOR
    return values | dict(zip(values, positional, strict=False)) | named
