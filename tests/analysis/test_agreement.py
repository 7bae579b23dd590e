"""The tables of fusion_scope.md and the plan never contradict each other. Kernels are 1 us apart."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.analysis.consistency import inconsistencies
from pytest_fusionscope.api import analyze

from made_up import Kernel, cube, write_capture
from strategies import kernels
from support import X, analysis_of, made, plan, unit, vec, workings_of

PAIR = [vec("Relu"), vec("Neg")]
NORM = vec("RmsNorm", 10, f"{X};256")
WALL = cube("FlashAttentionScore", 50, "2,8,64,32;2,8,64,32;2,8,64,32", "2,8,64,32")
# The tables' thresholds are of one block, and the plan's are of the step. It can also price from durations.
OTHER_THRESHOLDS = {"below-share", "indistinguishable", "no-counters", "unanchored"}


def text_of(step):
    with tempfile.TemporaryDirectory() as folder:
        return analyze(write_capture(Path(folder) / "run", [step] * 3)).text(verbose=True)


def contradictions(analysis):
    """Worked out from the rows alone."""
    holder = {row: rank for rank, item in enumerate(analysis.plan, 1) for site in item.rows for row in site}
    built = {tuple(site): item for item in analysis.plan if item.kind == "build" for site in item.rows}
    units = [listed for listed in analysis.units if listed.table == 1]
    unit_of = {row: (listed, tuple(site)) for listed in units for site in listed.rows for row in site}
    for site, item in built.items():
        for listed, rows in {unit_of[row] for row in site if row in unit_of}:
            # It could have been had: no other item holds its kernels, and it is large enough for the plan.
            is_free = {holder.get(row) for row in rows if row not in site} == {None}
            is_large = listed.step_pct and listed.step_pct[0] >= 0.1
            if is_free and is_large and not set(site) < set(rows) and listed.item is None:
                yield f"{item.title} takes the place of the unit {listed.chain}"
    for refusal in analysis.refusals:
        for site in (tuple(site) for site in refusal.rows if tuple(site) in built):
            if refusal.code in ("vector-saturated", "at-bandwidth-floor", "two-cubes", "not-convex"):
                yield f"{built[site].title} is refused as {refusal.code}"
            is_priced = refusal.code in OTHER_THRESHOLDS and refusal.table == 1 and refusal.rule
            if (is_priced or refusal.code == "rival") and f"in item {refusal.item}" not in refusal.reason:
                yield f"the refusal of {refusal.chain} does not say that the plan lists it"
    for item in analysis.plan:
        same = [listed for listed in units if listed.step_pct and listed.rows == item.rows]
        for listed in same if item.kind == "build" else ():
            # An item is capped by its kernels' mean time, and a unit by their median.
            if item.step_pct != approx(listed.step_pct) and item.saved_us[1] != approx(item.members_us):
                yield f"{listed.chain} is {listed.step_pct} as a unit, and {item.step_pct} as an item"


def test_a_unit_and_its_item_have_one_share_and_the_unit_names_the_item():
    analysis = plan([*PAIR, WALL])
    [listed], [item] = analysis.units, analysis.plan
    # The ceiling is 12 us, of a period of 70 us of kernels and three gaps.
    assert listed.step_pct == item.step_pct == approx((600 / 73, 1200 / 73))
    assert listed.item == 1


@pytest.mark.parametrize(("dispatch_us", "block_us"), [(50_000, 70), (400, 470)])
def test_a_wait_for_peers_is_no_part_of_its_blocks_time(dispatch_us, block_us):
    # It waits if it takes ten times as long as the longest plain kernel, which is 50 us.
    analysis = plan([*PAIR, WALL, Kernel("MoeDistributeDispatchV2", dispatch_us, X, X)])
    [block], [item] = analysis.blocks, analysis.plan
    assert block.compute_us == approx(block_us)
    assert unit(analysis, "Relu+Neg").benefit_pct == approx((600 / block_us, 1200 / block_us))
    assert (unit(analysis, "Relu+Neg").code, item.members) == (None, ("Relu", "Neg"))


def test_the_noise_of_a_wait_hides_no_unit():
    waits = [Kernel("MoeDistributeDispatchV2", us, X, X) for us in (40_000, 50_000, 60_000)]
    analysis = analysis_of(made([[*PAIR, WALL, wait] for wait in waits]))
    assert (analysis.blocks[0].noise_us, unit(analysis, "Relu+Neg").code) == (0, None)


def test_what_only_the_plan_lists_is_explained_in_its_refusal():
    # 12 us is 0.4% of 3,000 us, and the likely 9.6 us is 0.32%: between the two thresholds.
    step = [*PAIR, WALL.but(us=2980)]
    refusal = unit(plan(step), "Relu+Neg")
    assert (refusal.code, refusal.item) == ("below-share", 1)
    assert refusal.reason.endswith("in item 1, since it judges by the share of the whole step")
    assert "stricter than the plan, and judge each block alone (item 1: below-share)" in text_of(step)


def test_what_neither_lists_is_plainly_refused():
    # The likely 9.6 us is under 0.1% of 10,000 us.
    step = [*PAIR, WALL.but(us=9980)]
    refusal = unit(plan(step), "Relu+Neg")
    assert (refusal.code, refusal.item, "plan" in refusal.reason) == ("below-share", None, False)
    assert "no unit is recommended" in text_of(step)


def test_a_plan_of_items_outside_the_rules_stands_above_no_denial():
    text = text_of([cube("MatMulV2", 20, f"{X};256,{n}", f"64,{n}") for n in (128, 64, 32)] + [WALL])
    assert "call: Pack the weights" in text
    assert "(its items are outside the rules)" in text
    assert "no unit is recommended" not in text


def test_the_plan_builds_the_rival_that_the_table_prefers():
    # Transpose+RmsNorm has the larger ceiling, 12 us to 11.5, and the smaller likely value, 9.6 to 10.
    analysis = plan([cube("MatMul", 40, "64,8;8,256", X), vec("Transpose"), NORM, WALL])
    [listed], [item] = analysis.units, analysis.plan
    assert (listed.chain, item.rows, item.likely_us) == ("Transpose+RmsNorm", listed.rows, approx(9.6))
    rival = unit(analysis, "MatMul+Transpose")
    assert (rival.code, rival.item, rival.saved_us["L0+"][1]) == ("rival", None, approx(11.5))


def test_a_winner_too_small_for_the_plan_frees_its_kernels():
    # With the step at 9,800 us the plan asks for 9.8 us, which only MatMul+Transpose is likely to save.
    step = [cube("MatMul", 40, "64,8;8,256", X), vec("Transpose"), NORM, WALL.but(us=9740)]
    analysis = plan(step, min_share_pct=0)
    assert [item.members for item in analysis.plan] == [("MatMul", "Transpose")]
    assert unit(analysis, "MatMul+Transpose").reason.endswith("; the plan has these kernels in item 1")


def test_a_build_goes_on_without_the_kernel_that_a_call_takes():
    up, down = cube("MatMulV2", 30, f"{X};256,512", "64,512"), cube("MatMulV2", 30, "64,512;512,256", X)
    step = [up, vec("Gelu", 60, "64,512", "64,512"), down, *PAIR, WALL]
    analysis = plan(step, chip="A2")
    assert "MatMulV2+Relu+Neg" in [listed.chain for listed in analysis.units]
    assert [(item.operator, item.members) for item in analysis.plan] == [
        ("FFN", ("MatMulV2", "Gelu", "MatMulV2")),
        (None, ("Relu", "Neg")),
    ]


@given(st.lists(kernels(), min_size=2, max_size=20), st.sampled_from([1, 3]), st.sampled_from([1, 30]))
def test_on_any_kernels(step, repeats, gap_us):
    assert list(contradictions(analysis_of(made([step] * repeats, gap_us=gap_us)))) == []


def test_on_all_shared_captures(outside_data):
    folders = ("captures", "cases", "dataflow", "pairs")
    runs = {file.parent for folder in folders for file in outside_data(folder).rglob("kernel_details*.csv")}
    found, checked = [], 0
    for run in sorted(runs):
        try:
            result = analyze(run)
        except FusionscopeError:  # some are damaged on purpose
            continue
        for analysis in result.captures:
            checked += bool(analysis.plan and analysis.units)
            found += (f"{run}: {text}" for text in contradictions(analysis))
            if analysis.plan and len(result.captures) == 1 and "no unit is recommended" in str(result):
                found.append(f"{run}: a plan stands above 'no unit is recommended'")
    assert found == []
    assert checked > 100


def test_one_step_and_five_give_one_plan_and_one_table(outside_data):
    folder = outside_data("cases") / "regressions" / "one-step-against-five"
    for name in ("one", "five"):
        [analysis] = analyze(folder / name).captures
        assert [item.members for item in analysis.plan] == [("GroupedMatmul", "SwiGlu")]
        assert [(listed.chain, listed.item) for listed in analysis.units] == [("GroupedMatmul+SwiGlu", 1)]


def test_a_kernel_that_is_held_twice_is_reported():
    workings = workings_of(made([[WALL, *PAIR]] * 3))
    capture, [block], items = workings.capture, workings.blocks, workings.analysis.plan
    assert list(inconsistencies(capture, [block], items)) == []
    assert list(inconsistencies(capture, [block, block], items * 2)) == [
        "data row 1 is in two units of table 1",
        "data row 1 is in two items of the plan",
    ]
