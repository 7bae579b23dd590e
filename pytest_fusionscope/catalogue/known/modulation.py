"""A norm with what follows it: a diffusion transformer's scale and shift, or an activation."""

from __future__ import annotations

from pytest_fusionscope.catalogue.known.gated_units import silu
from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
    caveat,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.structure import (
    Expr,
    Value,
    add,
    either,
    mul,
    op,
    shift,
)

_X, _SCALE, _SHIFT = Value("x"), Value("scale"), Value("shift")
_ONE_PLUS_SCALE = shift(_SCALE).named("one_plus")


def modulated(inner: Expr) -> Expr:
    """inner * (1 + scale) + shift. The 1 may have been added long before."""
    return add(mul(inner, either(_ONE_PLUS_SCALE, _SCALE)), _SHIFT)


def _one_for_each_sample(m: Operands) -> bool:
    def fits(name: str) -> bool:
        rows = m.size(name) // m.width(name)
        return (
            m.width(name) == m.width("result")
            and rows in (1, m.shape("result")[0])
            and (rows == 1 or m.shape(name)[0] == rows < m.size("result") // m.width("result"))
        )

    return fits("scale") and fits("shift")


def _is_modulation(m: Operands) -> bool:
    """A gate on a branch, added to the residual, has a small factor but a full-sized addend."""
    return m.size("scale") == m.size("shift")


MODULATION_NEEDS = (
    Need(
        _one_for_each_sample,
        "scale and shift must be [B, H] or [B, 1, H]",
        "scale and shift are not [B, H] or [B, 1, H]",
    ),
    caveat("it computes 1 + scale itself, so pass the factor less 1", lambda m: not m.has("one_plus")),
)
ADA_LAYER_NORM = modulated(op("layernorm", _X).named("norm"))
_GROUP_NORM = Motif("norm+activation", (silu(op("groupnorm", _X).named("norm")),))

ENTRIES = (
    ReadyMade(
        "AdaLayerNorm",
        Motif("norm+scale+shift", (ADA_LAYER_NORM,), _is_modulation),
        (*MODULATION_NEEDS, floating("x")),
        "mindiesd.layernorm_scale_shift",
        chips("A3 A2"),
        backward=False,
        snippet="y = mindiesd.layernorm_scale_shift(norm, x, scale, shift)  # norm(x) * (1 + scale) + shift",
    ),
    Motif("norm+scale+shift", (modulated(op("rmsnorm groupnorm")),), _is_modulation),
    ReadyMade(
        "Modulate",
        Motif(
            "scale+shift",
            (add(mul(_X, _ONE_PLUS_SCALE), _SHIFT),),
            lambda m: _is_modulation(m) and m.size("x") > m.size("scale"),
            is_alternative=True,
        ),
        (*MODULATION_NEEDS, floating("x")),
        None,
        chips("950 A3 A2"),
        backward=False,
        snippet="y = modulate(x, scale, shift)  # your binding of aclnnModulate: x * (1 + scale) + shift",
    ),
    ReadyMade(
        "GroupNormSilu",
        _GROUP_NORM,
        (floating("x"),),
        "torch_npu.npu_group_norm_silu",
        chips("950 A3 A2 310P"),
        backward=False,
        snippet="y = torch_npu.npu_group_norm_silu(x, weight, bias, groups, eps)[0]",
        variant=lambda m: not m.trains,
    ),
    ReadyMade(
        "GroupNormSwish",
        _GROUP_NORM,
        (floating("x"),),
        "torch_npu.npu_group_norm_swish",
        chips("950 A3 A2"),
        backward=True,
        snippet="y = torch_npu.npu_group_norm_swish(x, groups, weight, bias, eps=eps, swish_scale=1.0)[0]",
        variant=lambda m: m.trains,
    ),
)
