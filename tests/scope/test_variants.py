"""Mathematics that is near an operator's: the call says what differs, or is not named."""

import pytest

from programs import SCALAR, WALL, t, written
from spellings import rms_norm
from support import plan

X, HEADS, SCORES = (64, 256), (2, 8, 32, 64), (2, 8, 32, 32)
ATTENTION = "npu_fused_infer_attention_score"


def calls(write):
    items = plan([*written(write).kernels, WALL], chip="A2", min_step_pct=0).plan
    return {item.call.rsplit(".", 1)[-1]: item for item in items if item.call}


def attention(k, logits=lambda k, s: k("Mul", s, SCALAR), softmax=lambda k, s: k("SoftmaxV2", s)):
    probabilities = softmax(k, logits(k, k("BatchMatMulV2", t(*HEADS), t(2, 8, 64, 32), to=SCORES)))
    k("BatchMatMulV2", probabilities, t(*HEADS), to=HEADS)
    return probabilities


def less_their_max(k, scores):
    return k("Sub", scores, k.reduce("ReduceMax", scores))


def softmax_by_hand(k, scores):
    exp = k("Exp", less_their_max(k, scores))
    return k("RealDiv", exp, k.reduce("ReduceSum", exp))


def projections(k, *bias):
    x = k.norm("RmsNorm", t(*X))
    for _ in range(2):
        k.linear(x, 128, "MatMulV2", *bias)


def gated(k, axis):
    packed = k("Exp", t(4, 16, 32))
    shape = (4, 16, 16) if axis == -1 else (4, 8, 32)
    k("Mul", k("Swish", k("Slice", packed, to=shape)), k("Slice", packed, to=shape))


def over_root(k, epsilon_first):
    x = t(*X)
    mean = k.reduce("ReduceMean", k("Pows", x, SCALAR))
    root = k("Sqrt", k("Add", mean, SCALAR)) if epsilon_first else k("Add", k("Sqrt", mean), SCALAR)
    return k("RealDiv", x, root)


def feed_forward(k, activation):
    k.linear(k(activation, k.linear(t(*X), 512, "MatMulV2", t(512))), 256)


def quantised_gelu(k, *quantiser):
    k(quantiser[0], k("Gelu", t(*X)), *quantiser[1:], dtype="INT8")


# The call, what it must say, a program that needs those words, and one that does not.
SAID = [
    (ATTENTION, "scale is 1.0 if", lambda k: attention(k, lambda k, s: s), attention),
    (
        ATTENTION,
        "cannot clamp",
        lambda k: attention(k, lambda k, s: k("ClipByValue", s)),
        attention,
    ),
    (ATTENTION, "does not return", lambda k: k.reduce("ReduceMean", attention(k)), attention),
    ("linear", "packed_bias", lambda k: projections(k, t(128)), projections),
    ("linear", "a Parameter in place of", lambda k: (projections(k), k.trains()), projections),
    ("npu_swiglu", "dim=dim", lambda k: gated(k, 1), lambda k: gated(k, -1)),
    (
        "npu_swiglu",
        "joining gate and up costs a copy",
        lambda k: k("Mul", k.norm("RmsNorm", t(*X)), k("Swish", k.linear(t(64, 32), 256))),
        lambda k: k("Mul", k.linear(t(64, 32), 256), k("Swish", k.linear(t(64, 32), 256))),
    ),
    ("npu_rms_norm", "epsilon after the root", lambda k: over_root(k, False), lambda k: over_root(k, True)),
    (
        "npu_gelu_quant",
        'quant_mode="static"',
        lambda k: quantised_gelu(k, "AscendQuantV2", t(1)),
        lambda k: quantised_gelu(k, "DynamicQuant"),
    ),
    ("npu_ffn", '"relu", bias1', lambda k: feed_forward(k, "Relu"), lambda k: feed_forward(k, "Gelu")),
    (
        "addmm",
        "beta=beta",
        lambda k: k("Axpy", k.linear(t(*X), 128), t(128)),
        lambda k: k("Add", k.linear(t(*X), 128), t(128)),
    ),
]


@pytest.mark.parametrize(("call", "words", "differs", "plain"), SAID, ids=[each[1] for each in SAID])
def test_the_call_says_what_differs(call, words, differs, plain):
    said = [" ".join((*item.conditions, item.snippet)) for item in (calls(differs)[call], calls(plain)[call])]
    assert [words in text for text in said] == [True, False]


