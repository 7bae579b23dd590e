"""Run a recorded chain on plain numbers, to see which function its scalars make it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.dataflow.facts import Facts
from pytest_fusionscope.dataflow.graph import Graph, Members

_UNARY: dict[str, Callable[[float], float]] = {
    "tanh": math.tanh,
    "erf": math.erf,
    "exp": math.exp,
    "sqrt": math.sqrt,
    "neg": operator.neg,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "silu": lambda x: x / (1 + math.exp(-x)),
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    **dict.fromkeys(("to_copy", "clone"), float),
}
_BINARY: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda x, y: y - x,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": math.pow,
}


# A row of a tensor: one half of it holds the first number, and the other half the second.
_Row = tuple[float, ...]


def value_at(graph: Graph, members: Members, number: float, other: float) -> float | None:
    """The last member's first result where each row of every input is half `number` and half `other`.

    None if anything is not known.
    """
    values: dict[int, _Row] = {}
    for member in members:
        if not (facts := graph.facts.get(member)) or facts.varying:
            return None
        links = {k.input_slot: k.producer for k in graph.inputs[member] if k.evidence is Evidence.RECORDED}
        slots = sorted(slot for slot in {*links, *facts.views} if slot is not None)
        outer = (facts.views.get(slot) for slot in slots if links.get(slot) not in values)
        if any(view and view.elements == 1 and view.value is None for view in outer):
            return None  # a number that is kept as a tensor, and that the recording does not hold
        slots = [slot for slot in slots if slot not in facts.views or facts.views[slot].value is None]
        operands = [values.get(links.get(slot, -1), (number, other)) for slot in slots]
        try:
            if (result := _result(facts, operands)) is None:
                return None
        except (ArithmeticError, ValueError):
            return math.nan
        values[member] = result
    return values[members[-1]][0]


def _result(facts: Facts, operands: list[_Row]) -> _Row | None:
    name = "clone" if facts.is_helper else facts.operator
    if name in _BINARY and facts.scalar is not None:
        operands = [*operands, (facts.scalar,) * 2]
    if name in _BINARY and len(operands) == 2:
        alpha = facts.arguments.get("alpha", 1)
        factor = alpha if isinstance(alpha, int | float) else 1
        return tuple(_BINARY[name](left, right * factor) for left, right in zip(*operands, strict=True))
    if len(operands) != 1:
        return None
    if name in ("mean", "sum") and facts.operands and (shape := facts.operands[0].shape):
        # The catalogue checks on its own that the axis is the last.
        return (sum(operands[0]) / 2 * (shape[-1] if name == "sum" else 1),) * 2
    if name in ("var", "std") and facts.operands and (shape := facts.operands[0].shape):
        unbiased = facts.arguments.get("correction", facts.arguments.get("unbiased", 1))
        first, second = operands[0]
        variance = ((first - second) / 2) ** 2 * shape[-1] / (shape[-1] - bool(unbiased))
        return (variance if name == "var" else math.sqrt(variance),) * 2
    return tuple(map(_UNARY[name], operands[0])) if name in _UNARY else None
