"""One capture for a terminal: its step, stalls and plan on one screen, and each item whole on request."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from pytest_fusionscope.analysis.items import Item, Stall
from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.analysis.step_account import StepAccount
from pytest_fusionscope.base.vocabulary import ItemKind
from pytest_fusionscope.report import plan_text as say
from pytest_fusionscope.report.formatting import TimeUnit, basis, counted
from pytest_fusionscope.report.operator_text import operator_lines
from pytest_fusionscope.tasks.names import task_files

WIDTH = 120
# Of a screen's 45, with room for the capture's name, a few warnings and the next commands.
_LINES, _LEAST_ITEMS, _MOST_ITEMS = 39, 3, 12
# A plan is in ms from a tenth of what a step must take for that.
_PLAN_UNIT_FACTOR = 10
_STALLS_SHOWN, _KERNELS_SHOWN = 4, 5


def summary_lines(capture: Analysis, *, among_several: bool) -> Iterator[str]:
    if not capture.step:
        return
    unit = TimeUnit.for_step(capture.step.period_us)
    if among_several:
        yield from _step_lines(capture, capture.step, unit, most_stalls=1)
        yield from _plan_lines(capture, _LEAST_ITEMS)
        return
    above = [*_step_lines(capture, capture.step, unit, _STALLS_SHOWN), ""]
    below = [*say.host_sentences(capture), *_heaviest(capture), *operator_lines(capture)]
    most = _MOST_ITEMS
    while most > _LEAST_ITEMS and _height([*above, *_plan_lines(capture, most), *below]) > _LINES:
        most -= 1
    yield from (*above, *_plan_lines(capture, most), *below)


def verbose_lines(capture: Analysis) -> Iterator[str]:
    if not (capture.step and capture.total):
        return
    step, unit = capture.step, TimeUnit.for_step(capture.step.period_us)
    yield from _step_lines(capture, step, unit, len(step.stalls))
    yield from ("", say.plan_heading(capture, _plan_unit(capture)))
    for rank in range(1, len(capture.plan) + 1):
        yield from item_lines(capture, rank)
    if capture.plan:
        yield f"Total: {say.saving(capture.total, _plan_unit(capture))}"
    yield from say.host_sentences(capture)
    if len(step.phases) > 1:
        yield "Phases:"
        yield from (f"  {phase.label}: {say.split(phase, unit)}" for phase in step.phases)
    yield "Heaviest kernels, by their share of the compute:"
    yield from (f"  {say.kernel_share(each, unit)}" for each in capture.top_kernels)
    yield from operator_lines(capture)


def item_lines(capture: Analysis, rank: int) -> Iterator[str]:
    assert capture.step is not None
    item, unit = capture.plan[rank - 1], _plan_unit(capture)
    yield f"{rank:>3}. {item.kind}: {item.title}"
    share_base = say.share_base(capture.step, TimeUnit.for_step(capture.step.period_us))
    details = [
        f"saves    {say.saving(item, unit)}",
        f"basis    {basis(item.estimated_by)}; shares are of {share_base}",
        f"kernels  {say.where(item)}",
    ]
    if place := say.code_place(item):
        details.append(f"edit     {place}")
    if item.kind is ItemKind.BUILD:
        details += [f"reads    {say.tensors(item.inputs)}", f"writes   {say.tensors(item.outputs)}"]
    if file := task_files(capture.plan[:rank])[-1]:
        details.append(f"task     {file}")
    details += [f"check    {text}" for text in item.conditions]
    if item.kind is not ItemKind.BUILD:
        details += [f"| {line}" for line in item.snippet.splitlines()]
    yield from (f"     {line}" for line in details)


def _plan_unit(capture: Analysis) -> TimeUnit:
    """A plan may be so small a part of its step that the step's unit would leave it no digits."""
    return TimeUnit.for_step(_PLAN_UNIT_FACTOR * capture.total.likely_us if capture.total else 0)


def _height(lines: Sequence[str]) -> int:
    return sum(max(1, math.ceil(len(line) / WIDTH)) for line in lines)


def _step_lines(capture: Analysis, step: StepAccount, unit: TimeUnit, most_stalls: int) -> Iterator[str]:
    yield from say.step_sentences(step, unit)
    yield from filter(None, [say.collective_sentence(step, unit), say.recording_sentence(capture)])
    if not step.stalls:
        return
    yield "The largest stalls, by their time a step:"
    advised = set()
    for stall in _largest(step.stalls, most_stalls):
        yield f"{unit.time(stall.time_us):>9}  {stall.kind}: {say.stall_text(stall)}"
        if stall.advice not in advised:
            yield f"{'':11}{stall.advice}"
        advised.add(stall.advice)


def _largest(stalls: Sequence[Stall], most: int) -> list[Stall]:
    """The largest of each kind comes before the second of any."""
    firsts = {stall.kind: stall for stall in reversed(stalls)}.values()
    chosen = sorted(stalls, key=lambda stall: stall not in firsts)[:most]
    return [stall for stall in stalls if stall in chosen]


def _plan_lines(capture: Analysis, most: int) -> Iterator[str]:
    assert capture.total is not None
    unit = _plan_unit(capture)
    yield say.plan_heading(capture, unit)
    if not capture.plan:
        return
    items = capture.plan[:most]
    rows = [("likely", "of the step", "host, up to"), *(_figures(item, unit) for item in items)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *figures = ("  ".join(map(str.rjust, row, widths)) for row in rows)
    yield f"     {heading}"
    for rank, (item, text) in enumerate(zip(items, figures, strict=True), 1):
        yield f"{rank:>3}. {text}  {item.kind}: {item.title}"
        if place := say.code_place(item):
            yield f"       in {place}"
    if len(capture.plan) > most:
        yield f"     and {counted(len(capture.plan) - most, 'smaller item')}"
    yield f"Total: {say.saving(capture.total, unit)}"


def _figures(item: Item, unit: TimeUnit) -> tuple[str, str, str]:
    likely = f"{'about ' if say.is_rough(item) else ''}{unit.bare(item.likely_us)}"
    return likely, say.step_share(item), unit.bare(item.host_us)


def _heaviest(capture: Analysis) -> Iterator[str]:
    kernels = capture.top_kernels[:_KERNELS_SHOWN]
    if kernels:
        yield f"Most compute: {', '.join(f'{each.op} {each.compute_pct:.0f}%' for each in kernels)}"
    if idle := [each.op for each in kernels if each.no_pipe_busy]:
        yield f"No pipe is busy in {', '.join(idle)}, so look at the tiling or the layout."
