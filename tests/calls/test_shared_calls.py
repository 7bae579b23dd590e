"""The captures on which a released plan's calls and removals were wrong."""

import importlib.util
import sys
from functools import cache

import pytest
from pytest import approx

from pytest_fusionscope.api import analyze, record_dataflow


@cache
def planned(folder, **settings):
    return analyze(folder, **settings).captures[0].plan


@pytest.fixture
def plan(outside_data):
    return lambda name, **settings: planned(
        outside_data(name if "/" in name else f"cases/calls/{name}"), **settings
    )


@pytest.fixture(scope="session")
def recording(outside_data, tmp_path_factory):
    """Of the model behind a capture, at its full size and on fake tensors."""
    for package in ("transformers", "diffusers"):
        pytest.importorskip(package)
    spec = importlib.util.spec_from_file_location(
        "more_models", outside_data("cases/calls") / "more_models.py"
    )
    module, folder = importlib.util.module_from_spec(spec), tmp_path_factory.mktemp("recordings")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(sys, "dont_write_bytecode", True)
        spec.loader.exec_module(module)

    @cache
    def record(name):
        with module.one_step(name, module.MODELS) as step, record_dataflow(folder / f"{name}.json"):
            step()
        return str(folder / f"{name}.json")

    return record


def titled(items, words):
    [item] = [item for item in items if words in item.title]
    return item


def said(item):
    return " ".join((item.snippet, *item.conditions))


# A capture, words of an item's title, what it says without a recording, and what its code is with one.
ROWS = [
    ("phi3-prefill", "Give attention", ["scale=scale", "atten_mask="], ["scale=0.0883883", "atten_mask="]),
    ("swin-encode", "for the attention", ["bias / scale"], ["scale = 0.176776", "bias / scale"]),
    (
        "bloom-prefill",
        "for the attention",
        ["baddbmm's alpha", "/ scale"],
        ["scale = 0.0883883", "/ scale", "mask != 0"],
    ),
    (
        "deepseek-v3-prefill",
        "RoPE",
        ["pairs_neighbours is True if", "repeat_interleave"],
        ["repeat_interleave"],
    ),
    ("sd-unet", "Add+norm", ["npu_add_layer_norm"], ["npu_add_layer_norm"]),
    ("sd-unet", "GeGLU", ["activate_left=gate_is_first"], ["activate_left=False"]),
    ("gemma3-train", "AdamW", ["torch.optim.AdamW(", "fused=True"], ["betas=(0.9, 0.999)", "fused=True"]),
    ("gemma3-train", "npu_add_rms_norm", ["autograd.Function"], ["autograd.Function", "1e-06"]),
    ("summed-loss-train", "cross entropy", ["reduction=reduction"], ['reduction="sum"', "ignore_index=-100"]),
]


@pytest.mark.parametrize(("name", "title", "words", "_"), ROWS, ids=[f"{row[0]} {row[1]}" for row in ROWS])
def test_without_a_recording_it_asks(plan, name, title, words, _):
    assert [each for each in words if each not in said(titled(plan(name), title))] == []


@pytest.mark.parametrize(("name", "title", "_", "words"), ROWS, ids=[f"{row[0]} {row[1]}" for row in ROWS])
def test_with_a_recording_it_binds(plan, recording, name, title, _, words):
    snippet = titled(plan(name, dataflow=recording(name)), title).snippet
    assert [each for each in words if each not in snippet] == []


def test_a_scaled_branch_is_no_deep_norm(plan, recording):
    for items in (plan("sd-unet"), plan("sd-unet", dataflow=recording("sd-unet"))):
        assert "DeepNorm" not in [item.operator for item in items]


def test_a_rope_on_part_of_each_head_is_found_whole(plan, outside_data):
    functions = (outside_data("cases/calls/phi3-prefill") / "functions.txt").read_text().split()
    own = [row for row, name in enumerate(functions) if name in ("apply_rotary_pos_emb", "rotate_half")]
    assert [row for site in titled(plan("phi3-prefill"), "RoPE").rows for row in site] == own


def test_the_training_step(plan):
    items = plan("captures/llm-train-rank0")
    assert "cos = (angles.cos() * factor).to(torch.bfloat16)" in items[0].snippet
    assert {"torch._foreach_mul_", "torch._foreach_copy_"} < {item.call for item in items}
    accumulation = titled(items, "Cast + Add")
    heaviest = accumulation.shapes[0]
    assert (accumulation.inputs[0].shape, heaviest.calls) == ((151936, 1024), 2)
    assert heaviest.time_us / accumulation.members_us == approx(0.96, abs=0.01)
    assert sum(each.time_us for each in accumulation.shapes) == approx(accumulation.members_us)


def test_a_build_gives_every_result_that_is_read_later_and_saves_device_time(plan):
    builds = [item for item in plan("captures/gpt-train-2023") if item.kind == "build"]
    assert all(item.outputs for item in builds)
    assert [each.shape for each in titled(builds, "Exp + ReduceSum").outputs] == [(1024, 4, 6400), (1024, 4)]
    assert max(len(item.members) for item in builds) < 10


def test_one_copy_of_the_tables_stays(plan):
    assert titled(plan("tables-in-each-layer"), "Cos and Sin").likely_us == approx(60, abs=0.1)


@pytest.mark.parametrize("chip", [None, "A3"])
def test_a_mask_of_one_row_is_expanded(plan, chip):
    snippet = titled(plan("mask-of-one-row", chip=chip), "for the attention").snippet
    assert ".expand(q.shape[0], q.shape[1], q.shape[2], k.shape[2])" in snippet


def test_pytorchs_fallback_is_one_call(plan):
    items = plan("safe-softmax")
    assert {"Equal", "ReduceAll", "SelectV2", "Muls"} < set(titled(items, "for the attention").members)
    assert not [item for item in items if item.kind == "build" and "MatMulV3" not in item.members]
