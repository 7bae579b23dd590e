"""Plans of real captures, against the model-labelled answers that come with them."""

from functools import cache

import back_test
import pytest
from pytest import approx

from pytest_fusionscope.api import analyze


@cache
def analysed(folder):
    return analyze(folder)


@pytest.fixture
def capture(outside_data):
    return lambda name: analysed(outside_data(name if "/" in name else f"captures/{name}")).captures[0]


def holding(capture, rows):
    [item] = [item for item in capture.plan if any(set(rows) <= set(site) for site in item.rows)]
    return item


def test_five_steps_give_the_plan_of_one(capture):
    one, five = (capture(f"cases/regressions/one-step-against-five/{name}").plan for name in ("one", "five"))
    assert (
        [item.title for item in five]
        == [item.title for item in one]
        == ["Write one kernel for GroupedMatmul + SwiGlu"]
    )
    assert five[0].likely_us == approx(one[0].likely_us, rel=0.01)


def test_the_training_step(capture):
    run = capture("llm-train-rank0")
    step, top = run.step, run.top_kernels[0]
    assert (
        step.period_us,
        step.compute_us,
        step.communication_us,
        step.idle_us,
        step.peer_wait_us,
    ) == approx((810_022, 231_290, 420_174, 158_558, 313_878), abs=2)
    assert [phase.bound for phase in step.phases[:2]] == ["host", "device"]
    assert (top.op, round(top.compute_pct)) == ("FlashAttentionScoreGrad", 27)
    rows = [row for item in run.plan for site in item.rows for row in site]
    assert len(rows) == len(set(rows))


@pytest.mark.parametrize(
    ("kind", "rows", "sites", "figures"),
    [
        # Of 3,266 us, the 63.2 us of rows 13 to 18 stay.
        ("remove", range(13, 19), 56, {"members_us": 3266, "likely_us": 3266 - 63.2}),
        # One edit takes the cats, and the zeros that their backward pass adds.
        ("remove", (901, 902), 112, {"likely_us": 1688 + 930}),
        ("remove", (20,), 112, {"likely_us": 1688 + 930}),
        ("remove", (2097, 2098), 29, {"likely_us": 1301}),
        ("remove", range(2367, 2371), 24, {"members_us": 299, "likely_us": 299 - 20.9, "host_us": 9774}),
        ("call", (886, 887), 112, {}),
        ("call", (1923, 1924, 1925), 57, {"members_us": 1420, "host_us": 9631}),
        ("call", (32, 33), 54, {"members_us": 3398}),
        ("build", (9, 10), 56, {"members_us": 3149}),
        ("build", (892, 894), 56, {"members_us": 7740}),
        ("build", (885, 888), 28, {"members_us": 9874}),
        ("build", (34, 35), 28, {"members_us": 8359}),
    ],
)
def test_the_training_plan(capture, kind, rows, sites, figures):
    item = holding(capture("llm-train-rank0"), rows)
    assert (item.kind, item.sites) == (kind, sites)
    assert {name: getattr(item, name) for name in figures} == approx(figures, rel=0.005)


@pytest.mark.parametrize(
    ("name", "rows", "change", "sites"),
    [
        ("llm-train-head200", range(111, 119), "npu_rms_norm", 3),
        ("llm-train-head200", range(155, 162), "npu_rotary_mul", 2),
        ("llm-train-head200", range(180, 189), "npu_add_rms_norm", 1),
        ("llm-train-head200", (122, 123, 124), "addmm", 4),
        ("llm-train-head200", (191, 192), "npu_moe_gating_top_k_softmax", 1),
        ("llm-train-head200", (170, 171), "mask once", 1),
        ("gpt-train-2023", (38, 39, 40, 43, 44, 45), "npu_fusion_attention", None),
        ("gpt-train-2023", (54, 55), "npu_add_layer_norm", None),
        ("gpt-train-2023", (33, 34), "addmm", None),
        ("gpt-train-2023", (56, 57, 58), "Write one kernel", None),
        ("excerpt-qwen3-moe-decode-graph", (12, 13), "GroupedMatmul + SwiGlu", 1),
        ("cases/plan/vllm-graph", range(615, 621), "npu_top_k_top_p", None),
        ("cases/plan/vllm-moe", (22, 23, 24), "npu_grouped_matmul_swiglu_quant", None),
    ],
)
def test_named_changes(capture, name, rows, change, sites):
    item = holding(capture(name), rows)
    assert change in item.title
    assert sites in (None, item.sites)


def test_conversions_of_different_tensors_are_never_deleted(capture):
    run = capture("alexnet-train-l1-rank0")
    gone = {row for item in run.plan if item.kind == "remove" for site in item.rows for row in site}
    assert gone.isdisjoint({108, 109, 122, 123, 136, 137, 154, 155})
    assert ("TransData", 57, 16) in [(k.op, k.calls, round(k.compute_pct)) for k in run.top_kernels]


def test_a_wait_for_peers_and_a_fold(capture):
    assert capture("excerpt-qwen3-moe-decode-graph").step.peer_wait_us == approx(76_530, abs=1)
    assert capture("excerpt-310b-resnet-level0").plan[0].likely_us == approx(569, abs=1)


@pytest.mark.parametrize(("size", "gaps_us"), [("decode", 501), ("prefill", 488)])
def test_swiglu_is_host_bound(outside_data, size, gaps_us):
    result = analysed(outside_data(f"captures/swiglu-{size}-unfused"))
    [item] = result.captures[0].plan
    assert (item.kind, item.operator, item.host_us) == ("call", "SwiGlu", approx(gaps_us, rel=0.03))
    assert "idle; host-bound" in str(result)


def test_the_default_model_holds_the_measured_pairs(outside_data):
    tried = list(back_test.trials(outside_data("pairs").parent, "L0+"))
    score = back_test.score(tried)
    assert score.held >= 0.75 * score.pairs >= 18
    assert (score.widest <= 2, score.median_error_pct <= 20) == (True, True)
    assert [each.name for each in tried if each.by == "L0+" and each.measured > each.high] == []
