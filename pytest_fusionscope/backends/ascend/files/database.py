"""Read the profiler's SQLite exports, without ever writing beside them."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

import numpy as np

from pytest_fusionscope.backends.ascend.files import columns
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.capture.opening import opened
from pytest_fusionscope.capture.table import Floats, Integers, KernelTable, Labels

SQLITE_MAGIC = b"SQLite format 3\0"
_TEXT_FIELDS = {
    "name": "name",
    "type": "opType",
    "core": "taskType",
    "input_shapes": "inputShapes",
    "input_dtypes": "inputDataTypes",
    "input_formats": "inputFormats",
    "output_shapes": "outputShapes",
    "output_dtypes": "outputDataTypes",
    "output_formats": "outputFormats",
}
_METRICS = {
    "aic_total_time": "aic_time_us",
    "total_time": "aic_time_us",
    "aiv_total_time": "aiv_time_us",
    "aic_total_cycles": "aic_cycles",
    "total_cycles": "aic_cycles",
    "aiv_total_cycles": "aiv_cycles",
    **{name: name for name in columns.RATIO_COLUMNS},
    **{name.replace("_ratio", "_exe_ratio"): name for name in columns.RATIO_COLUMNS},
}
_NOT_KERNELS = frozenset({"WRITE_BACK", "INVALID", "HCCL_AI_CPU"})
_TASK_FIELDS = ("deviceId", "startNs", "endNs", "globalTaskId", "connectionId", "streamId")
_WIDTH = len(_TASK_FIELDS) + 2 + len(_TEXT_FIELDS)
# No real id is this negative: one stands for NULL, and one for the core that a collective's row lacks.
_NULL, _COLLECTIVE_CORE = -(2**62), 1 - 2**62


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.query = connection.execute
        self.strings: dict[int, str] = dict(self.query("SELECT id, value FROM STRING_IDS"))

    def fields(self, table: str) -> set[str]:
        """The table's columns; none if it is absent, as tables without data are."""
        return {row[1] for row in self.query(f"PRAGMA table_info({table})")}

    def text(self, string_id: int) -> str:
        text = "COMMUNICATION" if string_id == _COLLECTIVE_CORE else str(self.strings.get(string_id) or "")
        return "" if text in ("N/A", "NULL") else text

    def integers(self, table: str, *fields: object) -> Integers:
        """A whole table as one array. A Python object for each row would cost several times the query."""
        cursor = self.query(f"SELECT {', '.join(f'IFNULL({each}, {_NULL})' for each in fields)} FROM {table}")
        return np.fromiter(chain.from_iterable(cursor), np.int64).reshape(-1, len(fields))


def listed(numbers: Iterable[int | None]) -> str:
    """For SQL's `IN`, which may need more values than a query can bind."""
    return ", ".join(str(int(number)) for number in numbers if number is not None)


@contextmanager
def open_database(path: Path) -> Iterator[Database]:
    with opened(path):  # names a Git LFS pointer or a FIFO, where SQLite would puzzle or wait
        pass
    # Plain read-only mode leaves -shm and -wal files behind; `immutable` would miss an existing log.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "mode=ro&immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as connection:
            yield Database(connection)
    except (sqlite3.Error, TypeError, ValueError, OverflowError) as error:
        raise FusionscopeError(
            f"{path}: not a readable profiler database ({error}); "
            "use ascend_pytorch_profiler*.db or msprof_*.db"
        ) from error


def read_database(path: Path) -> KernelTable:
    """Rebuild the rows of the CSV export. They are numbered by device and start."""
    with open_database(path) as db:
        tasks = np.concatenate(
            [_tasks(db, "COMPUTE_TASK_INFO"), _tasks(db, "COMMUNICATION_SCHEDULE_TASK_INFO")]
        )
        rows = np.concatenate([tasks, _collectives(db, int(tasks[0, 0]) if len(tasks) else 0)])
        if not len(rows):
            raise FusionscopeError(f"{path}: it holds no kernel rows; profile a step that runs on the NPU")
        order = np.lexsort((rows[:, 1], rows[:, 0]))
        device, start_ns, end, task, connection, stream, graph, block_dim, *ids = (
            each[order] for each in rows.T
        )
        duration_us = (end - start_ns) / 1000
        if (duration_us < 0).any():
            raise FusionscopeError(f"{path}: TASK row {duration_us.argmin()} has a negative duration")
        texts = {"stream": _labels(stream, _as_text), "graph": _labels(graph, _as_text)}
        texts |= {column: _labels(each, db.text) for column, each in zip(_TEXT_FIELDS, ids, strict=True)}
        return KernelTable(
            np.arange(len(rows)),
            start_ns,
            texts,
            {
                "duration_us": duration_us,
                "device": np.where(device == _NULL, np.nan, device),
                "block_dim": np.where(block_dim == _NULL, np.nan, block_dim),
                "step": _steps(db, connection, start_ns),
                **_counters(db, task),
            },
            database_chip=_chip(db),
        )


def _as_text(number: int) -> str:
    return "" if number == _NULL else str(number)


