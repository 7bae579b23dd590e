"""What the pages show in headless Chromium: on a desktop, on a phone and on paper."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from pytest import approx

from made_up import collective, cube, demo_steps, write_capture
from support import DEMO, X, vec

PHONE, PAPER = 390, 718  # A4, less a browser's margins
SCOPE, REVIEW = Path("out/fusion_scope.html"), Path("out/fusion_review.html")
FIRST_SCREEN = "box(it).bottom <= 760 ? it.innerText : ''"
IS_CUT = "it.scrollWidth > it.clientWidth + 1"


def open_everything(page):
    """And check what must hold for any page. Returns its text."""
    page.value("all('details').forEach(each => each.open = true)")
    may_not_scroll = "html" if page.value("innerWidth") == PHONE else "html, .scroll"
    assert not any(page.each(f"{may_not_scroll}, .phase, .shares, .kernels, .kernels li", IS_CUT))
    assert not any(page.each(".flow text", "it.getBBox().width > it.parentNode.firstChild.getBBox().width"))
    assert all(page.each("a[href^='#']", "!!document.getElementById(it.hash.slice(1))"))
    assert (page.value("document.scripts.length"), page.fetched(), page.complaints()) == (1, [], [])
    return page.texts("body")[0]


def test_28_layers_in_light_and_dark(command, tmp_path, browser):
    command("analyze", write_capture(tmp_path / "run", demo_steps(0, layers=28, steps=1)), "--out", "out")
    background = "getComputedStyle(it).backgroundColor"
    assert browser.open(SCOPE, scheme="dark").each("body", background) == ["rgb(18, 22, 29)"]
    assert browser.open(SCOPE).each("body", background) == ["rgb(245, 246, 248)"]
    assert len(set(browser.each(".block .bar > span", background))) == 5
    [folded], opened = browser.texts("body"), open_everything(browser)
    assert "17 kernels × 28" in folded
    for words in (
        "it shares kernels with Add+RmsNorm",
        "Fused_Add_RmsNorm",
        "limited by moving data",
        "Claims and fusion_scope.md call this block block1",
    ):
        assert (words in folded, words in opened) == (False, True)


def test_the_first_screen_says_what_to_do(command, browser):
    command("analyze", DEMO / "made-up-baseline", "--out", "out")
    screen = "\n".join(browser.open(SCOPE).each(".lead, .totals, .phase, .change b", FIRST_SCREEN))
    # 104 gaps of 3 us, and 30 + 6 x 580 + 190 us of compute. Each item that goes has one gap a kernel.
    compute, idle = browser.widths(".time span")[:2]
    assert idle / compute == approx(104 * 3 / 3700, rel=0.02)
    assert f"{3 * (20 + 12 + 6 + 6)} us of host time" in screen
    for words in ("Start with item 1: Compute the Cos and Sin", "layer", "Write one kernel for Slice"):
        assert words in screen
    open_everything(browser)
    # Sin could read Cos by its shape, but that guess is not drawn.
    assert browser.each(".flow", "all('path', it).length") == [2, 1, 1, 1]
    assert browser.each(".item", "all('.own span', it).map(op => op.innerText).join('+')") == [
        "Cos+Cast+Sin+Cast",
        "Add+RmsNorm+Add+RmsNorm",
        "MatMulV3+Gelu",
        "Slice+RmsNorm",
    ]


@pytest.mark.parametrize("width", [1280, PHONE])
def test_a_kernels_width_is_its_time_and_its_time_is_written(command, tmp_path, browser, width):
    kernels = [vec("Cast", 1.1), vec("RmsNorm", 110), vec("Relu", 55)]
    command("analyze", write_capture(tmp_path / "run", [kernels] * 3), "--out", "out")
    cast, norm, relu = browser.open(SCOPE, width=width).widths(".block .bar > span")
    assert (norm / cast, norm / relu) == (approx(100, rel=0.01), approx(2, rel=0.01))
    assert browser.texts(".block .kernels small") == ["1.1\xa0us", "110.0\xa0us", "55.0\xa0us"]


def test_the_strips_of_a_long_block_have_one_scale(command, tmp_path, browser):
    kernels = [vec(f"Op{number}", 10) for number in range(60)]
    command("analyze", write_capture(tmp_path / "run", [kernels] * 3), "--out", "out")
    full, last = browser.open(SCOPE).widths(".block .bar")
    assert last / full == approx(12 / 48, rel=0.01)


@pytest.mark.parametrize("waits", [True, False])
def test_a_wait_has_a_next_step_and_shares_say_what_they_leave_out(command, tmp_path, browser, waits):
    peer = [collective(900).but(op="hcom_batchSendRecv_")] if waits else []
    steps = [[vec("Relu", 50), vec("Neg", 50), *peer]] * 3
    command("analyze", write_capture(tmp_path / "run", steps, gap_us=0), "--out", "out")
    text = open_everything(browser.open(SCOPE))
    whole = "the 100 us in which the step does not wait for peers" if waits else "the whole step of 100 us"
    # The plan's device time and its host time, the item's, and the heading of the units' shares.
    assert (text.count(whole), "% of the step" in text) == (4, False)
    assert ("The largest stall costs 900 us a step" in text) == waits
    assert browser.texts("#stalls .figure") == (["900 us"] if waits else [])
    assert ("Next: Between pipeline stages" in "".join(browser.each("#stalls", FIRST_SCREEN))) == waits


@pytest.mark.parametrize("path", ["captures/llm-train-rank0", "dataflow/wan-dit"])
def test_real_pages_fit_and_have_no_bare_names(command, outside_data, browser, path):
    command("analyze", outside_data(path), "--out", "out")
    [folded] = browser.open(SCOPE).texts("body")
    assert re.findall(r"\bsites?\b|\brest\d|\bU\d|Fused_", folded.partition("Not in the plan")[0]) == []
    for options in ({}, {"width": PHONE}, {"width": PAPER, "media": "print"}):
        browser.open(SCOPE, **options)
        assert re.findall(r"(?i)hazard|mte-saturated|[\u4e00-\u9fff]", open_everything(browser)) == []
        assert all("A site is" in text for text in browser.texts(".item") if " site" in text)
        assert all("on-chip capacity" in text for text in browser.texts("[data-kind=build] .checks"))


@pytest.mark.parametrize("counters", [True, False])
def test_a_phase_is_named_without_its_blocks_name(command, tmp_path, browser, counters):
    steps = [[kernel.but(counters=counters) for kernel in step] for step in demo_steps(0)]
    command("analyze", write_capture(tmp_path / "run", steps), "--out", "out")
    phases = browser.open(SCOPE).texts(".phase")
    assert ("layer" in phases, [name for name in phases if "(" in name]) == (True, [])


def test_a_phone_shows_the_steps_shares(command, browser):
    command("analyze", DEMO / "made-up-baseline", "--out", "out")
    page = browser.open(SCOPE, width=PHONE)
    # 3,700 us of compute, and 312 of gaps.
    assert page.texts(".shares")[0] == "92% compute, 8% idle; device-bound"
    assert set(page.each(".shares", "getComputedStyle(it).fontSize")) == {"12px"}
    open_everything(page)


@pytest.mark.parametrize("script", [True, False])
def test_paper_has_closed_items_whole_and_the_bars(command, browser, script):
    if not (shutil.which("pdftotext") and shutil.which("pdftoppm")):
        pytest.skip("needs Poppler to read the PDF")
    command("analyze", DEMO / "made-up-baseline", "--out", "out")
    pdf = browser.open(SCOPE, scheme="dark", script=script).pdf()

    def read(*arguments):
        return subprocess.run(arguments, input=pdf, capture_output=True, check=True).stdout

    text = " ".join(read("pdftotext", "-", "-").decode().split())
    assert (text.count("Its task"), "92% compute, 8% idle" in text) == (4, True)
    assert [word for word in ("Copy", "Open all", "Fused_Add") if word in text] == []
    # The light theme's colour for idle time, which only bars and the legend have across a run of pixels.
    assert bytes.fromhex("f0bd5e") * 8 in read("pdftoppm", "-r", "50", "-l", "1", "-")
    assert browser.value("all('.item[open]').length") == 0


def test_8_ranks(command, tmp_path, browser):
    pair = [vec("Relu"), vec("Neg")]
    own = {2: [vec("Relu", 20), vec("Neg", 20)], 5: [vec("Relu")]}
    for rank in range(8):
        write_capture(
            tmp_path / "job" / f"worker_{rank}_20260101000000000_ascend_pt", [own.get(rank, pair)] * 3
        )
    command("analyze", "job", "--out", "out")
    for options in ({"width": PHONE}, {"width": PAPER, "media": "print"}, {}):
        text = open_everything(browser.open(SCOPE, **options))
    # Rank 2 runs what the others do, in twice the time: 40 us, less the Relu without its store of 4.5.
    assert browser.texts("td.flag") == [f"{40 - (20 - 4.5)}"]
    for words in ("item 1 of worker_2_", "2 groups", "100% more compute than the median"):
        assert words in browser.texts(".lead")[0]
    for words in ("7 captures, most compute first · runs Neg", "1 capture · lacks Neg"):
        assert words in text
    [address] = browser.each(".rank a", "it.getAttribute('href')")
    assert address == "./worker_2_20260101000000000_ascend_pt/fusion_scope.html#item-1"


def test_a_failing_review_says_why_and_shows_busy_counts(command, browser):
    command("review", DEMO / "made-up-baseline", DEMO / "made-up-matmul-gelu", "--out", "out")
    open_everything(browser.open(REVIEW))
    for words in ("Fails", "Why: kernel-defect for MatMulV3+Gelu", "Next: Keep the idea and mend the kernel"):
        assert words in browser.texts(".lead")[0]
    before, after = browser.widths(".busy .track i")[:2]
    assert after / before == approx(100 / 80, abs=0.02)


def test_a_review_draws_the_operators_and_the_change_before_and_after(command, tmp_path, browser):
    def step(product_us, *kernels):
        return [[cube("MatMul", product_us, "64,8;8,256", X), *kernels, vec("Relu", 40)]] * 4

    write_capture(tmp_path / "a", step(100, vec("Add", 20), vec("RmsNorm", 40)))
    write_capture(tmp_path / "b", step(150, vec("AddRmsNorm", 30)))
    command("review", "a", "b", "--out", "out")
    for options in ({"width": PHONE}, {"width": PAPER, "media": "print"}, {}):
        open_everything(browser.open(REVIEW, **options))
        parts = browser.widths(".operator-diff .bar > span")
        # From the left: what did not change, and then the smallest change first.
        assert [40 * part / parts[0] for part in parts] == approx([40, 20, 40, 100, 40, 30, 150], rel=0.01)
        parts = browser.widths(".review .bar > span")
        assert [20 * part / parts[0] for part in parts] == approx([20, 40, 30], rel=0.01)
    assert [" ".join(row.split()) for row in browser.texts(".diff:not(.heading)")] == [
        "MatMul more time 1 → 1 100.0 → 150.0 +50.0",
        "RmsNorm gone 1 → 0 40.0 → 0.0 -40.0",
        "AddRmsNorm new 0 → 1 0.0 → 30.0 +30.0",
        "Add gone 1 → 0 20.0 → 0.0 -20.0",
        "1 other operator no clear change 1 → 1 40.0 → 40.0 +0.0",
    ]


def test_a_review_of_one_capture_with_itself_draws_no_change(command, browser):
    command(
        "review", DEMO / "made-up-baseline", shutil.copytree(DEMO / "made-up-baseline", "b"), "--out", "out"
    )
    open_everything(browser.open(REVIEW))
    before, after = browser.widths(".operator-diff .bar > span")
    assert (before, browser.texts(".fate")) == (after, ["no clear change"])


def test_kernel_names_stay_text(command, tmp_path, browser):
    name = '"></script><script>matmul()</script>'
    steps = [[cube(name, 50, "64,8;8,256", X), vec("Relu")]] * 3
    command("analyze", write_capture(tmp_path / "run", steps), "--out", "out")
    browser.open(SCOPE).type("#search", name)
    assert f"{name}+Relu" in open_everything(browser)
    assert len(browser.texts(".item")) == 1
