"""`--fix`: mend what has only one right answer. No figure changes, and no byte outside a mended cell."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from pytest_fusionscope.base.files import decode, read_bytes
from pytest_fusionscope.base.writing import write_atomically
from pytest_fusionscope.gate import grammar as g
from pytest_fusionscope.gate.document import LINE_END, MAX_BYTES, Cell, Document, parse
from pytest_fusionscope.gate.members import member_lines, members_of
from pytest_fusionscope.gate.structure_rules import is_intact

_ASCII = str.maketrans("０１２３４５６７８９．％", "0123456789.%")
_RANGE_MARK = re.compile(r"(?<=%)\s*[-~～〜－–—]\s*")
_RAW_MEMBER = re.compile(r"(`+).+?\1|[^+\s`<>]+|</?br\s*/?>", re.IGNORECASE)
_FIGURE_RULES = {
    g.COUNT: "FS109",
    g.BEFORE: "FS201",
    g.AFTER: "FS201",
    g.REDUCTION: "FS202",
    g.SERIAL: "FS101",
}


def fix_file(path: Path, ignore: Collection[str]) -> bool:
    """Returns whether the file changed."""
    text, encoding, mark = decode(read_bytes(path, MAX_BYTES), path)
    mended = fixed(text, str(path), ignore)
    if mended != text:
        write_atomically(path, (mark + mended).encode(encoding))
    return mended != text


def fixed(text: str, path: str, ignore: Collection[str] = ()) -> str:
    document = parse(text, path)
    edits = {
        (line, cell.offset): (cell, new) for line, cell, code, new in _edits(document) if code not in ignore
    }
    lines = list(document.lines)
    for (line, offset), (cell, new) in sorted(edits.items(), key=lambda edit: edit[0], reverse=True):
        lines[line - 1] = lines[line - 1][:offset] + new + lines[line - 1][offset + len(cell.raw) :]
    return "".join(line + end for line, end in zip(lines, [*LINE_END.findall(text), ""], strict=True))


def _edits(document: Document) -> Iterator[tuple[int, Cell, str, str]]:
    """Line, cell, the rule that the edit satisfies, and the new text. A cell's last edit wins."""
    rows = [(line, cells) for _, line, cells in document.unit_rows()]
    for line, cells in (*rows, *document.summary_rows()):
        for column, cell in cells.items():
            plain = cell.raw.translate(_ASCII)
            if column in (g.BENEFIT, g.TOTAL) and g.percent_range(ranged := _RANGE_MARK.sub("-", plain)):
                yield line, cell, "FS110", ranged
            elif column in _FIGURE_RULES and (plain.isdigit() or g.percent(plain)):
                yield line, cell, _FIGURE_RULES[column], plain
    # With a row lost, renumbering would hide the gap that shows it.
    in_order = [number for number, _ in document.unit_tables] == [1, 2]
    for serial, (line, cells) in enumerate(rows if in_order and is_intact(document) else (), 1):
        if cells[g.SERIAL].raw.translate(_ASCII).isdigit() or not cells[g.SERIAL].raw:
            yield line, cells[g.SERIAL], "FS102", str(serial)
    for line, cells in rows:
        detail, note = cells[g.DETAIL], cells[g.NOTE]
        members = members_of(detail)
        if not all(
            member.name and (member.quoted or g.BARE_MEMBER.fullmatch(member.name)) for member in members
        ):
            continue
        typed = [
            match[0] for match in _RAW_MEMBER.finditer(detail.raw) if not g.LINE_BREAK.fullmatch(match[0])
        ]
        if max(map(len, member_lines(detail))) > g.MEMBERS_PER_LINE and len(typed) == len(members):
            yield line, detail, "FS107", g.wrapped(typed)
        if len(members) > g.MEMBERS_PER_LINE and note.text and g.STAGED not in note.text:
            yield line, note, "FS114", f"{note.raw}；{g.STAGED}"
