"""Which kernels become a unit."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_fusionscope.analysis.lookup import find_units

from made_up import capture_rows, collective, cube, write_rows
from strategies import kernels
from support import X, analysis_of, chains, load, made, plan, refused, unit, vec, workings_of

Y, ROW, TWO = "64,32", "64,1", f"{X};{X}"
MATMUL = cube("MatMul", 50, f"{Y};32,256", X)
CONV = cube("Conv2D", 50, "1,3,8,8;4,3,1,1", X)
ATTENTION = cube("FlashAttentionScore", 50, "9,9", "9,9")
ADD, NORM = vec("Add", inputs=TWO), vec("RmsNorm", inputs=f"{X};256")


def scalar(op, shape=X):
    return vec(op, inputs=f"{shape};", outputs=shape)


def test_a_link_survives_a_view_and_an_unrelated_kernel():
    assert chains(plan([vec("Relu"), vec("Abs", 10, "7", "7"), vec("Neg", 10, "16384", "16384")])) == [
        "Relu+Neg"
    ]


def test_another_dtype_is_no_link():
    assert refused(plan([MATMUL, vec("Relu", dtype="FLOAT")])) == {("no-link", "MatMul+Relu")}


def test_a_loop_over_tensors_is_no_chain():
    analysis = plan([scalar("Mul"), scalar("Mul"), ATTENTION])
    assert (chains(analysis), refused(analysis)) == ([], {("weak-link", "Mul+Mul")})


def test_attention_is_never_crossed():
    assert refused(plan([vec("Relu"), ATTENTION, vec("Neg")])) == {("crosses-attention", "Relu+Neg")}


def test_communication_is_a_boundary_only_when_compute_waits():
    assert refused(plan([vec("Relu"), collective(100), vec("Neg")])) == {
        ("crosses-communication", "Relu+Neg")
    }
    assert chains(plan([vec("Relu"), collective(8, alongside=True), vec("Neg")])) == ["Relu+Neg"]


def test_a_unit_is_convex():
    outside = vec("TopKV2", outputs=Y)
    assert ("not-convex", "Relu+Mul") in refused(plan([vec("Relu"), outside, vec("Mul", inputs=f"{X};{Y}")]))


@pytest.mark.parametrize(("cube_us", "rule"), [(50, "4a"), (3, "4b")])
def test_a_cube_of_any_size_leads_its_linked_chain(cube_us, rule):
    [found] = plan([MATMUL.but(us=cube_us), vec("Relu"), vec("Neg")]).units
    assert (found.chain, found.rule) == ("MatMul+Relu+Neg", rule)


def test_no_unit_spans_two_cubes():
    second = cube("MatMul", 50, f"{X};256,8", "64,8")
    assert chains(plan([MATMUL, vec("Relu"), second, vec("Tanh", 10, "64,8", "64,8")])) == [
        "MatMul+Relu",
        "MatMul+Tanh",
    ]


@pytest.mark.parametrize("op", ["Slice", "RmsNorm", "RotaryMul", "ReduceSum"])
def test_a_cube_stops_before(op):
    assert refused(plan([MATMUL, vec(op)])) == {("epilogue-stops", f"MatMul+{op}")}


def test_the_ready_made_operator_wins_and_the_rival_keeps_its_residual():
    analysis = plan([MATMUL, vec("Neg"), ADD, NORM])
    assert sorted(chains(analysis)) == ["Add+RmsNorm", "MatMul+Neg"]
    # Without the Add it is MatMul+Neg: 60 us less the Cube's 50.
    assert unit(analysis, "MatMul+Neg+Add").residual_us == 10


def test_a_refused_winner_frees_its_kernels():
    analysis = plan([MATMUL, ADD.but(us=20), NORM.but(us=0.2, launch_us=0)])
    assert chains(analysis) == ["MatMul+Add"]
    assert ("below-share", "Add+RmsNorm") in refused(analysis)


def test_an_add_on_the_weight_is_not_the_residual():
    assert unit(plan([scalar("Add", "256"), NORM]), "Add+RmsNorm").operator_name == "GemmaRmsNorm"


def test_table_2_holds_a_merge_as_an_increment():
    analysis = plan([vec("Neg"), NORM, vec("RotaryMul")])
    [first, merge] = analysis.units
    assert (first.chain, merge.parts, merge.table) == ("Neg+RmsNorm", (first.name, "RotaryMul"), 2)
    # Both floors are 8 us (Neg less its store; also launch + 3 x vec), so the third kernel's 10 us all go.
    assert (first.saved_us["L0+"], merge.saved_us["L0+"]) == ((6, 12), (5, 10))


def test_a_fused_kernel_is_carried_and_missing_sites_are_noticed():
    fused = vec("AddRmsNorm", inputs="5,5;5,5;5", outputs="5,5")
    assert plan([fused, ATTENTION]).blocks[0].carried[0].at_every_site
    assert not plan([fused, ATTENTION, ADD, NORM]).blocks[0].carried[0].at_every_site


def test_order_alone_suffices_only_for_a_pattern():
    blind = [vec(op, inputs=None, outputs=None) for op in ("Relu", "Neg", "Add", "RmsNorm")]
    [found] = plan(blind).units
    assert (found.chain, found.evidence) == ("Add+RmsNorm", ("order",))


def test_what_is_left_of_a_rival_needs_more_than_order_too():
    blind = [k.but(inputs=None, outputs=None) for k in (MATMUL, vec("Cast"), ADD, vec("LayerNormV3"))]
    assert chains(plan(blind)) == ["Add+LayerNormV3"]


MEAN = vec("ReduceMean", outputs=ROW)
NORMALISE = [
    scalar("Add", ROW),
    vec("Rsqrt", 10, ROW, ROW),
    vec("Mul", inputs=f"{X};{ROW}"),
    vec("Mul", inputs=f"{X};256"),
]
HALF, C = "64,128", "256"
BATCH_NORM = [
    *(scalar("Add", C), vec("Rsqrt", 10, C, C)),
    *(vec(op, 10, f"{C};{C}", C) for op in ("Mul", "Mul", "Sub")),
    *(vec(op, inputs=f"{X};{C}") for op in ("Mul", "Add")),
]
CATALOGUE = {
    "RMSNorm": [scalar("Pows"), MEAN, *NORMALISE],
    "LayerNorm": [
        MEAN,
        vec("Sub", inputs=f"{X};{ROW}"),
        vec("Square"),
        MEAN,
        *NORMALISE,
        vec("Add", inputs=f"{X};256"),
    ],
    "GELU": [scalar("RealDiv"), vec("Erf"), scalar("Add"), vec("Mul", inputs=TWO), scalar("Mul")],
    "GELU tanh": [
        scalar("Pows"),
        scalar("Mul"),
        ADD,
        scalar("Mul"),
        vec("Tanh"),
        scalar("Add"),
        vec("Mul", inputs=TWO),
    ],
    "GELU sigmoid": [scalar("Mul"), vec("Sigmoid"), vec("Mul", inputs=TWO)],
    "SwiGLU": [vec("Swish"), vec("Mul", inputs=TWO)],
    "RoPE": [
        *(vec("Mul", inputs=f"{X};256"), vec("Slice", outputs=HALF), vec("Neg", 10, HALF, HALF)),
        *(vec("ConcatD", inputs=f"{HALF};{HALF}"), vec("Mul", inputs=f"{X};256"), ADD),
    ],
    "Add+norm": [ADD, vec("LayerNormV3")],
    "norm+scale+shift": [vec("LayerNormV3"), vec("Mul", inputs=f"{X};256"), vec("Add", inputs=f"{X};256")],
    "norm+quantise": [NORM, vec("DynamicQuant", out_dtype="INT8")],
    "activation+quantise": [vec("SwiGlu"), vec("AscendQuantV2", out_dtype="INT8")],
    "layout chain": [vec("Transpose"), vec("TransData", outputs="4,16,16,16")],
    "Conv+BN+ReLU": [CONV, vec("BNInfer"), vec("Relu")],
    "Conv+BN+ReLU decomposed": [CONV, *BATCH_NORM, vec("Relu")],
    "Conv+Add+ReLU": [CONV, ADD, vec("Relu")],
    "MatMul+Softmax": [MATMUL, scalar("Mul"), vec("SoftmaxV2")],
    "MatMul+LayerNorm": [MATMUL, vec("LayerNormV3")],
    "MatMul+GELU": [MATMUL, vec("Gelu")],
    "MatMul+Add": [MATMUL, ADD],
}


@pytest.mark.parametrize("name", CATALOGUE)
def test_the_catalogue(name):
    [found] = plan(CATALOGUE[name]).units
    assert (found.pattern, len(found.members)) == (
        name if name == "layout chain" else name.split()[0],
        len(CATALOGUE[name]),
    )


def test_a_scaled_silu_is_no_swiglu():
    assert plan([vec("Swish"), scalar("Mul")]).units[0].pattern is None


def test_only_a_bias_has_a_ready_made_matmul_add():
    assert plan([MATMUL, ADD]).units[0].operator is None
    assert "addmm" in plan([MATMUL, vec("Add", inputs=f"{X};256")]).units[0].operator


def test_hazards():
    assert "mixed dtypes" in " ".join(plan([MATMUL, ADD.but(dtype="FLOAT16;FLOAT")]).units[0].hazards)
    assert "running max" in " ".join(plan(CATALOGUE["MatMul+Softmax"]).units[0].hazards)
    assert "rounding" in " ".join(plan([vec("Relu"), vec("Cast")]).units[0].hazards)


def test_fold_is_for_inference_only():
    assert plan(CATALOGUE["Conv+BN+ReLU"]).units[0].action == "fold"
    assert plan([*CATALOGUE["Conv+BN+ReLU"], vec("ReluGrad", 10, "3", "3")]).units[0].action == "fuse"


def test_a_round_trip_is_deleted():
    tiled = "16,4,16,16"
    [advice] = plan([vec("TransData", outputs=tiled), vec("TransData", inputs=tiled)]).units[0].advice
    assert (advice.action, advice.removes_us) == ("delete", 20)


def test_a_table_is_hoisted_only_from_repeated_layers():
    table = [vec("Cos"), vec("Cast", out_dtype="DT_BF16"), ATTENTION]
    assert analysis_of(made([table * 3])).units[0].action == "hoist"
    assert plan(table).units[0].action == "fuse"


def test_a_named_chain_is_priced_on_the_users_word():
    step = [vec("Relu", inputs=None, outputs=None), vec("Neg", inputs=None, outputs=None), ATTENTION]
    workings = workings_of(made([step] * 3))
    [declared] = find_units(workings.blocks, "Relu+Neg")
    assert (chains(workings.analysis), declared.saved_us["L0+"], "declared" in declared.evidence) == (
        [],
        (6, 12),
        True,
    )
    assert find_units(workings.blocks, "Neg+FlashAttentionScore")[0].code == "crosses-attention"


@given(st.lists(kernels(), min_size=2, max_size=14), st.integers(1, 4), st.randoms(use_true_random=False))
def test_invariants(tmp_path, body, repeats, rng):
    step = body * repeats
    rows = list(capture_rows([step, step]))
    workings = workings_of(load(write_rows(tmp_path / "ordered.csv", rows)))
    analysis, graphs = workings.analysis, {block.name: block.view.graph for block in workings.blocks}
    assert not analysis.problems
    listed = [row for each in analysis.units if each.table == 1 for site in each.rows for row in site]
    assert len(listed) == len(set(listed))
    for each in analysis.units:
        assert each.members.count("MatMul") <= 1
        assert (
            0
            < each.saved_us["L0+"][1]
            <= each.duration_us
            <= sum(max(k.us for k in body if k.op == op) for op in each.members)
        )
        for site in each.rows:
            assert site[0] // len(step) == site[-1] // len(step)
            assert "IncreFlashAttention" not in [row[4] for row in rows[site[0] : site[-1] + 1]]
        for site in each.sites:
            assert_convex(graphs[each.block], site)

    order = rng.sample(range(len(rows)), len(rows))
    shuffled = analysis_of(load(write_rows(tmp_path / "shuffled.csv", [rows[at] for at in order])))
    assert [
        (u.name, u.saved_us, [[order[row] for row in site] for site in u.rows]) for u in shuffled.units
    ] == [(u.name, u.saved_us, u.rows) for u in analysis.units]


def assert_convex(graph, site):
    ancestors = []
    for links in graph.inputs:
        producers = {link.producer for link in links if link.producer >= 0}
        ancestors.append(producers.union(*(ancestors[producer] for producer in producers)))
    feeding = set().union(*(ancestors[member] for member in site)) - set(site)
    assert not any(ancestors[outsider] & set(site) for outsider in feeding)
