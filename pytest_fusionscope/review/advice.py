"""What a verdict tells its reader: why, what mending could win, and where to look."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_fusionscope.base.verdicts import Cause, Verdict, WorkStatus
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.review.measuring import Measurement
from pytest_fusionscope.review.results import Review
from pytest_fusionscope.review.sides import Side

_ABOUT_DOUBLE = 1.8
_SCALAR_HEAVY = 0.5


def reason(cause: Cause, measured: Measurement, survivors: int) -> str:
    time, equal = measured.time, measured.work.status is WorkStatus.EQUAL
    epilogue, cores = measured.epilogue_us or (0, 0), measured.cores or (0, 0)
    busy_ratio = (measured.busy and measured.busy.ratio) or 0
    missing = "busy counts are unavailable" if equal else "the work is unverified"
    return {
        Cause.SURVIVORS: f"{survivors} unfused sites still run in the after arm; "
        "find what bypasses the fused kernel",
        Cause.NOT_STEADY: "not steady state, so the times mean nothing yet; profile after warm-up",
        Cause.UNEQUAL_WORK: "the work does not close, so the comparison is void; profile the same inputs",
        Cause.GAIN: "a gain beyond the noise" + ("" if equal else ", though the work is unverified"),
        Cause.NO_COUNTS: f"no gain, and {missing}; profile both arms at Level1 with PipeUtilization",
        Cause.HIDDEN: "no gain: the members ran behind another stream, so they had nothing to give",
        Cause.BUSY_HIGHER: f"no gain, and the core is busy {busy_ratio:.2f} times as long for equal work",
        Cause.EPILOGUE_GREW: "no gain: core busy is not higher, "
        f"but the time outside it grew by {epilogue[1] - epilogue[0]:.1f} us",
        Cause.FEWER_CORES: f"no gain: it runs on {cores[1]} cores where {cores[0]} ran before",
        Cause.UNEXPLAINED_LOSS: "a loss that the counters do not explain; profile again with more repeats",
        Cause.NOISE_UNKNOWN: f"a change of {-time.saved:+.1f} us, but the noise is unknown; "
        "profile three or more steps an arm",
        Cause.FLAT: "flat with equal busy counts: "
        f"at this shape the unit is at its limit of {time.after:.1f} us",
    }[cause]


def actionable_us(cause: Cause, measured: Measurement) -> float | None:
    before, after = measured.epilogue_us or (0, 0)
    if cause is Cause.BUSY_HIGHER:
        return max(0.0, before - after)
    if cause is Cause.EPILOGUE_GREW:
        return after - before
    if cause is Cause.FEWER_CORES and measured.cores:
        # The same busy cycles on fewer cores take longer in proportion.
        return max(
            after - before, (measured.time.after - after) * (1 - measured.cores[1] / measured.cores[0])
        )
    return None


def notes(review: Review, before: Side, after: Side) -> Iterator[str]:
    if review.verdict is Verdict.CONFIRMED and review.busy_higher:
        work = "vector" if review.core_pipe == "vec" else "Cube"
        yield f"headroom: the fused kernel does {review.busy_ratio:.2f} times the {work} work"
    if len(after.kernels) > len(before.kernels):
        yield f"{len(before.kernels)} launches became {len(after.kernels)}"
    if review.core_pipe == "mac" and before.busy_us.get("vec") and {"mac", "vec"} <= after.busy_us.keys():
        mac, vec = after.busy_us["mac"], after.busy_us["vec"]
        is_hidden = (
            vec <= mac and after.time.centre - mac < before.time.centre - before.busy_us["mac"] - vec / 2
        )
        yield (
            f"vec {vec:.1f} us beside mac {mac:.1f} us: "
            f"the Vec work is {'now' if is_hidden else 'not'} hidden"
        )
    if review.idle_cores:
        yield f"at least {review.idle_cores} cores are left idle"
    if not review.noise_known:
        yield "the noise is unknown under three repeats an arm"


def suspects(review: Review, before: Side, after: Side) -> Iterator[str]:
    if (review.load_busy_ratio or 0) >= _ABOUT_DOUBLE:
        yield (
            f"load busy is {review.load_busy_ratio:.2f} times: the reduction axis is walked twice, "
            "or an operand is reloaded per tile"
        )
    if review.busy_higher and review.core_pipe == "mac":
        yield "mac busy rose: tiles are padded or recomputed, or the product runs in a wider dtype"
    elif review.busy_higher:
        yield (
            "vec busy rose: look for extra Casts, a second pass, masked tails, "
            "or repeats too short to fill the unit"
        )
    if review.cores and review.cores[1] < review.cores[0]:
        yield (
            f"{review.cores[1]} of {review.cores[0]} cores run: split the work further, "
            "as rows x subtrees if rows are few"
        )
    if after.busy_us.get("scalar", 0) > max(
        _SCALAR_HEAVY * after.time.centre, before.busy_us.get("scalar", 0)
    ):
        yield (
            "the scalar pipe is busy most of the time: "
            "index arithmetic or per-element access is in the inner loop"
        )
    if layout_us := sum(kernel.duration_us for kernel in after.kernels if kernel.family is OpFamily.LAYOUT):
        yield f"layout kernels that the fusion brought take {layout_us:.1f} us: accept the caller's layout"
    if review.epilogue_us and review.epilogue_us[1] > review.epilogue_us[0]:
        yield (
            "the time outside the core's work grew: check double buffering, and barriers between load, "
            "compute and store"
        )
