"""From two measured sides to a verdict."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.benefit.analysis import Method
from pytest_fusionscope.benefit.pricing import LOW_END, price
from pytest_fusionscope.gate.grammar import ACCEPTED, EXPLORATORY
from pytest_fusionscope.gate.review_records import ACCEPTANCE_REPEATS
from pytest_fusionscope.review.equal_work import Work, compare_work
from pytest_fusionscope.review.results import Review
from pytest_fusionscope.review.samples import Change, change
from pytest_fusionscope.review.sides import Side
from pytest_fusionscope.scope.graph import Graph
from pytest_fusionscope.scope.links import infer_links

_HIDDEN_SHARE = 0.8
_ABOUT_DOUBLE = 1.8
_SCALAR_HEAVY = 0.5


@dataclass(frozen=True)
class Circumstances:
    """What the whole comparison knows, and one replacement cannot."""

    method: Method
    step_outcome: str
    steady: bool
    # Why the arms cannot be the same workload, if they cannot.
    mismatch: str | None
    survivors: int
    cores_seen: int | None


def judge(before: Side, after: Side, around: Circumstances) -> Review:
    settings = around.method.settings
    hidden = before.hidden_share >= _HIDDEN_SHARE
    work = compare_work(before.kernels, after.kernels, (before.calls, after.calls))
    if work.status == "equal" and after.calls != before.calls:
        after = after.spread_over(before.calls)
    time = _time_change(before, after, settings)
    if around.mismatch and work.status != "unequal":
        work = Work("unequal", around.mismatch)
    void = not around.steady or work.status == "unequal"
    pipe = "mac" if any(kernel.is_cube for kernel in before.kernels) else "vec"
    busy, load = _busy(before, after, pipe, around), _busy(before, after, "load", around)
    epilogue = cores = None
    if pipe in before.busy_us and pipe in after.busy_us:
        epilogue = time.before - before.busy_us[pipe], time.after - after.busy_us[pipe]
    if before.blocks and after.blocks and around.cores_seen:
        cores = min(before.blocks, around.cores_seen), min(after.blocks, around.cores_seen)
    review = Review(
        before.ops,
        after.ops,
        verdict="",
        reason="",
        shape=before.shape,
        # Kernels that ran beside the critical stream gave nothing unless the step itself got shorter.
        outcome="unknown" if void else around.step_outcome if hidden else time.outcome,
        work=work.status,
        work_arithmetic=work.arithmetic,
        before_us=time.before,
        after_us=time.after,
        noise_us=time.noise,
        noise_known=time.noise_known,
        predicted_us=_predicted_us(before, around.method),
        core_pipe=pipe,
        busy_ratio=_ratio(busy),
        busy_higher=busy is not None and busy.outcome == "loss",
        load_busy_ratio=_ratio(load),
        epilogue_us=epilogue,
        cores=cores,
        idle_cores=around.cores_seen - cores[1] if cores and around.cores_seen else None,
        before=before,
        after=after,
    )
    verdict, reason, actionable_us = _verdict(review, time, hidden, around)
    measured = (
        min(before.time.repeats, after.time.repeats) >= ACCEPTANCE_REPEATS
        and review.outcome in ("gain", "loss")
        and verdict != "not-engaged"
    )
    review = replace(review, verdict=verdict, reason=reason, actionable_us=actionable_us)
    return replace(
        review,
        state=ACCEPTED if measured else EXPLORATORY,
        notes=tuple(_notes(review, before, after)),
        suspects=tuple(_suspects(review, before, after)) if actionable_us is not None else (),
    )


def _time_change(before: Side, after: Side, settings: Settings) -> Change:
    """A single step of many layers still shows a spread, though not how whole runs move."""
    time = change(before.time, after.time, settings, settings.shape_noise_pct)
    if time.noise_known:
        return time
    by_site = change(before.site_times, after.site_times, settings, settings.shape_noise_pct)
    noise = max(by_site.noise, settings.total_noise_pct / 100 * time.before)
    return replace(time, noise=noise, noise_known=True) if by_site.noise_known else time


def _busy(before: Side, after: Side, pipe: str, around: Circumstances) -> Change | None:
    if pipe not in before.busy_cycles or pipe not in after.busy_cycles:
        return None
    settings = around.method.settings
    busy = change(before.busy_cycles[pipe], after.busy_cycles[pipe], settings, 0.0)
    return replace(busy, noise=max(busy.noise, settings.busy_noise_pct / 100 * busy.before))


def _ratio(busy: Change | None) -> float | None:
    return busy.after / busy.before if busy and busy.before else None


def _predicted_us(before: Side, method: Method) -> tuple[float, float] | None:
    count = len(before.kernels)
    if count < 2 or any(kernel.family == "communication" for kernel in before.kernels):
        return None
    graph = Graph(before.kernels, infer_links(before.kernels, cyclic=False), [False] * count, [None] * count)
    ceilings = price(graph, tuple(range(count)), method.settings, method.peaks, declared=True).ceilings_us
    ceiling = ceilings.get(method.settings.model)
    return None if ceiling is None else (LOW_END * ceiling, ceiling)


def _verdict(
    review: Review, time: Change, hidden: bool, around: Circumstances
) -> tuple[str, str, float | None]:
    """The first rule that applies wins."""
    settings = around.method.settings
    if around.survivors:
        return (
            "not-engaged",
            f"{around.survivors} unfused sites still run in the after arm; "
            "find what bypasses the fused kernel",
            None,
        )
    if not around.steady:
        return (
            "needs-evidence",
            "not steady state, so the times mean nothing yet; profile after warm-up",
            None,
        )
    if review.work == "unequal":
        return (
            "unequal-work",
            "the work does not close, so the comparison is void; profile the same inputs",
            None,
        )
    if review.outcome == "gain":
        return (
            "confirmed",
            "a gain beyond the noise" + (", though the work is unverified" if review.work != "equal" else ""),
            None,
        )
    if review.busy_ratio is None or review.epilogue_us is None or review.work != "equal":
        missing = "busy counts are unavailable" if review.work == "equal" else "the work is unverified"
        return (
            "needs-evidence",
            f"no gain, and {missing}; profile both arms at Level1 with PipeUtilization",
            None,
        )
    if hidden:
        return "hidden", "no gain: the members ran behind another stream, so they had nothing to give", None
    epilogue_before, epilogue_after = review.epilogue_us
    if review.busy_higher:
        # Before time less (before core-busy time + after epilogue).
        bound = max(0.0, epilogue_before - epilogue_after)
        return (
            "kernel-defect",
            f"no gain, and the core is busy {review.busy_ratio:.2f} times as long for equal work",
            bound,
        )
    excess = epilogue_after - epilogue_before
    tolerance = time.noise if time.noise_known else settings.busy_noise_pct / 100 * time.before
    if excess > tolerance:
        return (
            "epilogue-defect",
            f"no gain: core busy is not higher, but the time outside it grew by {excess:.1f} us",
            excess,
        )
    if review.cores and review.cores[1] < review.cores[0]:
        # The same busy cycles on fewer cores take longer in proportion.
        spread = (time.after - epilogue_after) * (1 - review.cores[1] / review.cores[0])
        return (
            "epilogue-defect",
            f"no gain: it runs on {review.cores[1]} cores where {review.cores[0]} ran before",
            max(excess, spread),
        )
    if review.outcome == "loss":
        return (
            "needs-evidence",
            "a loss that the counters do not explain; profile again with more repeats",
            None,
        )
    if not time.noise_known and abs(time.saved) > tolerance:
        return (
            "needs-evidence",
            f"a change of {-time.saved:+.1f} us, but the noise is unknown; "
            "profile three or more steps an arm",
            None,
        )
    return (
        "structural-limit",
        f"flat with equal busy counts: at this shape the unit is at its limit of {time.after:.1f} us",
        None,
    )


def _notes(review: Review, before: Side, after: Side) -> Iterator[str]:
    if review.verdict == "confirmed" and review.busy_higher:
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


def _suspects(review: Review, before: Side, after: Side) -> Iterator[str]:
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
    if layout_us := sum(kernel.duration_us for kernel in after.kernels if kernel.family == "layout"):
        yield f"layout kernels that the fusion brought take {layout_us:.1f} us: accept the caller's layout"
    if review.epilogue_us and review.epilogue_us[1] > review.epilogue_us[0]:
        yield (
            "the time outside the core's work grew: check double buffering, and barriers between load, "
            "compute and store"
        )
