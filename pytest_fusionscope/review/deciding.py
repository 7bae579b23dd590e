"""Put one fusion's measurement through the verdict table."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pytest_fusionscope.base.verdicts import (
    ACCEPTANCE_REPEATS,
    Facts,
    Outcome,
    State,
    Verdict,
    WorkStatus,
    decide,
)
from pytest_fusionscope.review import advice
from pytest_fusionscope.review.equal_work import WorkCheck
from pytest_fusionscope.review.measuring import Measurement
from pytest_fusionscope.review.results import Review


@dataclass(frozen=True)
class StepFacts:
    outcome: Outcome
    steady: bool
    # Why the arms cannot be the same workload, if they cannot.
    mismatch: str | None


def judge(measured: Measurement, step: StepFacts, survivors: int) -> Review:
    before, after, time, work = measured.before, measured.after, measured.time, measured.work
    epilogue, cores, busy = measured.epilogue_us, measured.cores, measured.busy
    if step.mismatch and work.status is not WorkStatus.UNEQUAL:
        work = WorkCheck(WorkStatus.UNEQUAL, step.mismatch)
    # Kernels that ran beside the critical stream gave nothing unless the step itself got shorter.
    outcome = step.outcome if measured.hidden else time.outcome
    if not step.steady or work.status is WorkStatus.UNEQUAL:
        outcome = Outcome.UNKNOWN
    facts = Facts(
        outcome,
        work.status,
        survivors=bool(survivors),
        steady=step.steady,
        hidden=measured.hidden,
        busy_known=bool(busy and busy.ratio is not None and epilogue),
        busy_higher=busy is not None and busy.outcome is Outcome.LOSS,
        epilogue_grew=epilogue is not None and epilogue[1] - epilogue[0] > measured.tolerance_us,
        fewer_cores=cores is not None and cores[1] < cores[0],
        moved_under_unknown_noise=not time.noise_known and abs(time.saved) > measured.tolerance_us,
    )
    verdict, cause = decide(facts)
    accepted = (
        min(before.time.repeats, after.time.repeats) >= ACCEPTANCE_REPEATS
        and outcome in (Outcome.GAIN, Outcome.LOSS)
        and verdict is not Verdict.NOT_ENGAGED
    )
    review = Review(
        before.ops,
        after.ops,
        verdict,
        advice.reason(cause, measured, survivors),
        shape=before.shape,
        outcome=outcome,
        state=State.ACCEPTED if accepted else State.EXPLORATORY,
        work=work.status,
        work_arithmetic=work.arithmetic,
        before_us=time.before,
        after_us=time.after,
        noise_us=time.noise,
        noise_known=time.noise_known,
        predicted_us=measured.predicted_us,
        core_pipe=measured.core_pipe,
        busy_ratio=busy.ratio if busy else None,
        busy_higher=facts.busy_higher,
        load_busy_ratio=measured.load_busy.ratio if measured.load_busy else None,
        epilogue_us=epilogue,
        cores=cores,
        idle_cores=measured.idle_cores,
        actionable_us=advice.actionable_us(cause, measured),
        before=before,
        after=after,
    )
    return replace(
        review,
        notes=tuple(advice.notes(review, before, after)),
        suspects=tuple(advice.suspects(review, before, after)) if review.actionable_us is not None else (),
    )
