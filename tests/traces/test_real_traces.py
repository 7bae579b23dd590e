"""Other people's traces. The counts and sums were published with them."""

import json
import re

import pytest

from pytest_fusionscope.api import analyze, load

# The backend, the kernels and their time, the copies and fills and their time, and the steps.
TRACES = {
    "qwen-h100": ("cuda", 1465, 45432.7, 242, 214.6, 1),
    "vllm-decode-graph": ("rocm", 425, 10674.5, 9, 43.2, 1),
    "resnet50-train-v100-2021": ("cuda", 8868, 594868, 390, 19545, 6),
    "alexnet-a100-no-shapes": ("cuda", 79, 10692, 19, 55511, 1),
    "toy-train-mi250": ("rocm", 14, 110.9, 2, 38.2, 1),
}
ASCENDS_WORDS = re.compile(
    r"ascend|aclnn|(?<![a-z])npu|msprof|\bcann\b|level[01]|\bcubes?\b|\bvec\b|--chip", re.I
)


@pytest.fixture
def trace(outside_data):
    return lambda name: outside_data("traces") / f"{name}.pt.trace.json.gz"


@pytest.mark.parametrize("name", TRACES)
def test_the_sums_are_the_published_ones_and_no_word_is_ascends(command, tmp_path, trace, name):
    backend, kernels, kernel_us, copies, copy_us, steps = TRACES[name]
    frame = load(trace(name))[0].frame
    is_kernel = frame["core"] == "kernel"
    assert (is_kernel.sum(), (~is_kernel).sum()) == (kernels, copies)
    sums = frame["duration_us"][is_kernel].sum(), frame["duration_us"][~is_kernel].sum()
    assert sums == pytest.approx((kernel_us, copy_us), abs=0.06)

    result = command("analyze", trace(name), "--out", "out")
    [capture] = json.loads((tmp_path / "out" / "fusion_scope.json").read_text("utf-8"))["captures"]
    assert (result.status, capture["backend"], capture["step"]["count"]) == (0, backend, steps)
    said = result.out + json.dumps(capture["plan"]) + (tmp_path / "out" / "fusion_plan.md").read_text("utf-8")
    said += json.dumps([refusal["evidence"] for block in capture["blocks"] for refusal in block["refusals"]])
    assert ASCENDS_WORDS.findall(said) == []


def test_resnets_sgd_loop_is_in_the_optimisers_order(trace):
    """torch's SGD scales the momentum, adds the gradient to it, and adds it to the weight."""
    plan = analyze(trace("resnet50-train-v100-2021")).captures[0].plan
    [loop] = (item for item in plan if item.title.endswith("torch._foreach calls"))
    assert loop.members == ("InplaceMul", "InplaceAdd", "InplaceAdd")


def test_qwens_rms_norms_are_named(trace):
    """24 layers have two each, and the model ends in one more."""
    first = analyze(trace("qwen-h100")).captures[0].plan[0]
    assert (first.call, first.sites) == ("torch.nn.functional.rms_norm", 49)
    assert first.snippet.endswith("y = torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)")


def test_nothing_is_planned_for_a_graphs_replay(trace):
    [capture] = analyze(trace("vllm-decode-graph")).captures
    assert capture.plan == ()
    assert "no-operators" in [finding.code for finding in capture.findings]
