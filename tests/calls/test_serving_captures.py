"""The serving and tensor-parallel calls on whole captures, and where the evidence is poor."""

import csv
import json
import random
from importlib import import_module

import pytest

from calling import CASES, step_of  # isort: skip

from pytest_fusionscope.api import analyze

from observing import observe

ONE_OF_EACH = [
    "rope_of_q_and_k",
    "deepseek_rope",
    "rope_from_a_cache whole tables",
    "keys_and_values",
    "qwen3_attention",
    "latent_caches",
    "latent_decode",
    "latent_to_values",
    "feed_forward npu_geglu",
]
SHAPES = ("Input Shapes", "Output Shapes")
for module in ("cases_serving_latents", "cases_serving_matmuls"):
    import_module(module)


def items_calling(name, folder, **settings):
    [capture] = analyze(folder, **settings).captures
    return [item for item in capture.plan if item.call == f"torch_npu.{name}"]


@pytest.mark.parametrize(
    ("size", "chip", "is_offered"),
    [(128, None, True), (128, "950", True), (96, None, False), (96, "A2", False), (96, "950", True)],
)
def test_rope_of_q_and_k_takes_heads_of_64_or_128_except_on_a_950(size, chip, is_offered, outside_data):
    folder = outside_data("cases/calls") / f"rope-head-size-{size}"
    items = items_calling("npu_apply_rotary_pos_emb", folder, chip=chip)
    assert ["it overwrites q and k" in " ".join(item.conditions) for item in items] == [True] * is_offered


def test_an_all_reduce_in_training_comes_with_its_backward_pass(captures):
    [item] = items_calling("npu_mm_all_reduce_base", captures / "gpt-train-2023")
    assert "class MatmulAllReduce(torch.autograd.Function)" in item.snippet
    assert "MatmulAllReduce.apply(x, weight, None, hcom)" in item.snippet


def test_an_all_reduce_after_a_quantised_matmul_takes_both_scales(outside_data):
    [item] = items_calling("npu_mm_all_reduce_base", outside_data("cases/plan") / "vllm-w8a8")
    assert "dequant_scale=dequant_scale, pertoken_scale=pertoken_scale" in item.snippet


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_with_shapes_lost_or_damaged_a_call_is_still_code(name, tmp_path):
    observed, rng = observe(step_of(CASES[name]), tmp_path), random.Random(0)
    table = observed.capture / "kernel_details.csv"
    rows = list(csv.DictReader(table.read_text().splitlines()))

    def damaged(cell):
        slots = cell.strip('"').split(";")
        slots[rng.randrange(len(slots))] = rng.choice(["", "1", "0,4", "-1,4", "768", "2,2,2,2,2"])
        return rng.choice(["N/A", ";".join(slots), slots[0]]) if rng.random() < 0.1 else cell

    for change in (lambda cell: "N/A", *[damaged] * 8):
        with table.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(row | {key: change(row[key]) for key in SHAPES} for row in rows)
        for is_recorded in (True, False):
            for block in observed.analysis(chip="A2", recorded=is_recorded).blocks:
                for found in block.operators:
                    compile(found.site_snippets[0].snippet.text, name, "exec")


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_recording_that_does_not_name_its_tensors_still_gives_the_call(name, tmp_path):
    """As in schema 1."""
    observed = observe(step_of(CASES[name]), tmp_path)
    recording = json.loads(observed.recording.read_text())
    for view in (view for operator in recording["operators"] for view in operator["inputs"]):
        view.pop("argument")
    observed.recording.write_text(json.dumps(recording | {"schema": 1}))
    operators = (each for block in observed.analysis(chip="A2").blocks for each in block.operators)
    assert f"torch_npu.{CASES[name].offered}" in [each.call for each in operators if each.fits]
