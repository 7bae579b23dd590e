"""What the pages and the Markdown open with, and what they all must show. The captures are made up."""

import html
import re

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from pytest_fusionscope.api import analyze, review
from pytest_fusionscope.api.analyses import AnalysisResult
from pytest_fusionscope.report import markdown
from pytest_fusionscope.report.formatting import TimeUnit

from made_up import cube, write_capture
from review_kernels import ADD, NORM, add_norm
from support import DEMO, vec

PAIR = [vec("Relu"), vec("Neg")]
WALL = cube("FlashAttentionScore", 50, "8,8,8;8,8,8;8,8,8", "8,8,8")
CJK = re.compile("[\u2e80-\u9fff\uf900-\ufaff\ufe30-\ufe4f\uff00-\uffef]")
HOSTILE = "# <img src=x> *a* [b](c) `d` | </details>"
OUR_TAGS = re.compile("h[12]|p|strong|ul|li|table|thead|tbody|t[rhd]|details|summary|pre|code")


def rendered(text):
    return MarkdownIt().enable("table").render(text)


def written(result, folder):
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in result.write(folder)}


@pytest.fixture
def outputs(tmp_path):
    """An analysis as the terminal, the page and the Markdown show it."""

    def show(result):
        files = written(result, tmp_path / "out")
        pages = files["fusion_scope.html"], rendered(files["fusion_plan.md"])
        return [str(result), *map(html.unescape, pages)]

    return show


@pytest.fixture
def analysed(tmp_path):
    return lambda kernels, **options: analyze(write_capture(tmp_path / "run", [kernels] * 3, **options))


@pytest.fixture
def reviewed(tmp_path):
    def files(after, **keywords):
        arms = [write_capture(tmp_path / n, [step] * 4) for n, step in (("a", [ADD, NORM]), ("b", after))]
        return written(review(*arms, **keywords), tmp_path / "out")

    return files


@pytest.mark.parametrize(
    ("period_us", "time_us", "expected"),
    [
        (19_999, 1234.4, "1,234 us"),
        (19_999, 7.26, "7.3 us"),
        (20_000, 1234, "1.23 ms"),
        (20_000, 21_440, "21.4 ms"),
        (20_000, 4, "<0.01 ms"),
        (20_000, 0, "0 ms"),
    ],
)
def test_the_unit_of_time(period_us, time_us, expected):
    assert TimeUnit.for_step(period_us).time(time_us) == expected


def test_the_plan_as_markdown(analysed, tmp_path):
    # A step of 100 us. The ceiling is 20 us, less the Relu without its store of 2.
    text = written(analysed(PAIR, gap_us=40), tmp_path / "out")["fusion_plan.md"]
    assert "9.6 us of device time a step (6.0-12.0 us, 6.0%-12.0% of the step), and up to 40.0 us of" in text
    assert "| 1 | build | Write one kernel for Relu + Neg | 9.6 | 6.0-12.0 us | 40.0 |" in text


def test_a_shared_hazard_stands_with_each_item(analysed, outputs):
    result = analysed([*PAIR, WALL, vec("Abs"), vec("Exp"), WALL])
    hazard = "on-chip capacity is unchecked"
    assert [hazard in item["conditions"] for item in result.to_json()["captures"][0]["plan"]] == [True] * 2
    # The page has it for each item, and for each unit in its fold.
    _, page, comment = outputs(result)
    assert [(text.count(hazard), "see hazard" in text) for text in (page, comment)] == [
        (4, False),
        (2, False),
    ]


def test_the_recording_and_the_place_in_the_code_are_in_every_output(analysed, outputs):
    [capture] = analysed(PAIR).captures
    item = replace(capture.plan[0], module="layers.0.<mlp>", file="model.py", line=7)
    for text in outputs(AnalysisResult([replace(capture, aligned_pct=93.25, plan=(item,))])):
        assert "recording explains 93.2% of the compute kernels" in text
        assert "model.py:7, module layers.0.<mlp>" in text
    assert not any("recording explains" in text for text in outputs(AnalysisResult([capture])))


@pytest.mark.parametrize(
    ("kernels", "lead"),
    [
        ([kernel.but(counters=False) for kernel in PAIR], "Profile again with pipe counters"),
        # 12 us on the device and a gap of 1, in a step of 1,000.
        ([*PAIR, WALL.but(us=977)], "little to gain here: about 1.3% of the step"),
        ([WALL, vec("Relu")], "The plan is empty"),
    ],
)
def test_no_item_is_urged_on_thin_grounds(analysed, outputs, kernels, lead):
    _, page, comment = outputs(analysed(kernels))
    assert (lead in page, lead in comment, "Start with" in page) == (True, True, False)


@pytest.mark.parametrize(("gap_us", "said"), [(40, True), (1, False)])
def test_a_first_item_that_is_mostly_launch_gaps_says_so(analysed, outputs, gap_us, said):
    page = outputs(analysed(PAIR, gap_us=gap_us))[1]
    assert ("It saves about 9.6 us" in page, "us of launch gaps." in page) == (True, said)


@pytest.mark.parametrize("odd_one_has_it", [True, False])
def test_the_capture_that_stands_out_is_named_and_not_the_many(tmp_path, odd_one_has_it):
    unlinked = [vec("Relu"), vec("Neg", inputs="8", outputs="8")]
    for name in "abc":
        write_capture(tmp_path / "job" / name, [PAIR if (name == "b") == odd_one_has_it else unlinked] * 3)
    comment = written(analyze(tmp_path / "job"), tmp_path / "out")["fusion_plan.md"]
    assert re.findall("- (.) differs from its group on 1 fusion unit: Relu.Neg", comment) == ["b"]


