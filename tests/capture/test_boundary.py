"""What crosses the boundary of made-up kernels. Each expected figure follows from the shapes beside it."""

import math

import pytest

from pytest_fusionscope.capture.boundary import Work, work_of

from review_kernels import amounts, kernel

AMOUNTS = ("inputs", "certain_inputs", "results", "possible_results", "inner")
NEG, ABS, GELU = "Neg 100 > 100;", "Abs 100 > 100;", "Gelu 100 > 100;"
ADD, MUL, NORM = "Add 100 100 > 100;", "Mul 100 100 > 100;", "RmsNorm 100 10 > 100;"
SQUARE, TO_3, TO_5 = "MatMul 4,8 8,8 > 4,8;", "MatMul 4,8 8,3 > 4,3;", "MatMul 4,8 8,5 > 4,5;"
SLICES, ROPE, OTHER = "Slice 100 > 30; Slice 100 > 70", "RotaryMul 400 10 10 > 400;", "Neg 7 > 7"
SILU, WIDEN = "Sigmoid 100 > 100;" + MUL, "Cast 100 > 100f;"


def work(program, **options):
    return work_of([kernel(text) for text in program.split(";") if text], **options)


def assert_amounts(found, expected):
    """`expected` is "inputs | certain inputs | results | possible results | inner", and "=" is the inputs."""
    cells = [cell.strip() for cell in f"{expected}||||".split("|")]
    wanted = [amounts(cells[0] if cell == "=" else cell) for cell in cells]
    assert {name: getattr(found, name) for name in AMOUNTS} == dict(zip(AMOUNTS, wanted, strict=False))


