"""Pieces of the Markdown that goes into a pull request. Whatever is passed in as text stays text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from pytest_fusionscope.base.text import printable
from pytest_fusionscope.report.formatting import markdown_text

# GitHub refuses a comment of over 65,536 characters.
_MAX_CHARACTERS, _MAX_TEXT = 60_000, 600
_CUT = "The rest is left out for its length. The HTML page has all of it."
# What would start a heading, a quotation or a list at the start of a line.
_BLOCK_START = re.compile(r"^(?:\d+(?=[.)](?: |$))|(?=[#>+=-]))")


def text(words: str) -> str:
    clipped = words if len(words) <= _MAX_TEXT else f"{words[:_MAX_TEXT]}..."
    return _BLOCK_START.sub(r"\g<0>\\", markdown_text(clipped.strip()))


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {text(line)}" for line in lines)


def table(columns: Sequence[str], rows: Iterable[Sequence[str]], figures: Sequence[int] = ()) -> str:
    """`figures` are the columns that align right."""
    rule = ["--:" if index in figures else "---" for index in range(len(columns))]
    lines = [columns, rule, *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def code(snippet: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", snippet))])
    return "\n".join([f"{fence}python", *map(printable, snippet.splitlines()), fence])


def folded(summary: str, paragraphs: Iterable[str]) -> list[str]:
    """`summary` must be our own words."""
    return [f"<details><summary>{summary}</summary>", *paragraphs, "</details>"]


def document(paragraphs: Iterable[str]) -> str:
    kept: list[str] = []
    room = _MAX_CHARACTERS
    for paragraph in filter(None, paragraphs):
        if (room := room - len(paragraph) - 2) < 0:
            is_open = sum(each.startswith("<details>") for each in kept) > kept.count("</details>")
            kept += [*["</details>"] * is_open, _CUT]
            break
        kept.append(paragraph)
    return "\n\n".join(kept) + "\n"
