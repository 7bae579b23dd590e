"""FS0xx: the file has its sections, in order, as tables that render."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.verdicts import State
from pytest_fusionscope.gate import grammar as g
from pytest_fusionscope.gate.document import PIPE, Document, Table

_CONFLICT_MARKER = re.compile(r"(<{7}|>{7}|\|{7})( |$)")


def declared(document: Document, name: str) -> tuple[int, str] | None:
    """The line and value of a field of the declaration."""
    expression = re.compile(rf"{name}(?:来源|源)?\s*[:：]\s*([^\s;；].*)")
    return next(
        ((line, match[1]) for line, text in document.prose if (match := expression.search(text))), None
    )


def declaration(document: Document) -> Iterator[Finding]:
    for name in g.DECLARED_FIELDS:
        if not declared(document, name):
            yield Finding(
                "FS001",
                f"the declaration lacks it; write a line `- {name}：…` before the summary",
                line=1,
                column=name,
            )


def state(document: Document) -> Iterator[Finding]:
    if not any(State.EXPLORATORY in text or State.ACCEPTED in text for _, text in document.prose):
        message = (
            f"no state is visible; write `- 状态：{State.EXPLORATORY}` for an estimate, "
            f"or `{State.ACCEPTED}` once measured"
        )
        yield Finding("FS002", message, line=1, column="状态")


def _sections(document: Document) -> dict[str, tuple[list[Table], tuple[str, ...]]]:
    return {
        "the summary": (document.summaries, g.SUMMARY_COLUMNS),
        "table 1": ([table for number, table in document.unit_tables if number == 1], g.UNIT_COLUMNS),
        "table 2": ([table for number, table in document.unit_tables if number > 1], g.UNIT_COLUMNS),
    }


def tables_present(document: Document) -> Iterator[Finding]:
    for name, (tables, columns) in _sections(document).items():
        if not tables:
            message = (
                f"{name} is missing (a table in a comment or a code block does not count); "
                f"write the header `| {' | '.join(columns)} |` and its delimiter row"
            )
            yield Finding("FS003", message, line=max(1, len(document.lines) - 1))
        for table in tables[1:]:
            yield Finding(
                "FS004", f"{name} stands twice; move these rows into the first one", line=table.header.line
            )


def section_order(document: Document) -> Iterator[Finding]:
    fields = [found[0] for name in g.DECLARED_FIELDS if (found := declared(document, name))]
    places = [("the declaration", max(fields))] if fields else []
    places += [(name, tables[0].header.line) for name, (tables, _) in _sections(document).items() if tables]
    for (earlier, earlier_line), (later, later_line) in pairwise(places):
        if earlier_line > later_line:
            message = (
                f"{earlier} comes after {later}; write the declaration, the summary, table 1, then table 2"
            )
            yield Finding("FS005", message, line=earlier_line)


def columns_and_cells(document: Document) -> Iterator[Finding]:
    for tables, columns in _sections(document).values():
        for table in tables:
            if table.titles != list(columns):
                wrong = (
                    c
                    for c, title in zip(columns, [*table.titles, *[""] * len(columns)], strict=False)
                    if c != title
                )
                message = f"the columns are {' | '.join(table.titles)}; write exactly {' | '.join(columns)}"
                yield Finding("FS006", message, line=table.header.line, column=next(wrong, table.titles[-1]))
            width = len(table.titles)
            for row in table.rows:
                if len(row.cells) != width and not re.match(r"<{7}|={7}", document.lines[row.line - 1]):
                    remedy = "fill in every cell" if len(row.cells) < width else r"write a literal pipe as \|"
                    message = f"the row has {len(row.cells)} cells and the header {width}; {remedy}"
                    yield Finding(
                        "FS007", message, line=row.line, column=table.titles[min(len(row.cells), width - 1)]
                    )


def stray_rows(document: Document) -> Iterator[Finding]:
    headless_until = 0
    for number in document.loose_lines:
        line = document.lines[number - 1].strip()
        pipes = len(PIPE.findall(line))
        if pipes >= 3 and sum(column in line for column in (*g.UNIT_COLUMNS, *g.SUMMARY_COLUMNS)) >= 4:
            message = (
                "this header has no matching delimiter row, so no table renders; "
                "put one `---` per column under it"
            )
            yield Finding("FS008", message, line=number)
            headless_until = number + 1
        elif number == headless_until:
            headless_until += 1
        elif pipes >= 6 or (pipes >= 4 and "%" in line):
            message = "this row is cut off from its table; delete the blank line, comment or indent before it"
            yield Finding("FS009", message, line=number)


def conflict_markers(document: Document) -> Iterator[Finding]:
    for number, line in enumerate(document.lines, 1):
        if number not in document.fenced and _CONFLICT_MARKER.match(line):
            yield Finding("FS010", "a merge conflict marker; resolve the conflict and delete it", line=number)


RULES = (declaration, state, tables_present, section_order, columns_and_cells, stray_rows, conflict_markers)


def is_intact(document: Document) -> bool:
    """Whether every row was read, so that numbering and sums across rows mean something."""
    return not any(
        any(rule(document)) for rule in (tables_present, columns_and_cells, stray_rows, conflict_markers)
    )