def _labels(numbers: Integers, text: Callable[[int], str]) -> Labels:
    distinct, groups = np.unique(numbers, return_inverse=True)
    return Labels.of(map(text, distinct.tolist()), groups)


def _found_at(keys: Integers, wanted: Integers) -> Integers:
    """For each of `wanted`, its last place in `keys`, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    order = np.argsort(keys, kind="stable")
    places = order[np.searchsorted(keys[order], wanted, "right") - 1]
    return np.where((keys[places] == wanted) & (wanted != _NULL), places, -1)


def _chip(db: Database) -> str:
    named = db.query("SELECT name FROM NPU_INFO").fetchone() if "name" in db.fields("NPU_INFO") else None
    return str(named[0]) if named else ""


def _tasks(db: Database, table: str) -> Integers:
    """A row a launch: `_TASK_FIELDS`, the graph, the block count, and the string ids of `_TEXT_FIELDS`."""
    fields = db.fields(table)
    if not fields:
        return np.empty((0, _WIDTH), np.int64)
    # Where blockNum exists, blockDim is a string id for something else.
    block = next((name for name in ("blockNum", "blockDim") if name in fields), "NULL")
    info = db.integers(
        table, "globalTaskId", block, *(f if f in fields else "NULL" for f in _TEXT_FIELDS.values())
    )
    name, core = _labels(info[:, 2], db.text), _labels(info[:, 4], db.text)
    is_piece = core.where(each == "COMMUNICATION" for each in core.values)
    is_piece &= ~name.where(each.endswith("AivKernel") for each in name.values)
    info = info[~is_piece & ~core.where(each in _NOT_KERNELS for each in core.values)]
    tasks = db.integers("TASK", *_TASK_FIELDS, "modelId" if "modelId" in db.fields("TASK") else "NULL")
    places = _found_at(info[:, 0], tasks[:, 3])
    return _with_times(np.hstack((tasks[places >= 0], info[places[places >= 0], 1:])))


def _collectives(db: Database, only_device: int) -> Integers:
    fields = db.fields("COMMUNICATION_OP")
    if not fields:
        return np.empty((0, _WIDTH), np.int64)
    device = "deviceId" if "deviceId" in fields else only_device
    timing = (device, "startNs", "endNs", "NULL", "connectionId", "NULL", "NULL", 0)
    return _with_times(
        db.integers("COMMUNICATION_OP", *timing, "opName", "opType", _COLLECTIVE_CORE, *["NULL"] * 6)
    )


def _with_times(rows: Integers) -> Integers:
    if (rows[:, 1:3] < 0).any():
        raise ValueError("a task has no start or no end")
    return rows


def _counters(db: Database, tasks: Integers) -> dict[str, Floats]:
    """Graph replays repeat a task id: its k-th value goes with its k-th start, if the counts agree."""
    metrics = {string_id: name for string_id, name in db.strings.items() if name in _METRICS}
    if not db.fields("TASK_PMU_INFO"):
        return {}
    query = (
        f"SELECT name, IFNULL(globalTaskId, {_NULL}), IFNULL(value, 'nan') FROM TASK_PMU_INFO "
        f"WHERE name IN ({listed(metrics)}) ORDER BY rowid"
    )
    recorded = np.fromiter(db.query(query), [("name", np.int64), ("task", np.int64), ("value", float)])
    by_task = np.argsort(tasks, kind="stable")
    distinct, groups, launches = np.unique(tasks[by_task], return_inverse=True, return_counts=True)
    counters = {}
    for string_id, metric in metrics.items():
        own = recorded[recorded["name"] == string_id]
        if not len(own):
            continue
        own = own[np.argsort(own["task"], kind="stable")]
        places = _found_at(distinct, own["task"])
        agrees = np.bincount(places[places >= 0], minlength=len(distinct)) == launches
        values = np.full(len(tasks), np.nan)
        values[by_task[agrees[groups]]] = own["value"][(places >= 0) & agrees[places]]
        # Rounded as the CSV is, so that both exports of one run give one result.
        counters[_METRICS[metric]] = np.round(values / 1000 if metric.endswith("time") else values, 3)
    return counters


def _steps(db: Database, connections: Integers, start_ns: Integers) -> Floats:
    """STEP_TIME is host time and the device lags, so a kernel belongs to the step that launched it."""
    steps = np.full(len(start_ns), np.nan)
    if not db.fields("STEP_TIME"):
        return steps
    launched = start_ns.copy()
    if db.fields("CANN_API"):
        calls = db.integers("CANN_API", "connectionId", "startNs")
        places = _found_at(calls[:, 0], connections)
        launched[places >= 0] = calls[places[places >= 0], 1]
    order = np.argsort(launched, kind="stable")
    step, begin, end = db.integers("STEP_TIME", "id", "startNs", "endNs").T
    lows, highs = np.searchsorted(launched[order], begin), np.searchsorted(launched[order], end, "right")
    for number, low, high in zip(step.tolist(), lows.tolist(), highs.tolist(), strict=True):
        steps[order[low:high]] = number
    return steps
