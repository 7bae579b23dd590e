"""Put a measurement, its verdict and the advice together as one review."""

from __future__ import annotations

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import ACCEPTANCE_REPEATS, Outcome, State, Verdict, decide
from pytest_fusionscope.review import advice
from pytest_fusionscope.review.deciding import Surroundings, facts_of
from pytest_fusionscope.review.measuring import Measurement
from pytest_fusionscope.review.results import Review
from pytest_fusionscope.review.sides import Side


def judge(measured: Measurement, around: Surroundings, settings: Settings) -> Review:
    before, after, time = measured.before, measured.after, measured.time
    facts = facts_of(measured, around, settings)
    verdict, cause = decide(facts)
    bound = advice.bound(cause, measured)
    repeats = len(before.time.known()), len(after.time.known()) if after else before.pairing.steps[1]
    clear = facts.outcome in (Outcome.GAIN, Outcome.LOSS) and verdict is not Verdict.NOT_ENGAGED
    return Review(
        before.ops,
        after.ops if after else (),
        verdict,
        advice.reason(cause, measured, around),
        shape=before.shape,
        shapes=measured.shapes,
        outcome=facts.outcome,
        state=State.ACCEPTED if clear and min(repeats) >= ACCEPTANCE_REPEATS else State.EXPLORATORY,
        work=facts.work,
        work_arithmetic=measured.work.arithmetic
        if measured.work.status is facts.work
        else around.mismatch or "",
        before_us=time.before,
        after_us=time.after,
        noise_us=time.noise,
        noise_known=time.noise_known,
        repeats=repeats,
        predicted_us=measured.predicted and (measured.predicted.low, measured.predicted.high),
        likely_us=measured.predicted and measured.predicted.likely,
        estimated_by=measured.predicted and measured.predicted.by,
        core_pipe=measured.core_pipe,
        busy_ratio=measured.busy.ratio if measured.busy else None,
        busy_higher=facts.busy_higher,
        load_busy_ratio=measured.load_busy.ratio if measured.load_busy else None,
        epilogue_us=measured.epilogue_us,
        traffic_bytes=measured.traffic_bytes,
        cores=measured.cores,
        idle_cores=measured.idle_cores,
        recoverable_us=bound.recoverable_us if bound else None,
        mended_gain_us=bound.mended_gain_us if bound else None,
        notes=tuple(advice.notes(cause, facts, measured)),
        suspects=tuple(advice.suspects(facts, measured, after)) if bound and after else (),
        before=before,
        after=after,
    )


def not_engaged(before: Side | None, fused: tuple[str, ...], where: str = "") -> Review:
    reason = f"{'+'.join(fused)} does not run" if fused else "no fused kernel runs"
    reason += f" in the after arm for these members{where}"
    if before is None:
        return Review((), fused, Verdict.NOT_ENGAGED, reason)
    return Review(
        before.ops,
        fused,
        Verdict.NOT_ENGAGED,
        reason,
        before.shape,
        before_us=before.time.centre,
        before=before,
    )
