"""Equal work, on made-up kernels."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_fusionscope.capture.kernels import median_kernels
from pytest_fusionscope.review.equal_work import compare_work
from pytest_fusionscope.review.work import Work, work_of

from made_up import collective, cube
from review_kernels import ADD, CONTROLS, GELU, MATMUL, NORM, add_norm, fused_matmul, only
from support import X, made, review, vec

TWO, HALF, ROW = f"{X};{X}", "64,128", "64,1"
# Neither counters nor a task type that tells the Cube from the vector unit.
BLIND = {"counters": False, "core": "AI_CORE"}


@cache
def read_one(kernel):
    capture = made([[kernel]])
    return median_kernels(capture, capture.table.row[None, :])[0]


def read(kernels):
    return list(map(read_one, kernels))


def check(before, after):
    before, after = read(before), read(after)
    return compare_work(work_of(before, after), work_of(after, before))


def custom(inputs, outputs, name="my_kernel", **fields):
    return vec(name, 10, inputs, outputs, **fields)


def product(m, k, n, op="MatMul"):
    return cube(op, 10, f"{m},{k};{k},{n}", f"{m},{n}")


def rope(shape):
    return vec("RotaryMul", 10, f"{shape};64,1,128;64,1,128", shape)


def attention(keys, query="1,4,512,64"):
    return cube("FlashAttentionScore", 10, f"{query};{keys};{keys}", query)


Q, K = "64,32,128", "64,8,128"
SILU = [vec("Sigmoid"), vec("Mul", inputs=TWO)]
RMS = [
    vec("Square"),
    vec("ReduceMean", outputs=ROW),
    vec("Rsqrt", 1, ROW, ROW),
    vec("Mul", inputs=f"{X};{ROW}"),
]
EAGER = [
    cube("BatchMatMul", 10, "4,512,64;4,64,512", "4,512,512"),
    vec("Softmax", 10, "4,512,512", "4,512,512"),
    cube("BatchMatMul", 10, "4,512,512;4,512,64", "4,512,64"),
]
FFN = [product(64, 256, 1024), vec("Gelu", 10, "64,1024", "64,1024"), product(64, 1024, 256)]
STATS = NORM.but(outputs=f"{X};{ROW}", out_dtype="FLOAT16;FLOAT")
QUANT = vec("DynamicQuant", outputs=f"{X};64", out_dtype="INT8;FLOAT")
IN_FP32 = [
    vec("Cast", out_dtype="FLOAT"),
    *(k.but(dtype="FLOAT") for k in SILU),
    vec("Cast", dtype="FLOAT", out_dtype="FLOAT16"),
]
GATHER = vec("Gather", 10, f"{X};32", "32,256", dtype="FLOAT16;INT64")
CASES = {
    "a fused pair": ([ADD, NORM], [add_norm(12)], "equal"),
    "the pair again": ([add_norm(12)], [ADD, NORM], "equal"),
    "no residual input": ([ADD, NORM], [custom(f"{X};256", TWO)], "unequal"),
    "no weight": ([ADD, NORM], [custom(TWO, TWO)], "unequal"),
    "no residual sum": ([ADD, NORM], [custom(f"{TWO};256", X)], "unverified"),
    "no sum of a bias": ([ADD.but(inputs=f"{X};256"), NORM], [custom(f"{X};256;256", X)], "equal"),
    "no statistics at inference": ([vec("Neg"), STATS], [custom(f"{X};256", X)], "equal"),
    "scales": ([GELU, QUANT], [custom(X, f"{X};64", out_dtype="INT8;FLOAT")], "equal"),
    "no scales": ([GELU, QUANT], [custom(X, X, out_dtype="INT8")], "unequal"),
    "a narrower result": ([vec("Neg"), GELU], [custom(X, X, out_dtype="INT8")], "unequal"),
    "a narrower input": (
        [vec("Neg", dtype="FLOAT"), GELU.but(dtype="FLOAT")],
        [custom(X, X, out_dtype="FLOAT")],
        "unequal",
    ),
    "one row fewer": ([vec("Neg"), GELU], [custom("63,256", "63,256")], "unequal"),
    "packed inputs": ([vec("Mul", inputs=TWO), GELU], [custom("64,512", X)], "equal"),
    "a result in pieces": ([vec("Neg"), GELU], [custom(X, f"{HALF};{HALF}")], "equal"),
    "a small workspace": ([vec("Neg"), GELU], [custom(f"{X};300", X)], "equal"),
    "a large new input": ([vec("Neg"), GELU], [custom(f"{X};400", X)], "unverified"),
    "a large new result": ([vec("Neg"), GELU], [custom(X, f"{X};9000")], "unverified"),
    "a small new result": ([vec("Neg"), GELU], [custom(X, f"{X};8000")], "equal"),
    "an intermediate kept": ([vec("Neg"), GELU], [custom(X, TWO)], "equal"),
    "a shorter reduction": (RMS[:2], [custom(HALF, ROW)], "unequal"),
    "q and k": ([rope(Q), rope(K)], [custom(f"{Q};{K};64,1,128;64,1,128", f"{Q};{K}")], "equal"),
    "k alone": ([rope(Q), rope(K)], [custom(f"{K};64,1,128;64,1,128", K)], "unequal"),
    "k alone, of q's size": ([rope(K), rope(K)], [custom(f"{K};64,1,128;64,1,128", K)], "unequal"),
    "one of two chains": ([vec("Neg"), GELU] * 2, [custom(X, X)], "unequal"),
    "a chain for two": ([GELU, GELU], [vec("Neg"), vec("Abs")], "unverified"),
    "three Adds": ([ADD] * 3, [custom(f"{TWO};{TWO}", X)], "equal"),
    "three Adds of three": ([ADD] * 3, [custom(f"{TWO};{X}", X)], "unverified"),
    "SiLU reads x twice": (SILU, [vec("Swish")], "equal"),
    "so might anything": (SILU, [custom(X, X)], "unverified"),
    "but not in a dtype of its own": (IN_FP32, [custom(X, X)], "equal"),
    "a norm reads x twice": (RMS, [custom(X, X, "my_rms_norm")], "equal"),
    "two slices of one tensor": (
        [vec("Slice", outputs=HALF)] * 2 + [vec("Mul", 1, f"{HALF};{HALF}", HALF)],
        [custom(X, HALF)],
        "equal",
    ),
    "the indices": ([GATHER, vec("Neg", 1, "32,256", "32,256")], [GATHER.but(op="my_kernel")], "equal"),
    "no indices": ([GATHER, vec("Neg", 1, "32,256", "32,256")], [custom(X, "32,256")], "unverified"),
    "copies around it": ([ADD, NORM], [vec("Transpose"), add_norm(12), vec("Transpose")], "equal"),
    "a collective": ([MATMUL, collective(9)], [MATMUL.but(op="MatmulAllReduce")], "equal"),
    "no collective": ([collective(9), ADD, NORM], [add_norm(12)], "unequal"),
    "no collective, no shapes": ([collective(9), ADD, NORM], [add_norm(12).but(inputs=None)], "unequal"),
    "a collective of one's own": (
        [collective(9), ADD, NORM],
        [add_norm(12).but(op="my_kernel")],
        "unverified",
    ),
    "a scatter": (
        [MATMUL, collective(9).but(op="hcom_reduceScatter_", name=None)],
        [MATMUL.but(op="MatmulReduceScatter", outputs="8,256")],
        "unverified",
    ),
    "a smaller sum": (
        [MATMUL, collective(9)],
        [MATMUL.but(op="MatmulAllReduce", outputs="8,256")],
        "unequal",
    ),
    "statistics in half precision": (
        [vec("Neg"), STATS.but(out_dtype="FLOAT16")],
        [custom(f"{X};256", X)],
        "equal",
    ),
    "a boolean mask": ([ADD, vec("Softmax")], [custom(TWO, X, dtype="FLOAT16;BOOL")], "unverified"),
    "a sort's unread values": (
        [vec("Sort", 1, "32", "32;32", out_dtype="FLOAT16;INT64"), GATHER],
        [GATHER.but(op="my_kernel", inputs=f"{X};32;32", dtype="FLOAT16;INT64;FLOAT16")],
        "unverified",
    ),
    "a small product": (
        [MATMUL, product(64, 32, 2), product(64, 2, 32)][::-1],
        [MATMUL.but(op="MatMulV3")],
        "unequal",
    ),
    "an epilogue": ([MATMUL, GELU], [fused_matmul(100, 80)], "equal"),
    "no product": ([MATMUL, GELU], [custom(X, X)], "unequal"),
    "no product, no shapes": ([MATMUL, GELU], [custom(None, None)], "unequal"),
    "no shapes, no counters": ([MATMUL, GELU], [custom(None, None, **BLIND)], "unverified"),
    "no shapes, on a vector core": ([MATMUL, GELU], [custom(None, None, counters=False)], "unequal"),
    "a product on the vector unit": ([MATMUL, GELU], [custom(MATMUL.inputs, X)], "unverified"),
    "a product, by its operands": ([MATMUL, GELU], [custom(MATMUL.inputs, X, **BLIND)], "equal"),
    "a product from nowhere": ([vec("Neg"), GELU], [product(64, 256, 256)], "unverified"),
    "a gated product": (
        [MATMUL, vec("SwiGlu", outputs=HALF)],
        [cube("my_kernel", 9, MATMUL.inputs, HALF)],
        "equal",
    ),
    "packed projections": ([product(64, 256, n) for n in (256, 64, 64)], [product(64, 256, 384)], "equal"),
    "v is dropped": ([product(64, 256, n) for n in (256, 64, 64)], [product(64, 256, 320)], "unequal"),
    "two products": (FFN, [cube("FFN", 9, f"{X};256,1024;1024,256", X)], "equal"),
    "one of two products": (FFN, [cube("FFN", 9, f"{X};256,1024", X)], "unequal"),
    "attention": (EAGER, [attention("1,4,512,64")], "equal"),
    "attention, heads second": (EAGER, [attention("1,512,4,64", "1,512,4,64")], "equal"),
    "attention, packed heads": (EAGER, [attention("512,256", "512,256")], "unverified"),
    "half the keys": (EAGER, [attention("1,4,256,64")], "unequal"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_status(name):
    before, after, status = CASES[name]
    assert check(before, after).status == status


@pytest.mark.parametrize(
    ("macs", "status"), [(981, "equal"), (979, "unequal"), (1019, "equal"), (1021, "unequal")]
)
def test_macs_may_differ_by_two_percent(macs, status):
    assert compare_work(Work(macs=1000, cubes=1), Work(macs=macs, cubes=1)).status == status


@pytest.mark.parametrize("side", [0, 1])
def test_macs_that_the_output_does_not_confirm_void_nothing(side):
    works = [Work(macs=1000, cubes=1), Work(macs=500, cubes=1)]
    works[side].unconfirmed_cubes = 1
    assert compare_work(*works).status == "unverified"


@pytest.mark.parametrize(
    ("rows", "exact", "averaged"),
    [(100, "equal", "equal"), (99, "unequal", "equal"), (97, "unequal", "unequal")],
)
def test_shapes_that_vary_need_agree_only_within_two_percent(rows, exact, averaged):
    works = [work_of(read([custom(f"{n},8", f"{n},8")])) for n in (100, rows)]
    assert (compare_work(*works).status, compare_work(*works, averaged=True).status) == (exact, averaged)


@pytest.mark.parametrize(
    ("calls", "status"), [((2, 1), "unequal"), ((2, 2), "unverified"), ((2, 3), "unverified")]
)
def test_without_shapes_only_the_calls_can_be_counted(calls, status):
    assert compare_work(Work(), Work(without_inputs=1, without_outputs=1), calls).status == status


def test_training_needs_the_statistics():
    before, after = read([vec("Neg"), STATS]), read([custom(f"{X};256", X)])
    assert compare_work(work_of(before, trains=True), work_of(after, trains=True)).status == "unverified"


@st.composite
def fusions(draw):
    """One or two chains on tensors of their own, and the inputs and results that they really have."""
    kernels, inputs, results = [], [], []
    for chain, rows in enumerate(
        draw(st.lists(st.sampled_from([32, 64, 96]), min_size=1, max_size=2, unique=True))
    ):
        width = 256 + 16 * chain
        shape = f"{rows},{width}"
        if not chain and draw(st.booleans()):
            kernels.append(product(rows, 48, width))
            inputs += kernels[-1].inputs.split(";")
        else:
            inputs.append(shape)
        for op in draw(
            st.lists(
                st.sampled_from(["Add", "Mul", "Sigmoid", "Relu", "RmsNorm"]),
                min_size=2,
                max_size=4,
                unique=True,
            )
        ):
            second = {
                "Add": [shape],
                "Mul": [draw(st.sampled_from([shape, str(width)]))],
                "RmsNorm": [str(width)],
            }.get(op, [])
            results += (
                [shape]
                if op == "RmsNorm" and kernels and kernels[-1].op == "Add" and kernels[-1].outputs == shape
                else []
            )
            kernels.append(vec(op, 10, ";".join([shape, *second]), shape))
            inputs += second
        results.append(shape)
    return kernels, inputs, results


@given(fusions(), st.data())
def test_dropping_an_input_a_result_or_the_cube_is_never_equal(fusion, data):
    kernels, inputs, results = fusion
    mac = 0.5 if kernels[0].mac else 0

    def work(inputs, results, mac=mac):
        fused = custom(";".join(inputs), ";".join(results), mac=mac)
        return only(review([*kernels, *CONTROLS], [fused, *CONTROLS], steps=1)).work

    def less_one(tensors):
        at = data.draw(st.integers(0, len(tensors) - 1))
        return tensors[:at] + tensors[at + 1 :]

    assert work(inputs, results) != "unequal"
    assert work(less_one(inputs), results) != "equal"
    assert work(inputs, less_one(results)) != "equal"
    assert not mac or work(inputs, results, mac=0) != "equal"
