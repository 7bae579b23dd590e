"""check-fusion-review, and what counts as a regression."""

import json

import msgspec
import pytest

from pytest_fusionscope.base.records import VerdictRecord
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.cli import review_gate
from pytest_fusionscope.review.records import regressions

# A record of schema 1, as the first release writes it. Every later release must still read it.
ENTRY = {
    "actionable_us": None,
    "after_us": 12.0,
    "before_us": 20.0,
    "busy_ratio": 1.0,
    "fused": ["AddRmsNorm"],
    "noise_us": 0.5,
    "outcome": "gain",
    "predicted_us": [5.0, 10.0],
    "repeats_after": 3,
    "repeats_before": 3,
    "replaced": ["Add", "RmsNorm"],
    "shape": "float16[64,256]",
    "state": "验收态",
    "verdict": "confirmed",
    "work": "equal",
}
FLAT = {"outcome": "indistinguishable", "state": "[探索]", "verdict": "structural-limit"}


def record(**changes):
    return {"after": ["b"], "before": ["a"], "reviews": [ENTRY | changes], "schema": 1}


@pytest.mark.parametrize(
    ("content", "codes"),
    [
        (record(), []),
        (record(**FLAT), []),
        (record(**FLAT, work="unverified"), ["FR002"]),
        (record(**FLAT, busy_ratio=None), ["FR002"]),
        (record(verdict="kernel-defect", outcome="loss"), ["FR003"]),
        (record(verdict="kernel-defect", outcome="loss", actionable_us=0), []),
        (record(repeats_after=2), ["FR004"]),
        (record(outcome="loss"), ["FR005"]),
        (record(verdict="fusion does not work"), ["FR001"]),
        (record(after_us="fast"), ["FR001"]),
        ([], ["FR001"]),
    ],
)
def test_the_hook(command, tmp_path, content, codes):
    (tmp_path / "r.json").write_text(json.dumps(content))
    result = command("r.json", "--json", main=review_gate.main)
    assert (result.status, [finding["code"] for finding in result.json["findings"]]) == (
        int(bool(codes)),
        codes,
    )


@pytest.mark.parametrize("text", ["{", "[" * 100_000, '{"schema": 2}'], ids=["cut off", "nested", "later"])
def test_unreadable_records(command, tmp_path, text):
    (tmp_path / "r.json").write_text(text)
    assert command("r.json", main=review_gate.main).status == 2


@pytest.mark.parametrize(
    ("changes", "fields"),
    [
        ({"after_us": 12.4, "busy_ratio": 1.04}, []),
        ({"after_us": 8.0, "busy_ratio": 0.5}, []),
        ({"after_us": 12.6}, ["after_us", "saved_us"]),
        ({"before_us": 19.0}, ["saved_us"]),
        ({"busy_ratio": 1.06}, ["busy_ratio"]),
        ({"busy_ratio": None}, ["busy_ratio"]),
        ({"fused": ["Other"]}, ["verdict", "verdict"]),
    ],
)
def test_regressions(changes, fields):
    assert [
        row[1]
        for row in regressions(
            *(msgspec.convert(r, VerdictRecord) for r in (record(), record(**changes))), Settings()
        )
    ] == fields
