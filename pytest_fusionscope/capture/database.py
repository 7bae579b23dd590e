"""Read the profiler's SQLite exports, without ever writing beside them."""

from __future__ import annotations

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.capture import columns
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


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.query = connection.execute
        self.strings: dict[int, str] = dict(self.query("SELECT id, value FROM STRING_IDS"))

    def fields(self, table: str) -> set[str]:
        """The table's columns; none if it is absent, as tables without data are."""
        return {row[1] for row in self.query(f"PRAGMA table_info({table})")}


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
        rows = [*_tasks(db, "COMPUTE_TASK_INFO"), *_tasks(db, "COMMUNICATION_SCHEDULE_TASK_INFO")]
        rows += _collectives(db, rows[0][0] if rows else 0)
        if not rows:
            raise FusionscopeError(f"{path}: it holds no kernel rows; profile a step that runs on the NPU")
        rows.sort(key=lambda row: row[:2])
        device, start, end, task, connection, block_dim, *texts = zip(*rows, strict=True)
        start_ns = np.array(start, np.int64)
        duration_us = (np.array(end, np.int64) - start_ns) / 1000
        if (duration_us < 0).any():
            raise FusionscopeError(f"{path}: TASK row {duration_us.argmin()} has a negative duration")
        everything = np.arange(len(rows))
        labels = dict(zip(("stream", *_TEXT_FIELDS), texts, strict=True))
        return KernelTable(
            everything,
            start_ns,
            {column: Labels.of(values, everything) for column, values in labels.items()},
            {
                "duration_us": duration_us,
                "device": np.array(device, float),
                "block_dim": np.array(block_dim, float),
                "step": _steps(db, connection, start_ns),
                **_counters(db, task),
            },
            database_chip=_chip(db),
        )


def _chip(db: Database) -> str:
    named = db.query("SELECT name FROM NPU_INFO").fetchone() if "name" in db.fields("NPU_INFO") else None
    return str(named[0]) if named else ""


def _tasks(db: Database, table: str) -> Iterator[tuple[Any, ...]]:
    fields = db.fields(table)
    if not fields:
        return
    # Where blockNum exists, blockDim is a string id for something else.
    block = next((f"i.{name}" for name in ("blockNum", "blockDim") if name in fields), "NULL")
    texts = ", ".join(f"i.{name}" if name in fields else "NULL" for name in _TEXT_FIELDS.values())
    info = {row[0]: row[1:] for row in db.query(f"SELECT i.globalTaskId, {block}, {texts} FROM {table} i")}
    tasks = db.query("SELECT deviceId, startNs, endNs, globalTaskId, connectionId, streamId FROM TASK")
    for device, start, end, task, connection, stream in tasks:
        if task not in info:
            continue
        block_dim, *ids = info[task]
        cells = [db.strings.get(string_id, "") for string_id in ids]
        cells = ["" if cell in ("N/A", "NULL") else cell for cell in cells]
        name, _, core = cells[:3]
        if core not in _NOT_KERNELS and (core != "COMMUNICATION" or name.endswith("AivKernel")):
            yield device, int(start), int(end), task, connection, block_dim, str(stream), *cells


def _collectives(db: Database, only_device: int) -> Iterator[tuple[Any, ...]]:
    fields = db.fields("COMMUNICATION_OP")
    if not fields:
        return
    device_field = "deviceId" if "deviceId" in fields else int(only_device)
    query = f"SELECT {device_field}, startNs, endNs, connectionId, opName, opType FROM COMMUNICATION_OP"
    for device, start, end, connection, name, op_type in db.query(query):
        texts = [db.strings.get(name, ""), db.strings.get(op_type, ""), "COMMUNICATION"]
        yield device, int(start), int(end), None, connection, 0, "", *texts, *[""] * 6


def _counters(db: Database, tasks: tuple[int | None, ...]) -> dict[str, Floats]:
    """Graph replays repeat a task id: its k-th value goes with its k-th start, if the counts agree."""
    if not db.fields("TASK_PMU_INFO"):
        return {}
    executions = defaultdict(list)
    for row, task in enumerate(tasks):
        executions[task].append(row)
    counters = {}
    for string_id, metric in db.strings.items():
        if metric not in _METRICS:
            continue
        query = "SELECT globalTaskId, value FROM TASK_PMU_INFO WHERE name = ? ORDER BY rowid"
        recorded = db.query(query, (string_id,)).fetchall()
        counts = Counter(task for task, _ in recorded)
        pending = {task: iter(rows) for task, rows in executions.items() if counts[task] == len(rows)}
        values = np.full(len(tasks), np.nan)
        for task, value in recorded:
            if task in pending:
                values[next(pending[task])] = np.nan if value is None else value
        if recorded:
            # Rounded as the CSV is, so that both exports of one run give one result.
            counters[_METRICS[metric]] = np.round(values / 1000 if metric.endswith("time") else values, 3)
    return counters


def _steps(db: Database, connections: tuple[int, ...], start_ns: Integers) -> Floats:
    """STEP_TIME is host time and the device lags, so a kernel belongs to the step that launched it."""
    steps = np.full(len(start_ns), np.nan)
    if not db.fields("STEP_TIME"):
        return steps
    launches = dict(db.query("SELECT connectionId, startNs FROM CANN_API")) if db.fields("CANN_API") else {}
    launched = np.array(
        [int(launches.get(c, s)) for c, s in zip(connections, start_ns.tolist(), strict=True)]
    )
    for step, begin, end in db.query("SELECT id, startNs, endNs FROM STEP_TIME"):
        steps[(launched >= int(begin)) & (launched <= int(end))] = step
    return steps
