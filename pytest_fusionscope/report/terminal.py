"""Analyses as text for a terminal."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterator, Sequence

from pytest_fusionscope.analysis.results import Analysis, Qualification, Unit
from pytest_fusionscope.base.text import as_lines, printable
from pytest_fusionscope.benefit.theory import TheorySummary
from pytest_fusionscope.report.formatting import number, percent_span, span
from pytest_fusionscope.report.operator_text import operator_lines
from pytest_fusionscope.report.plan_screen import summary_lines, verbose_lines
from pytest_fusionscope.report.ranks import (
    compare_ranks,
    disagreement,
    group_sentences,
    group_views,
    groups_of,
    step_share,
    straggler_sentences,
)

_UNITS = (
    "The fusion units of fusion_scope.md. A block is a part of the step that repeats, and a rest is what "
    "lies between two. A site is one place in it where the unit's kernels run."
)
_MAX_DISAGREEMENTS = 8
_MAX_CAUSES = 3
_MIN_WIDTH, _FIGURES_WIDTH = 100, 62


def table_text(
    columns: Sequence[str], rows: Sequence[Sequence[str]], width: int, figures: Sequence[int] = ()
) -> str:
    """`figures` are the columns that align right and never wrap."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.MARKDOWN, show_edge=False, pad_edge=False)
    for index, title in enumerate(columns):
        table.add_column(
            title, justify="right" if index in figures else "left", no_wrap=index in figures, overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text("\n".join(map(printable, cell.split("\n")))) for cell in row))
    output = io.StringIO()
    Console(file=output, width=max(width, _MIN_WIDTH), color_system=None).print(table)
    return as_lines(line.rstrip() for line in output.getvalue().splitlines())


def finding_lines(capture: Qualification) -> Iterator[str]:
    for finding in capture.findings:
        column = f" column {finding.column!r}," if finding.column else ""
        yield f"{finding.severity}: {capture.file}: {finding.code}:{column} {finding.message}"


def plan_lines(captures: Sequence[Analysis], width: int, *, verbose: bool) -> Iterator[str]:
    several = len(captures) > 1
    for capture in captures:
        yield from heading_lines(capture)
        lines = verbose_lines(capture) if verbose else summary_lines(capture, among_several=several)
        yield from map(printable, lines)
        if not capture.step:
            yield from operator_lines(capture)
        if verbose and capture.drawn:
            yield from ("", _UNITS)
            yield from _unit_lines(capture, width)
        yield ""
    if several:
        yield from _disagreement_lines(captures)


def heading_lines(capture: Analysis) -> Iterator[str]:
    if capture.error:
        yield f"{capture.id}: unreadable: {capture.error}"
        return
    state = "" if capture.model else ", structure only" if capture.drawn else ", not qualified"
    yield f"{capture.id}: {capture.rows:,} rows{state}"
    yield from finding_lines(capture)
    yield from (f"error: the plan is inconsistent: {problem}" for problem in capture.problems)


def _unit_lines(capture: Analysis, width: int) -> Iterator[str]:
    shown = sorted(capture.units, key=step_share, reverse=True)
    rows = [
        [
            unit.block,
            _chain_lines(unit.parts, width) + "".join(f" ({tag})" for tag in _tags(unit)),
            str(unit.count),
            span(unit.saved_us.get(capture.model or "")),
            percent_span(unit.benefit_pct),
            percent_span(unit.step_pct),
        ]
        for unit in shown
    ]
    columns = ("block", "unit", "sites", "us a site", "of block", "of step")
    yield table_text(columns, rows, width, figures=(2, 3, 4, 5)) if rows else _why_no_unit(capture)
    used = {unit.block for unit in shown}
    for block in (block for block in capture.blocks if block.name in used):
        yield (
            f"{block.name}: {block.kernels} kernels x {block.count}, "
            f"{number(block.compute_us)} us each, "
            f"noise {number(block.noise_us, unit=' us')}; {printable(block.label)}"
        )
    carried = {c.op: c.at_every_site for block in capture.blocks for c in block.carried}
    if carried:
        yield "already fused: " + ", ".join(
            op + ("" if everywhere else " (not at every site)") for op, everywhere in carried.items()
        )
    if capture.unanchored_pct is not None:
        yield (
            f"unanchored: {capture.unanchored_pct:.1f}% of the compute time has no theory, "
            "which is not 'no benefit'"
        )
    if refused := Counter(refusal.code for refusal in capture.refusals):
        yield "refused: " + ", ".join(f"{count} {code}" for code, count in refused.most_common())


