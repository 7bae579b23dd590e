"""Whether a file that lacks its final line end was cut inside its last cell."""

from __future__ import annotations

import re

from pytest_fusionscope.backends.ascend.files.csv_dialect import Dialect
from pytest_fusionscope.base.findings import Finding, warning

LAST_CELL_CUT = "last-cell-cut"
_BYTES_COMPARED = 2**16
# Fewer cells than this show no habit of their column.
_CELLS_NEEDED = 5
_NUMBER = re.compile(rb"-?\d+(?:[.,](\d*))?")


def cut_last_cell(dialect: Dialect, above: memoryview, last_line: bytes) -> list[Finding]:
    """Editors drop final line ends too, so the cell must also break the form of the cells above it."""
    delimiter, lines = dialect.delimiter.encode(), bytes(above[-_BYTES_COMPARED:]).splitlines()
    if last_line.count(delimiter) < len(dialect.header) - 1:
        return []
    *cells, last = (
        line.rsplit(delimiter, 1)[-1].strip()
        for line in (*lines, last_line)
        if line.count(delimiter) >= len(dialect.header) - 1
    )
    if len(cells) < _CELLS_NEEDED or last in cells or not _is_unfinished(last, cells):
        return []
    message = (
        f"{dialect.path.name} has no final line end, and its last cell {last.decode(errors='replace')!r} is "
        "shorter than the others of its column. If the file was cut off, that value is wrong and later rows "
        "are missing; export or copy it again"
    )
    return [warning(LAST_CELL_CUT, message)]


def _is_unfinished(last: bytes, cells: list[bytes]) -> bool:
    if b"N/A".startswith(last):  # an empty cell too
        return any(cell.startswith(last) for cell in cells) and last != b"N/A"
    own = _NUMBER.fullmatch(last)
    fractions = [number[1] or b"" for number in map(_NUMBER.fullmatch, cells) if number]
    widths = set(map(len, fractions))
    # A trailing zero shows that the writer pads every number to that width.
    is_padded = len(fractions) >= _CELLS_NEEDED and any(each.endswith(b"0") for each in fractions)
    return own is not None and (
        own[1] == b"" or (is_padded and len(widths) == 1 and len(own[1] or b"") < max(widths))
    )
