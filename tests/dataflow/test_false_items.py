"""Without a recording, the plan's items are real on captures whose true links are known."""

import pytest

from pytest_fusionscope.api import analyze

from recognition import Truth

CAPTURES = [
    "dataflow/bert-encode",
    "dataflow/gpt2-eager-attention",
    "dataflow/llama-prefill",
    "dataflow/qwen3-train",
    "dataflow/wan-dit",
    "cases/calls/bloom-prefill",
    "cases/calls/deepseek-v3-prefill",
    "cases/calls/gemma3-train",
    "cases/calls/phi3-prefill",
    "cases/calls/sd-unet",
    "cases/calls/summed-loss-train",
    "cases/calls/swin-encode",
]


def projects_the_models_input(truth, item, site):
    """Cross attention's k and v share the prompt. No kernel wrote it, so links.json cannot show that."""
    return all("MatMul" in op for op in item["members"]) and not any(truth.writers[row] for row in site)


@pytest.mark.parametrize("name", CAPTURES)
def test_every_site_is_real(outside_data, name):
    folder = outside_data(name)
    truth = Truth(folder)
    [capture] = analyze(folder / "kernel_details.csv").to_json()["captures"]
    units = [unit for block in capture["blocks"] for unit in block["units"]]
    assert capture["plan"]
    false_sites = [
        site
        for item in capture["plan"] + units
        for site in item["rows"]
        if not truth.is_real(site) and not projects_the_models_input(truth, item, site)
    ]
    assert false_sites == []