def _why_no_unit(capture: Analysis) -> str:
    """A plan may stand above it, and then the reader must not take this for a second opinion."""
    if not capture.plan:
        return "no unit is recommended"
    refused = {refusal.item: refusal.code for refusal in capture.refusals if refusal.item}
    causes = [f"item {rank}: {code}" for rank, code in sorted(refused.items())[:_MAX_CAUSES]]
    if len(refused) < len(capture.plan):
        causes.append("the others: outside the rules" if refused else "its items are outside the rules")
    return f"none, as they are stricter than the plan, and judge each block alone ({'; '.join(causes)})"


def _chain_lines(parts: Sequence[str], width: int) -> str:
    """Break a long chain between its members, not inside one."""
    lines = [printable(parts[0])]
    for part in map(printable, parts[1:]):
        lines[-1] += "+"
        if len(lines[-1]) + len(part) < max(width, _MIN_WIDTH) - _FIGURES_WIDTH:
            lines[-1] += part
        else:
            lines.append(part)
    return "\n".join(lines)


def _tags(unit: Unit) -> Iterator[str]:
    if unit.table == 2:
        yield "increment"
    if unit.cube_slack_us:
        yield f"{unit.cube_slack_us:.0f} us of it needs a faster matrix product"
    if unit.operator_name:
        yield f"ready-made: {unit.operator_name}"
    yield from dict.fromkeys(advice.action for advice in unit.advice)


def _disagreement_lines(captures: Sequence[Analysis]) -> Iterator[str]:
    differing = [entry for entry in compare_ranks(captures) if entry.absent or entry.outliers]
    groups = groups_of(captures)
    yield from map(printable, group_sentences(groups))
    yield from map(printable, straggler_sentences(group_views(captures)))
    within = "the captures" if len(groups) == 1 else "the captures of one group"
    if differing:
        yield f"units on which {within} disagree: {len(differing)}"
    elif (
        len(groups) == 1 and len(groups[0].captures) == len(captures) and all(each.units for each in captures)
    ):
        yield "the captures agree on every unit"
    yield from (f"  {disagreement(entry)}" for entry in differing[:_MAX_DISAGREEMENTS])


def qualification_lines(capture: Qualification) -> Iterator[str]:
    verdict = "qualified" if capture.qualified else "not qualified"
    yield f"{capture.id}: {verdict}, {capture.rows} rows, {capture.compute_us:.3f} us of compute"
    yield from (f"  {line}" for line in finding_lines(capture))


def theory_lines(summary: TheorySummary) -> Iterator[str]:
    yield (
        f"{summary.id}: {number(summary.unanchored_pct, unit='%')} of the compute time is unanchored; "
        f"outside attention {number(summary.anchored_outside_attention_pct, unit='%')} is anchored"
    )
    for why, time_us in summary.unanchored_us.items():
        yield f"  unanchored, {why}: {time_us:,.1f} us"
    if not summary.bound_type_checked:
        return
    differing = summary.bound_type_disagrees
    listed = ", ".join(f"{op} x{count}" for op, count in list(differing.items())[:8])
    yield (
        f"  bound_type disagrees with the counters' memory_bound on {sum(differing.values())} of "
        f"{summary.bound_type_checked} rows" + (f": {listed}" if listed else "")
    )
