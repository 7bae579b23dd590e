"""The columns that are read, and their spellings in kernel_details and op_summary."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from pytest_fusionscope.base.errors import FusionscopeError

_TEXT = {
    "name": ("Name", "Op Name"),
    "type": ("Type", "OP Type"),
    "core": ("Accelerator Core", "Task Type"),
    "stream": ("Stream ID",),
    "graph": ("Model ID",),
    "input_shapes": ("Input Shapes",),
    "input_dtypes": ("Input Data Types",),
    "input_formats": ("Input Formats",),
    "output_shapes": ("Output Shapes",),
    "output_dtypes": ("Output Data Types",),
    "output_formats": ("Output Formats",),
}
_UNIFIED_PIPES = ("vec", "mac", "scalar", "mte2", "mte3")
_SPLIT_PIPES = (
    *("aic_mac", "aic_scalar", "aic_mte2", "aic_mte3", "aic_fixpipe"),
    *("aiv_vec", "aiv_scalar", "aiv_mte2", "aiv_mte3"),
)
_RATIOS = {f"{p}_ratio": (f"{p}_ratio", f"{p}_exe_ratio") for p in _UNIFIED_PIPES + _SPLIT_PIPES}
_COUNTERS = {
    "aic_time_us": ("aicore_time(us)",),
    "aiv_time_us": ("aiv_time(us)",),
    "aic_cycles": ("aic_total_cycles", "total_cycles"),
    "aiv_cycles": ("aiv_total_cycles",),
    "cube_utilization": ("cube_utilization(%)",),
    **_RATIOS,
}
_NUMBERS = {
    "duration_us": ("Duration(us)", "Task Duration(us)"),
    "step": ("Step Id", "Infer ID"),
    "device": ("Device_id",),
    "block_dim": ("Block Num", "Block Dim"),
    **_COUNTERS,
}
_SPELLINGS = {"start": ("Start Time(us)", "Task Start Time(us)"), **_TEXT, **_NUMBERS}

TEXT_COLUMNS = tuple(_TEXT)
RATIO_COLUMNS = tuple(_RATIOS)
COUNTER_COLUMNS = tuple(_COUNTERS)
WHOLE_NUMBER_COLUMNS = frozenset({"step", "device", "block_dim", "aic_cycles", "aiv_cycles"})
REQUIRED = ("name", "start", "duration_us")


def _folded(title: str) -> str:
    return re.sub(r"[\s_\-\ufeff]", "", unicodedata.normalize("NFKC", title).casefold()).replace("μ", "u")


_KNOWN = frozenset(_folded(title) for titles in _SPELLINGS.values() for title in titles)


def title(column: str) -> str:
    return _SPELLINGS[column][0]


def looks_like_header(cells: Sequence[str]) -> bool:
    return len({_folded(cell) for cell in cells} & _KNOWN) >= 3


def locate(header: Sequence[str], where: str) -> dict[str, int]:
    """Map each known column to its index in `header`."""
    index: dict[str, int] = {}
    for position, title in enumerate(header):
        key = _folded(title)
        if key and key in index:
            raise FusionscopeError(
                f"{where}: column {title.strip()!r} is duplicated (columns {index[key] + 1} and "
                f"{position + 1}), so it is unclear which to read; delete one"
            )
        index[key] = position
    found = {}
    for column, titles in _SPELLINGS.items():
        present = [index[key] for key in map(_folded, titles) if key in index]
        if present:
            found[column] = present[0]
        elif column in REQUIRED:
            raise FusionscopeError(
                f"{where}: the header has no column {' or '.join(map(repr, titles))}; "
                "use the profiler's kernel_details.csv or op_summary.csv with all its columns"
            )
    return found
