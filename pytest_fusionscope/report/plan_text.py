"""The step and the plan in words. The terminal, the page and fusion_plan.md share these sentences."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_fusionscope.analysis.items import Item, Stall, TensorType, Total
from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.analysis.step_account import Phase, StepAccount, TopKernel
from pytest_fusionscope.base.vocabulary import Bound, StallKind
from pytest_fusionscope.report.formatting import US, TimeUnit, counted, percent_span

_ROUGH, _REMOVAL = "durations", "removal"
_MEMBERS_SHOWN = 8
# A phase or a host time below this share of the period needs no remark.
_NOTABLE = 0.05
# A gain under this is lost in what moves from run to run.
_LITTLE_PCT = 2


def split(phase: Phase, unit: TimeUnit = US) -> str:
    parts = (
        ("compute", phase.compute_us),
        ("communication", phase.communication_us),
        ("idle", phase.idle_us),
    )
    shares = ", ".join(f"{100 * time / (phase.period_us or 1):.0f}% {name}" for name, time in parts)
    bound = bound_label(phase) if isinstance(phase, StepAccount) else f"{phase.bound}-bound"
    return "; ".join(filter(None, (f"{unit.time(phase.period_us)}: {shares}", bound)))


def phase_name(phase: Phase) -> str:
    """Without its block's name, such as rest7, which means nothing to a reader."""
    return re.sub(r" \((block|pieces|rest)\d+\)$", "", phase.label)


def bound_label(step: StepAccount) -> str:
    """Empty where most of the idle time is one stall, whose cause need not be the host's launches."""
    is_stalled = any(each.kind is StallKind.IDLE and 2 * each.time_us > step.idle_us for each in step.stalls)
    return "" if step.bound is Bound.HOST and is_stalled else f"{step.bound}-bound"


def stall_text(stall: Stall) -> str:
    row = f"row {stall.rows[0]}" if stall.count == 1 else f"{stall.count:,} times from row {stall.rows[0]}"
    return f"{stall.what} ({row})"


def collective_sentence(step: StepAccount, unit: TimeUnit) -> str | None:
    """Where transfers, or waits that cannot be told from them, take more of the step than its compute."""
    longest = step.longest_collective
    if not longest or step.communication_us - step.peer_wait_us <= step.compute_us:
        return None
    return (
        f"The longest collective is {longest.op} at row {longest.row}, for {unit.time(longest.exposed_us)}. "
        "If it is as long on every rank it is a transfer, so send less or overlap it; if not, a rank is late."
    )


def share_base(step: StepAccount, unit: TimeUnit) -> str:
    """What a share of the step is a share of, to follow "2% of"."""
    if step.peer_wait_us:
        return f"the {unit.time(step.own_period_us)} in which the step does not wait for peers"
    return f"the whole step of {unit.time(step.period_us)}"


def step_sentences(step: StepAccount, unit: TimeUnit = US) -> Iterator[str]:
    if step.numbered or step.count > 1:
        mean = f" (the mean of {step.count:,} steps)" * (step.count > 1)
        yield f"A step takes {split(step, unit)}{mean}."
    else:
        yield f"The capture has no step ids, so all of it counts as one step of {split(step, unit)}."
    yield from filter(None, [profiling_cost(step, unit)])
    if step.peer_wait_us:
        waits, own = unit.time(step.peer_wait_us), unit.time(step.own_period_us)
        yield f"{waits} of it waits for peers, so each share below is of the other {own}."


def profiling_cost(step: StepAccount, unit: TimeUnit) -> str | None:
    if step.unprofiled_us is None:
        return None
    caused_us = min(step.period_us - step.unprofiled_us, step.idle_us)
    without = f"Without the profiler a step took {unit.time(step.unprofiled_us)}"
    if caused_us <= 0:
        return f"{without}, so profiling added nothing that could be measured."
    caused, idle = unit.time(caused_us), unit.time(step.idle_us)
    return f"{without}, so profiling may have caused {caused} of the {idle} of idle time."


