"""Put a change's figures through the verdict table, and write its review."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.analysis.results import ShownKernel
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import (
    ACCEPTANCE_REPEATS,
    CLOSING,
    SURELY_HIGHER,
    Cause,
    Facts,
    Outcome,
    State,
    Verdict,
    WorkStatus,
    decide,
)
from pytest_fusionscope.benefit.estimates import Estimate
from pytest_fusionscope.benefit.models import DURATIONS
from pytest_fusionscope.review import advice, thresholds
from pytest_fusionscope.review.examining import Examined
from pytest_fusionscope.review.functions import came_apart, computes, less_sizes
from pytest_fusionscope.review.measuring import Measurement, predicted
from pytest_fusionscope.review.results import UNAVAILABLE, Review, ShownSide
from pytest_fusionscope.review.sides import Side


@dataclass(frozen=True)
class Surroundings:
    """What the whole comparison knows, and one change's own figures cannot."""

    # Why the arms' times mean nothing.
    incomparable: str | None
    # How the step got slower, unless the changes that lost account for it; or else why it may have.
    step_slower: str | None
    step_in_doubt: str | None
    stage: tuple[str, ...] | None


def judge(examined: Examined, around: Surroundings, configuration: Configuration) -> Review:
    measured, weighed = examined.measured, examined.weighed
    before, after, time, counts = measured.before, measured.after, measured.time, measured.counts
    estimate = predicted(before, configuration) if before and after else None
    objections = _objections(examined, around)
    facts = _facts(examined, objections, estimate, configuration.settings)
    verdict, cause = decide(facts)
    reason = objections.get(cause) or advice.reason(cause, examined, _gain_to_see_us(measured, estimate))
    bound, unfuses = advice.bound(cause, measured), _unfuses(examined)
    old, new = (
        len(side.time.known()) if side else measured.side.pairing.steps[arm]
        for arm, side in enumerate((before, after))
    )
    is_clear = facts.outcome in (Outcome.GAIN, Outcome.LOSS) and verdict is not Verdict.NOT_ENGAGED
    is_spoilt = facts.work is WorkStatus.UNEQUAL or bool(examined.lost)
    return Review(
        replaced=before.ops if before else (),
        fused=after.ops if after else (),
        shape=measured.side.shape,
        shapes=measured.shapes,
        verdict=verdict,
        reason=reason,
        outcome=facts.outcome,
        state=State.ACCEPTED if is_clear and min(old, new) >= ACCEPTANCE_REPEATS else State.EXPLORATORY,
        before_us=time.before,
        after_us=time.after,
        noise_us=time.noise,
        noise_known=time.noise_known,
        predicted_us=estimate and (estimate.low, estimate.high),
        likely_us=estimate and estimate.likely,
        estimated_by=estimate and estimate.by,
        work=facts.work,
        work_arithmetic=weighed.check.arithmetic,
        busy_ratio=counts.busy.ratio if counts.busy else None,
        load_busy_ratio=counts.load_busy.ratio if counts.load_busy else None,
        epilogue_us=counts.epilogue_us,
        cores=counts.cores,
        idle_cores=counts.idle_cores,
        recoverable_us=bound and bound.recoverable_us,
        mended_gain_us=bound and bound.mended_gain_us,
        notes=tuple(advice.notes(cause, facts, examined, configuration.peaks)),
        suspects=tuple(advice.suspects(facts, measured)) if bound else (),
        busy=counts.pipe if counts.busy and counts.busy.ratio is not None else UNAVAILABLE,
        sites=(_calls(before), _calls(after)),
        traffic_bytes=weighed.traffic_bytes,
        stage=around.stage,
        repeats=(old, new),
        core_pipe=counts.pipe,
        busy_higher=facts.busy_higher,
        before=_shown(before),
        after=_shown(after),
        unfuses=unfuses,
        harms=verdict not in CLOSING and (is_spoilt or time.outcome is Outcome.LOSS or bool(unfuses)),
    )


def not_engaged(before: Side | None, fused: tuple[str, ...], where: str = "") -> Review:
    """For a change that the user named, and that the after arm lacks."""
    reason = f"{'+'.join(fused)} does not run" if fused else "no fused kernel runs"
    return Review(
        replaced=before.ops if before else (),
        fused=fused,
        shape=before.shape if before else "",
        verdict=Verdict.NOT_ENGAGED,
        reason=f"{reason} in the after arm for these members{where}",
        before_us=before.time.centre if before and len(before.time.known()) else None,
        sites=(_calls(before), 0),
        before=_shown(before),
    )


