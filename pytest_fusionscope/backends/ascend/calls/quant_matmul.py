"""MatMuls on quantised operands, with the Vec work after them."""

from __future__ import annotations

import math
from typing import NamedTuple

from pytest_fusionscope.backends.ascend.calls.epilogues import MATMUL_GELU
from pytest_fusionscope.backends.ascend.calls.quant_tables import Table, dtype_of, recorded_call, table
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.motifs.gelu import gelu_form
from pytest_fusionscope.catalogue.motifs.matmul_add import MATMUL_ADD, adds_a_bias
from pytest_fusionscope.catalogue.operands import (
    INFERENCE_ONLY,
    Bound,
    Need,
    Operands,
    at_most_wide,
    half_precision,
)
from pytest_fusionscope.catalogue.ready_made import ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft, called

_HALVES = ("float16", "bfloat16")
_OWN_ARGUMENTS = "# x, weight and the scales are what the model gives npu_quant_matmul now.\n"


class MatmulTables(NamedTuple):
    weight_scale: Table
    # With a value for each token.
    x_scale: Table | None
    bias: Table | None


def _tables(matmul: Bound, s: Draft) -> MatmulTables:
    """Binds them, with `x` and `weight`."""
    call = recorded_call(matmul, s, "npu_quant_matmul")
    s.take("x", (call and call.tensor("x1")) or matmul.read(0))
    s.take("weight", (call and call.tensor("x2")) or matmul.read(1))
    if not call:
        tables = _as_listed(matmul, s)
    else:
        names = {"scale": "weight_scale", "pertoken_scale": "x_scale", "bias": "bias"}
        if any(each.view.argument not in ("x1", "x2", *names) for each in call.inputs):
            s.refuse("the MatMul has an offset or a scale for its result")
        found = {name: table(s, name, given) for key, name in names.items() if (given := call.tensor(key))}
        tables = MatmulTables(
            found.get("weight_scale", Table("weight_scale")), *map(found.get, ("x_scale", "bias"))
        )
    if tables.weight_scale.dtype not in ("float32", "bfloat16", None):
        s.refuse("the weight's scale is not fp32 or bf16")
    if any(each and len(each.shape or ()) > 1 for each in tables[:2]):
        s.refuse("the MatMul has scales for groups or blocks")
    return tables


def _as_listed(matmul: Bound, s: Draft) -> MatmulTables:
    """The kernel's versions list these in different orders, so they are told apart by dtype and size."""
    x, result, others = matmul.read(0).shape, matmul.shape, list(matmul.reads[2:])
    if not (matmul.inputs and x and result and others):
        s.condition("weight_scale must be fp32 or bf16, and x_scale is the MatMul's pertoken_scale or None")
        s.condition("the MatMul must have no bias of its own")
        return MatmulTables(Table("weight_scale"), Table("x_scale"), None)
    rows, columns = {math.prod(x[:-1]), math.prod(x[-2:-1])}, {1, result[-1]}
    candidates = [each for each in others if each.dtype not in ("INT32", "FLOAT16")]
    scale = next((each for each in candidates if math.prod(each.shape or ()) in columns), others[0])
    others = [each for each in others if each is not scale]
    tokens = next(
        (each for each in others if each.dtype == "FLOAT" and math.prod(each.shape or ()) in rows), None
    )
    bias = next((each for each in others if each is not tokens), None)
    if tokens and not bias and tokens.shape == result[-1:]:
        s.condition("the MatMul's last vector must be a scale for each token, and not a bias")
    return MatmulTables(
        table(s, "weight_scale", scale),
        table(s, "x_scale", tokens) if tokens else None,
        table(s, "bias", bias) if bias else None,
    )


