"""FS2xx: the summary follows from its own counts and from the rows."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.gate import grammar as g
from pytest_fusionscope.gate.cell_rules import shown
from pytest_fusionscope.gate.document import Document
from pytest_fusionscope.gate.structure_rules import is_intact

_EPSILON = 1e-9


def block_names(document: Document) -> list[str]:
    return [cells[g.BLOCK].text for _, cells in document.summary_rows()]


def block_of(note: str, blocks: Sequence[str]) -> str | None:
    """The summary's block that a row belongs to."""
    if not note.startswith("block="):
        return blocks[0] if len(blocks) == 1 else None
    rest = note.removeprefix("block=")
    fitting = [
        b for b in blocks if b and rest.startswith(b) and not re.match(r"[A-Za-z0-9_-]", rest[len(b) :])
    ]
    return max(fitting, key=len, default=None)


def summary_cells(document: Document) -> Iterator[Finding]:
    for table in document.summaries:
        if not table.rows:
            yield Finding(
                "FS201", "the summary has no row; write one per block", line=table.header.line, column=g.BLOCK
            )
    seen = set()
    for line, cells in document.summary_rows():
        name, before, after = (cells[column].text for column in (g.BLOCK, g.BEFORE, g.AFTER))
        if not name or name in seen:
            yield Finding(
                "FS201", f"{shown(name)} names no new block; write each block once", line=line, column=g.BLOCK
            )
        seen.add(name)
        malformed = [
            column for column in (g.BEFORE, g.AFTER) if not g.POSITIVE_INTEGER.fullmatch(cells[column].text)
        ]
        for column in malformed:
            message = f"{shown(cells[column].text)} is not a positive integer; write the number of kernels"
            yield Finding("FS201", message, line=line, column=column)
        if malformed:
            continue
        if int(after) > int(before):
            message = f"{after} kernels after is more than {before} before; write the counts in that order"
            yield Finding("FS201", message, line=line, column=g.AFTER)
            continue
        exact, written = 100 * (1 - int(after) / int(before)), g.percent(cells[g.REDUCTION].text)
        if written is None or abs(written.value - exact) > written.rounding + _EPSILON:
            message = (
                f"{shown(cells[g.REDUCTION].text)} does not follow from {before} and {after}; "
                f"write {exact:.1f}%"
            )
            yield Finding("FS202", message, line=line, column=g.REDUCTION)


def block_prefix(document: Document) -> Iterator[Finding]:
    blocks = block_names(document)
    for _, line, cells in document.unit_rows():
        if blocks and block_of(cells[g.NOTE].text, blocks) is None:
            message = (
                "the row names no block of the summary; start the note with block=NAME, "
                f"as in block={blocks[0]}"
            )
            yield Finding("FS203", message, line=line, column=g.NOTE)


def totals(document: Document) -> Iterator[Finding]:
    blocks = block_names(document)
    ranges = defaultdict(list)
    for _, _, cells in document.unit_rows():
        ends = g.valid_range(cells[g.BENEFIT].text)
        if ends is None:
            return
        ranges[block_of(cells[g.NOTE].text, blocks)].append(ends)
    if not is_intact(document):
        return
    for line, cells in document.summary_rows():
        # A row that names no block may belong to any.
        rows = ranges[cells[g.BLOCK].text] + ranges[None]
        sums = [sum(row[end].value for row in rows) for end in (0, 1)]
        for end, total in enumerate(g.valid_range(cells[g.TOTAL].text) or ()):
            if total.value > sums[end] + total.rounding + sum(row[end].rounding for row in rows) + _EPSILON:
                message = (
                    f"{cells[g.TOTAL].text} is more than the block's rows add up to; "
                    f"write at most {sums[0]:g}%-{sums[1]:g}%"
                )
                yield Finding("FS204", message, line=line, column=g.TOTAL)
                break


RULES = (summary_cells, block_prefix, totals)
