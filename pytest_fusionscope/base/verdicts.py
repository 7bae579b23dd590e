"""A review's vocabulary, and the table that turns facts into a verdict."""

from __future__ import annotations

from typing import NamedTuple

from pytest_fusionscope.base.vocabulary import TextEnum

ACCEPTANCE_REPEATS = 3


class Verdict(TextEnum):
    NOT_ENGAGED = "not-engaged"
    UNEQUAL_WORK = "unequal-work"
    NEEDS_EVIDENCE = "needs-evidence"
    CONFIRMED = "confirmed"
    HIDDEN = "hidden"
    STRUCTURAL_LIMIT = "structural-limit"
    KERNEL_DEFECT = "kernel-defect"
    EPILOGUE_DEFECT = "epilogue-defect"


CLOSING = frozenset({Verdict.CONFIRMED, Verdict.HIDDEN, Verdict.STRUCTURAL_LIMIT})
ESCALATING = frozenset({Verdict.KERNEL_DEFECT, Verdict.EPILOGUE_DEFECT})


class Outcome(TextEnum):
    GAIN = "gain"
    LOSS = "loss"
    INDISTINGUISHABLE = "indistinguishable"
    UNKNOWN = "unknown"


class WorkStatus(TextEnum):
    EQUAL = "equal"
    UNEQUAL = "unequal"
    UNVERIFIED = "unverified"


class State(TextEnum):
    EXPLORATORY = "[探索]"
    ACCEPTED = "验收态"


class Cause(TextEnum):
    """A row of the table. Several rows may lead to one verdict, each with advice of its own."""

    SURVIVORS = "survivors"
    NOT_STEADY = "not-steady"
    UNEQUAL_WORK = "unequal-work"
    GAIN = "gain"
    NO_COUNTS = "no-counts"
    HIDDEN = "hidden"
    BUSY_HIGHER = "busy-higher"
    EPILOGUE_GREW = "epilogue-grew"
    FEWER_CORES = "fewer-cores"
    UNEXPLAINED_LOSS = "unexplained-loss"
    NOISE_UNKNOWN = "noise-unknown"
    FLAT = "flat"


class Facts(NamedTuple):
    outcome: Outcome
    work: WorkStatus
    survivors: bool
    steady: bool
    hidden: bool
    busy_known: bool
    busy_higher: bool
    epilogue_grew: bool
    fewer_cores: bool
    moved_under_unknown_noise: bool


def decide(facts: Facts) -> tuple[Verdict, Cause]:
    """The first row that applies wins."""
    table = (
        (facts.survivors, Verdict.NOT_ENGAGED, Cause.SURVIVORS),
        (not facts.steady, Verdict.NEEDS_EVIDENCE, Cause.NOT_STEADY),
        (facts.work is WorkStatus.UNEQUAL, Verdict.UNEQUAL_WORK, Cause.UNEQUAL_WORK),
        (facts.outcome is Outcome.GAIN, Verdict.CONFIRMED, Cause.GAIN),
        (not facts.busy_known or facts.work is not WorkStatus.EQUAL, Verdict.NEEDS_EVIDENCE, Cause.NO_COUNTS),
        (facts.hidden, Verdict.HIDDEN, Cause.HIDDEN),
        (facts.busy_higher, Verdict.KERNEL_DEFECT, Cause.BUSY_HIGHER),
        (facts.epilogue_grew, Verdict.EPILOGUE_DEFECT, Cause.EPILOGUE_GREW),
        (facts.fewer_cores, Verdict.EPILOGUE_DEFECT, Cause.FEWER_CORES),
        (facts.outcome is Outcome.LOSS, Verdict.NEEDS_EVIDENCE, Cause.UNEXPLAINED_LOSS),
        (facts.moved_under_unknown_noise, Verdict.NEEDS_EVIDENCE, Cause.NOISE_UNKNOWN),
    )
    rows = ((verdict, cause) for applies, verdict, cause in table if applies)
    return next(rows, (Verdict.STRUCTURAL_LIMIT, Cause.FLAT))
