"""FS1xx: each cell of tables 1 and 2 holds only what its column allows."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.text import is_invisible
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.catalogue.operators import family_of
from pytest_fusionscope.gate import grammar as g
from pytest_fusionscope.gate.document import Cell, Document, is_line_break
from pytest_fusionscope.gate.members import FULL_ACLNN_NAME, member_lines, member_name, members_of
from pytest_fusionscope.gate.structure_rules import is_intact

_LOOK_ALIKE = re.compile("[\u0370-\u052f\u2010-\u2015\u2212]")  # Greek, Cyrillic, dashes


def _cells(document: Document, column: str) -> Iterator[tuple[int, Cell]]:
    return ((line, cells[column]) for _, line, cells in document.unit_rows())


def _data_cells(document: Document) -> Iterator[tuple[int, str, Cell]]:
    """Every cell that a machine reads: all but the note."""
    rows = [*((line, cells) for _, line, cells in document.unit_rows()), *document.summary_rows()]
    return (
        (line, column, cell) for line, cells in rows for column, cell in cells.items() if column != g.NOTE
    )


def shown(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...") if text else "an empty cell"


def serials(document: Document) -> Iterator[Finding]:
    intact = is_intact(document)
    for expected, (line, cell) in enumerate(_cells(document, g.SERIAL), 1):
        if not g.POSITIVE_INTEGER.fullmatch(cell.text):
            yield Finding(
                "FS101",
                f"{shown(cell.text)} is not a row number; write {expected}",
                line=line,
                column=g.SERIAL,
            )
        elif intact and int(cell.text) != expected:
            message = f"{cell.text} breaks the numbering, which runs on across both tables; write {expected}"
            yield Finding("FS102", message, line=line, column=g.SERIAL)


def names(document: Document) -> Iterator[Finding]:
    for line, cell in _cells(document, g.NAME):
        if not g.IDENTIFIER.fullmatch(cell.text):
            message = (
                f"{shown(cell.text)} is not one identifier; write a name such as `Fused_Add`, "
                f"and remarks in {g.NOTE}"
            )
            yield Finding("FS103", message, line=line, column=g.NAME)


def _is_attention(name: str) -> bool:
    """What stands before a slash is only a scope, such as the attention layer that launched an Add."""
    op = member_name(unicodedata.normalize("NFKC", name).rsplit("/", 1)[-1])
    return family_of(op) is OpFamily.ATTENTION


def members(document: Document) -> Iterator[Finding]:
    earlier: set[str] = set()
    for table, line, cells in document.unit_rows():
        for name, quoted in members_of(cells[g.DETAIL]):
            if table > 1 and name in earlier:
                continue
            if not name:
                code, message = "FS104", "a member is empty; write operator names joined by one `+`"
            elif not quoted and not g.BARE_MEMBER.fullmatch(name):
                code = "FS105"
                message = (
                    f"{shown(name)} is not an operator name; put an odd name in backticks, "
                    f"and remarks in {g.NOTE}"
                )
            elif _is_attention(name):
                code, message = (
                    "FS108",
                    f"{shown(name)} is attention, which no unit may hold; end the unit before it",
                )
            elif match := FULL_ACLNN_NAME.fullmatch(name):
                code, message = (
                    "FS106",
                    f"{shown(name)} is a full aclnn name; write its last part, {match[1]}",
                )
            else:
                continue
            yield Finding(code, message, line=line, column=g.DETAIL)
        earlier.add(cells[g.NAME].text)


def line_length(document: Document) -> Iterator[Finding]:
    for line, cell in _cells(document, g.DETAIL):
        if (longest := max(map(len, member_lines(cell)))) > g.MEMBERS_PER_LINE:
            message = f"{longest} members on one line; write <br> after every {g.MEMBERS_PER_LINE}"
            yield Finding("FS107", message, line=line, column=g.DETAIL)


def counts(document: Document) -> Iterator[Finding]:
    for line, cell in _cells(document, g.COUNT):
        if not g.POSITIVE_INTEGER.fullmatch(cell.text):
            message = f"{shown(cell.text)} is not a positive integer; write the number of sites in the block"
            yield Finding("FS109", message, line=line, column=g.COUNT)


def benefits(document: Document) -> Iterator[Finding]:
    for line, column, cell in _data_cells(document):
        if column not in (g.BENEFIT, g.TOTAL) or g.valid_range(cell.text):
            continue
        ends = g.percent_range(cell.text)
        if ends is None:
            code, message = (
                "FS110",
                f"{shown(cell.text)} is not a range; write `0%` or low%-high%, as in 1.2%-2.4%",
            )
        elif max(end.value for end in ends) > 100:
            code, message = (
                "FS111",
                f"{cell.text} is over 100%; write the share of the block's time that is saved",
            )
        else:
            code, message = "FS111", f"{cell.text} is reversed; write the low end first"
        yield Finding(code, message, line=line, column=column)


def recommendations(document: Document) -> Iterator[Finding]:
    for line, cell in _cells(document, g.ADVICE):
        if cell.text != g.RECOMMENDED:
            message = (
                f"{shown(cell.text)} is not {g.RECOMMENDED}; write just that, "
                "or delete the row of a refused unit"
            )
            yield Finding("FS112", message, line=line, column=g.ADVICE)


def notes(document: Document) -> Iterator[Finding]:
    for _, line, cells in document.unit_rows():
        note = cells[g.NOTE].text
        if all(character.isspace() or is_invisible(character) for character in note):
            yield Finding(
                "FS113",
                "the note is empty; write the rule, the model and the evidence",
                line=line,
                column=g.NOTE,
            )
        size = sum(bool(member.name) for member in members_of(cells[g.DETAIL]))
        if size > g.MEMBERS_PER_LINE and g.STAGED not in note:
            yield Finding("FS114", f"the unit has {size} members; add {g.STAGED}", line=line, column=g.NOTE)


def markup(document: Document) -> Iterator[Finding]:
    for line, column, cell in _data_cells(document):
        for token in cell.tokens:
            quotable = token.type == "code_inline" and column in (g.NAME, g.DETAIL, g.BLOCK)
            if not (token.type == "text" or quotable or (column == g.DETAIL and is_line_break(token))):
                kind = (
                    "a comment"
                    if token.content.startswith("<!--")
                    else f"markup ({token.type.split('_')[0]})"
                )
                message = f"{kind} inside a data cell; write the bare value, and the rest in {g.NOTE}"
                yield Finding("FS115", message, line=line, column=column)
                break


def characters(document: Document) -> Iterator[Finding]:
    for line, column, cell in _data_cells(document):
        unquoted = "".join(token.content for token in cell.tokens if token.type == "text")
        spelled = cell.text if column == g.NAME else "" if column in (g.ADVICE, g.BLOCK) else unquoted
        hidden = [character for character in cell.raw + unquoted if is_invisible(character)]
        alike = [
            c
            for c in spelled
            if _LOOK_ALIKE.match(c) or (c not in "（），：；" and unicodedata.normalize("NFKC", c) != c)
        ]
        for found, what in ((hidden, "is invisible; delete it"), (alike, "only looks like ASCII; retype it")):
            if found:
                message = f"U+{ord(found[0]):04X} {unicodedata.name(found[0], 'CONTROL')} {what}"
                yield Finding("FS116", message, line=line, column=column)
                break


RULES = (serials, names, members, line_length, counts, benefits, recommendations, notes, markup, characters)
