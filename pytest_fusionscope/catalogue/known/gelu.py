"""GELU in its erf, tanh and sigmoid forms."""

from __future__ import annotations

import math
from dataclasses import replace

from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
    caveat,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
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
_DOUBLED = "the factor of a half is not in these kernels, so the result is twice a GELU"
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
_BACKWARD = Motif(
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


def _has_its_constants(m: Operands) -> bool:
    factor, form = 1 + m.has("doubled"), _gelu_by_tanh if m.has("tanh") else _gelu
    return m.computes(lambda x: factor * form(x))


def gelu_forms(erf: str, tanh: str, edit: tuple[str, str]) -> tuple[Need, ...]:
    """For an operator that holds a GELU: its arguments for each form, and the edit from erf to tanh."""
    return (
        caveat(f"the model uses the tanh form: pass {tanh}", lambda m: _form(m) == "tanh", edit),
        caveat(f"pass {erf} or {tanh}, for the GELU form that the model uses", lambda m: _form(m) is None),
        caveat(_DOUBLED, lambda m: "doubled" in m.words),
    )


def _form(m: Operands) -> str | None:
    if m.words & {"tanh", "tanh_form"}:
        return "tanh"
    return "erf" if m.words & {"rejoined", "erf_form"} else None


_TANH = ('approximate="none"', 'approximate="tanh"')
_GELU = ReadyMade(
    "Gelu",
    GELU,
    (
        floating("x"),
        caveat('pass approximate="tanh"', lambda m: m.has("tanh"), _TANH),
        caveat(_DOUBLED, lambda m: m.has("doubled")),
        Need(_has_its_constants, "", "its constants are not GELU's"),
    ),
    "torch.nn.functional.gelu",
    tuple(Chip),
    backward=True,
    snippet='y = torch.nn.functional.gelu(x, approximate="none")',
    variant=lambda m: not m.has("fastgelu"),
    takes_alpha=True,
)

ENTRIES = (
    # On the chips that npu_gelu is not listed for, torch's own call serves.
    replace(
        _GELU,
        call="torch_npu.npu_gelu",
        chips=chips("A2 310P 910A"),
        snippet='y = torch_npu.npu_gelu(x, approximate="none")',
    ),
    _GELU,
    replace(_GELU, motif=_BACKWARD, needs=_GELU.needs[:2]),
    ReadyMade(
        "FastGelu",
        GELU,
        (
            floating("x"),
            Need(
                lambda m: m.computes(lambda x: x / (1 + math.exp(-1.702 * x))),
                "the factor inside the Sigmoid must be 1.702",
                "the factor inside the Sigmoid is not 1.702",
            ),
        ),
        "torch_npu.npu_fast_gelu",
        chips("A2 310P 910A"),
        backward=True,
        snippet="y = torch_npu.npu_fast_gelu(x)  # x * sigmoid(1.702 * x)",
        variant=lambda m: m.has("fastgelu"),
    ),
)
