"""fusion_scope.html in headless Chromium."""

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
const kernels = all(".kernel");
document.title = JSON.stringify({
  overflow: Math.max(...all("html, .scroll").map(each => each.scrollWidth - each.clientWidth)),
  page: getComputedStyle(document.body).backgroundColor,
  fetched: performance.getEntriesByType("resource").length,
  scripts: document.scripts.length,
  text: document.body.innerText,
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

    def render(*flags):
        page = tmp_path / "measured.html"
        page.write_text(
            (tmp_path / "out" / "fusion_scope.html").read_text(encoding="utf-8") + MEASURE, encoding="utf-8"
        )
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
            "--window-size=1280,900",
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
        return facts

    return render


def test_28_layers_in_light_and_dark(command, tmp_path, rendered):
    command("analyze", write_capture(tmp_path / "run", demo_steps(0, layers=28, steps=1)), "--out", "out")
    light, dark = rendered(), rendered("--blink-settings=preferredColorScheme=0")
    assert (light["page"], dark["page"]) == ("rgb(255, 255, 255)", "rgb(18, 22, 29)")
    assert sorted(light["brackets"]) == [
        "Add+RmsNorm",
        "Add+RmsNorm",
        "MatMulV3+Gelu",
        "Slice+RmsNorm",
        "Slice+RmsNorm+RotaryMul",
    ]
    assert (light["narrowest"] >= 14, light["colours"]) == (True, 5)
    for fact in ("13 kernels × 28", "▲", "it shares kernels with Add+RmsNorm"):
        assert fact in light["text"]


def test_8_ranks(command, tmp_path, rendered):
    for rank in range(8):
        steps = demo_steps(rank, layers=3, steps=1)
        write_capture(
            tmp_path / "job" / f"worker_{rank}_20260101000000000_ascend_pt",
            [[k for k in steps[0] if rank != 5 or k.op != "Gelu"]],
        )
    command("analyze", "job", "--out", "out")
    assert rendered()["flagged"] == ["absent"]


def test_a_review_shows_busy_counts(command, rendered):
    command("review", DEMO / "made-up-baseline", DEMO / "made-up-matmul-gelu", "--out", "out")
    facts = rendered()
    assert "kernel-defect" in facts["text"]
    assert facts["bars"][1] / facts["bars"][0] == pytest.approx(100 / 80, abs=0.02)


def test_kernel_names_stay_text(command, tmp_path, rendered):
    name = '"><script>matmul()</script>'
    command(
        "analyze",
        write_capture(tmp_path / "run", [[cube(name, 50, "64,8;8,256", X), vec("Relu")]] * 3),
        "--out",
        "out",
    )
    assert f"{name}+Relu" in rendered()["text"]
