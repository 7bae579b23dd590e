"""What crosses the boundary of made-up kernels. Each expected figure follows from the shapes beside it."""

import pytest

from pytest_fusionscope.dataflow.boundary import boundary, chain_of

from review_kernels import amounts, program

ROLES = ("inputs", "possible_inputs", "results", "possible_results")
NEG, ABS, GELU = "Neg 100 > 100;", "Abs 100 > 100;", "Gelu 100 > 100;"
ADD, MUL, NORM = "Add 100 100 > 100;", "Mul 100 100 > 100;", "RmsNorm 100 10 > 100;"
SQUARE, TO_3, TO_5 = "MatMul 4,8 8,8 > 4,8;", "MatMul 4,8 8,3 > 4,3;", "MatMul 4,8 8,5 > 4,5;"
SLICES, ROPE, OTHER = "Slice 100 > 30; Slice 100 > 70", "RotaryMul 400 10 10 > 400;", "Neg 7 > 7"
SILU, WIDEN = "Sigmoid 100 > 100;" + MUL, "Cast 100 > 100f;"


def assert_boundary(text, expected, **options):
    """`expected` is "inputs | possible inputs | results | possible results"."""
    graph = chain_of(program(text))
    found = boundary(graph, tuple(range(len(graph))), **options)
    wanted = dict(zip(ROLES, map(amounts, f"{expected}|||".split("|")), strict=False))
    assert {role: getattr(found, role) for role in ROLES} == wanted


BOUNDARIES = {
    "a chain": (NEG + ABS, "100 | | 100"),
    "two operands": (ADD, "2x100 | | 100"),
    "x * x may be one operand": (MUL, "100 | 100 | 100"),
    "a scalar operand": ("Add 100 1 > 100", "100 | | 100"),
    "the least operand": ("Add 100 2 > 100", "100 2 | | 100"),
    "a fill reads no data": ("ZerosLike 100 > 100", "| | 100"),
    "axes": ("ReduceSum 100 2l > 10", "100 | | 10"),
    "integers as data": ("Cumsum 20l > 20l", "20l | | 20l"),
    "integer arithmetic": ("Add 20i 20i > 20i", "2x20i | | 20i"),
    "packed weights": ("QuantBatchMatmul 4,8q 8,2i 6l > 4,2", "32q 16i | | 8"),
    "tiles": ("Neg 1,1,16,16z > 1,1,16,16z", "256z | | 256z"),
    "a MemSet and a collective": ("MemSet 50 > 50; hcom_allReduce_ >;" + NEG, "100 | | 100"),
    "a copy": ("Transpose 100 > 100;" + NEG, "100 | | 100"),
    "a copy alone": ("Transpose 100 > 100", "100 | | 100"),
    "a copy of something else": ("TransData 16,16 > 1,1,16,16z;" + NEG, "100 | | 100"),
    "a residual": (ADD + NORM, "2x100 10 | | 100 | 100"),
    "a second residual may read the first": ((ADD + NORM) * 2, "2x100 10 | 2x100 10 | 2x100 | 2x100"),
    "a product is no residual": (MUL + NORM, "100 10 | 100 | 100"),
    "a weight and a bias": ("Mul 100 10 > 100; Add 100 10 > 100", "100 2x10 | | 100"),
    "a table that may be read twice": ("Mul 100 10 > 100; Mul 200 10 > 200", "100 200 10 | 10 | 100 200"),
    "a mask of the scores' size": (TO_3 + "Add 12 12 > 12; Softmax 12 > 12", "32 24 12 | | 12"),
    "a chain three times": ((NEG + ABS) * 3, "100 | 2x100 | 3x100"),
    "a chain and a half": (NEG + ABS + NEG, "100 | | 100"),
    "four Adds are one chain": (ADD * 4, "2x100 | 3x100 | 100"),
    "two Gelus are not": (GELU * 2, "100 | 100 | 2x100"),
    "unread parts": ("Split 300 > 100 100 100;" + NEG, "| 300 | 100 | 2x100"),
    "parts that come last": ("Split 200 > 100 100", "| 200 | 2x100"),
    "a sort's two results": ("Sort 32 > 32 32l;" + OTHER, "32 7 | | 7 | 32 32l"),
    "a quantiser's two results": ("DynamicQuant 100 > 100q 10f;" + OTHER, "100 7 | | 100q 10f 7"),
    "lesser indices": ("my_kernel 100 > 100 8i 8i", "100 | | 100"),
    "statistics": ("LayerNorm 100 > 100 10f 10f", "100 | | 100"),
    "statistics by their shape": ("RmsNorm 2,5,10 > 2,5,10 2,5,1", "100 | | 100"),
    "no statistics": ("RmsNorm 100 > 100 10", "100 | | 100 10"),
    "scales": ("RmsNormQuant 100 > 100q 10f", "100 | | 100q 10f"),
    "a weight's gradient": ("RmsNormGrad 100 > 100 10f", "100 | | 100 10f"),
    "a scalar result": ("ReduceSum 100 > ()", "100 | | 1"),
    "an omitted result": ("my_kernel 100 > 100 ()", "100 | | 100"),
    "the last scalar": ("ReduceSum 100 > 1; Sqrt 1 > 1", "100 | | 1"),
    "q may feed k, if it has its input's size": (SQUARE + TO_3, "32 64 24 | | 12 | 32"),
    "a product of a product": (TO_3 + "MatMul 4,3 3,5 > 4,5", "32 24 15 | | 20"),
    "projections": (TO_3 + TO_5, "32 24 40 | | 12 20"),
    "custom projections": ((TO_3 + TO_5).replace("MatMul", "my_kernel!"), "32 24 40 | | 12 20"),
    "projections of a result": ("Neg 32 > 32;" + TO_3 + TO_5, "32 24 40 | | 12 20"),
    "slices": (SLICES, "| 100 | 30 70"),
    "slices of a result": (NEG + SLICES, "100 | | 30 70"),
    "q and k share tables": (ROPE * 2, "400 2x10 | 400 | 2x400"),
    "a dtype of its own": (WIDEN + "Exp 100f > 100f; Mul 100f 100f > 100f; Cast 100f > 100", "100 | | 100"),
    "a narrower dtype on the way": ("Cast 100f > 100;" + NEG + WIDEN, "100 | | 100"),
    "a Cast to integers computes": (NEG + "Cast 100 > 100q", "100 | | 100q"),
    "what follows an unknown result may read it": ("Neg 100 >; Abs 50 > 50", "100 | 50 | 50"),
}


@pytest.mark.parametrize("name", BOUNDARIES)
def test_the_boundary(name):
    assert_boundary(*BOUNDARIES[name])


@pytest.mark.parametrize(
    ("text", "computes", "expected"),
    [
        (SILU, "Swish", "100 | | 100"),
        (SILU, "Softmax", "100 | 100 | 100"),
        (SILU + MUL, "SwiGlu", "100 | 100 | 100"),
        ("Tanh 100 > 100;" + MUL, "Gelu", "100 | | 100"),
    ],
)
def test_the_function_says_what_is_read_twice(text, computes, expected):
    assert_boundary(text, expected, computes=computes)


def test_training_may_need_the_statistics():
    assert_boundary("LayerNorm 100 > 100 10f 10f", "100 | | 100 | 2x10f", trains=True)


@pytest.mark.parametrize(("count", "indices"), [(8, ""), (9, "9l")])
def test_a_short_list_of_integers_holds_axes(count, indices):
    graph = chain_of(program(f"Gather 100 {count}l > 20"))
    assert boundary(graph, (0,)).indices == amounts(indices)
