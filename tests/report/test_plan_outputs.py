import json
from dataclasses import replace

from markdown_it import MarkdownIt
from pytest import approx

from pytest_fusionscope.api import analyze

from made_up import collective, cube, write_capture
from review_kernels import ADD, MATMUL, NORM
from support import X, vec

PAIR = [vec("Relu"), vec("Neg")]


def ranks(folder, **kernels):
    for name, own in kernels.items():
        write_capture(folder / name, [own] * 3)
    return analyze(folder)


def test_the_plan_leads_and_is_in_every_output(tmp_path):
    result = analyze(write_capture(tmp_path / "run", [PAIR] * 3, gap_us=40))
    text, title = str(result), "Write one kernel for Relu + Neg"
    assert (title in text, "fusion units" in text) == (True, False)
    assert result.text(verbose=True).index(title) < result.text(verbose=True).index("fusion units")
    assert all(
        part in text for part in ("host-bound", "host up to 40.0 us", "Graph mode removes launch gaps")
    )
    files = {path.name: path.read_text("utf-8") for path in result.write(tmp_path / "out")}
    assert all(title in files[name] for name in ("fusion_plan.md", "fusion_scope.html", "fusion_scope.json"))
    [row] = result.plan_frame().to_dict("records")
    assert (row["kind"], row["sites"], row["saved_us_high"], row["host_us"]) == ("build", 3, approx(12), 40)


def test_sites_of_different_lengths_keep_their_own_rows(tmp_path):
    add, norm = vec("Add", 10, f"{X};{X}"), vec("RmsNorm", 10, f"{X};256")
    spelled = [
        vec("Square"),
        vec("ReduceMean", 10, X, "64,1"),
        vec("Add", 10, "64,1;", "64,1"),
        vec("Rsqrt", 10, "64,1", "64,1"),
        vec("Mul", 10, f"{X};64,1"),
        vec("Mul", 10, f"256;{X}"),
    ]
    wall = cube("FlashAttentionScore", 50, "8,8,8;8,8,8;8,8,8", "8,8,8")
    result = analyze(write_capture(tmp_path / "run", [[add, norm, wall, add, *spelled]]))
    for document in (result.to_json(), json.loads(result.json_text())):
        assert [item["rows"] for item in document["captures"][0]["plan"]] == [[[0, 1], list(range(3, 10))]]


def test_an_unqualified_capture_gets_a_rough_plan_and_no_table(tmp_path):
    result = analyze(write_capture(tmp_path / "run", [[replace(k, counters=False) for k in PAIR]] * 3))
    assert not result.holds
    assert "Figures are rough" in str(result)
    assert "fusion_scope.md" not in [path.name for path in result.write(tmp_path / "out")]


def test_a_name_stays_text(tmp_path):
    result = analyze(write_capture(tmp_path / "run", [[*PAIR, vec("<b>*x*</b>", 90, "8", "8")]] * 3))
    files = {path.name: path.read_text("utf-8") for path in result.write(tmp_path / "out")}
    for page in (files["fusion_scope.html"], MarkdownIt().render(files["fusion_plan.md"])):
        assert ("&lt;b&gt;*x*&lt;/b&gt;" in page, "<b>*" in page) == (True, False)


def test_captures_that_run_different_kernels_neither_agree_nor_disagree(tmp_path):
    text = str(ranks(tmp_path, fused=[vec("ReluNeg")], unfused=PAIR))
    assert "agree" not in text
    assert "Group 1 (unfused): 20.0 us of compute a step" in text


def test_ranks_are_compared_in_microseconds(tmp_path):
    assert "agree on every unit" in str(ranks(tmp_path, a=PAIR, b=PAIR))
    assert "Relu+Neg: differs in c" in str(ranks(tmp_path, c=[vec("Relu", 20), vec("Neg", 20)]))


def test_a_unit_and_its_item_show_one_share_of_the_step(command, tmp_path):
    """The step is 200 us of compute and 200 us of waiting for a peer."""
    waiting = collective(200).but(op="hcom_receive_", name="hcom_receive__1_0")
    run = write_capture(tmp_path / "run", [[ADD, NORM, MATMUL.but(us=180), waiting]] * 3, gap_us=0)
    [report] = command("analyze", run, "--json").json["captures"]
    [item], [unit] = report["plan"], [unit for block in report["blocks"] for unit in block["units"]]
    low, high = item["saved_us"]
    assert [*item["step_pct"], *unit["step_pct"]] == approx([low / 2, high / 2, low / 2, high / 2])
    shares = f"{low / 2:.2f}%-{high / 2:.2f}%"
    lines = command("analyze", run, "--verbose").out.splitlines()
    assert any(line.endswith(shares) for line in lines)
    assert any(f"({shares} of the step)" in line for line in lines)


def test_the_terminal_names_a_slow_rank(tmp_path):
    def said(folder, us):
        return str(ranks(tmp_path / folder, a=PAIR, b=PAIR, c=[vec("Relu", us), vec("Neg")]))

    assert "c has 20% more compute than the median of its group" in said("slow", 14)
    assert "more compute than the median" not in said("usual", 10.5)


def test_a_rough_plan_is_not_called_no_estimate(command, tmp_path):
    blind = [kernel.but(counters=False) for kernel in (ADD, NORM, MATMUL)]
    out = command("analyze", write_capture(tmp_path / "run", [blind] * 3)).out
    assert ("any plan is rough" in out, "Figures are rough" in out, "no benefit" in out) == (
        True,
        True,
        False,
    )
