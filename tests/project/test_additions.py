"""Each addition that docs/development.md describes takes one place."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from pytest_fusionscope.api import analyze, review
from pytest_fusionscope.benefit.models import BENEFIT_MODELS, BenefitModel
from pytest_fusionscope.dataflow.link_source import Linking, LinkSource
from pytest_fusionscope.dataflow.linking import LINK_SOURCES

from made_up import write_capture
from support import PROJECT, vec

PAIR = [vec("Relu"), vec("Neg")]


def test_a_benefit_model(command, tmp_path, request):
    BENEFIT_MODELS.append(BenefitModel("quarter", lambda site: site.duration_us / 4, low_end=0.8))
    request.addfinalizer(BENEFIT_MODELS.pop)
    write_capture(tmp_path / "run", [PAIR] * 3)
    [capture] = command("analyze", "run", "--model", "quarter", "--json", "--out", "out").json["captures"]
    assert capture["blocks"][0]["units"][0]["saved_us"]["quarter"] == [4, 5]
    assert "quarter 每处 4.0-5.0 us" in (tmp_path / "out" / "fusion_scope.md").read_text("utf-8")


def test_a_source_of_dataflow_serves_analyses_and_reviews(tmp_path, request):
    seen = []

    def unlink(graph, clues):
        seen.append(graph.ops(range(len(graph))))
        return Linking(replace(graph, inputs=[()] * len(graph)))

    LINK_SOURCES.append(LinkSource("nothing is linked", rank=99, link=unlink))
    request.addfinalizer(LINK_SOURCES.pop)
    before = write_capture(tmp_path / "before", [PAIR] * 3)
    assert analyze(before).captures[0].units == []
    seen.clear()
    review(before, write_capture(tmp_path / "after", [[vec("ReluNeg")]] * 3))
    assert ("Relu", "Neg") in seen


def test_the_gate_starts_without_the_heavy_libraries():
    code = "import sys, pytest_fusionscope.cli.scope_gate; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"markdown_it", "numpy", "msgspec", "pluggy", "jinja2"} & set(loaded.split()) == {"markdown_it"}


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(("package", "passes"), [("scope", False), ("backends/ascend", True)])
@pytest.mark.parametrize("name", ["aclnnAdd", "torch_npu.npu_gelu"])
def test_the_lint_keeps_the_vendor_in_its_backend(tmp_path, package, passes, name):
    folder = tmp_path / "pytest_fusionscope" / package
    folder.mkdir(parents=True)
    (folder / "module.py").write_text(f"NAME = {name!r}\n")
    lint = subprocess.run(
        ["make", "-f", PROJECT / "Makefile", "lint-vendor"], cwd=tmp_path, capture_output=True
    )
    assert (lint.returncode == 0) == passes
