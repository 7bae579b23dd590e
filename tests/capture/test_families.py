import csv

import pytest

from made_up import collective, cube, write_capture
from support import X, chains, made, plan, unit, vec


@pytest.mark.parametrize(
    ("kernel", "family"),
    [
        (vec("Relu"), "activation"),
        (vec("Relu", core="AI_CPU", counters=False), "other"),
        (vec("Mystery"), "unknown"),
        (cube("Mystery", 10, X, X), "unknown"),
        (vec("AutomaticBufferFusionOp", name="Swish_0Mul_0"), "activation"),
        (vec("Square", name="Pow_1/SquareReduceMean_1"), "reduction"),
        (vec("AutomaticBufferFusionOp", name="Mystery_0Mul_0"), "fused"),
        (cube("FlashAttentionScore", 10, X, X), "attention"),
        (collective(10), "communication"),
        (vec("Mystery", core="CCU", counters=False), "communication"),
        (vec("Relu", core="DPU", counters=False), "other"),
        (collective(10, core="DPU"), "communication"),
    ],
)
def test_the_frame_shows_the_family_that_the_rules_use(kernel, family):
    assert made([[kernel, vec("Neg")]]).frame["family"].tolist() == [family, "elementwise"]


def test_one_launch_without_counters_is_as_opaque_as_the_others():
    custom = cube("Mystery", 10, X, X)
    assert made([[custom, custom.but(counters=False), custom]]).strangers.opaque.tolist() == [True] * 3


@pytest.mark.parametrize(
    "stranger",
    [
        cube("Mystery", 10, "9,9", "9,9"),
        cube("my_kernel", 10, "9,9", "9,9"),
        cube("MysteryGelu", 10, "9,9", "9,9"),
        vec("Mystery", 10, "9,9", "9,9", core="MIX_AIV"),
        vec("Mystery", 5000, "9,9", "9,9", vec=0.001, load=0.002, store=0.001),
        vec("Mystery", 10, "9,9", "9,9", core="N/A", counters=False),
    ],
    ids=["Cube", "custom Cube", "Cube under a Vec name", "mixed", "idle", "no evidence"],
)
def test_a_stranger_that_may_be_attention_or_a_collective_is_a_wall(stranger):
    crossed = plan([vec("Relu"), stranger, vec("Neg")], structure_only=True)
    assert (chains(crossed), unit(crossed, "Relu+Neg").code) == ([], "unknown-operator")
    assert "fusionscope_operator_families" in unit(crossed, "Relu+Neg").reason
    assert (
        chains(plan([vec("Relu"), stranger.but(inputs=X, outputs=X), vec("Neg")], structure_only=True)) == []
    )


@pytest.mark.parametrize("op", ["Frobnicate", "my_gate_kernel"])
def test_a_custom_vec_kernel_joins_with_a_hazard(op):
    [found] = plan([vec("Relu"), vec(op)]).units
    assert found.chain == f"Relu+{op}"
    assert any(hazard.startswith(f"{op} is taken for your own") for hazard in found.hazards)


def test_unknown_operators_are_listed_with_their_share(command, tmp_path):
    write_capture(tmp_path / "run", [[vec("Relu", 50), vec("Small<b>", 10), vec("Large", 40)]] * 3)
    [capture] = command("analyze", "run", "--json", "--out", "out").json["captures"]
    assert capture["unknown_operators"] == [
        {"op": "Large", "time_pct": 40},
        {"op": "Small<b>", "time_pct": 10},
    ]
    assert "Large 40.0%, Small<b> 10.0%" in command("analyze", "run").out
    assert "Small<b>" not in next((tmp_path / "out").glob("*.html")).read_text("utf-8")


@pytest.fixture(scope="module")
def kernel_types(outside_data):
    with (outside_data("operators") / "names.tsv").open() as file:
        return {row["type"]: row["model_labelled_family"] for row in csv.DictReader(file, delimiter="\t")}


def test_under_a_tenth_of_public_types_are_unknown(kernel_types):
    families = made([[vec(op) for op in kernel_types]]).frame["family"]
    assert (families == "unknown").mean() < 0.1


@pytest.mark.parametrize("maker", [vec, cube])
def test_no_public_attention_or_collective_joins_a_unit(kernel_types, maker):
    walls = [op for op, family in kernel_types.items() if family in ("attention", "fused-communication")]
    step = [kernel for op in walls for kernel in (vec("Relu"), maker(op, 10, X, X), vec("Neg"))]
    sites = [site for each in plan(step, structure_only=True).units for site in each.rows]
    assert len(walls) > 50 and sites
    assert [site for site in sites if any(row % 3 == 1 for row in range(site[0], site[-1] + 1))] == []
