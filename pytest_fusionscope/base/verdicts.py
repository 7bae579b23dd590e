"""A review's vocabulary, and the table that turns facts into a verdict."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

from pytest_fusionscope.base.vocabulary import TextEnum

ACCEPTANCE_REPEATS = 3
# A busy ratio from here up is higher, however noisy the counts are.
SURELY_HIGHER = 1.5


class Verdict(TextEnum):
    NOT_ENGAGED = "not-engaged"
    UNEQUAL_WORK = "unequal-work"
    NEEDS_EVIDENCE = "needs-evidence"
    CONFIRMED = "confirmed"
    HIDDEN = "hidden"
    STRUCTURAL_LIMIT = "structural-limit"
    KERNEL_DEFECT = "kernel-defect"
    EPILOGUE_DEFECT = "epilogue-defect"
    STEP_LOSS = "step-loss"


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


class Cause(Enum):
    """A row of the table. Several rows may lead to one verdict, each with advice of its own."""

    UNFUSED = auto()
    INCOMPARABLE = auto()
    UNEQUAL_WORK = auto()
    STEP_SLOWER = auto()
    IN_DOUBT = auto()
    GAIN = auto()
    EVIDENCE_MISSING = auto()
    HIDDEN = auto()
    BUSY_HIGHER = auto()
    EPILOGUE_GREW = auto()
    UNEXPLAINED_LOSS = auto()
    FLAT = auto()


class Facts(NamedTuple):
    outcome: Outcome
    work: WorkStatus
    # Unfused sites still run, or a fusion came apart for no gain.
    unfused: bool = False
    # The arms are not in steady state, or did not run under like conditions.
    incomparable: bool = False
    # The step got slower, and no other change's loss accounts for it. Or it now waits for new work.
    step_slower: bool = False
    # The step may be slower, a function may be lost, or a kernel that went may be a lost row.
    in_doubt: bool = False
    busy_known: bool = True
    # The noise could hide a gain or a loss that matters.
    too_noisy: bool = False
    # The members ran behind other work.
    hidden: bool = False
    busy_higher: bool = False
    # The time outside the core's work grew, or fewer cores run.
    epilogue_grew: bool = False


def decide(facts: Facts) -> tuple[Verdict, Cause]:
    """The first row that applies wins."""
    lost, flat = facts.outcome is Outcome.LOSS, facts.outcome is Outcome.INDISTINGUISHABLE
    is_unknown = facts.work is WorkStatus.UNVERIFIED or not facts.busy_known
    is_blurred = flat and facts.too_noisy and not facts.hidden
    is_void = facts.incomparable or (
        facts.outcome is Outcome.UNKNOWN and facts.work is not WorkStatus.UNEQUAL
    )
    table = (
        (facts.unfused, Verdict.NOT_ENGAGED, Cause.UNFUSED),
        (is_void, Verdict.NEEDS_EVIDENCE, Cause.INCOMPARABLE),
        (facts.work is WorkStatus.UNEQUAL, Verdict.UNEQUAL_WORK, Cause.UNEQUAL_WORK),
        (facts.step_slower, Verdict.STEP_LOSS, Cause.STEP_SLOWER),
        (facts.in_doubt, Verdict.NEEDS_EVIDENCE, Cause.IN_DOUBT),
        (facts.outcome is Outcome.GAIN, Verdict.CONFIRMED, Cause.GAIN),
        (is_unknown or is_blurred, Verdict.NEEDS_EVIDENCE, Cause.EVIDENCE_MISSING),
        (flat and facts.hidden, Verdict.HIDDEN, Cause.HIDDEN),
        (facts.busy_higher, Verdict.KERNEL_DEFECT, Cause.BUSY_HIGHER),
        (facts.epilogue_grew, Verdict.EPILOGUE_DEFECT, Cause.EPILOGUE_GREW),
        (lost, Verdict.NEEDS_EVIDENCE, Cause.UNEXPLAINED_LOSS),
    )
    rows = ((verdict, cause) for applies, verdict, cause in table if applies)
    return next(rows, (Verdict.STRUCTURAL_LIMIT, Cause.FLAT))


def possible_verdicts(known: Facts, unknown: Iterable[str]) -> set[Verdict]:
    """What the table can give, whichever of the `unknown` facts hold. Each row asks for one at most."""
    changes: list[dict[str, Any]] = [{}, *({name: True} for name in unknown)]
    return {decide(known._replace(**changed))[0] for changed in changes}
