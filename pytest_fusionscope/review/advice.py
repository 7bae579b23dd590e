"""What a verdict tells its reader: why, what mending could win, and where to look."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pytest_fusionscope.base.verdicts import Cause, Facts, WorkStatus
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.review.deciding import Surroundings, benefit_to_see_us
from pytest_fusionscope.review.measuring import Measurement
from pytest_fusionscope.review.sides import Side
from pytest_fusionscope.review.workloads import other_shapes

_ABOUT_DOUBLE = 1.8
_SCALAR_HEAVY = 0.5
_REDUCING = (OpFamily.REDUCTION, OpFamily.NORM, OpFamily.SOFTMAX, OpFamily.ATTENTION)
# A shape inside a pool is pointed out if it got this much slower.
_SLOWER_SHAPE = 1.1


class Bound(NamedTuple):
    """Microseconds a site."""

    # What mending the kernel could take off its time.
    recoverable_us: float
    # What it would then save over the kernels that it replaced.
    mended_gain_us: float


def reason(cause: Cause, measured: Measurement, around: Surroundings) -> str:
    time, epilogue, cores = measured.time, measured.epilogue_us or (0, 0), measured.cores or (0, 0)
    result = "a loss" if time.saved < -time.noise else "no gain"
    match cause:
        case Cause.SURVIVORS:
            return (
                f"{around.survivors} unfused sites still run in the after arm{around.survivors_on}; "
                "find what bypasses the fused kernel"
            )
        case Cause.INCOMPARABLE:
            return f"the times mean nothing yet: {around.incomparable}"
        case Cause.UNEQUAL_WORK if example := other_shapes(measured.before, measured.after):
            return f"the shapes differ ({example}); check that both arms ran the same inputs"
        case Cause.UNEQUAL_WORK:
            why = around.mismatch or measured.work.why
            return (
                f"the work differs ({why}); check that the change computes everything, "
                "and that both arms ran the same inputs"
            )
        case Cause.WORK_VANISHED:
            gone = " or ".join(measured.lost_functions)
            return (
                f"nothing in the after arm computes {gone} any more; if that is meant, "
                "name the kernels with replaced"
            )
        case Cause.STEP_IN_DOUBT:
            return f"{around.step_in_doubt}"
        case Cause.EXPOSED:
            return (
                "the members ran behind other work, "
                f"and the step now waits {-time.saved:.1f} us a site for what replaced them"
            )
        case Cause.STEP_SLOWER:
            return f"the site {'gained' if time.saved > time.noise else 'is flat'}, but {around.step_slower}"
        case Cause.GAIN if not measured.after:
            return (
                "the kernels are gone, and the step is no slower for it; check the model's outputs, "
                "which a capture cannot"
            )
        case Cause.GAIN:
            verified = measured.work.status is WorkStatus.EQUAL
            return "a gain beyond the noise" + (
                "" if verified else f", though the work is unverified ({measured.work.why})"
            )
        case Cause.UNFUSED:
            return (
                f"the fused kernel {' and '.join(measured.came_apart)} no longer runs here, and separate "
                "kernels do its work; find what bypasses it, unless the before and after arms are swapped"
            )
        case Cause.WORK_UNVERIFIED:
            return f"{result}, and {_missing_work(measured)}"
        case Cause.NO_COUNTS:
            return f"{result}, and {_missing_counts(measured)}"
        case Cause.HIDDEN:
            return "no gain: the members ran behind another stream, so they had nothing to give"
        case Cause.LOOKS_FASTER | Cause.LOOKS_SLOWER:
            return f"a change of {-time.saved:+.1f} us, but {_noise(measured)}"
        case Cause.TOO_NOISY:
            return (
                f"no gain shows, but one of {benefit_to_see_us(measured):.1f} us would not: "
                f"{_noise(measured)}"
            )
        case Cause.BUSY_HIGHER:
            ratio = measured.busy and measured.busy.ratio
            return f"{result}, and the core is busy {ratio:.2f} times as long for equal work"
        case Cause.EPILOGUE_GREW:
            return (
                f"{result}: core busy is not higher, "
                f"but the time outside it grew by {epilogue[1] - epilogue[0]:.1f} us"
            )
        case Cause.FEWER_CORES:
            return f"{result}: it runs on {cores[1]} cores where {cores[0]} ran before"
        case Cause.UNEXPLAINED_LOSS:
            return (
                "a loss that the counters do not explain; profile both arms again, in turn, "
                "to see whether it stays"
            )
        case Cause.FLAT:
            return (
                f"flat with equal busy counts: at this shape the unit is at its limit of {time.after:.1f} us"
            )


def _arms(names: list[str] | tuple[str, ...]) -> str:
    return "both arms" if len(names) > 1 else f"the {names[0]} arm"


def _noise(measured: Measurement) -> str:
    sides = {"before": measured.before, "after": measured.after}
    if measured.time.noise_known:
        return f"the noise is {measured.time.noise:.1f} us; profile more steps"
    few = [arm for arm, side in sides.items() if side and len(side.time.known()) < 3] or list(sides)
    return f"the noise is unknown; profile three or more steps of this shape in {_arms(few)}"


def _missing_work(measured: Measurement) -> str:
    work, sides = measured.work, {"before": measured.before, "after": measured.after}
    if not work.shapeless:
        return f"the work is unverified ({work.why}); compare the two sides' outputs"
    blind = [side for arm, side in sides.items() if side and arm in work.shapeless]
    ops = ", ".join(
        dict.fromkeys(k.op for side in blind for k in side.kernels if not (k.inputs and k.outputs))
    )
    recorded = all(any(next(iter(side.sites)).capture.table.text("input_shapes").values) for side in blind)
    how = "launch them through a registered operator, so that the profiler sees their operands"
    return (
        f"shapes are missing in {_arms(work.shapeless)} for {ops}; "
        f"{how if recorded else 'profile at Level1 or above'}"
    )


def _missing_counts(measured: Measurement) -> str:
    sides, pipe = {"before": measured.before, "after": measured.after}, measured.core_pipe
    if lacking := [arm for arm, side in sides.items() if side and pipe not in side.busy_us]:
        blind = [side for arm, side in sides.items() if side and arm in lacking]
        if all(next(iter(side.sites)).capture.qualified for side in blind):
            ops = ", ".join(dict.fromkeys(k.op for side in blind for k in side.kernels if not k.pipes))
            return f"{ops} in {_arms(lacking)} has no pipe counters, as on the AI CPU; judge it by its time"
        return f"busy counts are missing; profile {_arms(lacking)} at Level1 with PipeUtilization"
    if measured.busy is None:
        lacking = [arm for arm, side in sides.items() if side and pipe not in side.busy_cycles]
        return f"cycle counts are missing in {_arms(lacking)}; export it with its total_cycles columns"
    return (
        f"the replaced kernels do no {pipe} work to compare with; compare the load and store counts yourself"
    )


def bound(cause: Cause, measured: Measurement) -> Bound | None:
    if not (measured.epilogue_us and measured.core_busy_us):
        return None
    excess = max(0.0, measured.epilogue_us[1] - measured.epilogue_us[0])
    if cause is Cause.BUSY_HIGHER and measured.busy:
        # The same cycles as before, on the cores that it has now.
        in_excess = measured.core_busy_us.after * measured.busy.saved / -measured.busy.after
        recoverable = max(in_excess, -measured.core_busy_us.saved) + excess
    elif cause is Cause.EPILOGUE_GREW:
        recoverable = excess
    elif cause is Cause.FEWER_CORES and measured.cores:
        # The same busy cycles on fewer cores take longer in proportion.
        recoverable = measured.core_busy_us.after * (1 - measured.cores[1] / measured.cores[0])
    else:
        return None
    return Bound(recoverable, max(0.0, measured.time.saved + recoverable))


def notes(cause: Cause, facts: Facts, measured: Measurement) -> Iterator[str]:
    before, after = measured.before, measured.after
    if cause is Cause.GAIN and facts.busy_higher and measured.busy:
        work = "vector" if measured.core_pipe == "vec" else "Cube"
        yield f"headroom: the fused kernel does {measured.busy.ratio:.2f} times the {work} work"
    if after and len(after.kernels) > len(before.kernels):
        yield f"{len(before.kernels)} launches became {len(after.kernels)}"
    if after and measured.epilogue_us and measured.core_pipe == "mac" and _busy_us(before, "vec"):
        mac, vec = _busy_us(after, "mac"), _busy_us(after, "vec")
        is_hidden = vec <= mac and measured.epilogue_us[1] < measured.epilogue_us[0] - vec / 2
        yield (
            f"vec {vec:.1f} us beside mac {mac:.1f} us: "
            f"the Vec work is {'now' if is_hidden else 'not'} hidden"
        )
    if slower := [each for each in measured.shapes if each.after_us > _SLOWER_SHAPE * each.before_us]:
        worst = max(slower, key=lambda each: each.after_us - each.before_us)
        yield (
            f"slower at {len(slower)} of {len(measured.shapes)} shapes, most at {worst.shape}: "
            f"{worst.before_us:.1f} to {worst.after_us:.1f} us"
        )
    if load := measured.load:
        how = "step to step" if load.within_captures else "capture to capture"
        yield f"the load varies from {how}, as {load.witness} shows; times are at the mean load"
    if measured.idle_cores:
        yield f"at least {measured.idle_cores} cores are left idle"
    if not measured.time.noise_known:
        yield "the noise is unknown under three repeats an arm"


def _busy_us(side: Side, pipe: str) -> float:
    return side.busy_us[pipe].centre if pipe in side.busy_us else 0.0


def suspects(facts: Facts, measured: Measurement, after: Side) -> Iterator[str]:
    """Only what these operators could suffer from."""
    before, cores = measured.before, measured.cores
    reduces = any(kernel.family in _REDUCING for kernel in before.kernels)
    if (load := (measured.load_busy and measured.load_busy.ratio) or 0) >= _ABOUT_DOUBLE:
        twice = "the reduction axis is walked twice, or " if reduces else ""
        yield f"load busy is {load:.2f} times: {twice}an operand is reloaded per tile"
    if facts.busy_higher and measured.core_pipe == "mac":
        yield "mac busy rose: tiles are padded or recomputed, or the product runs in a wider dtype"
    elif facts.busy_higher:
        second_pass = "a second pass, " if reduces else ""
        yield (
            f"vec busy rose: look for extra Casts, {second_pass}masked tails, "
            "or repeats too short to fill the unit"
        )
    if facts.fewer_cores and cores:
        by_subtrees = ", as rows x subtrees if rows are few" if reduces else ""
        yield f"{cores[1]} of {cores[0]} cores run: split the work further{by_subtrees}"
    if _busy_us(after, "scalar") > max(_SCALAR_HEAVY * measured.time.after, _busy_us(before, "scalar")):
        yield (
            "the scalar pipe is busy most of the time: "
            "index arithmetic or per-element access is in the inner loop"
        )
    was, now = (
        sum(k.duration_us for k in side.kernels if k.family is OpFamily.LAYOUT) for side in (before, after)
    )
    if now > was:
        yield f"layout kernels that the fusion brought take {now - was:.1f} us: accept the caller's layout"
    if facts.epilogue_grew:
        yield (
            "the time outside the core's work grew: check double buffering, and barriers between load, "
            "compute and store"
        )
