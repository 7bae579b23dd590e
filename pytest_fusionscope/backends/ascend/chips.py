"""Which chip a capture ran on: as the run's own files say."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_fusionscope.backends.ascend.files.database import open_database
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.capture.model import Capture

# The chips that it may be, the likeliest first. Empty where nothing says.
Chips = tuple[Chip, ...]
# An A3 has no code of its own, and reports an A2's.
_A2_OR_A3 = (Chip.A2, Chip.A3)
_BY_PLATFORM_VERSION: dict[str, Chips] = {
    "1": (Chip.ASCEND_910A,),
    "4": (Chip.ASCEND_310P,),
    "5": _A2_OR_A3,
    "7": (Chip.ASCEND_310B,),
    # msprof calls these two CHIP_V6_1_0 and CHIP_V6_2_0, and treats them alike.
    "15": (Chip.ASCEND_950,),
    "16": (Chip.ASCEND_950,),
}
_BY_NAME: dict[str, Chips] = {
    r"910_93": (Chip.A3,),
    r"910_95|950": (Chip.ASCEND_950,),
    r"910B": _A2_OR_A3,
    r"910(A|$)": (Chip.ASCEND_910A,),
    r"310P": (Chip.ASCEND_310P,),
    r"310B": (Chip.ASCEND_310B,),
}
# Only their counters have no aic_ or aiv_ before them.
_UNIFIED_CORES = (Chip.ASCEND_910A, Chip.ASCEND_310P, Chip.ASCEND_310B)
_INFO_FILES = ("device_*/info.json*", "PROF_*/device_*/info.json*")
_DATABASES = ("msprof_*.db", "PROF_*/msprof_*.db", "ASCEND_PROFILER_OUTPUT/ascend_*_profiler*.db")
_LARGEST_INFO_BYTES = 2**22


def detect_chips(capture: Capture) -> Chips:
    """Files that cannot be read say nothing, and files that disagree leave the chip unknown."""
    stated = {chips for chips in _statements(capture) if chips}
    if not stated and "mte2_ratio" in capture.table.numbers:
        return _UNIFIED_CORES
    agreed = [chip for chip in Chip if stated and all(chip in chips for chips in stated)]
    return tuple(agreed)


def _statements(capture: Capture) -> Iterator[Chips]:
    first = capture.files[0]
    # Only the folders between the run's root and its table: a neighbour may be another machine's run.
    folders = [folder for folder in first.parents if folder.is_relative_to(capture.root)]
    for folder in folders:
        yield from (_from_info(path) for pattern in _INFO_FILES for path in _files(folder, pattern))
    beside = (path for folder in folders for pattern in _DATABASES for path in _files(folder, pattern))
    yield from map(_from_database, [first] if first.suffix == ".db" else beside)


def _files(folder: Path, pattern: str) -> list[Path]:
    try:
        return [path for path in folder.glob(pattern) if path.is_file()]
    except OSError:
        return []


def _from_info(path: Path) -> Chips:
    try:
        with path.open("rb") as file:
            version = json.loads(file.read(_LARGEST_INFO_BYTES))["platform_version"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return ()
    return _BY_PLATFORM_VERSION.get(str(version), ())


def _from_database(path: Path) -> Chips:
    try:
        with open_database(path) as db:
            row = db.query("SELECT name FROM NPU_INFO").fetchone()
    except FusionscopeError:
        return ()
    name = str(row[0]).upper() if row else ""
    return next((chips for spelling, chips in _BY_NAME.items() if re.search(spelling, name)), ())
