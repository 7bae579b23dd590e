"""The step and the plan in words. The terminal, the page and fusion_plan.md share these sentences."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_fusionscope.base.text import printable
from pytest_fusionscope.base.vocabulary import Bound, ItemKind
from pytest_fusionscope.report.formatting import percent_span
from pytest_fusionscope.report.model import CaptureReport
from pytest_fusionscope.report.plan_model import (
    ItemReport,
    PhaseReport,
    StepReport,
    TensorReport,
    TopKernelReport,
    TotalReport,
)

_ROUGH = "durations"
_MEMBERS_SHOWN, _KERNELS_SHOWN, _SNIPPETS_SHOWN = 8, 5, 3
# A phase or a host time below this share of the period needs no remark.
_NOTABLE = 0.05
_LAUNCH_GAPS = (
    "Host time is the idle gaps before the calls that go. It is the most to gain, since a new call has a "
    "launch cost of its own. Profiling inflates these gaps, and graph mode removes them with no fusion."
)


def us(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1}f}"


def split(phase: PhaseReport) -> str:
    parts = (
        ("compute", phase.compute_us),
        ("communication", phase.communication_us),
        ("idle", phase.idle_us),
    )
    shares = ", ".join(f"{100 * time / (phase.period_us or 1):.0f}% {name}" for name, time in parts)
    return f"{us(phase.period_us)} us: {shares}; {phase.bound}-bound"


def step_sentences(step: StepReport) -> Iterator[str]:
    if step.numbered:
        yield f"A step takes {split(step)}" + (
            f" (the mean of {step.count:,} steps)." if step.count > 1 else "."
        )
    else:
        yield f"The capture has no step ids, so all of it counts as one step of {split(step)}."
    if step.peer_wait_us:
        yield (
            f"{us(step.peer_wait_us)} us of the communication waits for peers, "
            "and is left out of the plan's shares."
        )


def plan_heading(capture: CaptureReport) -> str:
    if not capture.plan:
        return "The plan is empty: no change that we can recognise saves enough of the step."
    if not capture.model:
        return (
            "The plan, in us a step. Figures are rough: they come from durations and shapes, "
            "without pipe counters."
        )
    return "The plan, in us a step. Figures are estimates."


def device_time(figures: TotalReport) -> str:
    low, high = map(us, figures.saved_us)
    time = f"{low} us" if low == high else f"{low}-{high} us, likely {us(figures.likely_us)}"
    share = f"{figures.step_pct[1]:.2f}%" if low == high else percent_span(figures.step_pct)
    return f"{time} ({share} of the step)"


def saving(figures: TotalReport) -> str:
    host = f"; host up to {us(figures.host_us)} us" if figures.host_us >= 0.05 else ""
    rough = isinstance(figures, ItemReport) and figures.estimated_by == _ROUGH
    return f"device {'roughly ' * rough}{device_time(figures)}{host}"


def where(item: ItemReport) -> str:
    members, hidden = item.members[:_MEMBERS_SHOWN], len(item.members) - _MEMBERS_SHOWN
    chain = "+".join(members) + (f" and {hidden} more" if hidden > 0 else "")
    function = f", in {item.function}" if item.function else ""
    return f"{chain}, {item.sites:,} site{'s' * (item.sites > 1)} from row {item.first_row}{function}"


def tensors(listed: Sequence[TensorReport]) -> str:
    shown = (
        f"{each.dtype or 'unknown'} {'unknown' if each.shape is None else list(each.shape)}"
        for each in listed
    )
    return ", ".join(shown) or "unknown"


def host_note(capture: CaptureReport) -> str | None:
    step, total = capture.step, capture.total
    if not (step and total):
        return None
    notable_us = _NOTABLE * step.own_period_us
    waiting = [each.label for each in step.phases if each.bound is Bound.HOST and each.idle_us >= notable_us]
    if step.bound is Bound.HOST:
        gaps = (
            f", and {us(total.host_us)} us of launch gaps is the most that the plan can gain on the host"
            * (total.host_us > 0)
        )
        return f"The step is host-bound{gaps}. {_LAUNCH_GAPS}"
    if waiting:
        return f"Host-bound: {'; '.join(waiting)}. {_LAUNCH_GAPS}"
    return _LAUNCH_GAPS if total.host_us >= notable_us else None


def kernel_share(kernel: TopKernelReport) -> str:
    idle = "; no pipe is busy, so look at its tiling or layout" * bool(kernel.no_pipe_busy)
    calls = f"{round(kernel.calls, 1):,g} call{'s' * (kernel.calls != 1)}"
    return f"{kernel.op} {kernel.compute_pct:.0f}% ({calls}, {us(kernel.time_us)} us{idle})"


def terminal_lines(capture: CaptureReport, most: int, *, brief: bool) -> Iterator[str]:
    if capture.step and capture.total:
        yield from map(printable, _lines(capture, capture.step, capture.total, most, brief))


def _lines(
    capture: CaptureReport, step: StepReport, total: TotalReport, most: int, brief: bool
) -> Iterator[str]:
    yield from step_sentences(step)
    yield plan_heading(capture)
    for rank, item in enumerate(capture.plan[:most], 1):
        details = [saving(item), where(item), *(f"- {text}" for text in item.conditions)]
        if rank <= _SNIPPETS_SHOWN and not brief and item.kind is not ItemKind.BUILD:
            details += [f"| {line}" for line in item.snippet.splitlines()]
        yield f"{rank:>3}. {item.kind}: {item.title}"
        yield from (f"     {line}" for line in details)
    if len(capture.plan) > most:
        yield f"     and {len(capture.plan) - most} smaller items, listed in the reports"
    if capture.plan:
        yield f"Total: {saving(total)}"
    yield from filter(None, [host_note(capture)])
    if brief:
        return
    if len(step.phases) > 1:
        yield "Phases:"
        yield from (f"  {phase.label}: {split(phase)}" for phase in step.phases)
    yield "Heaviest kernels, by their share of the compute:"
    yield from (f"  {kernel_share(each)}" for each in capture.top_kernels[:_KERNELS_SHOWN])
