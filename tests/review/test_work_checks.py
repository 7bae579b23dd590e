"""Each rule of equal work beside its near miss, with its message, on made-up kernels."""

import pytest

from pytest_fusionscope.review.equal_work import compare_work
from pytest_fusionscope.review.work import work_of

from review_kernels import program

EQUAL = "equal", ""
ADD_NORM = "Add 1000 1000 > 1000; RmsNorm 1000 10 > 1000"
AFFINE = "Mul 1000 10 > 1000; Add 1000 10 > 1000"
SCORES = (
    "BatchMatMul 2,300,8 2,8,300 > 2,300,300; Add 2,300,300 300,300 > 2,300,300; "
    "Softmax 2,300,300 > 2,300,300"
)
EAGER = f"{SCORES}; BatchMatMul 2,300,300 2,300,9 > 2,300,9"
ATTENTION = "FlashAttentionScore 1,2,300,8 1,2,300,8 1,2,300,9"
EXPERTS = (
    "MoeTokenPermute 64,32 64,2i > 128,32 128i; GroupedMatmul 128,32 4,32,8i 4,64 > 128,64;"
    "SwiGlu 128,64 > 128,32; GroupedMatmul 128,32 4,32,4i 4,32 > 128,32; "
    "MoeTokenUnpermute 128,32 128i > 64,32"
)
NO_PRODUCT = "a matrix product is gone, and none stands in its place"


def lost(status, role, size):
    return status, f"the {role} {size} has no match after"


def check(before, after, *calls, **options):
    before, after = program(before), program(after)
    return compare_work(work_of(before, after), work_of(after, before), *calls, **options)


