"""GELU in its erf, tanh and sigmoid forms."""

from __future__ import annotations

import math
from collections.abc import Callable

from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
    caveat,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.snippets import Draft, called, literal
from pytest_fusionscope.catalogue.structure import (
    ANY,
    Value,
    add,
    among,
    either,
    mul,
    of_three,
    op,
    scale,
    scaled,
    shift,
)

GELU_CONSTANTS = "GELU constants stay fp32"
_X = Value("x")
_SQUARE = either(op("square pow", _X), mul(scaled(_X), _X))
_CUBE = either(op("pow", _X), mul(scaled(_SQUARE), scaled(_X)))
# x + 0.044715 x^3, or x (1 + 0.044715 x^2)
_POLYNOMIAL = either(add(scaled(_X), scaled(_CUBE)), mul(scaled(_X), shift(scaled(_SQUARE))))
_GATE = shift(either(op("erf", scale(scaled(_X))), op("tanh", scaled(_POLYNOMIAL)).named("tanh")))
# The factor of a half may stand in any of three places.
_HALVED = either(mul(scale(_X), _GATE), scale(mul(_X, _GATE)), mul(_X, scale(_GATE)))
_QUICK = mul(_X, op("sigmoid", scale(_X)).named("fastgelu"))

GELU = Motif(
    "GELU",
    (_HALVED, mul(_X, _GATE).named("doubled"), _QUICK),
    lambda m: m.size("x") == m.size("result"),
    distinctive=True,
    becomes="Gelu",
    tells=("fastgelu", "tanh", "doubled"),
    hazards=(GELU_CONSTANTS, "the erf, tanh and sigmoid forms give different values"),
)

# What autograd makes of the tanh form. The gradient reaches x by three paths.
_INCOMING = Value("incoming")
_INNER = scale(among("tanhgrad", mul(_INCOMING, ANY))).named("tanh")
_THROUGH_THE_CUBE = mul(scale(_INNER), scale(op("pow", _X)))
GELU_BACKWARD = Motif(
    "GELU backward",
    (of_three(add, _INNER, _THROUGH_THE_CUBE, scale(mul(_INCOMING, ANY))),),
    lambda m: m.size("x") == m.size("incoming") == m.size("result"),
    distinctive=True,
    becomes="GeluGrad",
    is_backward=True,
)


def _gelu(x: float) -> float:
    return x * (1 + math.erf(x / math.sqrt(2))) / 2


def _gelu_by_tanh(x: float) -> float:
    return x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _exact(m: Operands) -> Callable[[float], float]:
    factor, form = 1 + m.has("doubled"), _gelu_by_tanh if m.has("tanh") else _gelu
    return lambda x: factor * form(x)


def _has_rounded_constants(m: Operands) -> bool:
    """By more than fp32 hides, as with 0.707 for the root of a half."""
    return m.value_at(1, 1) is not None and not m.computes(_exact(m), within=1e-4)


def gelu_form(m: Operands, s: Draft, name: str, erf: object, tanh: object) -> str:
    """The argument for the form of the match's GELU, or the variable `name` if that is unknown."""
    if "doubled" in m.words:
        s.refuse("the factor of a half is not in these kernels, so the result is twice a GELU")
    if "fastgelu" in m.words:
        s.refuse("it has no sigmoid form of GELU")
    form = None
    if m.words & {"tanh", "tanh_form"}:
        form = tanh
    elif "erf_form" in m.words or any(step.inner and "gelu" in step.words for step in m.steps):
        form = erf
    return s.number(name, form, f"{literal(erf)} for GELU's erf form, and {literal(tanh)} for its tanh form")


GELU_NEEDS = (
    floating("x"),
    Need(
        lambda m: m.computes(_exact(m)),
        "confirm that every factor is of one tensor, and that the constants are GELU's",
        "its constants are not GELU's",
    ),
    caveat(
        "your constants are rounded, so the call moves values by up to 0.2%, and its task may fail",
        _has_rounded_constants,
    ),
)


def gelu_call(function: str, m: Operands, s: Draft, **keywords: str) -> str:
    dtype = "FLOAT" if m["result"].dtype == "FLOAT" else m["x"].dtype
    s.give("y", m["result"], dtype)
    return f"y = {'2 * ' * m.has('doubled')}{called(function, s.take('x', m['x'], dtype), **keywords)}"


def write_torch_gelu(m: Operands, s: Draft) -> str:
    return gelu_call("torch.nn.functional.gelu", m, s, approximate='"tanh"' if m.has("tanh") else '"none"')
