"""A shape domain written as text, such as `1 <= T <= 8 and H >= 262144`. It is parsed, never executed."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pytest_fusionscope.base.errors import FusionscopeError

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.In: lambda value, choices: value in choices,
    ast.NotIn: lambda value, choices: value not in choices,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Not: operator.not_,
    ast.USub: operator.neg,
}
_NODES = (ast.BoolOp, ast.And, ast.Or, ast.Compare, ast.BinOp, ast.UnaryOp, ast.Name, ast.Load, ast.Tuple)


class Domain:
    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._tree = ast.parse(text.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError) as error:
            raise FusionscopeError(f"the domain {text!r} is not an expression: {error}") from error
        for node in ast.walk(self._tree):
            is_number = isinstance(node, ast.Constant) and isinstance(node.value, int)
            if not (is_number or isinstance(node, _NODES) or type(node) in _OPERATORS):
                raise FusionscopeError(
                    f"the domain {text!r} may hold only names, integers, comparisons, "
                    "+ - * // %, and, or, not"
                )

    @property
    def names(self) -> list[str]:
        """In order of first appearance."""
        nodes = sorted(
            (n for n in ast.walk(self._tree) if isinstance(n, ast.Name)), key=lambda n: n.col_offset
        )
        return list(dict.fromkeys(node.id for node in nodes))

    def boundaries(self) -> Iterator[tuple[str, int]]:
        """Each name with a constant that it is compared with or divided by."""
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Compare):
                operands = [node.left, *node.comparators]
                names = [n.id for operand in operands for n in ast.walk(operand) if isinstance(n, ast.Name)]
                for operand in operands:
                    if any(isinstance(n, ast.Name) for n in ast.walk(operand)):
                        values = [n.value for n in ast.walk(operand) if isinstance(n, ast.Constant)]
                    else:
                        value = self._value(operand, {})
                        values = list(value) if isinstance(value, tuple) else [value]
                    yield from (
                        (name, int(str(value))) for name in names for value in values if type(value) is int
                    )

    def __call__(self, sizes: Mapping[str, Any]) -> bool:
        try:
            return bool(self._value(self._tree, sizes))
        except KeyError as error:
            raise FusionscopeError(
                f"the domain {self.text!r} uses {error}, but the sizes are {', '.join(sizes)}"
            ) from None
        except (ArithmeticError, TypeError) as error:
            raise FusionscopeError(f"the domain {self.text!r} fails at {dict(sizes)}: {error}") from None

    def _value(self, node: ast.expr, sizes: Mapping[str, Any]) -> Any:
        match node:
            case ast.Name(name):
                return sizes[name]
            case ast.Tuple(elements):
                return tuple(self._value(element, sizes) for element in elements)
            case ast.BoolOp(kind, operands):
                return (all if isinstance(kind, ast.And) else any)(
                    self._value(each, sizes) for each in operands
                )
            case ast.UnaryOp(kind, operand):
                return _OPERATORS[type(kind)](self._value(operand, sizes))
            case ast.BinOp(left, kind, right):
                return _OPERATORS[type(kind)](self._value(left, sizes), self._value(right, sizes))
            case ast.Compare(left, kinds, others):
                values = [self._value(each, sizes) for each in (left, *others)]
                return all(
                    _OPERATORS[type(k)](*pair) for k, *pair in zip(kinds, values, values[1:], strict=False)
                )
        return ast.literal_eval(node)