CASES = {
    "every operand": (ADD_NORM, "AddRmsNorm 1000 1000 10 > 1000 1000", EQUAL),
    "no weight, however small": (
        ADD_NORM,
        "AddRmsNorm 1000 1000 > 1000 1000",
        lost("unequal", "input", "float16 x 10"),
    ),
    "no residual sum": (
        ADD_NORM,
        "my_kernel 1000 1000 10 > 1000",
        ("unverified", "float16 x 1,000 is no longer written, and may be read elsewhere"),
    ),
    "a weight and a bias": (AFFINE, "my_kernel 1000 10 10 > 1000", EQUAL),
    "no bias": (AFFINE, "my_kernel 1000 10 > 1000", lost("unequal", "input", "float16 x 10")),
    "weight and bias packed": (AFFINE, "my_kernel 1000 20 > 1000", EQUAL),
    "weight and bias in something larger": (
        AFFINE,
        "my_kernel 1000 21 > 1000",
        lost("unverified", "input", "float16 x 10"),
    ),
    "a wider weight": (ADD_NORM, "AddRmsNorm 1000 1000 10f > 1000 1000", EQUAL),
    "a wider result": ("Neg 100 > 100", "Neg 100 > 100f", EQUAL),
    "a narrower result": (
        "Neg 100 > 100f",
        "Neg 100 > 100",
        ("unequal", "the result float x 100 became float16"),
    ),
    "the other half precision": (
        "Neg 100 > 100",
        "Neg 100h > 100",
        ("unequal", "the input float16 x 100 became bf16"),
    ),
    "narrower between two Casts": (
        "Softmax 100f > 100f",
        "Cast 100f > 100; Softmax 100 > 100; Cast 100 > 100f",
        ("unequal", "the result float x 100 became float16"),
    ),
    "inputs alone, the same": (
        "ApplyAdamW 99f 99f >",
        "ApplyAdam 99f 99f >",
        ("unverified", "shapes are not recorded before and after"),
    ),
    "inputs alone, narrower": (
        "ApplyAdamW 99f 99f >",
        "ApplyAdamW 99 99 >",
        ("unequal", "the input float x 99 became float16"),
    ),
    "a scalar and axes": ("Mul 100 () > 100; ReduceSum 100 2l > 10", "my_kernel 100 > 10", EQUAL),
    "the mask": (EAGER, f"{ATTENTION} 300,300 > 1,2,300,9", EQUAL),
    "a boolean mask": (
        EAGER,
        f"{ATTENTION} 64,64b > 1,2,300,9",
        lost("unverified", "input", "float16 x 90,000"),
    ),
    "no mask": (EAGER, f"{ATTENTION} > 1,2,300,9", lost("unequal", "input", "float16 x 90,000")),
    "a kernel that makes its own mask": (
        EAGER,
        f"Causal{ATTENTION} > 1,2,300,9",
        ("unverified", "the mask float16 x 90,000 is gone, which is right only if it was the causal mask"),
    ),
    "like pieces packed, beside a larger operand that may be a second read": (
        "Mul 900 10 > 900; Mul 900 10 > 900; Sub 900 900 > 900",
        "my_kernel 900 20 > 900",
        lost("unverified", "input", "float16 x 900"),
    ),
    "indices": ("Gather 100 20l > 20", "Gather 100 20i > 20", EQUAL),
    "no indices": (
        "Gather 100 20l > 20",
        "Gather 100 > 20",
        ("unequal", "the after side takes none of the indices"),
    ),
    "a new input of 2%": ("Neg 1000 > 1000", "my_kernel 1000 20 > 1000", EQUAL),
    "a new input of more": (
        "Neg 1000 > 1000",
        "my_kernel 1000 21 > 1000",
        ("unverified", "the after side takes a new input, float16 x 21"),
    ),
    "a new result of half": ("Neg 100 > 100", "my_kernel 100 > 100 50", EQUAL),
    "a new result of more": (
        "Neg 100 > 100",
        "my_kernel 100 > 100 51",
        ("unverified", "the after side gives a new result, float16 x 51"),
    ),
    "results packed": ("my_kernel 50 > 600 200 200", "other_kernel 50 > 1000", EQUAL),
    "packed but for one": (
        "my_kernel 50 > 600 400",
        "other_kernel 50 > 999",
        lost("unequal", "result", "float16 x 600"),
    ),
    "the large ones pack first": (
        "my_kernel 50 > 600 400 7",
        "other_kernel 50 > 1000",
        lost("unequal", "result", "float16 x 7"),
    ),
    "padded by 2%": ("my_kernel 50 > 1010", "other_kernel 50 > 2,2,16,16z", EQUAL),
    "padded by more": (
        "my_kernel 50 > 1000",
        "other_kernel 50 > 2,2,16,16z",
        lost("unequal", "result", "float16 x 1,000"),
    ),
    "no product, but its operands": ("MatMul 4,8 8,3 > 4,3", "Mul 32 24 > 12", ("unverified", NO_PRODUCT)),
    "no product": ("MatMul 4,8 8,3 > 4,3", "Neg 12 > 12", ("unequal", NO_PRODUCT)),
    "four-bit experts in one kernel": (
        EXPERTS,
        "fused_experts_kernel! 64,32 64,2i 4,32,8i 4,64 4,32,4i 4,32 > 64,32",
        ("unverified", "the operands of the after side do not give its MACs"),
    ),
    "four-bit experts less a weight": (
        EXPERTS,
        "fused_experts_kernel! 64,32 64,2i 4,64 4,32,4i 4,32 > 64,32",
        lost("unequal", "input", "int32 x 1,024"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_status_and_why(name):
    before, after, expected = CASES[name]
    assert check(before, after)[:2] == expected


def test_a_backward_pass_need_not_read_what_is_no_longer_saved():
    arms = "SoftmaxGrad 100 300 > 100", "my_kernel 100 > 100"
    assert [check(*arms, no_longer_saved=saved).status for saved in ({300}, {200})] == [
        "unverified",
        "unequal",
    ]


@pytest.mark.parametrize(
    ("before", "after", "sums"),
    [
        (
            "MatMul 4,8 8,3 > 4,3",
            "MatMul 4,8 8,3 > 4,3",
            "before 2 calls x 48 MACs = 96; after 1 call x 96 MACs = 96",
        ),
        # The residual sum counts on both sides, since the after side gives it.
        (
            ADD_NORM,
            "AddRmsNorm 1000 1000 10 > 1000 1000",
            "before 2 calls x 1,000 output elements = 2,000; after 1 call x 2,000 output elements = 2,000",
        ),
        ("Neg 100 > 100", "Neg >", "calls a step: 2 before, 1 after"),
    ],
)
def test_the_arithmetic(before, after, sums):
    assert check(before, after, (2, 1)).sums == sums


def test_bytes_include_the_intermediates():
    assert work_of(program("Cast 100 > 100f; ReduceSum 100f > 10f")).bytes == (200 + 400) + (400 + 40)