def test_several_captures_get_one_comment_that_names_the_unreadable(tmp_path):
    for name, kernels in {"a": PAIR, "b": PAIR, "c": [WALL], "d": PAIR}.items():
        write_capture(tmp_path / "job" / name, [kernels] * 3)
    (tmp_path / "job" / "d" / "kernel_details.csv").write_text("")
    files = written(analyze(tmp_path / "job"), tmp_path / "out")
    assert re.findall("^## .*", files["fusion_plan.md"], re.MULTILINE) == [
        "## Group 1: c",
        "## Group 2: a, b",
    ]
    assert all("the file is empty" in files[name] for name in ("fusion_plan.md", "fusion_scope.html"))
    links = re.findall(r'href="\./([^"#]+)', files["fusion_scope.html"])
    assert {link for link in links if link in files} == set(links) != set()


@pytest.mark.parametrize(
    ("after", "keywords", "outcome", "words"),
    [
        ([add_norm(12)], {}, "passes", "Keep the change, and add a guard"),
        ([add_norm(12).but(inputs=None, outputs=None)], {}, "passes", "Check the model's outputs"),
        ([add_norm(30)], {}, "fails", "Keep the idea and mend the kernel"),
        ([ADD, NORM], {}, "fails", "Check that the fused kernel runs"),
        ([ADD, NORM], {"fused": "AddRmsNorm"}, "fails", "Make the fused kernel run at every site"),
        ([ADD, NORM], {"only_in": "T == 1"}, "passes", "Nothing is left to do"),
        ([add_norm(12)], {"only_in": "T == 1"}, "fails", "Mend that, then review again"),
    ],
)
def test_a_review_says_what_to_do_next(reviewed, after, keywords, outcome, words):
    files = reviewed(after, **keywords)
    assert files["fusion_review.md"].startswith(f"# Fusion review: {outcome}\n")
    assert ("Why it fails" in files["fusion_review.md"]) == (outcome == "fails")
    assert f"Next: {words}" in files["fusion_review.md"]
    assert f">{outcome.title()}<" in files["fusion_review.html"]
    assert words in html.unescape(files["fusion_review.html"])


def test_a_review_as_markdown(reviewed):
    assert (
        "| Add+RmsNorm -> AddRmsNorm | confirmed | 20.0 | 12.0 |"
        in reviewed([add_norm(12)])["fusion_review.md"]
    )


def test_names_stay_text_in_markdown(tmp_path, reviewed):
    folder = HOSTILE.replace("/", "")
    for name in (folder, f"{folder}2"):
        write_capture(tmp_path / "job" / name, [[*PAIR, vec(HOSTILE, 90)]] * 3)
    plans = written(analyze(tmp_path / "job"), tmp_path / "plans")
    comments = [text for name, text in plans.items() if name.endswith("fusion_plan.md")]
    for page in map(rendered, [*comments, reviewed([add_norm(12).but(op=HOSTILE)])["fusion_review.md"]]):
        assert [tag for tag in re.findall(r"<(\w+)", page) if not OUR_TAGS.fullmatch(tag)] == []
        assert (page.count("<h1>"), page.count("</details>")) == (1, page.count("<details>"))
        assert "# <img src=x> *a* [b](c) `d` |" in html.unescape(page)


@pytest.mark.parametrize("text", ["# a", "- a", "+ a", "> a", "1. a", "12) a", "---", "-0.5", "1.5 us"])
def test_text_starts_no_block(text):
    assert rendered(markdown.text(text)) == f"<p>{html.escape(text)}</p>\n"


def test_a_comment_fits_and_closes_its_fold():
    text = markdown.document(markdown.folded("More", ["x" * 999] * 100))
    assert (len(text) < 65_536, text.count("</details>"), "The rest is left out" in text) == (True, 1, True)


def english_files(result, folder):
    files = written(result, folder)
    return [text for name, text in files.items() if name.endswith((".html", "_plan.md", "_review.md"))]


def test_the_demo_needs_no_cjk_font(tmp_path):
    results = [analyze(DEMO), *(review(DEMO / "made-up-baseline", after) for after in DEMO.glob("*-*-*-*"))]
    texts = [text for n, result in enumerate(results) for text in english_files(result, tmp_path / str(n))]
    assert (len(texts), [text for text in texts if CJK.search(text)]) == (4 * 2 + 2 * 2, [])


def test_real_reports_need_no_cjk_font_and_their_markdown_is_short(captures, outside_data, tmp_path):
    cases = [each.parent for each in outside_data("cases/review").glob("*/before")]
    results = [analyze(captures), *(review(case / "before", case / "after") for case in cases)]
    texts = [text for n, result in enumerate(results) for text in english_files(result, tmp_path / str(n))]
    assert [text[:80] for text in texts if CJK.search(text)] == []
    assert max(len(text) for text in texts if text.startswith("#")) < 65_536 / 4  # of a comment on GitHub


def test_a_fault_that_ranks_share_is_said_once(tmp_path):
    for name in "abc":
        write_capture(tmp_path / "job" / name, [[each.but(counters=name == "b") for each in PAIR]] * 3)
    files = written(analyze(tmp_path / "job"), tmp_path / "out")
    for text in (files["fusion_scope.html"], files["fusion_plan.md"]):
        assert (text.count("not qualified"), text.count("a, c")) == (1, 1)