def plan_heading(capture: Analysis, unit: TimeUnit = US) -> str:
    if not capture.plan:
        return "The plan is empty: no change that we can recognise saves enough of the step."
    return f"The plan, in {unit.name} of device time saved a step. {caveat(capture)}"


def caveat(capture: Analysis) -> str:
    if capture.model:
        return "Figures are estimates."
    return "Figures are rough: they come from durations and shapes, without pipe counters."


def fault(capture: Analysis) -> str | None:
    """Why a capture has no sound plan."""
    if capture.error:
        return capture.error
    if capture.problems:
        return f"the plan is inconsistent: {capture.problems[0]}"
    if capture.qualified:
        return None if capture.step else "it holds no compute"
    errors = [each.message for each in capture.findings if each.severity == "error"]
    return ": ".join(["not qualified", *errors[:1]])


def device_time(figures: Total, unit: TimeUnit) -> str:
    likely = "" if figures.saved_us[0] == figures.saved_us[1] else f", likely {unit.bare(figures.likely_us)}"
    return f"{unit.span(figures.saved_us)}{likely} ({step_share(figures)} of the step)"


def step_share(figures: Total) -> str:
    return "-".join(dict.fromkeys(percent_span(figures.step_pct).split("-")))


def total_share(total: Total) -> str:
    """For a headline, where a second decimal would claim too much."""
    if total.step_pct[0] < 1:
        return step_share(total)
    return "-".join(dict.fromkeys(f"{end:.1f}%" for end in total.step_pct))


def device_range(item: Item, unit: TimeUnit) -> str:
    return (
        "the kernels' own time" if is_removal(item) else unit.span(item.saved_us) + ", rough" * is_rough(item)
    )


def is_rough(item: Item) -> bool:
    return item.estimated_by == _ROUGH


def is_removal(item: Item) -> bool:
    """A removal saves the measured time of its kernels, so it has no range."""
    return item.estimated_by == _REMOVAL


def why_unsettled(item: Item, model: str | None, *, floor: bool) -> str | None:
    """Why its figures settle no claim, or none of a least saving. `model` is None if nothing is priced."""
    if floor and item.is_hidden:
        return "runs under a collective that the step then waits for, so the step may gain nothing"
    if model is None and not is_removal(item):
        return "has figures that are rough, and settle no claim; collect with pipe counters"
    if is_rough(item) and model != _ROUGH:
        return (
            "has figures that are rough, and settle no claim: they rest on durations alone; "
            "review the change once it is made, or accept them with --fusion-model=durations"
        )
    return None


def gain_sentence(total: Total, unit: TimeUnit) -> str:
    ends = "" if total.saved_us[0] == total.saved_us[1] else f"{unit.span(total.saved_us)}, "
    host = f", and up to {unit.time(total.host_us)} of host time" if total.host_us >= 0.05 else ""
    return (
        f"The plan could save about {unit.time(total.likely_us)} of device time a step "
        f"({ends}{total_share(total)} of the step){host}."
    )


def reservation(capture: Analysis) -> str | None:
    """Why starting on the plan's first item would be poor advice, if it would."""
    step, total = capture.step, capture.total
    if not (step and total and capture.plan):
        return plan_heading(capture)
    if not capture.qualified:
        return "Profile again with pipe counters before you act: without them this plan is rough."
    most_pct = total.step_pct[1] + 100 * total.host_us / (step.own_period_us or 1)
    if most_pct < _LITTLE_PCT:
        return f"There is little to gain here: about {most_pct:.1f}% of the step at best, host time included."
    return None


def first_gain(item: Item, unit: TimeUnit) -> str:
    """An item may lead for its launch gaps alone."""
    device = f"It saves about {unit.time(item.likely_us)} a step on the device"
    if item.host_us <= item.likely_us:
        return f"{device}."
    return f"{device}, and up to {unit.time(item.host_us)} of launch gaps."


