"""Each ready-made operator is named where it fits, and only there."""

import csv
from importlib import import_module

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fusionscope.backends.ascend.calls import COMPOSED, DECOMPOSED
from pytest_fusionscope.catalogue.ready_made import ReadyMade

from programs import SCALAR, WALL, Program, operators_in, t, written
from spellings import SPELLINGS, X, rms_norm
from support import chains, plan, vec

for family in ("experts", "quantised", "serving"):
    import_module(f"spellings_{family}")
CATALOGUE = [each for each in (*DECOMPOSED, *COMPOSED) if isinstance(each, ReadyMade)]


def kernels_of(name, miss=False):
    return written(SPELLINGS[name], miss=miss, name=name).kernels


def named(name, miss=False, **settings):
    found = operators_in(kernels_of(name, miss), **settings)
    wanted = (name.split()[0], name.endswith("backward"))
    return [each for each in found if (each.kernel, each.is_backward) == wanted]


@pytest.mark.parametrize("name", SPELLINGS)
def test_it_is_named_with_all_of_its_kernels(name):
    bystanders = ("ReluGrad", "Relu", "hcom_") if "Reduce" in name or "Gather" in name else ("ReluGrad",)
    own = [kernel.op for kernel in kernels_of(name) if not kernel.op.startswith(bystanders)]
    # The slice that cuts out the rotated part stays.
    assert [list(each.members) for each in named(name) if each.fits] == [
        own[1:] if "partial" in name else own
    ]


@pytest.mark.parametrize("name", SPELLINGS)
def test_its_near_miss_is_not_named(name):
    assert [each.members for each in named(name, miss=True) if each.fits] == []


def test_every_operator_has_a_spelling():
    assert {each.kernel for each in CATALOGUE} == {name.split()[0] for name in SPELLINGS}


# The vendor's sources show these too, which the table lacks.
FURTHER_CHIPS = {
    "ApplyRotaryPosEmb": ["950", "310P"],
    "FastGelu": ["A3"],
    "FlashAttentionScore": ["A3"],
    "GeluMul": ["310P", "910A"],
    "GroupedMatmulAdd": ["950"],
    "QuantBatchMatmulV3": ["950"],
    "RotaryPositionEmbedding": ["950"],
}


@pytest.mark.parametrize("name", FURTHER_CHIPS)
def test_an_operator_is_listed_for_the_chips_that_its_source_shows(name):
    listed = {chip for each in CATALOGUE if each.kernel == name for chip in each.chips}
    assert listed >= set(FURTHER_CHIPS[name])


def test_the_catalogue_agrees_with_the_published_table(outside_data):
    with (outside_data("operators") / "ready_made.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    for row in rows:
        name = row["operator"].split()[0]
        alike = [each for each in CATALOGUE if row["python_call"] == each.call or each.kernel == name]
        alike.sort(key=lambda each: each.call != row["python_call"])
        assert alike, name
        if row["chips"][0] not in "an":  # not "any", "not found" or "not checked"
            assert set(alike[0].chips) <= {*row["chips"].split(), *FURTHER_CHIPS.get(name, ())}, name
        if row["backward"]:
            assert bool(alike[0].backward) == (row["backward"] == "yes"), name


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("AddRmsNorm", "AddRmsNorm, but the Add is a broadcast bias"),
        ("FusedMatMul", "FusedMatMul, but with GELU it takes no bias"),
        ("SwiGluQuant", "SwiGluQuant, but gate and up together are wider than 8,192"),
        ("FlashAttentionScore", "FlashAttentionScore, but the logits are soft-capped with a Tanh"),
        ("RmsNorm by division", "RmsNorm, but the mean is not over the last axis"),
    ],
)
def test_the_nearest_miss_says_why(name, nearest):
    assert [each.nearest_miss for each in named(name, miss=True)] == [nearest]


@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("FusedMatMul", "Ascend 950 only"),
        ("RotaryPositionEmbedding interleaved", 'rotary_mode="interleave"'),
        ("RotaryPositionEmbedding partial", "pass the part that turns"),
        ("SwiGlu from a Sigmoid", "confirm that Sigmoid and Mul read one tensor"),
        ("Gelu with a Tanh", 'approximate="tanh"'),
    ],
)
def test_what_cannot_be_checked_is_a_condition(name, condition):
    [found] = named(name)
    assert condition in " ".join((*found.conditions, found.snippet))


def test_the_chip_settles_a_condition_either_way():
    [fits], [misses] = named("FusedMatMul", chip="950"), named("FusedMatMul", chip="A2")
    assert fits.fits
    assert not [text for text in fits.conditions if "950" in text]
    assert misses.nearest_miss == "FusedMatMul, but it is listed for Ascend 950 only, and the chip is A2"
    assert [named("Gelu", chip=chip)[0].call for chip in ("A2", "A3")] == [
        "torch_npu.npu_gelu",
        "torch.nn.functional.gelu",
    ]


