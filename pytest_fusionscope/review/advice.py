"""What a verdict tells its reader: why, what mending could win, and where to look."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pytest_fusionscope.base.peaks import Peaks
from pytest_fusionscope.base.tensors import describe
from pytest_fusionscope.base.verdicts import SURELY_HIGHER, Cause, Facts, Outcome, WorkStatus
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.repeats import MIN_REPEATS
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.equal_work import WorkCheck
from pytest_fusionscope.review.examining import Examined
from pytest_fusionscope.review.measuring import Measurement
from pytest_fusionscope.review.scales import Scales
from pytest_fusionscope.review.sides import Side

_REDUCING = (OpFamily.REDUCTION, OpFamily.NORM, OpFamily.SOFTMAX, OpFamily.ATTENTION)


class Bound(NamedTuple):
    """Microseconds a site."""

    # What mending the kernel could take off its time.
    recoverable_us: float
    # What it would then save over the kernels that it replaced.
    mended_gain_us: float


def reason(cause: Cause, examined: Examined, gain_to_see_us: float) -> str:
    """For the rows of the table that rest on the site's own figures."""
    measured, work = examined.measured, examined.weighed.check
    time, counts = measured.time, measured.counts
    result = "a loss" if time.outcome is Outcome.LOSS else "no gain"
    match cause:
        case Cause.UNEQUAL_WORK if not measured.after:
            return f"{work.why}; if that is meant, name the kernels with replaced"
        case Cause.UNEQUAL_WORK if example := _other_shapes(measured):
            return f"the shapes differ ({example}); check that both arms ran the same inputs"
        case Cause.UNEQUAL_WORK:
            check = "check that the change computes everything, and that both arms ran the same inputs"
            return f"the work differs ({work.why}); {check}"
        case Cause.GAIN if not measured.after:
            check = "check the model's outputs, which a capture cannot"
            return f"the kernels are gone, and the step is no slower for it; {check}"
        case Cause.GAIN if work.status is WorkStatus.EQUAL:
            return "a gain beyond the noise"
        case Cause.GAIN:
            return f"a gain beyond the noise, though the work is unverified ({work.why})"
        case Cause.EVIDENCE_MISSING if gain_to_see_us < time.saved <= time.noise and not counts.busy:
            return f"it took {time.saved:.1f} us less, but {_noise(measured)}"
        case Cause.EVIDENCE_MISSING if work.status is WorkStatus.UNVERIFIED:
            return f"{result}, and {_missing_work(measured, work)}"
        case Cause.EVIDENCE_MISSING if not (
            counts.busy and counts.busy.ratio is not None and counts.epilogue_us
        ):
            return f"{result}, and {_missing_counts(measured)}"
        case Cause.EVIDENCE_MISSING if abs(time.saved) < gain_to_see_us < time.noise:
            return f"no gain shows, but one of {gain_to_see_us:.1f} us would not: {_noise(measured)}"
        case Cause.EVIDENCE_MISSING:
            return f"a change of {time.rise:+.1f} us, but {_noise(measured)}"
        case Cause.HIDDEN:
            return "no gain: the members ran behind another stream, so they had nothing to give"
        case Cause.BUSY_HIGHER if counts.busy:
            return f"{result}, and the core is busy {counts.busy.ratio:.2f} times as long for equal work"
        case Cause.EPILOGUE_GREW if counts.cores and _is_for_fewer_cores(measured):
            return f"{result}: it runs on {counts.cores[1]} cores where {counts.cores[0]} ran before"
        case Cause.EPILOGUE_GREW:
            grown_us = _epilogue_growth_us(measured)
            return f"{result}: core busy is not higher, but the time outside it grew by {grown_us:.1f} us"
        case Cause.UNEXPLAINED_LOSS:
            again = "profile both arms again, in turn, to see whether it stays"
            return f"a loss that the counters do not explain; {again}"
    return f"flat with equal busy counts: at this shape the unit is at its limit of {time.after:.1f} us"


def _arms(names: list[str] | tuple[str, ...]) -> str:
    return "both arms" if len(names) > 1 else f"the {names[0]} arm"


def _sides(measured: Measurement) -> dict[str, Side]:
    return {arm: side for arm, side in (("before", measured.before), ("after", measured.after)) if side}


