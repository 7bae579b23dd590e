"""A norm with what follows it: a diffusion transformer's scale and shift, or an activation."""

from __future__ import annotations

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.gated_units import IS_SILU, silu
from pytest_fusionscope.catalogue.motifs.norm_arguments import epsilon, require_one_axis
from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft, bracketed, called, converted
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
    Need(
        lambda m: not m.has("one_plus") or m["one_plus"].known("other") == 1,
        "the number that is added to scale must be 1",
        "the number that is added to scale is not 1",
    ),
)
ADA_LAYER_NORM = modulated(op("layernorm", _X).named("norm"))
_GROUP_NORM = Motif("norm+activation", (silu(op("groupnorm", _X).named("norm")),))


def _ada_layer_norm(m: Operands, s: Draft) -> str:
    norm = m["norm"]
    if norm.inner:
        s.refuse("it takes a torch.nn.LayerNorm module, and the model writes its norm out")
    require_one_axis(norm, s)
    s.take("norm", norm.recorded)
    # It computes in fp32 inside, so only a norm's own weights keep it from the dtype of the result.
    dtype = m["result"].dtype if norm.inputs and len(norm.inputs) == 1 else norm.dtype
    name, formula = ("scale", "(1 + scale)") if m.has("one_plus") else ("factor", "factor")
    scale = converted(s.take(name, m["scale"]) + " - 1" * (name == "factor"), m["scale"].dtype, dtype)
    operands = [scale, s.take("shift", m["shift"], dtype)]
    if (m["scale"].shape or ())[:-1] != ((m["x"].shape or (0,))[0], 1):  # it does not broadcast a batch
        operands = [f"{bracketed(each)}.reshape(-1, x.shape[-1]).expand(len(x), -1)" for each in operands]
    s.give("y", m["result"], dtype)
    return (
        f"# norm is the torch.nn.LayerNorm, and y is norm(x) * {formula} + shift.\n"
        f"y = {called('mindiesd.layernorm_scale_shift', 'norm', s.take('x', m['x'], dtype), *operands)}"
    )


def _group_norm(m: Operands, s: Draft) -> tuple[str, str, str, str, str]:
    """x, the weight, the bias, the number of groups and epsilon."""
    norm, dtype = m["norm"], m["norm"].dtype
    parameters = []
    for place, (name, filling) in enumerate((("weight", "ones"), ("bias", "zeros")), start=1):
        if norm.recorded and norm.recorded.names_its_tensors and not norm.operand(name):
            parameters.append(f"x.new_{filling}(x.shape[1])")
        else:
            parameters.append(s.take(name, norm.operand(name) or norm.read(place), dtype))
    if not norm.recorded:
        s.condition("if the norm has no weight pass ones, and if it has no bias pass zeros")
    groups = s.number("groups", norm.argument("group", "num_groups"), "the norm's number of groups")
    s.give("y", m["result"], dtype)
    return s.take("x", m["x"], dtype), parameters[0], parameters[1], groups, epsilon(norm, s)


def _group_norm_silu(m: Operands, s: Draft) -> str:
    return f"y = {called('torch_npu.npu_group_norm_silu', *_group_norm(m, s))}[0]"


def _group_norm_swish(m: Operands, s: Draft) -> str:
    x, weight, bias, groups, eps = _group_norm(m, s)
    return (
        f"y = torch_npu.npu_group_norm_swish({x}, {groups}, {weight}, {bias}, eps={eps}, swish_scale=1.0)[0]"
    )


ENTRIES = (
    ReadyMade(
        "AdaLayerNorm",
        Motif("norm+scale+shift", (ADA_LAYER_NORM,), _is_modulation),
        (
            *MODULATION_NEEDS,
            floating("x"),
            Need(lambda m: len(m.shape("x")) == 3, "x must be 3-D", "x is not 3-D"),
        ),
        "mindiesd.layernorm_scale_shift",
        chips("A3 A2"),
        backward=False,
        write=_ada_layer_norm,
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
    ),
    ReadyMade(
        "GroupNormSilu",
        _GROUP_NORM,
        (floating("x"), IS_SILU),
        "torch_npu.npu_group_norm_silu",
        chips("950 A3 A2 310P"),
        backward=False,
        write=_group_norm_silu,
        variant=lambda m: not m.trains,
        since=release("6.0.0"),
    ),
    ReadyMade(
        "GroupNormSwish",
        _GROUP_NORM,
        (floating("x"), IS_SILU),
        "torch_npu.npu_group_norm_swish",
        chips("950 A3 A2"),
        backward=True,
        write=_group_norm_swish,
        variant=lambda m: m.trains,
        since=release("7.0.0"),
    ),
)
