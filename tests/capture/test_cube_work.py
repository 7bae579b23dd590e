"""The multiply-accumulates of made-up kernels."""

import pytest

from pytest_fusionscope.capture.cube_work import cube_macs, uses_cube
from pytest_fusionscope.capture.kernels import Pipes

from review_kernels import kernel


@pytest.mark.parametrize(
    ("op", "fields", "expected"),
    [
        ("MatMul", {}, True),
        ("FlashAttentionScore", {}, True),
        ("my_kernel!", {}, True),
        ("Add", {}, False),
        ("Add", {"pipes": Pipes(9, 1, 0.5, 1, 1)}, True),
        ("my_kernel", {}, False),
        ("my_kernel", {"opaque": True}, None),
        ("my_kernel", {"opaque": True, "pipes": Pipes(9, 1, 0, 1, 1)}, False),
        ("MlaProlog", {}, None),
        ("MatmulAllReduce", {}, None),
    ],
)
def test_whether_it_uses_the_cube(op, fields, expected):
    assert uses_cube(kernel(f"{op} 8 > 8", **fields)) is expected


FA = "FlashAttentionScore"
CONFIRMED = {
    "a product": ("MatMul 4,8 8,3 3 > 4,3", 4 * 8 * 3),
    "transposed data": ("MatMul 8,4 8,3 > 4,3", 4 * 8 * 3),
    "a residual is no weight": ("FusedMatMul 4,8 8,3 4,3 > 4,3", 4 * 8 * 3),
    "a convolution": ("Conv2D 1,3,8,8 4,3,3,3 > 1,4,6,6", 4 * 6 * 6 * 27),
    "heads first": (f"{FA} 2,4,16,8 2,4,32,8 2,4,32,8 16,32b > 2,4,16,8", 2 * 4 * 16 * 32 * (8 + 8)),
    "heads second": (f"{FA} 2,16,4,8 2,32,4,8 2,32,4,8 > 2,16,4,8", 2 * 4 * 16 * 32 * (8 + 8)),
    "grouped keys, narrow values": (f"{FA} 2,4,16,8 2,2,32,8 2,2,32,6 > 2,4,16,6", 2 * 4 * 16 * 32 * (8 + 6)),
    "the most heads": (f"{FA} 1,256,3,8 1,1,5,8 1,1,5,8 > 1,256,3,8", 256 * 3 * 5 * (8 + 8)),
}
UNCONFIRMED = {
    "a gated product": ("my_kernel 4,8 8,6 > 4,3", 4 * 8 * 6),
    "a batch": ("my_kernel 2,4,8 8,6 > 2,4,3", 8 * 8 * 6),
    "a batch of one": ("my_kernel 1,4,8 1,8,6 > 1,4,3", 4 * 8 * 6),
    "a weight in tiles": ("my_kernel 4,16 2,1,16,16z > 4,99", 4 * 16 * 32),
    "the narrowest weight": ("my_kernel 4,8 8,2 > 4,1", 4 * 8 * 2),
    "a vector first": ("my_kernel 5 4,8 8,6 > 4,3", 4 * 8 * 6),
    "an empty and an unknown operand": ("my_kernel 0,8 ? 4,8 8,6 > 4,3", 4 * 8 * 6),
    "a residual first": ("my_kernel 2,4,8 2,4,8 8,6 > 2,4,3", 8 * 8 * 6),
    "a row of scales": ("my_kernel 4,8 1,8 8,6 > 4,3", 4 * 8 * 6),
    "an unrelated table": ("my_kernel 4,8 5,7 8,6 > 4,3", 4 * 8 * 6),
    "a sole weight of the data's shape": ("my_kernel 4,8 4,8 > 4,2", 4 * 8 * 4),
    "a weight with as many rows as the data": ("my_kernel 8,8 8,6 6,5 > 8,5", 8 * (8 * 6 + 6 * 5)),
    "two square weights": ("FFN 4,8 8,8 8,8 > 4,8", 4 * (8 * 8 + 8 * 8)),
    "a gate between two weights": ("FFN 4,8 8,21 10,6 > 4,6", 4 * (8 * 21 + 10 * 6)),
    "the same, transposed": ("FFN 4,8 21,8 6,10 > 4,6", 4 * (8 * 21 + 10 * 6)),
    "a second branch": ("my_kernel 4,8 8,20 20,6 8,7 > 4,6", 4 * (8 * 20 + 20 * 6 + 8 * 7)),
    "experts and their scales": ("GroupedMatmul 4,8 7,8,6 7,6 7,6,5 > 4,5", 4 * (8 * 6 + 6 * 5)),
    "gated experts": ("GroupedMatmul 4,8 7,8,20 7,10,6 > 4,6", 4 * (8 * 20 + 10 * 6)),
    "the number of experts is no width": ("GroupedMatmul 4,8 7,8,6 7,7,5 > 4,3", 4 * 8 * 6),
}
UNKNOWN = {
    "a backward pass": "FlashAttentionScoreGrad 1,2,300,8 1,2,300,8 1,2,300,8 1,2,300,8 > 1,2,300,8",
    "no shapes": "MatMul >",
    "one matrix": "my_kernel 4,8 8 > 4,8",
    "no shared width": "my_kernel 2,4,8 8,5,7 > 2,4,3",
    "experts behind routing": "my_kernel 4,8 7,8,6 > 4,3",
    "a convolution is no chain": "Conv2D 4,8 8,6 > 4,3",
    "no values": f"{FA} 2,4,16,8 2,4,32,8 > 2,4,16,8",
    "packed heads": f"{FA} 4,16,8 4,32,8 4,32,8 > 4,16,8",
    "keys of another width": f"{FA} 2,4,16,8 2,4,32,6 2,4,32,6 > 2,4,16,6",
    "fewer values than keys": f"{FA} 2,4,16,8 2,4,32,8 2,4,31,8 > 2,4,16,8",
    "either axis may be the heads": f"{FA} 1,4,16,8 1,2,8,8 1,2,8,8 > 1,4,16,8",
    "too many heads": f"{FA} 1,257,3,8 1,1,5,8 1,1,5,8 > 1,257,3,8",
}


@pytest.mark.parametrize("name", CONFIRMED | UNCONFIRMED)
def test_the_macs(name):
    text, total = (CONFIRMED | UNCONFIRMED)[name]
    assert cube_macs(kernel(text)) == (total, name in CONFIRMED)


@pytest.mark.parametrize("name", UNKNOWN)
def test_operands_that_do_not_give_the_macs(name):
    assert cube_macs(kernel(UNKNOWN[name])) is None