def bound_sentence(step: StepAccount) -> str:
    """Which of an item's two figures to go by."""
    if not bound_label(step):
        return "One stall is the largest part of the step, and no fusion shortens it."
    return {
        Bound.DEVICE: "Compute is the largest part of the step, so device time is what counts.",
        Bound.HOST: "Idle time is the largest part of the step, so host time counts most.",
        Bound.COMMUNICATION: (
            "Communication is the largest part of the step, and fusing compute kernels does not shorten it."
        ),
    }[step.bound]


def saving(figures: Total, unit: TimeUnit = US) -> str:
    host = f"; host up to {unit.time(figures.host_us)}" if figures.host_us >= 0.05 else ""
    rough = isinstance(figures, Item) and is_rough(figures)
    return f"device {'roughly ' if rough else ''}{device_time(figures, unit)}{host}"


def where(item: Item) -> str:
    members, hidden = item.members[:_MEMBERS_SHOWN], len(item.members) - _MEMBERS_SHOWN
    chain = "+".join(members) + (f" and {hidden} more" if hidden > 0 else "")
    return f"{chain}, {counted(item.sites, 'time')} in the capture, from row {item.first_row}"


def code_place(item: Item) -> str | None:
    """Where to edit. A function's text holds its file and line already."""
    line = item.file and (f"{item.file}:{item.line}" if item.line else item.file)
    return ", ".join(filter(None, (item.function or line, item.module and f"module {item.module}"))) or None


def recording_sentence(capture: Analysis) -> str | None:
    if capture.aligned_pct is None:
        return None
    rest = " The links of the others are inferred." * (capture.aligned_pct < 100)
    return f"The recording explains {capture.aligned_pct:.1f}% of the compute kernels.{rest}"


def tensors(listed: Sequence[TensorType]) -> str:
    shown = Counter(
        (each.dtype or "unknown").lower()
        + (" of unknown shape" if each.shape is None else f"[{','.join(map(str, each.shape))}]")
        for each in listed
    )
    return (
        ", ".join(text if count == 1 else f"{count} of {text}" for text, count in shown.items()) or "unknown"
    )


def host_bound_phases(step: StepAccount) -> str:
    """Empty where the whole step is host-bound, or no phase that matters is."""
    notable_us = _NOTABLE * step.own_period_us
    waiting = [each for each in step.phases if each.bound is Bound.HOST and each.idle_us >= notable_us]
    if step.bound is Bound.HOST or step.in_graph or not waiting:
        return ""
    if waiting[1:]:
        return f"{len(waiting)} phases of the step are host-bound."
    return f"One phase is host-bound: {phase_name(waiting[0])}."


def host_note(capture: Analysis) -> str | None:
    return " ".join(host_sentences(capture)) or None


def host_sentences(capture: Analysis) -> Iterator[str]:
    """What host time is, and the cheaper way to it, if there is one."""
    step, total = capture.step, capture.total
    if not (step and total):
        return
    if is_notable := total.host_us >= _NOTABLE * step.own_period_us:
        yield "Host time is the launch gaps before the calls that go. Profiling inflates them."
    phases = host_bound_phases(step)
    if (phases or is_notable or bound_label(step) == f"{Bound.HOST}-bound") and not step.in_graph:
        remedy = "torch.compile" if capture.backend == "cpu" else "Graph mode"
        yield f"{phases} {remedy} removes launch gaps with no fusion.".lstrip()


def kernel_share(kernel: TopKernel, unit: TimeUnit = US) -> str:
    idle = "; no pipe is busy, so look at its tiling or layout" * bool(kernel.no_pipe_busy)
    calls = f"{round(kernel.calls, 1):,g} call{'s' * (kernel.calls != 1)}"
    return f"{kernel.op} {kernel.compute_pct:.0f}% ({calls}, {unit.time(kernel.time_us)}{idle})"


TASKS_NOTE = (
    "`fusionscope tasks` on this capture writes each task: a program that tests and times the change."
)
