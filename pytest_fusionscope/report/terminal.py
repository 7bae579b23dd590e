"""Tables and progress for a terminal."""

from __future__ import annotations

import io
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from pytest_fusionscope.base.progress import Progress, silent
from pytest_fusionscope.report.formatting import number, percent_span, printable, span
from pytest_fusionscope.report.ranks import compare_ranks
from pytest_fusionscope.report.scope_json import Json

_MAX_UNITS, _MAX_UNITS_EACH, _MAX_DISAGREEMENTS = 20, 5, 8
_MIN_WIDTH, _FIGURES_WIDTH = 100, 62
_PROGRESS_AFTER_S = 0.5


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
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def finding_lines(digest: Json) -> Iterator[str]:
    for finding in digest["findings"]:
        column = f" column {finding['column']!r}," if finding["column"] else ""
        yield f"{finding['severity']}: {digest['file']}: {finding['code']}:{column} {finding['message']}"


def plan_lines(digests: Sequence[Json], width: int) -> Iterator[str]:
    several = len(digests) > 1
    for digest in digests:
        if digest["error"]:
            yield f"{digest['id']}: unreadable: {digest['error']}"
            continue
        how = (
            f"model {digest['model']}, estimates"
            if digest["model"]
            else "structure only"
            if digest["drawn"]
            else "not qualified"
        )
        yield (
            f"{digest['id']}: {digest['rows']:,} rows, "
            f"{digest['compute_us'] / 1000:,.2f} ms of compute, {how}"
        )
        yield from finding_lines(digest)
        yield from (f"error: the plan is inconsistent: {problem}" for problem in digest["problems"])
        if digest["drawn"]:
            yield from _unit_lines(digest, width, _MAX_UNITS_EACH if several else _MAX_UNITS)
        yield ""
    if several:
        yield from _disagreement_lines(digests)


def _unit_lines(digest: Json, width: int, most: int) -> Iterator[str]:
    units = sorted(digest["units"], key=lambda unit: -(unit["step_pct"] or (0, 0))[1])
    shown = units[:most]
    rows = [
        [
            unit["block"],
            _chain_lines(unit["parts"], width) + "".join(f" ({tag})" for tag in _tags(unit)),
            str(unit["count"]),
            span(unit["saved_us"].get(digest["model"])),
            percent_span(unit["benefit_pct"]),
            percent_span(unit["step_pct"]),
        ]
        for unit in shown
    ]
    columns = ("block", "unit", "sites", "us a site", "of block", "of step")
    yield table_text(columns, rows, width, figures=(2, 3, 4, 5)) if rows else "no unit is recommended"
    if len(units) > most:
        yield f"and {len(units) - most} smaller units, listed in the reports"
    used = {unit["block"] for unit in shown}
    for block in (block for block in digest["blocks"] if block["name"] in used):
        yield (
            f"{block['name']}: {block['kernels']} kernels x {block['count']}, "
            f"{number(block['compute_us'])} us each, "
            f"noise {number(block['noise_us'], unit=' us')}"
        )
    carried = {c["op"]: c["at_every_site"] for block in digest["blocks"] for c in block["carried"]}
    if carried:
        yield "already fused: " + ", ".join(
            op + ("" if everywhere else " (not at every site)") for op, everywhere in carried.items()
        )
    if digest["unanchored_pct"] is not None:
        yield (
            f"unanchored: {digest['unanchored_pct']:.1f}% of the compute time has no theory, "
            "which is not 'no benefit'"
        )
    if digest["refusals"]:
        yield "refused: " + ", ".join(f"{count} {code}" for code, count in digest["refusals"].items())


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


def _tags(unit: Json) -> Iterator[str]:
    if unit["table"] == 2:
        yield "increment"
    if unit["cube_slack_us"]:
        yield f"{unit['cube_slack_us']:.0f} us of it needs a faster Cube"
    if unit["operator"]:
        yield f"ready-made: {unit['operator'].split(' (')[0]}"
    yield from dict.fromkeys(advice["action"] for advice in unit["advice"])


def _disagreement_lines(digests: Sequence[Json]) -> Iterator[str]:
    differing = [entry for entry in compare_ranks(digests) if entry["absent"] or entry["outliers"]]
    yield (
        f"units on which the captures disagree: {len(differing)}"
        if differing
        else "the captures agree on every unit"
    )
    for entry in differing[:_MAX_DISAGREEMENTS]:
        causes = [
            f"{cause} {_few(entry[key])}"
            for key, cause in (("absent", "absent in"), ("outliers", "differs in"))
            if entry[key]
        ]
        yield f"  {'+'.join(entry['members'])}: {'; '.join(causes)}"


def _few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@contextmanager
def reading_progress(stream: Any = None) -> Iterator[Progress]:
    """A bar that appears once a read has lasted, and only on a terminal."""
    stream = stream or sys.stderr
    if not stream.isatty():
        yield silent
        return
    began = time.monotonic()
    bars: list[Any] = []
    with ExitStack() as stack:

        def report(label: str, done: int, total: int) -> None:
            if not bars and time.monotonic() - began >= _PROGRESS_AFTER_S:
                from rich import progress
                from rich.console import Console

                columns = (
                    progress.TextColumn("{task.description}", markup=False),
                    progress.BarColumn(),
                    progress.DownloadColumn(),
                )
                bar = progress.Progress(
                    *columns,
                    console=Console(file=stream),
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                bars.extend((stack.enter_context(bar), bar.add_task("")))
            if bars:
                bars[0].update(bars[1], description=f"reading {label}", completed=done, total=total)

        yield report
