"""Floating-point MatMuls with something fused in, and the feed-forward block."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from pytest_fusionscope.backends.ascend.stand_ins.number_formats import leave_out, plus, saturate, times
from pytest_fusionscope.backends.ascend.stand_ins.quant_matmuls import (
    integer_product,
    require_inner_match,
    require_unpacked,
    widen_weight,
)
from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    HALVES,
    require,
    require_dtype,
    stand_in,
)

# The activations inside the vendor's MatMul kernels. Their GELU is the tanh form.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": partial(gelu, approximate="tanh"),
    "fastgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": silu,
}
_GATED = {"reglu": "relu", "geglu": "gelu", "swiglu": "silu"}
# The most dimensions that each `fused_op_type` takes.
_FUSED_RANKS = {"": 6, "relu": 6, "add": 3, "mul": 3, "gelu_erf": 2, "gelu_tanh": 2, "16cast32": 2}


@stand_in(
    "npu_format_cast(Tensor self, int acl_format, *, int? customize_dtype=None, int? input_dtype=None) "
    "-> Tensor"
)
def npu_format_cast(
    x: Tensor, acl_format: int, *, customize_dtype: int | None, input_dtype: int | None
) -> Tensor:
    """Some MatMuls need their weight in the NZ format (29). A format changes neither shape nor values."""
    leave_out(customize_dtype=customize_dtype, input_dtype=input_dtype)
    return x.clone()


@stand_in(
    "npu_fused_matmul(Tensor x1, Tensor x2, *, Tensor? bias=None, Tensor? x3=None, str fused_op_type='') "
    "-> Tensor"
)
def npu_fused_matmul(
    x1: Tensor, x2: Tensor, *, bias: Tensor | None, x3: Tensor | None, fused_op_type: str
) -> Tensor:
    require(fused_op_type in _FUSED_RANKS, f"unknown fused_op_type {fused_op_type!r}")
    most = _FUSED_RANKS[fused_op_type]
    require(
        2 <= x1.dim() <= most and 2 <= x2.dim() <= most,
        f"{fused_op_type!r} takes at least 2 dimensions and at most {most}",
    )
    require_dtype(FLOATS if fused_op_type in ("", "relu", "add", "mul") else HALVES, x1=x1)
    require_dtype((x1.dtype,), x2=x2, x3=x3)
    require_dtype((x1.dtype, torch.float32), bias=bias)
    require(
        (x3 is not None) == (fused_op_type in ("add", "mul")),
        "'add' and 'mul' need x3, and no other mode takes it",
    )
    require_inner_match(x1, x2)
    require(bias is None or bias.shape in (x2.shape[-1:], (1, x2.shape[-1])), "bias must be one row")

    y = plus(x1.float() @ x2.float(), bias)
    if x3 is not None:
        require(
            x3.shape in (y.shape, y.shape[-2:], (1, *y.shape[-2:])),
            "x3 must have the result's rows and columns",
        )
        y = plus(y, x3) if fused_op_type == "add" else times(y, x3)
    elif fused_op_type == "relu":
        y = y.relu()
    elif fused_op_type.startswith("gelu"):
        require(bias is None, "the GELU modes take no bias")
        y = gelu(y, approximate="tanh" if fused_op_type == "gelu_tanh" else "none")
    return y if fused_op_type == "16cast32" else y.to(x1.dtype)


@stand_in(
    "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, Tensor? scale=None, "
    "int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, int? batch_split_factor=1) -> Tensor"
)
def npu_transpose_batchmatmul(
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None,
    scale: Tensor | None,
    perm_x1: list[int] | None,
    perm_x2: list[int] | None,
    perm_y: list[int] | None,
    batch_split_factor: int | None,
) -> Tensor:
    perm_x1, perm_x2 = perm_x1 or [0, 1, 2], perm_x2 or [0, 1, 2]
    require_dtype(FLOATS, input=x)
    require_dtype((x.dtype,), weight=weight)
    require(x.dim() == weight.dim() == 3, "input and weight must have 3 dimensions")
    require(perm_x1 in ([0, 1, 2], [1, 0, 2]), "perm_x1 must be [0, 1, 2] or [1, 0, 2]")
    require(perm_x2 in ([0, 1, 2], [0, 2, 1]), "perm_x2 must be [0, 1, 2] or [0, 2, 1]")
    require(perm_y in (None, [1, 0, 2]), "perm_y must be [1, 0, 2]")
    require(bias is None, "bias is not supported")
    leave_out(scale=scale)

    x, weight = x.permute(perm_x1), weight.permute(perm_x2)
    batch, k, n = weight.shape
    require(len(x) == batch, "input and weight must have one batch size")
    require_inner_match(x, weight)
    require(k % 16 == 0 and n % 16 == 0, "K and N must be multiples of 16")
    require(max(batch, k, n) < 65536, "B, K and N must be under 65536")
    require(perm_x1 == [0, 1, 2] or k * batch < 65536, "with perm_x1=[1, 0, 2], K x B must be under 65536")
    y = (x.float() @ weight.float()).transpose(0, 1).to(x.dtype)
    if batch_split_factor in (None, 1):
        return y
    require(batch % batch_split_factor == 0, "batch_split_factor must divide B")
    return y.reshape(len(y), batch_split_factor, -1).transpose(0, 1)


@stand_in(
    "npu_ffn(Tensor x, Tensor weight1, Tensor weight2, str activation, *, int[]? expert_tokens=None, "
    "int[]? expert_tokens_index=None, Tensor? bias1=None, Tensor? bias2=None, Tensor? scale=None, "
    "Tensor? offset=None, Tensor? deq_scale1=None, Tensor? deq_scale2=None, Tensor? antiquant_scale1=None, "
    "Tensor? antiquant_scale2=None, Tensor? antiquant_offset1=None, Tensor? antiquant_offset2=None, "
    "int? inner_precise=None, ScalarType? output_dtype=None) -> Tensor"
)
def npu_ffn(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    activation: str,
    *,
    expert_tokens: list[int] | None,
    expert_tokens_index: list[int] | None,
    inner_precise: int | None,
    output_dtype: torch.dtype | None,
    **tables: Tensor | None,
) -> Tensor:
    """`tables` are the biases, scales and offsets."""
    require(activation in ACTIVATIONS or activation in _GATED, f"unknown activation {activation!r}")
    require(
        not (expert_tokens and expert_tokens_index), "give expert_tokens or expert_tokens_index, not both"
    )
    ends = expert_tokens_index or list(accumulate(expert_tokens or []))
    require(2 <= x.dim() <= 8, "x must have 2 to 8 dimensions")
    require(
        weight1.dim() == weight2.dim() == (3 if ends else 2),
        "the weights must have 3 dimensions with experts, and 2 without",
    )
    require_inner_match(x, weight1)
    (k1, n1), (k2, n2) = weight1.shape[-2:], weight2.shape[-2:]
    require(k1 == n2, "the result must be as wide as x")
    require(max(k1, k2) < 65536, "K1 and K2 must be under 65536")
    require(inner_precise in (None, 0, 1), "inner_precise must be 0 or 1")
    if activation in _GATED:
        require(
            x.dtype == weight1.dtype == torch.float16 and not ends,
            "a gated activation needs float16 and no experts",
        )
        require(inner_precise == 1, "a gated activation needs inner_precise=1")
        require(n1 == 2 * k2, "a gated activation needs weight1 twice as wide as weight2 is tall")
    else:
        require(n1 == k2, "weight1 must be as wide as weight2 is tall")
        require(weight1.dtype != torch.bfloat16 or not inner_precise, "bfloat16 needs inner_precise=0")
    given = {name: table for name, table in tables.items() if table is not None}
    dtype = _ffn_dtype(x, weight1, weight2, given, output_dtype)

    rows = x.flatten(0, -2)
    if not ends:
        return _feed_forward(rows, weight1, weight2, activation, given).reshape(x.shape).to(dtype)
    require(
        len(ends) == len(weight1) <= 256, "there must be one token count for each expert, and at most 256"
    )
    require(ends[-1] == len(rows), "the experts' tokens must add up to the rows of x")
    parts = []
    for expert, (start, stop) in enumerate(pairwise([0, *ends])):
        entries = {name: table[expert] for name, table in given.items()}
        parts.append(_feed_forward(rows[start:stop], weight1[expert], weight2[expert], activation, entries))
    return torch.cat(parts).reshape(x.shape).to(dtype)


def _ffn_dtype(
    x: Tensor, weight1: Tensor, weight2: Tensor, tables: dict[str, Tensor], output_dtype: torch.dtype | None
) -> torch.dtype:
    """Check that the arguments make one of the three modes, and return that mode's result dtype."""
    require_dtype((*HALVES, torch.int8), x=x)
    require_dtype((x.dtype, torch.int8), weight1=weight1)
    require_dtype((weight1.dtype,), weight2=weight2)
    bias_dtypes = {torch.float16: torch.float16, torch.bfloat16: torch.float32, torch.int8: torch.int32}
    require_dtype((bias_dtypes[x.dtype],), bias1=tables.get("bias1"), bias2=tables.get("bias2"))
    needed, optional = set(), {"bias1", "bias2"}
    if x.dtype == torch.int8:
        needed = {"scale", "offset", "deq_scale1", "deq_scale2"}
    elif weight1.dtype == torch.int8:
        needed = {"antiquant_scale1", "antiquant_scale2"}
        optional |= {"antiquant_offset1", "antiquant_offset2"}
    require(
        tables.keys() - optional == needed,
        f"these dtypes need {sorted(needed)} and may have {sorted(optional)}",
    )
    if x.dtype != torch.int8:
        return x.dtype
    require_unpacked(tables["deq_scale1"])
    scale_dtype = torch.bfloat16 if output_dtype == torch.bfloat16 else torch.float32
    require_dtype((scale_dtype,), deq_scale1=tables["deq_scale1"], deq_scale2=tables["deq_scale2"])
    return output_dtype or torch.float16


def _feed_forward(
    x: Tensor, weight1: Tensor, weight2: Tensor, activation: str, tables: dict[str, Tensor]
) -> Tensor:
    def layer(rows: Tensor, weight: Tensor, number: int) -> Tensor:
        bias = tables.get(f"bias{number}")
        if rows.dtype == torch.int8:
            return times(integer_product(rows, weight, bias).float(), tables[f"deq_scale{number}"])
        scale, offset = tables.get(f"antiquant_scale{number}"), tables.get(f"antiquant_offset{number}")
        return plus(
            rows.float() @ (weight.float() if scale is None else widen_weight(weight, scale, offset)), bias
        )

    hidden = layer(x, weight1, 1)
    if activation in _GATED:
        # The vendor's page does not say which half is activated. The kernel (ffn_glu.cpp) takes the right.
        left, right = hidden.chunk(2, -1)
        hidden = left * ACTIVATIONS[_GATED[activation]](right)
    else:
        hidden = ACTIVATIONS[activation](hidden)
    if x.dtype == torch.int8:
        hidden = saturate(plus(times(hidden, tables["scale"]), tables["offset"]), torch.int8)
    return layer(hidden, weight2, 2)
