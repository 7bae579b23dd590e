"""Run a recorded chain on one number, to see which function its scalars make it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.dataflow.graph import Graph, Members

_UNARY: dict[str, Callable[[float], float]] = {
    "tanh": math.tanh,
    "erf": math.erf,
    "exp": math.exp,
    "sqrt": math.sqrt,
    "neg": operator.neg,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    # A row of equal numbers is its own mean.
    **dict.fromkeys(("to_copy", "clone", "mean"), float),
}
_BINARY: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda x, y: y - x,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": math.pow,
}


def value_at(graph: Graph, members: Members, number: float) -> float | None:
    """The last member's result where every input is full of `number`. None if anything is not known."""
    values: dict[int, float] = {}
    for member in members:
        if not (facts := graph.facts.get(member)):
            return None
        links = {k.input_slot: k.producer for k in graph.inputs[member] if k.evidence is Evidence.RECORDED}
        slots = sorted(slot for slot in {*links, *facts.views} if slot is not None)
        operands = [values.get(links.get(slot, -1), number) for slot in slots]
        name = "clone" if facts.is_helper else facts.operator
        if name in _BINARY and facts.scalar is not None:
            operands.append(facts.scalar)
        try:
            if name in _BINARY and len(operands) == 2:
                alpha = facts.arguments.get("alpha", 1)
                values[member] = _BINARY[name](
                    operands[0], operands[1] * (alpha if isinstance(alpha, int | float) else 1)
                )
            elif name in _UNARY and len(operands) == 1:
                values[member] = _UNARY[name](operands[0])
            else:
                return None
        except (ArithmeticError, ValueError):
            return math.nan
    return values[members[-1]]