BOUNDARIES = {
    "nothing": ("", ""),
    "a chain": (NEG + ABS, "100 | = | 100 | | 100"),
    "two operands": (ADD, "2x100 | = | 100"),
    "x * x may be one operand": (MUL, "2x100 | 100 | 100"),
    "a scalar operand": ("Add 100 1 > 100", "100 | = | 100"),
    "the least operand": ("Add 100 2 > 100", "100 2 | = | 100"),
    "an empty result": ("NonZero 100 > 0l", "100 | = | 0l"),
    "a fill reads no data": ("ZerosLike 100 > 100", "| | 100"),
    "axes": ("ReduceSum 100 2l > 10", "100 | = | 10"),
    "indices": ("Gather 100 20l > 20", "100 | | 20"),
    "integers as data": ("Cumsum 20l > 20l", "20l | = | 20l"),
    "integer arithmetic": ("Add 20i 20i > 20i", "2x20i | = | 20i"),
    "packed weights": ("QuantBatchMatmul 4,8q 8,2i 6l > 4,2", "32q 16i | = | 8"),
    "tiles": ("Neg 1,1,16,16z > 1,1,16,16z", "256z | = | 256z"),
    "a MemSet and a collective": ("MemSet 50 > 50; hcom_allReduce_ >;" + NEG, "100 | = | 100"),
    "a copy": ("Transpose 100 > 100;" + NEG, "100 | = | 100"),
    "a copy alone": ("Transpose 100 > 100", "100 | = | 100"),
    "a copy into tiles": ("TransData 16,16 > 1,1,16,16z;" + NEG, "100 | = | 100"),
    "a copy out of tiles": ("TransData 1,1,16,16z > 16,16;" + NEG, "100 | = | 100"),
    "dropping padding is no copy": ("TransData 128 > 100;" + NEG, "128 | = | 100 | | 100"),
    "a residual": (ADD + NORM, "2x100 10 | = | 100 | 100"),
    "two residuals": ((ADD + NORM) * 2, "4x100 2x10 | 2x100 10 | 2x100 | 2x100"),
    "a product is no residual": (MUL + NORM, "2x100 10 | 100 10 | 100 | | 100"),
    "a chain three times": ((NEG + ABS) * 3, "3x100 | 100 | 3x100 | | 3x100"),
    "a chain and a half": (NEG + ABS + NEG, "100 | = | 100 | | 2x100"),
    "four Adds are one chain": (ADD * 4, "5x100 | 2x100 | 100 | | 3x100"),
    "two Gelus are not": (GELU * 2, "2x100 | 100 | 2x100"),
    "a Gelu for each half": ("Split 200 > 100 100;" + GELU * 2, "200 | | 2x100 | | 2x100"),
    "unread parts": ("Split 300 > 100 100 100;" + NEG, "300 | | 100 | 2x100 | 100"),
    "an unread half": ("Split 200 > 100 100;" + NEG, "200 | | 100 | 100 | 100"),
    "parts that come last": ("Split 200 > 100 100", "200 | | 2x100"),
    "a single part": ("Split 200 > 100;" + OTHER, "200 7 | 7 | 100 7"),
    "a sort's two results": ("Sort 32 > 32 32l;" + OTHER, "32 7 | = | 7 | 32 32l"),
    "a quantiser's two results": ("DynamicQuant 100 > 100q 10f;" + OTHER, "100 7 | = | 100q 10f 7"),
    "lesser indices": ("my_kernel 100 > 100 8i 8i", "100 | = | 100 | | 2x8i"),
    "statistics": ("LayerNorm 100 > 100 10f 10f", "100 | = | 100 | | 2x10f"),
    "statistics by their shape": ("RmsNorm 2,5,10 > 2,5,10 2,5,1", "100 | = | 100 | | 10"),
    "no statistics": ("RmsNorm 100 > 100 10", "100 | = | 100 10"),
    "a norm in float": ("RmsNorm 100f > 100f", "100f | = | 100f"),
    "scales": ("RmsNormQuant 100 > 100q 10f", "100 | = | 100q 10f"),
    "a weight's gradient": ("RmsNormGrad 100 > 100 10f", "100 | = | 100 10f"),
    "a scalar result": ("ReduceSum 100 > ()", "100 | = | 1"),
    "an omitted result": ("my_kernel 100 > 100 ()", "100 | = | 100"),
    "only omitted results": ("my_kernel 100 > () ()", "100 | ="),
    "the last scalar": ("ReduceSum 100 > 1; Sqrt 1 > 1", "100 | = | 1 | | 1"),
    "scalars on the way": ("ReduceSum 100 > 1; Sqrt 1 > 1; Mul 100 1 > 100", "2x100 | 100 | 100 | | 2x1"),
    "a scalar beside a result": ("my_kernel 100 > 100 1 2", "100 | = | 100 2 | | 1"),
    "q and k of the input's size": (SQUARE * 2 + TO_3, "32 2x64 24 | 32 64 24 | 12 | 2x32 | 2x32"),
    "k reads what q read, not the other half": (
        "Split 64 > 32 32;" + SQUARE + TO_3,
        "2x64 24 | 64 24 | 12 | 2x32 | 2x32",
    ),
    "a product of a product": (TO_3 + "MatMul 4,3 3,5 > 4,5", "32 24 15 | = | 20 | | 12"),
    "a product of a product of scalars": ("MatMul 1 1 > 4,8;" + TO_3, "24 | = | 12 | | 32"),
    "an activation of a product": (SQUARE + "Neg 32 > 32", "32 64 | = | 32 | | 32"),
    "projections": (TO_3 + TO_5 + TO_5, "32 24 2x40 | 32 24 40 | 12 2x20 | | 2x32"),
    "custom projections": ((TO_3 + TO_5).replace("MatMul", "my_kernel!"), "32 24 40 | = | 12 20 | | 32"),
    "projections of a result": ("Neg 32 > 32;" + TO_3 + TO_5, "32 24 40 | = | 12 20 | | 2x32"),
    "weights are not shared": (TO_3 + "MatMul 5,8 8,3 > 5,3", "32 40 2x24 | 32 40 24 | 12 15"),
    "slices": (SLICES, "100 | | 30 70 | | 100"),
    "slices of a result": (NEG + SLICES, "100 | = | 30 70 | | 2x100"),
    "a slice and a projection": ("Slice 32 > 7;" + TO_3, "2x32 24 | 32 24 | 7 12"),
    "updates are not shared": ("Scatter 100 20 > 100; Scatter 200 20 > 200", "100 200 2x20 | | 100 200"),
    "q and k share tables": (ROPE * 2, "2x400 2x10 | 400 2x10 | 2x400 | | 2x10"),
    "a table that is a result": (
        "Cos 10 > 10; RotaryMul 400 10 > 400; RotaryMul 200 10 > 200",
        "10 400 200 | = | 400 200 | | 2x10",
    ),
    "a dtype of its own": (
        WIDEN + "Exp 100f > 100f; Mul 100f 100f > 100f; Cast 100f > 100",
        "100 | = | 100 | | 4x100f",
    ),
    "a dtype that no Cast brings": ("Exp 100 > 100f; Mul 100f 100f > 100f", "100 100f | 100 | 100f | | 100f"),
    "a dtype that also comes from outside": (
        WIDEN + "Mul 100f 10f > 100f; Add 100f 100f > 100f",
        "100 10f 100f | 100 10f | 100f | | 2x100f",
    ),
    "a size that no kernel wrote": (WIDEN + "Gather 50f 9l > 9f", "100 50f | 100 | 100f 9f"),
}