@pytest.mark.parametrize(("name", "lacks_one"), [("AddRmsNorm", True), ("AddLayerNorm", False)])
def test_training_brings_a_backward_only_where_there_is_none(name, lacks_one):
    program = written(SPELLINGS[name], miss=False, name=name)
    assert operators_in(program.kernels)[0].site_snippets[0].snippet.definitions == ()
    program.trains()
    assert ("autograd.Function" in operators_in(program.kernels)[0].snippet) == lacks_one


def test_an_operator_outside_table_1_is_not_offered_again_in_fragments():
    assert plan([*kernels_of("FusedInferAttentionScore"), WALL]).units == []
    [capped] = plan([*kernels_of("FusedInferAttentionScore", miss=True), WALL]).units
    assert (capped.pattern, capped.operator) == ("MatMul+Softmax", None)


def test_a_larger_operator_takes_the_place_of_the_one_inside_it():
    assert [each.kernel for each in operators_in(kernels_of("AddRmsNorm decomposed"))] == ["AddRmsNorm"]
    missed = operators_in(kernels_of("AddRmsNorm decomposed", miss=True))
    assert [(each.kernel, each.fits) for each in missed] == [
        ("AddRmsNorm", False),
        ("RmsNorm", True),
    ]


def test_a_name_that_is_used_twice_must_be_one_tensor():
    k = Program()
    gate, mask, scale = (k(op, t(7), to=X) for op in ("Exp", "Cos", "Sin"))
    k("Mul", k("Mul", k("Sigmoid", scale), mask), gate)
    assert operators_in(k.kernels) == []


def test_without_shapes_a_match_rests_on_order_and_says_so():
    [found] = operators_in([kernel.but(inputs=None, outputs=None) for kernel in kernels_of("AddRmsNorm")])
    assert found.evidence == "order"
    assert "both operands of the Add must have one shape" in found.conditions


def test_a_saturated_member_does_not_sink_its_chain():
    k = Program()
    k("Erf", k("Neg", k("Relu", t(*X))), vec=0.95, load=0.05, store=0.05)
    k.kernels[-1] = k.kernels[-1].but(us=500)
    assert chains(plan([*k.kernels, WALL])) == ["Relu+Neg"]


@given(st.randoms(use_true_random=False))
def test_any_order_that_respects_the_dataflow_gives_the_same_operators(rng):
    """Each strand has sizes of its own, and within one no two results of a size wait to be read."""
    k = Program()
    rms_norm(k, k("Add", t(4, 64), t(4, 64)))
    k("DynamicQuant", k("SwiGlu", t(6, 200), to=(6, 100)), dtype="INT8")
    k("Add", k("Mul", k("LayerNormV3", t(1, 9, 70)), k("Add", t(1, 1, 70), SCALAR)), t(1, 1, 70))
    k("NLLLoss", k("LogSoftmaxV2", t(11, 50)), t(11, dtype="INT64"), to=())
    k("Add", k.linear(t(13, 32), 48), t(48))
    expected = {
        ("AddRmsNorm", (0, 1, 2, 3, 4, 5, 6)),
        ("SwiGluQuant", (7, 8)),
        ("AdaLayerNorm", (9, 10, 11, 12)),
        ("CrossEntropyLoss", (13, 14)),
        ("MatMulV3", (15, 16)),
    }
    order = []
    while ready := [at for at, reads in enumerate(k.reads) if at not in order and reads <= set(order)]:
        order.append(rng.choice(ready))
    found = operators_in([k.kernels[at] for at in order])
    sites = {(each.kernel, tuple(sorted(order[row] for row in each.row_matrix[0]))) for each in found}
    assert sites == expected


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(sorted(SPELLINGS)), min_size=1, max_size=3), st.randoms(use_true_random=False)
)
def test_damaged_programs_give_a_consistent_plan(names, rng):
    def damaged(kernel):
        side = rng.choice(["inputs", "outputs"])
        slots = (getattr(kernel, side) or "").split(";")
        slots[rng.randrange(len(slots))] = rng.choice(["", "1", "0,4", "-1,4", "64,256", "16384"])
        cell = rng.choice([None, ";".join(slots), ";".join(slots), slots[0]])
        return kernel.but(**{side: cell}) if rng.random() < 0.2 else kernel

    step = [damaged(kernel) for name in names for kernel in kernels_of(name) if rng.random() > 0.03]
    analysis = plan([vec("Abs"), *step] * rng.choice([1, 3]), structure_only=rng.random() < 0.5)
    assert not analysis.problems
    exclusive = (each for block in analysis.blocks for each in block.operators if each.exclusive)
    rows = [row for each in exclusive for row in each.row_matrix.ravel().tolist()]
    assert len(rows) == len(set(rows))
