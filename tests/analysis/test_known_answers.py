"""Operators named, not named and kept out, on outside captures. The answers are those of their READMEs."""

from functools import cache

import pytest

from pytest_fusionscope.api import analyze

from recognition import score_all


@cache
def _report(folder):
    [capture] = analyze(folder).to_json()["captures"]
    return capture if capture["qualified"] else analyze(folder, structure_only=True).to_json()["captures"][0]


@pytest.fixture
def listed(outside_data):
    """The `operators`, `units` or `carried` of every block of a capture."""
    return lambda name, key: [each for block in _report(outside_data(name))["blocks"] for each in block[key]]


def span(first, last):
    return list(range(first, last + 1))


HEAD, LLM, GPT = (f"captures/{name}" for name in ("llm-train-head200", "llm-train-rank0", "gpt-train-2023"))


@pytest.mark.parametrize(
    ("name", "operator", "site", "sites"),
    [
        (LLM, "MatmulAddFp32", [886, 887], 112),
        # Two of its 57 sites straddle the end of a block, and are lost.
        (LLM, "ForeachNorm", span(1923, 1925), None),
        (LLM, "AddRmsNorm", [32, 33], 54),
        (HEAD, "RmsNorm", span(111, 118), 3),
        (HEAD, "RotaryPositionEmbedding", span(155, 161), 2),
        (HEAD, "AddRmsNorm", span(180, 188), 1),
        (HEAD, "MatMulV3", span(122, 124), 4),
        (HEAD, "MoeGatingTopKSoftmax", [191, 192], 1),
        # Rows 41 and 42 make the dropout mask, which the operator still needs.
        (GPT, "FlashAttentionScore", [38, 39, 40, 43, 44, 45], None),
        (GPT, "AddLayerNorm", [54, 55], None),
        (GPT, "MatMulV3", [33, 34], None),
        ("captures/swiglu-prefill-unfused", "SwiGlu", span(2, 7), None),
        ("cases/plan/add-norm-dynamic-quant", "AddRmsNormDynamicQuant", span(0, 2), 3),
        ("cases/plan/add-gemma-norm", "AddRmsNorm", [0, 1], 3),
        ("cases/plan/bf16-experts-swiglu-quant", "SwiGluQuant", [1, 2], 3),
        ("cases/plan/atb-names", "AddRmsNormQuant", span(0, 2), 3),
        ("cases/plan/vllm-graph", "ApplyTopKTopPWithSorted", span(615, 620), None),
        ("cases/plan/vllm-moe", "GroupedMatmulSwigluQuant", span(22, 24), None),
        ("cases/plan/vllm-moe", "MoeGatingTopKSoftmax", [15, 16], None),
        ("cases/plan/vllm-w8a8", "AddRmsNormDynamicQuant", [14, 15], None),
        ("cases/plan/layer-ge-graph-decode", "RmsNorm", span(2, 6), None),
        ("cases/plan/layer-ge-graph-decode", "RmsNorm", span(11, 15), None),
        ("cases/plan/layer-qwen3-eager-no-counters", "AddRmsNorm", span(47, 55), None),
        ("cases/plan/layer-qwen3-eager-no-counters", "RmsNorm", span(10, 17), None),
        ("cases/plan/layer-qwen3-eager-no-counters", "RotaryPositionEmbedding", span(28, 34), None),
        ("cases/plan/layer-qwen3-eager-no-counters", "SwiGlu", span(57, 60), None),
        ("pairs/colqwen-swiglu-graph/before", "SwiGlu", [2, 3], 3),
        ("pairs/mineru-rmsnorm/before", "RmsNorm", span(4, 8), 3),
        ("pairs/paddle-packed-mlp/before", "MatMulV3", [3, 4], 3),
        ("pairs/mineru-packed-qkv/before", "MatMulV3", [0, 1, 3], 3),
    ],
)
def test_named(listed, name, operator, site, sites):
    operators = [each for each in listed(name, "operators") if each["operator"] == operator]
    [pattern] = [each["pattern"] for each in operators if site in each["rows"]]
    assert sites in (None, sum(len(each["rows"]) for each in operators if each["pattern"] == pattern))


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        (GPT, "FusedMatMul"),
        (GPT, "CrossEntropyLoss"),
        ("cases/plan/add-norm-dynamic-quant", "AddRmsNormQuant"),
        ("cases/plan/bias-then-norm", "AddRmsNorm"),
        ("cases/plan/matmul-bias-gelu", "FusedMatMul"),
        ("cases/plan/bf16-experts-swiglu-quant", "GroupedMatmulSwigluQuant"),
        ("cases/plan/not-swiglu", "SwiGlu"),
        ("cases/plan/vllm-w8a8", "SwiGluQuant"),
    ],
)
def test_not_named(listed, name, operator):
    assert listed(name, "units")
    assert operator not in [each["operator"] for each in listed(name, "operators")]
    assert not [unit for unit in listed(name, "units") if f"{operator} " in f"{unit['operator']} "]


