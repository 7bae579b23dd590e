"""Whether a comma in a number is a decimal mark or groups thousands. `1,892` alone cannot tell."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_OTHER = {".": ",", ",": "."}


class BadCell(Exception):
    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


class DecimalMarks:
    """What the cells of one file have shown so far."""

    def __init__(self) -> None:
        # By column: the cells that prove a decimal comma, less those that prove a decimal point.
        self._votes: Counter[str] = Counter()

    def learn(self, batch: Mapping[str, Any]) -> None:
        for column, cells in batch.items():
            if cells.type == pa.float64():  # the whole chunk was as the profiler writes it
                self._votes[column] -= 1
            elif column != "start":
                self._votes[column] += _proofs(cells, ",") - _proofs(cells, ".")
            elif b"," in bytes(cells.buffers()[2] or b""):
                # Its point proves nothing: it ends in a tab, so a spreadsheet keeps it as text in any locale.
                self._votes[column] += _proofs(cells, ",")

    def of(self, column: str, cells: Any, *, whole: bool) -> str:
        """A column that proves its one mark decides for itself. Any other follows the rest of the file."""
        own = self._votes[column]
        if cells.type == pa.float64():
            return "."
        if column == "start":
            return (
                "," if own > 0 and count_matching(cells, ",") > count_matching(cells, r"[.]\d*\s*$") else "."
            )
        dots, commas = count_matching(cells, "[.]"), count_matching(cells, ",")
        others = sum(self._votes.values()) - own
        if own and not (dots if own > 0 else commas):
            return "," if own > 0 else "."
        if others < 0 or (not others and (own < 0 or not commas or (whole and not own))):
            return "."
        if (others and (whole or commas or not dots)) or (own > 0 and commas > dots):
            return ","
        unclear = pc.match_substring_regex(cells, _either_way(".,")).to_pylist()
        if True not in unclear:
            return "."
        raise BadCell(
            unclear.index(True),
            f"{cells[unclear.index(True)].as_py()!r} may hold a decimal mark or grouped thousands, "
            "and the file does not show which",
        )


def _either_way(mark: str) -> str:
    return rf"^\s*[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}\s*$"


def _proofs(cells: Any, mark: str) -> int:
    """How many cells can be read only with `mark` as the decimal mark."""
    other = _OTHER[mark]
    decimal = rf"^[^{mark}]*[{mark}]\d[^.,]*$|\d[{other}]\d{{3}}[{other}]\d{{3}}"
    return count_matching(cells, decimal) - count_matching(cells, _either_way(mark))


def count_matching(cells: Any, pattern: str) -> int:
    # `true_count` crashes pyarrow 14.
    return int(pc.sum(pc.match_substring_regex(cells, pattern)).as_py() or 0)