def _quant_matmul_gelu(m: Operands, s: Draft) -> str:
    form = gelu_form(m, s, "gelu_form", "gelu_erf", "gelu_tanh")
    (weight_scale, x_scale, bias), dtype = _tables(m["matmul"], s), dtype_of(m["matmul"])
    if not x_scale:
        s.refuse("the MatMul has no scale for each token")
    if x_scale.shape is None:
        s.condition("the MatMul must have a scale for each token")
    # It has no output_dtype. Its result is bf16 if the weight's scale or the bias is, and otherwise fp16.
    scale = weight_scale.name
    if dtype is None:
        s.condition("for a bf16 result, weight_scale must be bf16: otherwise the call gives fp16")
    elif dtype == "bfloat16" and dtype not in (weight_scale.dtype, bias and bias.dtype):
        s.condition("weight_scale is rounded to bf16, since with an fp32 scale the call gives fp16")
        scale = weight_scale.prepared(s, weight_scale.cast(scale, dtype))
    s.give("y", m["result"], m["matmul"].dtype)
    call = called(
        "torch_npu.npu_quant_matmul_gelu",
        *("x", "weight", "x_scale", scale),
        bias=bias.name if bias else None,
        approximate=form,
    )
    return f"{_OWN_ARGUMENTS}y = {call}"


def _bias_dtype(m: Operands, s: Draft, tables: MatmulTables, bias: Table) -> str | None:
    """An int32 bias is added before the scales, so it stands for an Add only on the unscaled sums."""
    dtype = dtype_of(m["matmul"])
    if dtype == bias.dtype == "int32":
        return dtype
    if dtype is None:
        s.condition(
            "the result must be bf16, or fp16 with a scale for each token, and bias must have its dtype"
        )
    elif dtype not in _HALVES:
        s.refuse("it adds a float bias only to an fp16 or bf16 result")
    elif dtype == "float16" and not tables.x_scale:
        s.refuse("it adds a float bias to an fp16 result only with a scale for each token")
    elif dtype == "float16" and tables.x_scale and tables.x_scale.shape is None:
        s.condition("the MatMul must have a scale for each token")
    if m.chips == (Chip.ASCEND_310P,):
        s.refuse("a 310P takes no float bias")
    return dtype if dtype in (bias.dtype, None) else "float32"


def _quant_matmul(m: Operands, s: Draft) -> str:
    matmul = m["matmul"]
    tables = _tables(matmul, s)
    if tables.bias:
        s.refuse("the MatMul has a bias already")
    bias, dtype = table(s, "bias", m["addend"]), dtype_of(matmul)
    if bias.size is not None and matmul.shape and bias.size != matmul.shape[-1]:
        s.refuse("the Add is not of a bias")
    call = called(
        "torch_npu.npu_quant_matmul",
        *("x", "weight", "weight_scale"),
        pertoken_scale=tables.x_scale.name if tables.x_scale else None,
        bias=bias.prepared(s, bias.cast(bias.flat(), _bias_dtype(m, s, tables, bias))),
        output_dtype=f"torch.{dtype}"
        if dtype
        else s.number("output_dtype", None, "the MatMul's output_dtype"),
    )
    s.give("y", m["result"], matmul.dtype)
    return f"{_OWN_ARGUMENTS}y = {call}"


def _is_quantised(m: Operands) -> bool:
    return m.has("matmul", "quantbatchmatmul")


_OF_INT8 = Need(
    lambda m: all(each.dtype == "INT8" for each in m.inputs("matmul")[:2]),
    "x and weight must be int8",
    "the MatMul's operands are not both int8",
)

ENTRIES = (
    ReadyMade(
        "FusedQuantMatMul",
        MATMUL_GELU,
        (INFERENCE_ONLY, _OF_INT8, half_precision("matmul"), at_most_wide("matmul", 65535)),
        "torch_npu.npu_quant_matmul_gelu",
        chips("A3 A2"),
        backward=False,
        write=_quant_matmul_gelu,
        variant=_is_quantised,
        since=release("26.0.0"),
    ),
    ReadyMade(
        "QuantBatchMatmulV3",
        MATMUL_ADD,
        (
            Need(adds_a_bias, "the Add must be of a bias", "the Add is not of a bias"),
            Need(lambda m: not m.has("alpha"), "", "the product is scaled before the Add"),
            _OF_INT8,
        ),
        "torch_npu.npu_quant_matmul",
        chips("950 A3 A2 310P"),
        backward=False,
        write=_quant_matmul,
        variant=_is_quantised,
        since=release("6.0.0"),
    ),
)