@pytest.mark.parametrize(
    ("name", "operator", "condition"),
    [
        (LLM, "AddRmsNorm", "torch.autograd.Function"),
        (GPT, "FlashAttentionScore", "keep_prob=1 - dropout"),
        ("cases/plan/add-gemma-norm", "AddRmsNorm", "1 + weight.to(torch.float32)"),
        ("cases/plan/vllm-graph", "ApplyTopKTopPWithSorted", "still launches the Sort"),
    ],
)
def test_conditions(listed, name, operator, condition):
    found = next(each for each in listed(name, "operators") if each["operator"] == operator)
    assert condition in " ".join([*found["conditions"], found["snippet"]])


@pytest.mark.parametrize(
    ("name", "chain", "first"),
    [
        (LLM, "Slice+RmsNorm", [9, 10]),
        (LLM, "MatMulV3+SwiGlu", [34, 35]),
        (LLM, "MatMulV3+SwiGluGrad", [885, 888]),
        ("captures/excerpt-qwen3-moe-decode-graph", "GroupedMatmul+SwiGlu", [12, 13]),
        ("cases/plan/one-saturated-member", "Relu+Neg", [0, 1]),
        ("cases/plan/mostly-launches", "Relu+Neg+Abs", [0, 1, 2]),
    ],
)
def test_kernels_to_build(outside_data, name, chain, first):
    # A peer's wait is most of the excerpt's time, so thresholds are left out of this.
    [capture] = analyze(outside_data(name), min_share_pct=0).captures
    assert first in [site for unit in capture.units if unit.chain == chain for site in unit.rows]


def test_conversions_of_two_different_tensors_are_never_deleted(listed):
    units = listed("captures/alexnet-train-l1-rank0", "units")
    for pair in ({108, 109}, {122, 123}, {136, 137}, {154, 155}):
        assert [unit["name"] for unit in units if any(pair <= set(site) for site in unit["rows"])] == []
    assert "delete" in [unit["action"] for unit in units]


def test_q_k_and_v_are_three_pairs(listed):
    sites = [site for unit in listed("cases/plan/qkv-transposes", "units") for site in unit["rows"]]
    assert sorted(sites)[:3] == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(
    ("name", "wall"),
    [("fused-collective", 0), ("layer-deepseek-sparse-attention", 32)],
)
def test_a_wall_is_neither_held_nor_crossed(listed, name, wall):
    sites = [site for unit in listed(f"cases/plan/{name}", "units") for site in unit["rows"]]
    assert sites
    assert [site for site in sites if site[0] <= wall <= site[-1]] == []


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("layer-deepseek-sparse-attention", "RmsNormDynamicQuant"),
        ("layer-ge-already-fused", "InplaceAddRmsNorm"),
    ],
)
def test_carried(listed, name, op):
    assert op in [each["op"] for each in listed(f"cases/plan/{name}", "carried")]


def test_the_graph_compilers_kernels_are_not_unknown(outside_data):
    assert _report(outside_data("cases/plan/layer-ge-already-fused"))["unknown_operators"] == []


def test_the_scores_on_known_dataflow(outside_data):
    false_share, shares = score_all(outside_data("dataflow"))
    targets = {"RMSNorm": 0.9, "GELU": 0.9, "attention": 0.85, "RoPE": 0.75, "RMSNorm (backward)": 0.5}
    assert false_share <= 0.03
    assert {name: shares[name] for name, target in targets.items() if shares[name] < target} == {}
