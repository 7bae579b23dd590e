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
FLAT = {"outcome": "indistinguishable", "state": "[探索]", "verdict": "structural-limit", "after_us": 20.2}
DEFECT = {"verdict": "kernel-defect", "outcome": "loss", "after_us": 25.0, "busy_ratio": 1.3}


# A guard's record of schema 1, which every later release must read too.
GUARD = {
    "capture": "rank0",
    "kind": "guard",
    "operators": [{"calls": 8, "most_calls": 8, "noise_us": 4.8, "op": "AddRmsNorm", "time_us": 96.0}],
    "schema": 1,
    "steps": 3,
}


def record(**changes):
    return {"after": ["b"], "before": ["a"], "reviews": [ENTRY | changes], "schema": 1}


@pytest.mark.parametrize(
    ("content", "codes"),
    [
        (record(), []),
        (record(**FLAT), []),
        (record(**FLAT, work="unverified"), ["FR002"]),
        (record(**FLAT, busy_ratio=None), ["FR002"]),
        (record(**DEFECT), ["FR003"]),
        (record(**DEFECT, actionable_us=0), []),
        (record(**DEFECT | {"busy_ratio": 0.9}, actionable_us=5), ["FR005"]),
        (record(after_us=200), ["FR005"]),
        (record(after_us=19.6), ["FR005"]),
        (record(after_us=19.4), []),
        (record(**FLAT | {"after_us": 12}), ["FR005"]),
        (record(**FLAT, busy_ratio=3), ["FR005"]),
        (record(**FLAT, busy_ratio=1.04), []),
        (record(**FLAT, noise_us=11), ["FR005"]),
        (record(**FLAT | {"outcome": "loss", "after_us": 200}), ["FR005"]),
        (record(**FLAT | {"verdict": "hidden", "outcome": "loss"}), ["FR005"]),
        # The first release summed hidden members, and gave the step's outcome.
        (record(**FLAT | {"verdict": "hidden", "after_us": 12}), []),
        (record(verdict="step-loss"), []),
        (record(verdict="unequal-work"), ["FR005"]),
        (record(verdict="not-engaged", outcome="unknown", state="[探索]", after_us=None), []),
        (GUARD, []),
        (GUARD | {"operators": []}, ["FR006"]),
        (GUARD | {"operators": GUARD["operators"] * 2}, ["FR006"]),
        (GUARD | {"steps": 1}, ["FR006"]),
        (GUARD | {"operators": [{"op": "Add", "calls": 2, "most_calls": 1}]}, ["FR006"]),
        (GUARD | {"operators": [{"op": "Add", "calls": -1, "most_calls": 1}]}, ["FR001"]),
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
        ({"after_us": 24.0, "before_us": 40.0, "noise_us": 13.0}, ["after_us"]),
        ({"shape": "float16[*,256]"}, []),
        ({"shape": "float16[65,256]"}, ["verdict", "verdict"]),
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


def test_the_contradictory_record(outside_data, command):
    result = command(
        outside_data("cases/review") / "contradictory-record.json", "--json", main=review_gate.main
    )
    assert [(each["code"], each["column"]) for each in result.json["findings"]] == [
        ("FR005", "reviews[0].verdict"),
        ("FR005", "reviews[1].verdict"),
    ]
