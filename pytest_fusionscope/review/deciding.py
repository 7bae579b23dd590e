"""Put one fusion's measurement through the verdict table."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import SURELY_HIGHER, Facts, Outcome, WorkStatus
from pytest_fusionscope.benefit.models import DURATIONS
from pytest_fusionscope.review.measuring import Measurement

# Where no benefit was predicted, a flat result closes only if a gain of this share would have shown.
_WORTH_SEEING = 0.1


@dataclass(frozen=True)
class Surroundings:
    """What the whole comparison knows, and one fusion's own figures cannot."""

    # Why the arms' times mean nothing, and why the arms cannot be one workload.
    incomparable: str | None
    mismatch: str | None
    # How the step got slower.
    step_slower: str | None
    # Why it may have, though that is not clear of the noise, or why the step may not have this gain.
    step_in_doubt: str | None
    survivors: int
    # Whether the user named the replaced kernels.
    named: bool
    # Which captures hold the survivors, unless all do.
    survivors_on: str = ""


def benefit_to_see_us(measured: Measurement) -> float:
    """The gain that the noise must not hide: the middle of the predicted range."""
    times = [kernel.duration_us for kernel in measured.before.kernels]
    beside_the_slowest = 1 - max(times) / (sum(times) or 1)
    cautious_us = max(_WORTH_SEEING, beside_the_slowest / 2) * measured.time.before
    if not (measured.predicted and measured.predicted.high > 0):
        return cautious_us
    middle_us = (measured.predicted.low + measured.predicted.high) / 2
    # A rough prediction may tighten the test, and never loosens it.
    return min(middle_us, cautious_us) if measured.predicted.by == DURATIONS.name else middle_us


def facts_of(measured: Measurement, around: Surroundings, settings: Settings) -> Facts:
    time, busy, epilogue, cores = measured.time, measured.busy, measured.epilogue_us, measured.cores
    work = WorkStatus.UNEQUAL if around.mismatch else measured.work.status
    void = around.incomparable or work is WorkStatus.UNEQUAL
    margin_us = settings.busy_noise_pct / 100 * time.before
    ratio = busy.ratio if busy else None
    return Facts(
        Outcome.UNKNOWN if void else time.outcome,
        work,
        survivors=bool(around.survivors),
        incomparable=bool(around.incomparable),
        work_vanished=bool(measured.lost_functions) and not around.named,
        unfused=bool(measured.came_apart),
        hidden=measured.hidden,
        step_slower=bool(around.step_slower),
        step_in_doubt=bool(around.step_in_doubt),
        busy_known=ratio is not None and epilogue is not None,
        busy_higher=bool(busy and ratio and (busy.outcome is Outcome.LOSS or ratio >= SURELY_HIGHER)),
        epilogue_grew=bool(
            epilogue and epilogue[1] - epilogue[0] > (time.noise if time.noise_known else margin_us)
        ),
        fewer_cores=bool(cores and cores[1] < cores[0]),
        too_noisy=time.noise > benefit_to_see_us(measured),
        # With the noise unknown, any real margin may be a gain.
        looks_faster=time.saved
        > (margin_us if time.noise_known else settings.min_noise_pct / 100 * time.before),
        looks_slower=-time.saved > margin_us,
    )
