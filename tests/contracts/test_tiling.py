from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.contracts import Plan, Route, Scratch, Write
from pytest_fusionscope.contracts.tiling import TilingChecks

from swiglu_grad_plan import PLATFORM, ROUTES, SIZES, plan, plan_before, tile_buffers

SWEEP = {"sizes": SIZES | {"T": [1, 3, 41]}, "routes": ROUTES, "before": plan_before}


def test_the_example_plan_holds(fusion_tiling):
    report = fusion_tiling.assert_valid(plan, PLATFORM, **SWEEP | {"sizes": SIZES})
    assert {8, 9} <= {shape["T"] for shape in report.shapes}
    assert {2, 2047, 2048, 2049, 262143, 262144} <= {shape["H"] for shape in report.shapes}
    assert ({"T": 1, "H": 96, "weight": False, "y_origin": False}, "rows", 39) in report.idle_cores
    assert "fixed_tree" not in {route for _, route, _ in report.idle_cores}


def changed(route, change):
    def planner(**shape):
        right = plan(**shape)
        return replace(right, **change(right, shape)) if right.route == route else right

    return planner


@pytest.mark.parametrize(
    ("planner", "codes"),
    [
        (
            lambda T, H, **rest: plan(T, H, **rest) if H > 262144 else plan_before(T, H, **rest),
            "route-not-taken",
        ),
        (lambda T, **rest: plan(min(T, 8) if T < 10 else T, **rest), "route-leaks"),
        (changed("one_tile", lambda p, s: {"route": "rows"}), "route-not-taken"),
        (changed("rows", lambda p, s: {"route": "generic"}), "route-changed"),
        (changed("rows", lambda p, s: {"launched_cores": 40, "stride": 40}), "launched-cores"),
        (changed("fixed_tree", lambda p, s: {"stride": 48}), "stride task-owners"),
        (changed("fixed_tree", lambda p, s: {"stride": 32}), "stride task-owners"),
        (changed("rows", lambda p, s: {"owners": [[0]] * p.launched_cores}), "task-owners"),
        (
            changed("fixed_tree", lambda p, s: {"buffers": p.buffers | tile_buffers(s["H"], 0)}),
            "buffer-overflow",
        ),
        (changed("fixed_tree", lambda p, s: {"buffers": tile_buffers(s["H"], 0)}), "buffer-missing"),
        (
            changed("rows", lambda p, s: {"writes": [replace(w, kind="scalar") for w in p.writes]}),
            "shared-cache-line",
        ),
        (
            changed("fixed_tree", lambda p, s: {"writes": [w for w in p.writes if w.phase < 2 or w.start]}),
            "scratch-not-recomputed",
        ),
        (
            changed("fixed_tree", lambda p, s: vars(plan_before(**s)) | {"route": "fixed_tree"}),
            "idle-cores buffer-missing",
        ),
    ],
)
def test_wrong_plans(fusion_tiling, planner, codes):
    assert {
        violation.code for violation in fusion_tiling.check(planner, PLATFORM, **SWEEP).violations
    } == set(codes.split())
    with pytest.raises(AssertionError, match=f"{codes.split()[0]} at T="):
        fusion_tiling.assert_valid(planner, PLATFORM, **SWEEP)


def test_scalar_stores_a_line_apart_are_fine(fusion_tiling):
    spaced = changed(
        "rows", lambda p, s: {"writes": [replace(w, kind="scalar", start=w.start * 16) for w in p.writes]}
    )
    assert fusion_tiling.check(spaced, PLATFORM, **SWEEP).violations == ()


def test_a_domain_that_the_sweep_misses_is_an_error(fusion_tiling):
    with pytest.raises(FusionscopeError, match="no shape of the sweep"):
        fusion_tiling.check(plan, PLATFORM, sizes=SIZES | {"weight": [False]}, routes=[Route("x", "weight")])


def report_on(*writes, scratch=()):
    return TilingChecks().check(lambda T: Plan("r", 3, 3, 3, {}, writes, scratch), PLATFORM, sizes={"T": [3]})


@pytest.mark.parametrize(
    ("second", "overlaps"),
    [
        (Write(1, "y", 99, 8), True),
        (Write(1, "y", 100, 8), False),
        (Write(1, "y", 99, 8, "atomic"), True),
        (Write(0, "y", 99, 8), False),
        (Write(1, "z", 99, 8), False),
        (Write(1, "y", 99, 8, phase=1), False),
        (Write(1, "y", 99, 0), False),
    ],
)
def test_two_cores_may_not_write_one_byte_in_one_phase(second, overlaps):
    said = str(report_on(Write(0, "y", 0, 100), second))
    assert ("overlapping-writes" in said) == overlaps
    assert ("cores 0 and 1 both write bytes 99 to 99 of y in phase 0" in said) == overlaps


@given(
    st.lists(
        st.builds(
            Write,
            st.integers(0, 2),
            st.just("y"),
            st.integers(0, 30),
            st.integers(0, 12),
            st.sampled_from(["dma", "atomic"]),
        ),
        max_size=5,
    )
)
def test_overlaps_agree_with_comparing_every_pair(writes):
    expected = any(
        set(range(a.start, a.start + a.size)) & set(range(b.start, b.start + b.size))
        for a in writes
        for b in writes
        if a.core != b.core and "dma" in (a.kind, b.kind)
    )
    assert bool(report_on(*writes).violations) == expected


def test_an_atomic_add_does_not_clear_scratch():
    report = report_on(Write(0, "y", 0, 8, "atomic", phase=1), scratch=[Scratch("y", 0, 8)])
    assert [each.code for each in report.violations] == ["scratch-not-recomputed"]


def test_offsets_past_an_int32_are_reported_and_pass():
    assert report_on(Write(0, "y", 2**31 - 4, 4)).large_offsets == ()
    report = report_on(Write(0, "y", 2**31 - 4, 5))
    assert (report.large_offsets, report.violations) == ((({"T": 3}, "y", 2**31),), ())
    assert "from 2,147,483,648 in y at T=3; the kernel must compute them in 64 bits" in str(report)