def _other_shapes(measured: Measurement) -> str | None:
    """An example, if the arms run the same kernels at other shapes: this site's, or most of the step's."""
    (old, new), pair = measured.kernels, measured.change.shown[0][0]
    pairs = list(zip(old, new, strict=True)) if [k.op for k in old] == [k.op for k in new] else []
    if not pairs and not pair.one_load:
        old, new = (
            Scales(pair).kernels(side, list(range(len(own)))) for side, (_, own) in enumerate(pair.sides)
        )
        # An operator that runs another number of times may be packed, with other shapes by design.
        for op in dict.fromkeys(kernel.op for kernel in old):
            was, now = ([kernel for kernel in side if kernel.op == op] for side in (old, new))
            pairs += [(was[0], now[0])] if len(was) == len(now) else []
    for one, other in pairs:
        for taken, given in zip(one.inputs or (), other.inputs or (), strict=False):
            if (
                taken.shape
                and given.shape
                and taken.shape != given.shape
                and len(one.inputs or ()) == len(other.inputs or ())
            ):
                return f"{one.op} takes {describe((taken,))} before and {describe((given,))} after"
    return None


def _noise(measured: Measurement) -> str:
    if measured.time.noise_known:
        return f"the noise is {measured.time.noise:.1f} us; profile more steps"
    sides = _sides(measured)
    few = [arm for arm, side in sides.items() if len(side.time.known()) < MIN_REPEATS] or list(sides)
    return f"the noise is unknown; profile three or more steps of this shape in {_arms(few)}"


def _missing_work(measured: Measurement, work: WorkCheck) -> str:
    if not work.shapeless:
        return f"the work is unverified ({work.why}); compare the two sides' outputs"
    blind = [side for arm, side in _sides(measured).items() if arm in work.shapeless]
    ops = ", ".join(
        dict.fromkeys(k.op for side in blind for k in side.kernels if not (k.inputs and k.outputs))
    )
    if not measured.side.capture.backend.has_counters:
        how = "compare the two sides' outputs"
    elif all(any(side.capture.table.text("input_shapes").values) for side in blind):
        how = "launch them through a registered operator, so that the profiler sees their operands"
    else:
        how = "profile at Level1 or above"
    return f"shapes are missing in {_arms(work.shapeless)} for {ops}; {how}"


def _missing_counts(measured: Measurement) -> str:
    sides, pipe = _sides(measured), measured.counts.pipe
    if not measured.side.capture.backend.has_counters:
        return (
            "a trace has no busy counts to say whether the idea or the kernel is to blame; "
            "judge it by its time"
        )
    if lacking := [arm for arm, side in sides.items() if pipe not in side.busy_us]:
        if all(sides[arm].capture.qualified for arm in lacking):
            ops = ", ".join(dict.fromkeys(k.op for arm in lacking for k in sides[arm].kernels if not k.pipes))
            return f"{ops} in {_arms(lacking)} has no pipe counters; judge it by its time"
        return f"busy counts are missing; profile {_arms(lacking)} at Level1 with PipeUtilization"
    if measured.counts.busy is None:
        lacking = [arm for arm, side in sides.items() if pipe not in side.busy_cycles]
        return f"cycle counts are missing in {_arms(lacking)}; export it with its total_cycles columns"
    return (
        f"the replaced kernels do no {pipe} work to compare with; compare the load and store counts yourself"
    )


def _epilogue_growth_us(measured: Measurement) -> float:
    old, new = measured.counts.epilogue_us or (0.0, 0.0)
    return max(0.0, new - old)


def _is_for_fewer_cores(measured: Measurement) -> bool:
    cores = measured.counts.cores
    return bool(cores and cores[1] < cores[0] and _epilogue_growth_us(measured) <= measured.time.noise)


def bound(cause: Cause, measured: Measurement) -> Bound | None:
    busy, busy_us, cores = measured.counts.busy, measured.counts.busy_us, measured.counts.cores
    if not (busy and busy_us and cause in (Cause.BUSY_HIGHER, Cause.EPILOGUE_GREW)):
        return None
    recoverable = _epilogue_growth_us(measured)
    if cause is Cause.BUSY_HIGHER:
        # The same cycles as before, on the cores that it has now.
        recoverable += max(busy_us.after * busy.rise / busy.after, busy_us.rise)
    elif cores and _is_for_fewer_cores(measured):
        # The same busy cycles on fewer cores take longer in proportion.
        recoverable = busy_us.after * (1 - cores[1] / cores[0])
    return Bound(recoverable, max(0.0, measured.time.saved + recoverable))


