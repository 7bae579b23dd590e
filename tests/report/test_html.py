"""The pages in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from made_up import cube, demo_steps, write_capture
from support import DEMO, X, vec

MEASURE = """<script>
const all = selector => [...document.querySelectorAll(selector)];
const box = element => element.getBoundingClientRect();
const kernels = all(".block .kernel");
const inView = selector => all(selector).filter(each => box(each).bottom <= 700).map(each => each.innerText);
const folded = {text: document.body.innerText, firstScreen: inView(".lead, .totals, .phase, .change b")};
const parts = all(".phases > span:first-of-type .time span").map(part => box(part).width);
all("details").forEach(each => each.open = true);
document.title = JSON.stringify({
  ...folded,
  parts,
  overflow: Math.max(...all(innerWidth > 1000 ? "html, .scroll" : "html")
    .map(each => each.scrollWidth - each.clientWidth)),
  page: getComputedStyle(document.body).backgroundColor,
  fetched: performance.getEntriesByType("resource").length,
  scripts: document.scripts.length,
  opened: document.body.innerText,
  own: all(".item").map(item => [...item.querySelectorAll(".op.own")].map(op => op.innerText).join("+")),
  spilled: all(".flow text")
    .filter(text => text.getBBox().width > text.parentNode.firstChild.getBBox().width).length,
  arrows: all(".flow").map(picture => picture.querySelectorAll("path").length),
  deadLinks: all("a[href^='#']").filter(link => !document.getElementById(link.hash.slice(1))).length,
  narrowest: Math.min(...kernels.map(kernel => box(kernel).width)),
  colours: new Set(kernels.map(kernel => getComputedStyle(kernel).backgroundColor)).size,
  brackets: all(".bracket").map(bracket => kernels
    .filter(kernel => box(kernel).left >= box(bracket).left - 1)
    .filter(kernel => box(kernel).right <= box(bracket).right + 1)
    .map(kernel => kernel.title.split(":")[0]).join("+")),
  flagged: all("td.flag").map(cell => cell.innerText),
  bars: all(".busy .track i").map(bar => box(bar).width),
});
</script>"""


@pytest.fixture
def rendered(tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("no Chromium on PATH")

    def render(*flags, name="fusion_scope.html", width=1280):
        page = tmp_path / "measured.html"
        page.write_text((tmp_path / "out" / name).read_text(encoding="utf-8") + MEASURE, encoding="utf-8")
        quiet = [
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
        ]
        as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        arguments = [
            browser,
            "--headless",
            *quiet,
            *as_root,
            f"--user-data-dir={tmp_path / 'profile'}",
            f"--window-size={width},900",
        ]
        dom = subprocess.run(
            [*arguments, *flags, "--dump-dom", page.as_uri()],
            capture_output=True,
            encoding="utf-8",
            check=True,
            timeout=120,
        ).stdout
        facts = json.loads(html.unescape(re.search(r"<title>(.*?)</title>", dom, re.DOTALL)[1]))
        assert (facts["overflow"], facts["fetched"], facts["scripts"]) == (0, 0, 1)
        assert (facts["spilled"], facts["deadLinks"]) == (0, 0)
        return facts

    return render


def test_28_layers_in_light_and_dark(command, tmp_path, rendered):
    command("analyze", write_capture(tmp_path / "run", demo_steps(0, layers=28, steps=1)), "--out", "out")
    light, dark = rendered(), rendered("--blink-settings=preferredColorScheme=0")
    assert (light["page"], dark["page"]) == ("rgb(245, 246, 248)", "rgb(18, 22, 29)")
    assert sorted(light["brackets"]) == [
        "Add+RmsNorm",
        "Add+RmsNorm",
        "Cos+Cast",
        "MatMulV3+Gelu",
        "Sin+Cast",
        "Slice+RmsNorm",
        "Slice+RmsNorm+RotaryMul",
    ]
    assert (light["narrowest"] >= 14, light["colours"]) == (True, 6)
    assert "17 kernels × 28" in light["text"]
    for folded in ("it shares kernels with Add+RmsNorm", "stretch, GatherV2 rest1"):
        assert (folded in light["text"], folded in light["opened"]) == (False, True)


def test_the_first_screen_says_what_to_do(command, rendered):
    command("analyze", DEMO / "made-up-baseline", "--out", "out")
    facts = rendered()
    screen = "\n".join(facts["firstScreen"])
    # 104 gaps of 3 us, and 30 + 6 x 580 + 190 us of compute. Each item that goes has one gap a kernel.
    assert facts["parts"][1] / facts["parts"][0] == pytest.approx(104 * 3 / 3700, rel=0.02)
    assert f"{3 * (20 + 12 + 6 + 6)} us of host time" in screen
    for words in (
        "Start with item 1: Compute the Cos and Sin",
        "layer (block1)",
        "Write one kernel for Slice",
    ):
        assert words in screen
    assert facts["arrows"] == [2, 1, 1, 1]  # Sin could read Cos by its shape, but that guess is not drawn
    assert facts["own"] == ["Cos+Cast+Sin+Cast", "Add+RmsNorm+Add+RmsNorm", "MatMulV3+Gelu", "Slice+RmsNorm"]


@pytest.mark.parametrize("width", [1280, 500])
@pytest.mark.parametrize("path", ["captures/llm-train-rank0", "dataflow/wan-dit"])
def test_real_pages_fit_the_window_and_say_a_hazard_once(command, outside_data, rendered, path, width):
    command("analyze", outside_data(path), "--out", "out")
    assert rendered(width=width)["opened"].count("on-chip capacity is unchecked") == 1


@pytest.mark.parametrize("width", [1280, 500])
def test_8_ranks(command, tmp_path, rendered, width):
    pair = [vec("Relu"), vec("Neg")]
    own = {2: [vec("Relu", 20), vec("Neg", 20)], 5: [vec("Relu")]}
    for rank in range(8):
        write_capture(
            tmp_path / "job" / f"worker_{rank}_20260101000000000_ascend_pt", [own.get(rank, pair)] * 3
        )
    command("analyze", "job", "--out", "out")
    facts = rendered(width=width)
    # Rank 2 runs what the others do, in twice the time: 40 us, less the Relu without its store of 4.5.
    assert facts["flagged"] == [f"{40 - (20 - 4.5)}"]
    for words in ("item 1 of worker_2_", "2 groups", "100% more compute than the median"):
        assert words in facts["firstScreen"][0]
    for words in ("7 captures, most compute first · runs Neg", "1 capture · lacks Neg"):
        assert words in facts["text"]


def test_a_failing_review_says_why_and_shows_busy_counts(command, rendered):
    command("review", DEMO / "made-up-baseline", DEMO / "made-up-matmul-gelu", "--out", "out")
    facts = rendered(name="fusion_review.html")
    for words in ("Fails", "Why: kernel-defect for MatMulV3+Gelu", "Next: Keep the idea and mend the kernel"):
        assert words in facts["firstScreen"][0]
    assert facts["bars"][1] / facts["bars"][0] == pytest.approx(100 / 80, abs=0.02)


def test_kernel_names_stay_text(command, tmp_path, rendered):
    name = '"><script>matmul()</script>'
    command(
        "analyze",
        write_capture(tmp_path / "run", [[cube(name, 50, "64,8;8,256", X), vec("Relu")]] * 3),
        "--out",
        "out",
    )
    assert f"{name}+Relu" in rendered()["opened"]
