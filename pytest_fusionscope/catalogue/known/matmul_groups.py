"""MatMuls that one call can run together: side by side, one after the other, or with a collective."""

from __future__ import annotations

from functools import partial

from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
    at_most_wide,
    caveat,
    floating,
    half_precision,
    spelt,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.structure import (
    Op,
    Value,
    add,
    maybe,
    op,
)

_X = Value("x")


def _projection(name: str) -> Op:
    return op("projection", _X).named(name)


def _projects(m: Operands, name: str) -> bool:
    """It keeps x's rows. A weight's gradient sums over them."""
    return not m.has(name) or (len(m.shape(name)) == 2 and m.shape(name)[0] == m.shape("x")[0])


def _can_be_packed(m: Operands) -> bool:
    names = [name for name in ("last", "other") if m.has(name)]
    return (
        all(_projects(m, name) for name in names)
        and len({m.dtype(name) for name in names}) == 1
        # A third operand that is no bias is a residual, which the graph compiler took in.
        and all(len(t.shape or ()) == 1 for name in names for t in m.inputs(name)[2:])
    )


def _with_collective(word: str, name: str) -> Motif:
    return Motif(name, (op(word).named("matmul"),), is_alternative=True)


_COLLECTIVE_NEEDS = (
    half_precision("matmul"),
    caveat("a capture does not show what a collective carries: confirm that it is this MatMul's tensor"),
)
_UP = op("projection", _X).named("up")
_HIDDEN = op("gelu relu silu swiglu geglu", maybe(lambda inner: add(inner, Value("bias")), _UP)).named(
    "hidden"
)
_FFN_ACTIVATIONS = ("fastgelu", "relu", "silu", "swiglu", "geglu")


def _activates_with(name: str, m: Operands) -> bool:
    return m.has("hidden", name)


_operator = partial(ReadyMade, backward=False)

ENTRIES = (
    ReadyMade(
        "MatMulV3",
        Motif(
            "packed MatMuls",
            (_projection("last"),),
            _can_be_packed,
            beside=(_projection("other"),),
            repeats=True,
            through=frozenset(),
        ),
        (
            caveat(
                "they must read one input: concatenate their weights once, and expect a split to cost a copy",
                lambda m: not m.recorded("last"),
            ),
            caveat("expect the split to cost a copy", lambda m: bool(m.recorded("last"))),
            caveat(
                "concatenate their biases too, with zeros for one that has none",
                lambda m: any(len(m.inputs(name)) > 2 for name in ("last", "other")),
                ("linear(x, packed)", "linear(x, packed, packed_bias)"),
            ),
            caveat(
                "in training, the packed weight must be one Parameter in place of the others",
                lambda m: m.trains,
                (
                    "torch.cat([q_weight, k_weight, v_weight])",
                    "nn.Parameter(torch.cat([q_weight, k_weight, v_weight]))",
                ),
            ),
        ),
        "torch.nn.functional.linear",
        tuple(Chip),
        backward=True,
        snippet="packed = torch.cat([q_weight, k_weight, v_weight])  # once; or gate and up\n"
        "q, k, v = torch.nn.functional.linear(x, packed).split([q_size, k_size, v_size], dim=-1)",
    ),
    _operator(
        "TransposeBatchMatMul",
        Motif(
            "Transpose+MatMul+Transpose",
            (op("transpose", op("batch_matmul", op("transpose", _X).named("before")).named("matmul")),),
            lambda m: len(m.shape("x")) == len(m.shape("result")) == 3,
        ),
        (
            Need(
                lambda m: m.width("x") == m.width("before") and m.width("matmul") == m.width("result"),
                "both Transposes must swap the first two axes",
                "a Transpose moves the last axis",
            ),
            floating("x"),
        ),
        "torch_npu.npu_transpose_batchmatmul",
        chips("950 A3 A2"),
        snippet="y = torch_npu.npu_transpose_batchmatmul(x, weight, perm_x1=(1, 0, 2), perm_y=(1, 0, 2))",
    ),
    _operator(
        "FFN",
        Motif(
            "feed-forward",
            (op("projection", _HIDDEN),),
            lambda m: (
                not m.trains
                and not m.has("hidden", "up")
                and m.width("x") == m.width("result")
                and (not m.has("bias") or m.is_row_vector("bias", "up"))
            ),
            is_alternative=True,
        ),
        (
            half_precision("x"),
            Need(
                lambda m: m.size("hidden") == m.size("up") or m.dtype("x") == "FLOAT16",
                "a gated activation must be fp16",
                "a gated activation must be fp16",
            ),
            at_most_wide("x", 65535),
            at_most_wide("hidden", 65535),
            caveat("it is for inference, and may be no faster than its MatMuls: measure it"),
            *(spelt('"gelu"', f'"{name}"', partial(_activates_with, name)) for name in _FFN_ACTIVATIONS),
            caveat(
                "pass the biases, as bias1 and bias2",
                lambda m: m.has("bias") or any(len(m.inputs(name)) > 2 for name in ("up", "result")),
                ('")  #', '", bias1=up_bias, bias2=down_bias)  #'),
            ),
        ),
        "torch_npu.npu_ffn",
        chips("A3 A2"),
        snippet='y = torch_npu.npu_ffn(x, up_weight, down_weight, "gelu")  # weights are [in, out]',
    ),
    _operator(
        "MatmulAllReduce",
        _with_collective("before_allreduce", "MatMul+AllReduce"),
        (
            *_COLLECTIVE_NEEDS[1:],
            caveat(
                "the MatMul is quantised: pass its scales too",
                lambda m: any("quant" in word for word in m.words),
                ("hccl_comm_name)", "hccl_comm_name, dequant_scale=scale)"),
            ),
        ),
        "torch_npu.npu_mm_all_reduce_base",
        chips("A2"),
        snippet="y = torch_npu.npu_mm_all_reduce_base(x, weight.t(), hccl_comm_name)",
    ),
    _operator(
        "MatmulReduceScatter",
        _with_collective("before_reducescatter", "MatMul+ReduceScatter"),
        _COLLECTIVE_NEEDS,
        "torch_npu.npu_mm_reduce_scatter_base",
        chips("A3 A2"),
        snippet="y = torch_npu.npu_mm_reduce_scatter_base(x, weight.t(), hccl_comm_name, world_size)",
    ),
    _operator(
        "AllGatherMatmul",
        _with_collective("after_allgather", "AllGather+MatMul"),
        _COLLECTIVE_NEEDS,
        "torch_npu.npu_all_gather_base_mm",
        chips("A3 A2"),
        snippet="y, gathered = torch_npu.npu_all_gather_base_mm(x, weight.t(), hccl_comm_name, world_size)",
    ),
)
