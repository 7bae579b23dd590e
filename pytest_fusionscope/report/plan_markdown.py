"""fusion_plan.md: the plan in English, short enough for a pull request's comment."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_fusionscope.analysis.items import Item
from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.analysis.step_account import StepAccount
from pytest_fusionscope.base.vocabulary import ItemKind
from pytest_fusionscope.report import markdown as md
from pytest_fusionscope.report import plan_text as say
from pytest_fusionscope.report.formatting import TimeUnit, counted
from pytest_fusionscope.report.operator_text import operator_lines
from pytest_fusionscope.report.ranks import few, group_views, lead_sentence, shared_faults
from pytest_fusionscope.tasks.names import task_files

_MAX_ITEMS, _MAX_ITEMS_A_GROUP, _MAX_GROUPS, _MAX_LINES = 20, 5, 8, 5


def plan_markdown(capture: Analysis) -> str:
    return md.document(_paragraphs(capture))


def groups_markdown(captures: Sequence[Analysis]) -> str:
    return md.document(_group_paragraphs(captures))


def _paragraphs(capture: Analysis) -> Iterator[str]:
    assert capture.step is not None
    unit, items = TimeUnit.for_step(capture.step.period_us), capture.plan[:_MAX_ITEMS]
    yield f"# Fusion plan: {md.text(capture.id)}"
    yield from _summary(capture, items, unit)
    yield md.text(say.host_note(capture) or "")
    if items:
        yield from md.folded("Check before you act: each item's conditions and code", _details(items))
    yield from md.folded("Where the time goes", _step(capture, capture.step, unit))


def _summary(capture: Analysis, items: Sequence[Item], unit: TimeUnit) -> Iterator[str]:
    assert capture.step is not None
    assert capture.total is not None
    yield f"**{say.gain_sentence(capture.total, unit) if items else say.plan_heading(capture)}**"
    yield (say.reservation(capture) or "") if items else ""
    yield " ".join(
        [*say.step_sentences(capture.step, unit), *filter(None, [say.recording_sentence(capture)])]
    )
    yield _some(
        [
            *(f"error: the plan is inconsistent: {problem}" for problem in capture.problems),
            *(f"{each.severity} ({each.code}): {each.message}" for each in capture.findings),
        ]
    )
    yield md.text(say.collective_sentence(capture.step, unit) or "")
    if stalls := capture.step.stalls:
        yield "The largest stalls:"
        yield _some(
            [f"{unit.time(each.time_us)} a step: {say.stall_text(each)}. {each.advice}" for each in stalls]
        )
    if not items:
        return
    rows = [
        (
            str(rank),
            item.kind,
            item.title,
            unit.bare(item.likely_us),
            say.device_range(item, unit),
            unit.bare(item.host_us),
        )
        for rank, item in enumerate(items, 1)
    ]
    columns = ("#", "Kind", "Change", f"Device, {unit.name}", "Range", f"Host, up to {unit.name}")
    yield md.table(columns, rows, figures=(0, 3, 4, 5))
    hidden = len(capture.plan) - len(items)
    more = f" The total includes {counted(hidden, 'smaller item')}." * bool(hidden)
    yield f"{say.caveat(capture)} No two items share a kernel, so they add up.{more}"


def _some(lines: Sequence[str]) -> str:
    hidden = len(lines) - _MAX_LINES
    return md.bullets([*lines[:_MAX_LINES], *[f"and {hidden:,} more"] * (hidden > 0)])


def _details(items: Sequence[Item]) -> Iterator[str]:
    files = task_files(items)
    if any(files):
        yield say.TASKS_NOTE
    for rank, (item, file) in enumerate(zip(items, files, strict=True), 1):
        yield f"**{rank}. {md.text(item.title)}**"
        place = say.code_place(item)
        yield md.bullets(
            [
                f"Kernels: {say.where(item)}",
                *[f"Edit: {place}"] * bool(place),
                *([f"Task: {file}"] if file else []),
                *(f"Check: {text}" for text in item.conditions),
            ]
        )
        if item.snippet and item.kind is not ItemKind.BUILD:
            yield md.code(item.snippet)


def _step(capture: Analysis, step: StepAccount, unit: TimeUnit) -> Iterator[str]:
    rows = [
        (each.label, *map(unit.bare, (each.period_us, each.compute_us, each.communication_us, each.idle_us)))
        for each in step.phases
    ]
    yield md.table(("Phase", f"Time, {unit.name}", "Compute", "Communication", "Idle"), rows, (1, 2, 3, 4))
    yield "The heaviest kernels, by their share of the compute:"
    yield md.bullets(say.kernel_share(each, unit) for each in capture.top_kernels[:_MAX_LINES])
    if gaps := list(operator_lines(capture)):
        yield "Not in the plan:"
        yield md.bullets(gaps)


def _group_paragraphs(captures: Sequence[Analysis]) -> Iterator[str]:
    groups = group_views(captures)
    unit = TimeUnit.for_step(max((each.step.period_us for each in captures if each.step), default=0))
    yield f"# Fusion plan: {len(captures)} captures"
    yield md.text(lead_sentence(groups))
    yield _some([f"{names}: {fault}" for names, fault in shared_faults(captures)])
    for number, group in enumerate(groups[:_MAX_GROUPS], 1):
        first = group.captures[0]
        yield f"## Group {number}: {md.text(few([each.id for each in group.captures]))}"
        if len(group.captures) > 1:
            yield f"These figures are those of {md.text(first.id)}, which has the most compute."
        yield from _summary(first, first.plan[:_MAX_ITEMS_A_GROUP], unit)
        yield _some(group.disagreements)
    if len(groups) > _MAX_GROUPS:
        yield f"The HTML page has {counted(len(groups) - _MAX_GROUPS, 'more group')}."
    yield "Before you act on an item, read its conditions in the `fusion_plan.md` of its capture's folder."