def _objections(examined: Examined, around: Surroundings) -> dict[Cause, str | None]:
    """The rows of the table that rest on more than the site's figures, each with its reason if it applies."""
    measured, time = examined.measured, examined.measured.time
    is_lost, is_gain = time.outcome is Outcome.LOSS, time.outcome is Outcome.GAIN
    unfused, slower, doubt = examined.survivors, None, examined.doubt
    is_comparable = not around.incomparable and examined.weighed.check.status is not WorkStatus.UNEQUAL
    if (
        measured.before
        and measured.after
        and is_comparable
        and not is_gain
        and (gone := came_apart(*measured.kernels))
    ):
        unfused = unfused or (
            f"{' and '.join(gone)} no longer runs here as one kernel, and separate kernels do its work; "
            "find what bypasses it, unless the before and after arms are swapped"
        )
    if measured.before is None and not (doubt or examined.is_named):
        slower = (
            f"this is new work that replaces nothing, and takes {time.after:,.1f} us a site; "
            "if a change needs it, name it with fused"
        )
    elif is_lost and measured.hidden:
        slower = (
            "the members ran behind other work, "
            f"and the step now waits {time.rise:.1f} us a site for what replaced them"
        )
    elif around.step_slower and not is_lost:
        slower = f"the site {'gained' if is_gain else 'is flat'}, but {around.step_slower}"
    return {
        Cause.UNFUSED: unfused,
        Cause.INCOMPARABLE: around.incomparable and f"the times mean nothing yet: {around.incomparable}",
        Cause.STEP_SLOWER: slower,
        Cause.IN_DOUBT: doubt or (None if is_lost else around.step_in_doubt),
    }


def _facts(
    examined: Examined, objections: dict[Cause, str | None], estimate: Estimate | None, settings: Settings
) -> Facts:
    measured, work = examined.measured, examined.weighed.check.status
    time, busy, epilogue, cores = (
        measured.time,
        measured.counts.busy,
        measured.counts.epilogue_us,
        measured.counts.cores,
    )
    margin_us, ratio = settings.busy_noise_pct / 100 * time.before, busy and busy.ratio
    # With the noise unknown, any real margin may be a gain.
    looks_faster = time.saved > (
        margin_us if time.noise_known else settings.min_noise_pct / 100 * time.before
    )
    epilogue_grew = epilogue and epilogue[1] - epilogue[0] > (time.noise if time.noise_known else margin_us)
    return Facts(
        Outcome.UNKNOWN if objections[Cause.INCOMPARABLE] or work is WorkStatus.UNEQUAL else time.outcome,
        work,
        unfused=bool(objections[Cause.UNFUSED]),
        incomparable=bool(objections[Cause.INCOMPARABLE]),
        step_slower=bool(objections[Cause.STEP_SLOWER]),
        in_doubt=bool(objections[Cause.IN_DOUBT]),
        busy_known=ratio is not None and epilogue is not None,
        too_noisy=looks_faster or time.rise > margin_us or time.noise > _gain_to_see_us(measured, estimate),
        hidden=measured.hidden,
        busy_higher=bool(busy and ratio and (busy.outcome is Outcome.LOSS or ratio >= SURELY_HIGHER)),
        epilogue_grew=bool(epilogue_grew or (cores and cores[1] < cores[0])),
    )


def _gain_to_see_us(measured: Measurement, estimate: Estimate | None) -> float:
    """The gain that the noise must not hide: the middle of the predicted range."""
    times = [kernel.duration_us for kernel in measured.side.kernels]
    beside_the_slowest = 1 - max(times) / (sum(times) or 1)
    cautious_us = max(thresholds.WORTH_SEEING, beside_the_slowest / 2) * measured.time.before
    if not (estimate and estimate.high > 0):
        return cautious_us
    middle_us = (estimate.low + estimate.high) / 2
    # A rough prediction may tighten the test, and never loosens it.
    return min(middle_us, cautious_us) if estimate.by == DURATIONS.name else middle_us


def _unfuses(examined: Examined) -> str | None:
    """Without times, only fewer launches for the same work are known to be no regression."""
    measured, check = examined.measured, examined.weighed.check
    old, new = measured.kernels
    # Sizes may differ from run to run, and a step that only one capture has may be chance.
    if (
        measured.change.is_rename
        or less_sizes(old) == less_sizes(new)
        or all(pair.is_only_resized for pair, _, _ in measured.change.shown)
        or (measured.change.is_rare and not new)
    ):
        return None
    if examined.lost:
        return f"nothing computes {' or '.join(examined.lost)} here any more"
    if examined.miswired:
        return examined.miswired
    if check.status is WorkStatus.UNEQUAL:
        return f"the work differs ({check.why})"
    if not old:
        return "this is new work"
    was, now = (
        (calls * sum(map(computes, side)), calls * len(side))
        for side, calls in ((old, _calls(measured.before)), (new, _calls(measured.after)))
    )
    return None if now < was else "other kernels do this work, and in no fewer launches"


def _calls(side: Side | None) -> float:
    calls = side.calls if side else 0.0
    return int(calls) if calls.is_integer() else calls


def _shown(side: Side | None) -> ShownSide | None:
    if side is None:
        return None
    return ShownSide(
        kernels=tuple(map(ShownKernel.of, side.kernels)),
        first_rows=side.first_rows,
        busy_cycles={pipe: sample.centre for pipe, sample in side.busy_cycles.items()},
        hidden_share=side.hidden_share,
    )
