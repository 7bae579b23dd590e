"""Whatever the cells hold, every command ends without a traceback, and a user's text stays text."""

import os
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_fusionscope.cli import scope_gate

from made_up import HEADER, capture_rows, cube, layer, write_capture, write_rows
from support import X, vec

PEAKS = ("--peak-bw-gbps", 1600, "--peak-tflops", 300)
COMMANDS = [
    ("check-capture", "runs"),
    ("analyze", "runs", "--out", "out"),
    ("analyze", "runs", "--model", "L1", *PEAKS),
    ("analyze", "{before}", "--structure-only"),
    ("init", "{after}", "--force"),
    ("theory", "{before}", *PEAKS, "-o", "theory.csv"),
    ("review", "{before}", "{after}", "--out", "review", "--only-in", "T < 9"),
    ("review", "{after}", "{before}", "--replaced", "Add+RmsNorm", "--fused", "AddRmsNorm"),
    ("combine", "{before}", "--arm", "a={after}", "--arm", "b={after}", "--combined", "{after}"),
]
FORGED = "::error::\x1b[31m\n::error::forged\r\u202e##[error]<script>"
CELLS = [
    "0",
    "",
    "N/A",
    "a\nb",
    FORGED,
    "-1",
    "1e11",
    "1e-30",
    "inf",
    "5%",
    '"0"',
    '";"',
    '"4294967295,9"',
    "1,892",
]
MATMUL = cube("MatMul", 50, f"{X};256,256", X)
BEFORE = [MATMUL, vec("Add", inputs=f"{X};{X}"), vec("RmsNorm", inputs=f"{X};256"), vec("Softmax")]
AFTER = [MATMUL, vec("AddRmsNorm", 12, f"{X};{X};256", f"{X};{X}"), vec("Softmax")]


def assert_stays_text(text):
    assert not re.search(r"[\x00-\x09\x0b-\x1f\u202e]|^ *::|##\[", text, re.MULTILINE), text


def run_everything(command, before="runs/before", after="runs/after", flags=()):
    for arguments in COMMANDS:
        result = command(*(str(each).format(before=before, after=after) for each in arguments), *flags)
        assert result.status in (0, 1, 2)
        assert result.status < 2 or result.err or "unreadable" in result.out or '"error"' in result.out
        assert result.json if flags else result.out + result.err
        assert_stays_text(result.err if flags else result.out + result.err)
    for page in (*Path("out").rglob("*.html"), *Path("review").glob("*.html")):
        assert "<script>" not in page.read_text(encoding="utf-8")
    if Path("test_fusion_claims.py").exists():
        compile(Path("test_fusion_claims.py").read_bytes(), "starter", "exec")


# An arm, every how many rows, the first row, a column, and the new cell.
EDITS = st.tuples(
    st.sampled_from(["before", "after"]),
    st.sampled_from([1, 3, 4, 99]),
    st.integers(0, 3),
    st.integers(0, len(HEADER) - 1),
    st.sampled_from(CELLS) | st.sampled_from(CELLS[:4]),
)


@settings(max_examples=int(os.environ.get("FUSIONSCOPE_EXAMPLES", 25)))
@given(edits=st.lists(EDITS, min_size=1, max_size=3), flags=st.sampled_from([(), ("--json",)]))
def test_no_cell_gives_a_traceback(command, edits, flags):
    arms = {"before": list(capture_rows([BEFORE] * 3)), "after": list(capture_rows([AFTER] * 3))}
    for arm, stride, first, column, cell in edits:
        for row in arms[arm][first::stride]:
            row[column] = cell
    for arm, rows in arms.items():
        write_rows(Path("runs", arm, "kernel_details.csv"), rows)
    run_everything(command, flags=flags)


@pytest.mark.parametrize("flags", [(), ("--json",)])
@pytest.mark.parametrize("folder", [FORGED, "caf\udce9"], ids=["forged", "not UTF-8"])
def test_names_dtypes_and_folders_stay_text(command, flags, folder):
    before, after = f"runs/{folder}1", f"runs/{folder}2"
    write_capture(Path(before), [[*layer(), vec(FORGED), *(k.but(dtype=FORGED) for k in BEFORE)]] * 3)
    write_capture(Path(after), [[*layer(), vec(FORGED), MATMUL, AFTER[1].but(op=FORGED), AFTER[2]]] * 3)
    run_everything(command, before, after, flags)
    Path(after, "kernel_details.csv").write_text(FORGED)
    run_everything(command, before, after, flags)
    assert_stays_text("".join(command(Path(after, "kernel_details.csv"), main=scope_gate.main)[1:]))


def test_they_stay_text_under_pytest_too(pytester):
    write_capture(pytester.path / "runs" / FORGED, [[vec(FORGED, counters=False)]] * 3)
    write_capture(pytester.path / "runs" / f"{FORGED}2", [[*layer(), vec(FORGED)]] * 3)
    pytester.makepyfile("""
        import pytest
        @pytest.mark.fusion_unit("Relu+Tanh", capture="*2")
        def test_claim(fusion_unit):
            fusion_unit.assert_recommended()
    """)
    result = pytester.runpytest("--fusion-profile=runs", "--fusion-out=out", "-vrA")
    assert result.ret == 1
    assert_stays_text(result.stdout.str())


@pytest.mark.parametrize("zero", [{"vec": 0.0}, {"us": 0.0, "launch_us": -1.0}])
def test_a_review_of_kernels_with_a_zero(command, zero):
    copies = [vec("Slice", 20, vec=0.0), vec("Transpose", 20, vec=0.0)]
    write_capture(Path("before"), [[vec("Softmax").but(**zero), *copies]] * 3)
    write_capture(Path("after"), [[vec("Softmax").but(**zero), vec("SliceTranspose", 25)]] * 3)
    [review] = command("review", "before", "after", "--json").json["reviews"]
    assert (review["before_us"], review["after_us"], review["busy_ratio"]) == (40, 25, None)