@pytest.mark.parametrize("name", BOUNDARIES)
def test_the_boundary(name):
    program, expected = BOUNDARIES[name]
    assert_amounts(work(program), expected)


@pytest.mark.parametrize(
    ("program", "computes", "expected"),
    [
        (SILU, "Swish", "100 | = | 100 | | 2x100"),
        (SILU, "Softmax", "2x100 | 100 | 100 | | 100"),
        (SILU + MUL, "SwiGlu", "2x100 | 100 | 100 | | 3x100"),
        ("Tanh 100 > 100; Erf 100 > 100;" + MUL * 3, "Gelu", "2x100 | 100 | 100 | | 6x100"),
        ("Neg 50 > 50; Concat 50 50 > 100;" + ADD, "RotaryMul", "2x50 | 50 | 100 | | 50 2x100"),
        ("Sigmoid 1 > 1;" + NEG, "Swish", "100 | = | 100 | | 1"),
    ],
)
def test_the_function_says_what_is_read_twice(program, computes, expected):
    assert_amounts(work(program, computes=computes), expected)


def test_training_may_need_the_statistics():
    assert_amounts(work("LayerNorm 100 > 100 10f 10f", trains=True), "100 | = | 100 | 2x10f")


@pytest.mark.parametrize(
    ("text", "fields", "counts"),
    [
        ("Neg 100 > 100", {}, {}),
        ("MatMul 4,8 8,3 > 4,3", {}, {"cubes": 1, "macs": 96}),
        ("MatMul 4,8 5,7 > 4,3", {}, {"cubes": 1, "unread_cubes": 1}),
        ("FFN 4,8 8,6 > 4,3", {}, {"cubes": 1, "unconfirmed_cubes": 1, "macs": 192}),
        ("my_kernel! 4,8 8,3 > 4,3", {}, {"cubes": 1, "custom": 1, "macs": 96}),
        ("MyGelu! 4,8 8,3 > 4,3", {}, {"cubes": 1, "custom": 1, "macs": 96}),
        (
            "my_kernel 4,8 8,3 > 4,3",
            {"opaque": True},
            {"possible_cubes": 1, "unconfirmed_cubes": 1, "custom": 1, "macs": 96},
        ),
        ("Mystery 4,8 8,3 > 4,3", {}, {"custom": 1}),
        ("_triton_rope 100 > 100", {}, {"custom": 1}),
        ("hcom_allReduce_ >", {}, {"collectives": 1}),
        ("hcom_allGather_ >", {}, {"collectives": 1, "resizing_collectives": 1}),
        ("Gather 100 2l > 2", {}, {"indexed": 1}),
        ("Cumsum 100 9i > 100", {}, {"indexed": 1}),
        ("Cumsum 100 8i > 100", {}, {}),
        ("Neg > 100", {}, {"shapeless": 1}),
        ("Neg 100 >", {}, {"shapeless": 1}),
        ("Neg ? > 100", {}, {"shapeless": 1}),
    ],
)
def test_each_kernel_is_counted(text, fields, counts):
    found = vars(work_of([kernel(text, **fields)] * 3))
    counted = {name: value for name, value in found.items() if value and name not in (*AMOUNTS, "bytes")}
    assert counted == {name: 3 * count for name, count in counts.items()}


def test_bytes_include_the_intermediates():
    assert work(WIDEN + "ReduceSum 100f > 10f").bytes == (200 + 400) + (400 + 40)
    assert math.isnan(work(NEG + "Neg ? > 100").bytes)


def test_adding_work():
    total = Work().add(work(TO_3)).add(work(TO_5), 3).add(work(ADD), 5)
    assert_amounts(total, "4x32 24 3x40 10x100 | = | 12 3x20 5x100")
    assert (total.macs, total.cubes) == (96 + 3 * 160, 4)
