"""The verdict table, row by row. Each row's facts also hold every fact of the rows below it."""

import pytest

from pytest_fusionscope.base.verdicts import Cause, Facts, Outcome, WorkStatus, decide, possible_verdicts

FLAT = Facts(Outcome.INDISTINGUISHABLE, WorkStatus.EQUAL)
LOSS, GAIN = {"outcome": Outcome.LOSS}, {"outcome": Outcome.GAIN}
# From the bottom of the table up.
ROWS = [
    ({}, "structural-limit", Cause.FLAT),
    ({"looks_slower": True}, "needs-evidence", Cause.LOOKS_SLOWER),
    ({"fewer_cores": True}, "epilogue-defect", Cause.FEWER_CORES),
    ({"epilogue_grew": True}, "epilogue-defect", Cause.EPILOGUE_GREW),
    ({"busy_higher": True}, "kernel-defect", Cause.BUSY_HIGHER),
    ({"too_noisy": True}, "needs-evidence", Cause.TOO_NOISY),
    ({"hidden": True}, "hidden", Cause.HIDDEN),
    ({"busy_known": False}, "needs-evidence", Cause.NO_COUNTS),
    ({"work": WorkStatus.UNVERIFIED}, "needs-evidence", Cause.WORK_UNVERIFIED),
    ({"looks_faster": True, "hidden": False}, "needs-evidence", Cause.LOOKS_FASTER),
    ({"unfused": True}, "not-engaged", Cause.UNFUSED),
    (GAIN, "confirmed", Cause.GAIN),
    ({"step_in_doubt": True}, "needs-evidence", Cause.STEP_IN_DOUBT),
    ({"step_slower": True}, "step-loss", Cause.STEP_SLOWER),
    (LOSS | {"hidden": True}, "step-loss", Cause.EXPOSED),
    ({"work_vanished": True}, "needs-evidence", Cause.WORK_VANISHED),
    ({"outcome": Outcome.UNKNOWN}, "needs-evidence", Cause.INCOMPARABLE),
    ({"work": WorkStatus.UNEQUAL}, "unequal-work", Cause.UNEQUAL_WORK),
    ({"incomparable": True}, "needs-evidence", Cause.INCOMPARABLE),
    ({"survivors": True}, "not-engaged", Cause.SURVIVORS),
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
        (
            LOSS | {"busy_higher": True, "too_noisy": True, "looks_faster": True, "step_slower": True},
            "kernel-defect",
        ),
        (LOSS | {"busy_higher": True, "step_in_doubt": True}, "kernel-defect"),
        ({"step_slower": True}, "step-loss"),
        ({"hidden": True, "looks_faster": True}, "hidden"),
        (GAIN | {"hidden": True}, "confirmed"),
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
