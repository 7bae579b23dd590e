"""The verdict table, row by row. Each row's facts also hold every fact of the rows below it."""

import pytest

from pytest_fusionscope.base.verdicts import Cause, Facts, Outcome, WorkStatus, decide, possible_verdicts

FLAT = Facts(Outcome.INDISTINGUISHABLE, WorkStatus.EQUAL)
LOSS, GAIN = {"outcome": Outcome.LOSS}, {"outcome": Outcome.GAIN}
# From the bottom of the table up.
ROWS = [
    ({}, "structural-limit", Cause.FLAT),
    ({"epilogue_grew": True}, "epilogue-defect", Cause.EPILOGUE_GREW),
    ({"busy_higher": True}, "kernel-defect", Cause.BUSY_HIGHER),
    ({"hidden": True}, "hidden", Cause.HIDDEN),
    ({"busy_known": False}, "needs-evidence", Cause.EVIDENCE_MISSING),
    (GAIN, "confirmed", Cause.GAIN),
    ({"in_doubt": True}, "needs-evidence", Cause.IN_DOUBT),
    ({"step_slower": True}, "step-loss", Cause.STEP_SLOWER),
    ({"work": WorkStatus.UNEQUAL}, "unequal-work", Cause.UNEQUAL_WORK),
    ({"incomparable": True}, "needs-evidence", Cause.INCOMPARABLE),
    ({"unfused": True}, "not-engaged", Cause.UNFUSED),
]


@pytest.mark.parametrize("row", range(len(ROWS)))
def test_each_row_beats_those_below(row):
    facts = FLAT._replace(
        **{name: value for changes, _, _ in ROWS[: row + 1] for name, value in changes.items()}
    )
    assert decide(facts) == ROWS[row][1:]


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        (LOSS, "needs-evidence"),
        (LOSS | {"busy_higher": True, "too_noisy": True}, "kernel-defect"),
        ({"busy_higher": True, "too_noisy": True}, "needs-evidence"),
        ({"hidden": True, "too_noisy": True}, "hidden"),
        (LOSS | {"hidden": True}, "needs-evidence"),
        (GAIN | {"hidden": True, "work": WorkStatus.UNVERIFIED}, "confirmed"),
        ({"work": WorkStatus.UNVERIFIED}, "needs-evidence"),
        ({"outcome": Outcome.UNKNOWN}, "needs-evidence"),
        ({"outcome": Outcome.UNKNOWN, "work": WorkStatus.UNEQUAL}, "unequal-work"),
    ],
)
def test_rows_that_depend_on_the_outcome(changes, verdict):
    assert decide(FLAT._replace(**changes))[0] == verdict


def test_the_verdicts_that_unknown_facts_allow():
    assert possible_verdicts(FLAT, ["hidden", "busy_higher"]) == {
        "structural-limit",
        "hidden",
        "kernel-defect",
    }
