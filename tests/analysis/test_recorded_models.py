"""Recordings of public models, against captures whose dataflow is known and against a real one."""

import runpy
from functools import cache

import pytest

from pytest_fusionscope.api import analyze, record_dataflow

from recognition import score

TARGETS = {"RMSNorm": 0.9, "RMSNorm (backward)": 0.9, "RoPE": 0.7, "RoPE (backward)": 0.7}


@pytest.fixture(scope="module")
def recording(outside_data, tmp_path_factory):
    for package in ("torch", "transformers", "diffusers"):
        pytest.importorskip(package)
    models = runpy.run_path(str(outside_data("dataflow") / "models.py"))
    sizes = {"num_key_value_heads": 8, "intermediate_size": 14336}
    builders = models["MODELS"] | {
        "one layer": lambda: models["language"]("llama", layers=1, **sizes),
        "another batch": lambda: models["language"]("llama", tokens=(4, 1024), **sizes),
    }

    @cache
    def record(name):
        path = tmp_path_factory.mktemp("recording") / "fusion_dataflow.json"
        with models["one_step"](name, builders) as step, record_dataflow(path):
            step()
        return path

    return record


def report(capture, path):
    return analyze(capture, dataflow=path).to_json()["captures"][0]


@pytest.mark.parametrize(
    ("model", "recorded"),
    [
        *(
            (name, name)
            for name in ("llama-prefill", "qwen3-train", "gpt2-eager-attention", "bert-encode", "wan-dit")
        ),
        ("llama-prefill", "one layer"),
    ],
)
def test_the_scores_with_a_recording(outside_data, recording, model, recorded):
    folder = outside_data("dataflow") / model
    _, false, shares = score(folder, recording(recorded))
    assert [item["members"] for item in false] == []
    assert {name: share for name, share in shares.items() if share < TARGETS.get(name, 0)} == {}
    found = report(folder, recording(recorded))
    assert found["aligned_pct"] >= 90
    assert not [finding for finding in found["findings"] if finding["code"].startswith("dataflow")]


@pytest.mark.parametrize("recorded", ["another batch", "qwen3-train", "bert-encode", "alexnet-train"])
def test_the_wrong_recording_warns_and_leaves_the_plan_as_it_was(outside_data, recording, recorded):
    folder = outside_data("dataflow") / "llama-prefill"
    found = report(folder, recording(recorded))
    assert found["aligned_pct"] < 20
    assert "dataflow-mismatch" in [finding["code"] for finding in found["findings"]]
    assert found["plan"] == report(folder, None)["plan"]


def test_the_real_alexnet_converts_different_tensors_in_rows_122_and_123(captures, recording):
    found = report(captures / "alexnet-train-l1-rank0", recording("alexnet-train"))
    assert found["aligned_pct"] >= 60
    assert not [finding for finding in found["findings"] if finding["code"].startswith("dataflow")]
    refusals = [each for block in found["blocks"] for each in block["refusals"] if [122, 123] in each["rows"]]
    assert [each["code"] for each in refusals] == ["code-overrules"]
    assert "convert different tensors" in str(refusals)
    assert not [site for item in found["plan"] for site in item["rows"] if {122, 123} <= set(site)]