def notes(cause: Cause, facts: Facts, examined: Examined, peaks: Peaks | None) -> Iterator[str]:
    measured, moved_bytes = examined.measured, examined.weighed.traffic_bytes[1]
    before, after, counts = measured.before, measured.after, measured.counts
    if cause is Cause.GAIN and facts.busy_higher and counts.busy:
        work = "vector" if counts.pipe == "vec" else "Cube"
        yield f"headroom: the fused kernel does {counts.busy.ratio:.2f} times the {work} work"
    if before and after and len(after.kernels) > len(before.kernels):
        yield f"{len(before.kernels)} launches became {len(after.kernels)}"
    if before and after and counts.epilogue_us and counts.pipe == "mac" and _busy_us(before, "vec"):
        mac, vec = _busy_us(after, "mac"), _busy_us(after, "vec")
        is_hidden = vec <= mac and counts.epilogue_us[1] < counts.epilogue_us[0] - vec / 2
        yield (
            f"vec {vec:.1f} us beside mac {mac:.1f} us: "
            f"the Vec work is {'now' if is_hidden else 'not'} hidden"
        )
    if peaks and moved_bytes and after and 0 < after.duration.centre < peaks.memory_us(moved_bytes):
        yield (
            f"it moves its tensors at {moved_bytes / after.duration.centre / 1e3:,.0f} GB/s, "
            "above the peak of "
            f"{peaks.bw_gbps:,.0f}, so they stayed in the cache; where they do not, it will take longer"
        )
    if slower := [
        each for each in measured.shapes if each.after_us > (1 + thresholds.PART_MOVES) * each.before_us
    ]:
        worst = max(slower, key=lambda each: each.after_us - each.before_us)
        yield (
            f"slower at {len(slower)} of {len(measured.shapes)} shapes, most at {worst.shape}: "
            f"{worst.before_us:.1f} to {worst.after_us:.1f} us"
        )
    if measured.witness:
        yield f"the load varies between steps, as {measured.witness.op} shows; times are at the mean load"
    if counts.idle_cores:
        yield f"at least {counts.idle_cores} cores are left idle"
    if not measured.time.noise_known:
        yield "the noise is unknown under three repeats an arm"


def _busy_us(side: Side, pipe: str) -> float:
    return side.busy_us[pipe].centre if pipe in side.busy_us else 0.0


def suspects(facts: Facts, measured: Measurement) -> Iterator[str]:
    """Only what these operators could suffer from."""
    before, after, counts, cores = measured.before, measured.after, measured.counts, measured.counts.cores
    assert before and after
    reduces = any(kernel.family in _REDUCING for kernel in before.kernels)
    if (load := (counts.load_busy and counts.load_busy.ratio) or 0) >= SURELY_HIGHER:
        twice = "the reduction axis is walked twice, or " if reduces else ""
        yield f"load busy is {load:.2f} times: {twice}an operand is reloaded per tile"
    if facts.busy_higher and counts.pipe == "mac":
        yield "mac busy rose: tiles are padded or recomputed, or the product runs in a wider dtype"
    elif facts.busy_higher:
        second_pass = "a second pass, " if reduces else ""
        yield (
            f"vec busy rose: look for extra Casts, {second_pass}masked tails, "
            "or repeats too short to fill the unit"
        )
    if cores and cores[1] < cores[0]:
        by_subtrees = ", as rows x subtrees if rows are few" if reduces else ""
        yield f"{cores[1]} of {cores[0]} cores run: split the work further{by_subtrees}"
    if _busy_us(after, "scalar") > max(measured.time.after / 2, _busy_us(before, "scalar")):
        yield (
            "the scalar pipe is busy most of the time: "
            "index arithmetic or per-element access is in the inner loop"
        )
    was, now = (
        sum(k.duration_us for k in side.kernels if k.family is OpFamily.LAYOUT) for side in (before, after)
    )
    if now > was:
        yield f"layout kernels that the fusion brought take {now - was:.1f} us: accept the caller's layout"
    if facts.epilogue_grew and not _is_for_fewer_cores(measured):
        yield (
            "the time outside the core's work grew: check double buffering, and barriers between load, "
            "compute and store"
        )
