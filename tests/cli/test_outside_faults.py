"""The faults and reader cases of the outside data, with the answers that their notes give."""

import pytest


@pytest.fixture
def faults(outside_data):
    return outside_data("cases/faults")


def test_grouped_thousands(command, faults):
    grouped, plain = (
        command("analyze", faults / name, "--json").json["captures"][0]
        for name in ("thousands", "thousands-plain")
    )
    assert (grouped["compute_us"], grouped["blocks"]) == (3 * (1892 + 30 + 35), plain["blocks"])


@pytest.mark.parametrize("case", ["review-zero-busy", "zero-duration", "escape"])
def test_reviews(command, faults, case):
    arms = (faults / case / "before", faults / case / "after")
    [review] = command("review", *arms, "--json").json["reviews"]
    assert (review["verdict"], review["busy_ratio"] is None) == ("confirmed", case == "review-zero-busy")
    text = command("review", *arms).out
    assert "\x1b" not in text and "\n::error" not in text


def test_a_line_break_in_a_cell(command, faults, tmp_path):
    command("theory", faults / "theory-newline", "--peak-bw-gbps", 1600, "--peak-tflops", 300, "-o", "t.csv")
    assert '"slow\nlook here",' in (tmp_path / "t.csv").read_text()


def test_settings_and_peaks_that_overflow(command, faults, monkeypatch):
    peaks = command("theory", faults / "thousands", "--peaks", faults / "peaks-bigint" / "p.json")
    monkeypatch.chdir(faults / "settings-deep")
    for result in (peaks, command("analyze", faults / "thousands")):
        assert (result.status, result.err.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("case", "said", "unsaid"),
    [
        ("two-slices", "16 rows", "warning"),
        ("310b-no-vec-ratio", "310B", "Collect again"),
        ("db-310p", "CSV export", "Collect again"),
        ("mindspore-trace", "9 rows", "malformed"),
        ("lfs-pointer", "Git LFS pointer", "header"),
    ],
)
def test_readers(command, outside_data, case, said, unsaid):
    text = "".join(command("analyze", outside_data("cases/plan") / case)[1:])
    assert (said in text, unsaid in text) == (True, False)


def test_blank_step_ids(command, outside_data):
    [capture] = command("analyze", outside_data("cases/plan") / "blank-step-ids", "--json").json["captures"]
    units = [unit for block in capture["blocks"] for unit in block["units"]]
    assert sum(len(unit["rows"]) for unit in units if unit["members"] == ["Add", "RmsNorm"]) == 32
