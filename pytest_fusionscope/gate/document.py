"""Parse fusion_scope.md into what a reader sees, and keep the raw cells that the parser would forgive."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import table as table_rule
from markdown_it.token import Token

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.gate.grammar import LINE_BREAK, SUMMARY_COLUMNS, UNIT_COLUMNS

MAX_BYTES = 512 * 1024
# The parser pads every row to its header's width, and its inline pass is slow on brackets.
# Both are counted before it runs.
MAX_CELLS = 20_000
MAX_LINES = 10_000
MAX_LINE_CHARACTERS = 20_000
MAX_BRACKETS = 4_000
MAX_MARKUP = 50_000
LINE_END = re.compile(r"\r\n|\r|\n")
PIPE = re.compile(r"(?<!\\)\|")
_DELIMITER_ROW = re.compile(r"[\s>|:-]+")
_TABLE_HEADING = re.compile(r"[\d.、\s]*(?:表|table)\s*([12一二])(?!\d)", re.IGNORECASE)


@dataclass(frozen=True)
class Cell:
    raw: str
    # Where `raw` starts in its line.
    offset: int
    tokens: Sequence[Token]

    @cached_property
    def text(self) -> str:
        return visible_text(self.tokens).strip(" \t")


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[Cell]


@dataclass
class Table:
    header: Row
    rows: list[Row]
    heading: str

    @cached_property
    def titles(self) -> list[str]:
        return [re.sub(r"\s", "", cell.text).lower() for cell in self.header.cells]

    def records(self, columns: Sequence[str]) -> list[tuple[int, dict[str, Cell]]]:
        """The rows whose cells can be trusted to stand under `columns`."""
        if self.titles != list(columns):
            return []
        return [
            (row.line, dict(zip(columns, row.cells, strict=True)))
            for row in self.rows
            if len(row.cells) == len(columns)
        ]


@dataclass
class Document:
    lines: list[str]
    # Visible text outside the three tables, a line at a time.
    prose: list[tuple[int, str]] = field(default_factory=list)
    # Lines outside every table, fence and comment, as typed.
    loose_lines: list[int] = field(default_factory=list)
    fenced: set[int] = field(default_factory=set)
    summaries: list[Table] = field(default_factory=list)
    unit_tables: list[tuple[int, Table]] = field(default_factory=list)

    def unit_rows(self) -> Iterator[tuple[int, int, dict[str, Cell]]]:
        """Table number, line and cells."""
        for number, table in self.unit_tables:
            for line, cells in table.records(UNIT_COLUMNS):
                yield number, line, cells

    def summary_rows(self) -> list[tuple[int, dict[str, Cell]]]:
        return [record for table in self.summaries for record in table.records(SUMMARY_COLUMNS)]


def visible_text(tokens: Sequence[Token]) -> str:
    parts = []
    for token in tokens:
        if token.type in ("text", "code_inline"):
            parts.append(token.content)
        elif token.type.endswith("break") or is_line_break(token):
            parts.append("\n")
    return "".join(parts)


def is_line_break(token: Token) -> bool:
    return token.type == "html_inline" and bool(LINE_BREAK.fullmatch(token.content))


def parse(text: str, path: str) -> Document:
    document = Document(LINE_END.split(text))
    _check_budget(text, document.lines, path)
    lengths: dict[int, int] = {}
    tokens = iter(_parser().parse(text, {"row_lengths": lengths}))
    heading, in_heading, in_comment, table_end = "", False, False, -1
    for token in tokens:
        first, last = token.map or (0, 0)
        if token.type == "table_open":
            header, *rows = _rows(tokens, document.lines, lengths)
            table_end = last
            if not in_comment:
                _file_table(document, Table(header, rows, heading))
                heading = ""
        elif token.type == "fence":
            document.fenced.update(range(first + 1, last + 1))
        elif token.type == "code_block" and first == table_end:  # a row indented too far
            document.loose_lines += range(first + 1, last + 1)
        elif token.type == "html_block":
            for number, line in enumerate(token.content.split("\n")[: last - first], first + 1):
                if not in_comment and "<!--" not in line:
                    document.loose_lines.append(number)
                    document.prose.append((number, re.sub(r"<[^<>]*>", "", line)))
                if "<!--" in line or "-->" in line:
                    in_comment = line.rfind("<!--") > line.rfind("-->")
        elif token.type == "inline" and not in_comment:
            seen = visible_text(token.children or ())
            document.prose += [(min(n, last), line) for n, line in enumerate(seen.split("\n"), first + 1)]
            if any(child.type == "text" and "|" in child.content for child in token.children or ()):
                document.loose_lines += range(first + 1, last + 1)
            heading = seen if in_heading else heading
        in_heading = token.type == "heading_open"
    return document


def _file_table(document: Document, table: Table) -> None:
    if len(set(table.titles) & set(UNIT_COLUMNS[1:-1])) >= 3:
        titled = _TABLE_HEADING.match(table.heading)
        following = document.unit_tables[-1][0] + 1 if document.unit_tables else 1
        document.unit_tables.append((("1一2二".index(titled[1]) // 2 + 1) if titled else following, table))
    elif len(set(table.titles) & set(SUMMARY_COLUMNS)) >= 3:
        document.summaries.append(table)
    else:  # a declaration may be laid out as a table of two columns
        document.prose += [
            (row.line, "：".join(c.text for c in row.cells)) for row in (table.header, *table.rows)
        ]
        # A second delimiter row makes a table of rows that a blank line cut off.
        if len(table.titles) == len(UNIT_COLUMNS) and table.titles[0].isdigit():
            document.loose_lines.append(table.header.line)


def _rows(tokens: Iterator[Token], lines: list[str], lengths: dict[int, int]) -> Iterator[Row]:
    index = 0
    inlines: list[Sequence[Token]] = []
    for token in tokens:
        if token.type == "tr_open" and token.map:
            index, inlines = token.map[0], []
        elif token.type == "inline":
            inlines.append(token.children or ())
        elif token.type == "tr_close":
            spans = _cell_spans(lines[index], len(lines[index]) - lengths[index])
            inlines += [()] * len(spans)
            yield Row(
                index + 1, [Cell(*span, children) for span, children in zip(spans, inlines, strict=False)]
            )
        elif token.type == "table_close":
            return


def _cell_spans(line: str, start: int) -> list[tuple[str, int]]:
    pieces = PIPE.split(line[start:])
    spans = []
    for piece in pieces:
        spans.append((piece.strip(" \t"), start + len(piece) - len(piece.lstrip(" \t"))))
        start += len(piece) + 1
    return spans[(not pieces[0].strip()) : len(spans) - (len(pieces) > 1 and not pieces[-1].strip())]


@cache
def _parser() -> MarkdownIt:
    def recording_table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
        """Note each row's length without its quote or list prefix, which only the block state knows."""
        matched = table_rule(state, start, end, silent)
        if matched and not silent:
            for line in range(start, state.line):
                state.env["row_lengths"][line] = state.eMarks[line] - state.bMarks[line] - state.tShift[line]
        return matched

    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    parser.block.ruler.at("table", recording_table, {"alt": ["paragraph", "reference"]})
    return parser


def _check_budget(text: str, lines: list[str], path: str) -> None:
    cells = width = 0
    for line in lines[: MAX_LINES + 1]:
        if not line.strip(" \t"):
            width = 0
        elif _DELIMITER_ROW.fullmatch(line):
            width = max(width, line.count("|"))
        cells += max(width, line.count("|"))
    for amount, limit, what in (
        (len(lines), MAX_LINES, "lines"),
        (max(map(len, lines)), MAX_LINE_CHARACTERS, "characters on one line"),
        (cells, MAX_CELLS, "table cells"),
        (text.count("["), MAX_BRACKETS, "opening brackets"),
        (sum(map(text.count, "*_`<>&~\\!]")), MAX_MARKUP, "markup characters"),
    ):
        if amount > limit:
            raise FusionscopeError(
                f"{path}: {amount:,} {what} is past the budget of {limit:,}; split the file"
            )
