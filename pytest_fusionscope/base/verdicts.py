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

    SURVIVORS = auto()
    INCOMPARABLE = auto()
    UNEQUAL_WORK = auto()
    WORK_VANISHED = auto()
    EXPOSED = auto()
    STEP_SLOWER = auto()
    STEP_IN_DOUBT = auto()
    GAIN = auto()
    UNFUSED = auto()
    WORK_UNVERIFIED = auto()
    NO_COUNTS = auto()
    HIDDEN = auto()
    LOOKS_FASTER = auto()
    TOO_NOISY = auto()
    BUSY_HIGHER = auto()
    EPILOGUE_GREW = auto()
    FEWER_CORES = auto()
    UNEXPLAINED_LOSS = auto()
    LOOKS_SLOWER = auto()
    FLAT = auto()


class Facts(NamedTuple):
    outcome: Outcome
    work: WorkStatus
    # Unfused sites still run.
    survivors: bool = False
    # The arms are not in steady state, or did not run under like conditions.
    incomparable: bool = False
    # Nothing computes any more what no model can do without, such as a norm or a rotation.
    work_vanished: bool = False
    # It is the before side that is fused, and stock operators do its work after.
    unfused: bool = False
    # The members ran behind other work.
    hidden: bool = False
    step_slower: bool = False
    # The step looks slower, but not beyond its noise.
    step_in_doubt: bool = False
    busy_known: bool = True
    busy_higher: bool = False
    epilogue_grew: bool = False
    fewer_cores: bool = False
    # The noise is larger than the benefit that was predicted.
    too_noisy: bool = False
    # The times differ by a margin that matters, though within the noise.
    looks_faster: bool = False
    looks_slower: bool = False


def decide(facts: Facts) -> tuple[Verdict, Cause]:
    """The first row that applies wins."""
    lost, flat = facts.outcome is Outcome.LOSS, facts.outcome is Outcome.INDISTINGUISHABLE
    table = (
        (facts.survivors, Verdict.NOT_ENGAGED, Cause.SURVIVORS),
        (facts.incomparable, Verdict.NEEDS_EVIDENCE, Cause.INCOMPARABLE),
        (facts.work is WorkStatus.UNEQUAL, Verdict.UNEQUAL_WORK, Cause.UNEQUAL_WORK),
        (facts.outcome is Outcome.UNKNOWN, Verdict.NEEDS_EVIDENCE, Cause.INCOMPARABLE),
        (facts.work_vanished, Verdict.NEEDS_EVIDENCE, Cause.WORK_VANISHED),
        (lost and facts.hidden, Verdict.STEP_LOSS, Cause.EXPOSED),
        (facts.step_slower and not lost, Verdict.STEP_LOSS, Cause.STEP_SLOWER),
        (facts.step_in_doubt and not lost, Verdict.NEEDS_EVIDENCE, Cause.STEP_IN_DOUBT),
        (facts.outcome is Outcome.GAIN, Verdict.CONFIRMED, Cause.GAIN),
        (facts.unfused, Verdict.NOT_ENGAGED, Cause.UNFUSED),
        (flat and facts.looks_faster and not facts.hidden, Verdict.NEEDS_EVIDENCE, Cause.LOOKS_FASTER),
        (facts.work is WorkStatus.UNVERIFIED, Verdict.NEEDS_EVIDENCE, Cause.WORK_UNVERIFIED),
        (not facts.busy_known, Verdict.NEEDS_EVIDENCE, Cause.NO_COUNTS),
        (facts.hidden, Verdict.HIDDEN, Cause.HIDDEN),
        (flat and facts.too_noisy, Verdict.NEEDS_EVIDENCE, Cause.TOO_NOISY),
        (facts.busy_higher, Verdict.KERNEL_DEFECT, Cause.BUSY_HIGHER),
        (facts.epilogue_grew, Verdict.EPILOGUE_DEFECT, Cause.EPILOGUE_GREW),
        (facts.fewer_cores, Verdict.EPILOGUE_DEFECT, Cause.FEWER_CORES),
        (lost, Verdict.NEEDS_EVIDENCE, Cause.UNEXPLAINED_LOSS),
        (facts.looks_slower, Verdict.NEEDS_EVIDENCE, Cause.LOOKS_SLOWER),
    )
    rows = ((verdict, cause) for applies, verdict, cause in table if applies)
    return next(rows, (Verdict.STRUCTURAL_LIMIT, Cause.FLAT))


def possible_verdicts(known: Facts, unknown: Iterable[str]) -> set[Verdict]:
    """What the table can give, whichever of the `unknown` facts hold. Each row asks for one at most."""
    changes: list[dict[str, Any]] = [{}, *({name: True} for name in unknown)]
    return {decide(known._replace(**changed))[0] for changed in changes}
