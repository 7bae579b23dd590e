"""MatMuls that one call can run together: between Transposes, one after the other, or with a collective."""

from __future__ import annotations

import math

from pytest_fusionscope.backends.ascend.calls import matmul_collectives
from pytest_fusionscope.backends.ascend.calls.feed_forward import FEED_FORWARD
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.tracing import call_of, is_equal
from pytest_fusionscope.catalogue.operands import Need, Operands, floating
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft, converted
from pytest_fusionscope.catalogue.structure import Value, op

_FIRST_TWO = "both Transposes must swap the first two axes"
_OTHER_AXES = "a Transpose does not swap the first two axes"


def _transpose_batch_matmul(m: Operands, s: Draft) -> str:
    matmul, call = m["matmul"], call_of(m["matmul"])
    x = converted("x", m["x"].dtype, matmul.dtype)
    if call:
        left, weight, product = call.tensor("self"), call.tensor("mat2", "other"), call.result()
        if not (left and weight and product) or {len(each.shape) for each in (left, weight, product)} != {3}:
            s.refuse("the BatchMatMul is not of two 3-D tensors")
        source, result = left.before_copies(), m["result"].seen
        if source.shape != left.shape or source.view.strides[-1] != 1:
            s.refuse(_OTHER_AXES)
        if result and not is_equal(result, product.swapped(0, 1)):
            s.refuse(_OTHER_AXES)
        x = s.take("x", source.swapped(0, 1), matmul.dtype)
        s.take("weight", weight)
    elif any(len(set(m[name].shape or ())) < 3 for name in ("x", "matmul")):  # equal sizes hide the order
        s.condition(_FIRST_TWO)
    s.give("y", m["result"], matmul.dtype)
    return (
        "# x is [rows, batch, in], weight is [batch, in, out], and y is [rows, batch, out].\n"
        f"y = torch_npu.npu_transpose_batchmatmul({x}, weight, perm_x1=(1, 0, 2), perm_y=(1, 0, 2))"
    )


def _swaps_the_first_two(m: Operands) -> bool:
    pairs = ((m.shape("x"), m.shape("before")), (m.shape("matmul"), m.shape("result")))
    return all(after == (*before[1::-1], *before[2:]) for before, after in pairs)


def _has_a_weight_for_each(m: Operands) -> bool:
    inputs = m.inputs("matmul")
    return len(inputs) == 2 and (inputs[1].shape or ())[:-2] == m.shape("matmul")[:1]


ENTRIES = (
    ReadyMade(
        "TransposeBatchMatMul",
        Motif(
            "Transpose+MatMul+Transpose",
            (
                op(
                    "transpose",
                    op("batch_matmul", op("transpose", Value("x")).named("before")).named("matmul"),
                ),
            ),
            lambda m: len(m.shape("x")) == len(m.shape("result")) == 3,
        ),
        (
            Need(_swaps_the_first_two, _FIRST_TWO, _OTHER_AXES),
            Need(
                _has_a_weight_for_each,
                "the BatchMatMul must have no bias, and a weight for each batch",
                "the BatchMatMul has a bias, or shares one weight",
            ),
            Need(
                lambda m: m.width("x") % 16 == m.width("result") % 16 == 0,
                "the weight's last two sizes must be multiples of 16",
                "the weight's last two sizes are not multiples of 16",
            ),
            Need(
                lambda m: max(math.prod(m.shape("x")[1:]), m.width("result")) < 65536,
                "batch x in, and out, must be under 65,536",
                "batch x in, or out, is 65,536 or more",
            ),
            floating("matmul"),
        ),
        "torch_npu.npu_transpose_batchmatmul",
        chips("950 A3 A2"),
        backward=False,
        write=_transpose_batch_matmul,
        since=release("7.1.0"),
    ),
    FEED_FORWARD,
    *matmul_collectives.ENTRIES,
)
