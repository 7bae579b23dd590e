"""The Python API gives what the commands print."""

import html
import json

import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.api import analyze, combine, load, review

from support import DEMO

BASELINE, ADD_NORM, DEFECT = (DEMO / f"made-up-{name}" for name in ("baseline", "add-norm", "matmul-gelu"))


def test_real_analyses_equal_what_the_command_prints(captures, command):
    assert analyze(captures).to_json() == command("analyze", captures, "--json").json


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("swiglu-prefill-unfused", "swiglu-prefill-fused-cann"),
        ("swiglu-prefill-fused-cann", "swiglu-prefill-fused-triton"),
        ("rmsnorm-level0-unfused", "rmsnorm-level0-fused"),
        ("alexnet-train-l1-rank0", "alexnet-train-l2-rank0"),
    ],
)
def test_real_reviews_equal_what_the_command_prints(captures, command, before, after):
    arms = captures / before, captures / after
    assert review(*arms).to_json() == command("review", *arms, "--json").json


@pytest.mark.parametrize("path", [BASELINE, DEMO])
def test_one_analysis_is_returned_printed_and_written(command, tmp_path, path):
    printed = command("analyze", path, "--model", "L0", "--json", "--out", "out")
    assert analyze(str(path), model="L0").to_json() == printed.json
    assert (tmp_path / "out" / "fusion_scope.json").read_text("utf-8") == printed.out


def test_one_review_is_returned_printed_and_written(command, tmp_path):
    flags = ("--only-in", "T == 1", "--size", BASELINE, DEFECT, "--json", "--out", "out")
    printed = command("review", BASELINE, ADD_NORM, *flags)
    result = review(BASELINE, ADD_NORM, only_in="T == 1", sizes=[(BASELINE, DEFECT)])
    assert (
        result.to_json() == printed.json == json.loads((tmp_path / "out" / "fusion_review.json").read_bytes())
    )
    assert (bool(printed.json["leaks"]), printed.json["sizes"]["holds"], result.holds) == (True, False, False)


def test_combine(command):
    arms = ("--arm", f"A={ADD_NORM}", "--arm", f"B={DEFECT}", "--combined", ADD_NORM)
    result = combine(BASELINE, {"A": ADD_NORM, "B": DEFECT}, ADD_NORM, claim_us=500)
    assert result.to_json() == command("combine", BASELINE, *arms, "--claim-us", 500, "--json").json
    assert (result.combined_us, result.holds) == (pytest.approx(12 * (34 - 21), rel=0.03), False)


def test_loaded_captures_stand_in_for_paths_and_nothing_is_printed(capsys):
    [before], [after] = load(BASELINE), load(ADD_NORM)
    [analysis] = analyze(before).captures
    [unit] = [unit for unit in analysis.units if unit.chain == "Add+RmsNorm"]
    assert (len(before.frame), unit.rows[:2], unit.code) == (312, [[11, 12], [16, 17]], None)
    assert [each.verdict for each in review(before, [after]).reviews] == ["confirmed"]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (lambda: analyze(BASELINE), "Fusion scope: made-up-baseline"),
        (lambda: analyze(DEMO), "Fusion scope: 3 captures"),
        (lambda: review(BASELINE, DEFECT), "kernel-defect"),
    ],
)
def test_a_notebook_shows_the_page_in_a_frame(result, expected):
    shown = result()._repr_html_()
    assert (shown.count("<"), expected in html.unescape(shown)) == (2, True)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: analyze("nowhere"), "no such file"),
        (lambda: analyze(None), "None is not a path"),
        (lambda: analyze([]), "no capture was given"),
        (lambda: analyze(DEMO, modle="L0"), "no setting 'modle'"),
        (lambda: analyze(DEMO, model="L1"), "both peaks are needed"),
        (lambda: analyze(DEMO, min_share_pct=-1), "min_share_pct must be a number, 0 or more, not -1"),
        (lambda: combine(BASELINE, [ADD_NORM], ADD_NORM), "arms must map"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(FusionscopeError, match=cause):
        call()


@pytest.mark.parametrize("after", [BASELINE, BASELINE / "kernel_details.csv", DEMO])
def test_one_capture_is_refused_as_both_arms(command, after):
    result = command("review", BASELINE, after)
    assert (result.status, "in both the before and the after arm" in result.err) == (2, True)