def values_first(k):
    probabilities = k("SoftmaxV2", k("BatchMatMulV2", t(*HEADS), t(2, 8, 64, 32), to=SCORES))
    k("BatchMatMulV2", t(2, 8, 64, 32), probabilities, to=(2, 8, 64, 32))


def router(k, to):
    k("TopKV2", k("SoftmaxV2", t(*X)), to=to, also=[t(*to, dtype="INT32")])


NOT_NAMED = [
    (ATTENTION, values_first, attention),
    (
        "npu_add_rms_norm",
        lambda k: k.norm("RmsNorm", k("Axpy", t(*X), t(*X))),
        lambda k: k.norm("RmsNorm", k("Add", t(*X), t(*X))),
    ),
    (
        "addmm",
        lambda k: k("Add", k("RealDiv", SCALAR, k.linear(t(*X), 128)), t(128)),
        lambda k: k("Add", k("RealDiv", k.linear(t(*X), 128), SCALAR), t(128)),
    ),
    ("npu_moe_gating_top_k_softmax", lambda k: router(k, (8, 256)), lambda k: router(k, (64, 8))),
]


@pytest.mark.parametrize(("call", "other", "own"), NOT_NAMED, ids=[each[0] for each in NOT_NAMED])
def test_other_mathematics_is_not_named(call, other, own):
    assert (call in calls(other), call in calls(own)) == (False, True)


def normalised(k):
    x = t(*X)
    k("Mul", k("Mul", k("RealDiv", x, k("ClipByValue", k.reduce("LpNormV2", x))), SCALAR), t(256))


def silu_by_exp(k):
    gate = t(*X)
    k("Mul", k("RealDiv", gate, k("Add", k("Exp", k("Neg", gate)), SCALAR)), t(*X))


@pytest.mark.parametrize(
    ("call", "write"),
    [
        (ATTENTION, lambda k: attention(k, less_their_max)),
        (ATTENTION, lambda k: attention(k, softmax=softmax_by_hand)),
        ("npu_rms_norm", normalised),
        ("npu_swiglu", silu_by_exp),
    ],
)
def test_another_spelling_is_one_whole_call(call, write):
    assert len(calls(write)[call].members) == len(written(write).kernels)


def test_a_condition_that_changes_the_call_names_its_sites():
    def write(k):
        rms_norm(k, t(*X))
        k.kernels.append(WALL)
        k("Mul", over_root(k, True), k("Add", t(256), SCALAR))

    # Six kernels and a wall come first, and each of three steps has one site of each kind.
    item = calls(write)["npu_rms_norm"]
    assert "added to the weight must be 1 (at 3 of 6 sites, the first from row 7)" in " ".join(
        item.conditions
    )
    plain, one_plus = item.snippet.split("# For 3 of 6 sites, the first from row ")[1:]
    assert (plain[:2], "1 + " in plain, one_plus[:2], "1 + " in one_plus) == ("0:", False, "7:", True)


@pytest.mark.parametrize("heads", [1, 8])
def test_a_gate_for_each_head_is_no_split_of_the_whole_row(heads):
    def write(k):
        packed = k.linear(t(64, 128), 512).view(64, heads, 512 // heads)
        k("Mul", k("Swish", k.half(packed)), k.half(packed))

    [item] = [item for item in plan([*written(write).kernels, WALL]).plan if item.operator == "SwiGlu"]
    assert any("alternate in groups" in text for text in item.conditions) == (heads > 1)


@pytest.mark.parametrize("groups", [1, 2])
def test_axial_rope_is_called_for_each_group(groups):
    def write(k):
        x, table = t(2, 8, 32, 64), t(1, 1, 32, 64)
        straight, grouped = k("Mul", x, table), x.view(2, 8, 32, groups, 64 // groups)
        turned = k("ConcatD", k("Neg", k.half(grouped)), k.half(grouped), to=grouped.shape)
        k("Add", straight, k("Mul", turned.view(*x.shape), table))

    [item] = [item for item in plan([*written(write).kernels, WALL]).plan if "RoPE" in item.title]
    assert ("Each group of a head" in item.snippet) == (groups > 1)
