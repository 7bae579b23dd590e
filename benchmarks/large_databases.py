"""A large SQLite export with call stacks: a given one repeated, or a made-up one."""

import shutil
import sqlite3
from contextlib import closing

from made_up import EPOCH_NS, layer

NAME = "ascend_pytorch_profiler_0.db"
_TIMES = ("startNs", "endNs")
# The ids that tie rows of one step together, by table.
_IDS = {
    "TASK": ("connectionId", "globalTaskId"),
    "COMPUTE_TASK_INFO": ("globalTaskId",),
    "TASK_PMU_INFO": ("globalTaskId",),
    "COMMUNICATION_OP": ("connectionId", "opId"),
    "CANN_API": ("connectionId",),
    "STEP_TIME": ("id",),
    "PYTORCH_API": ("connectionId", "callchainId", "sequenceNumber"),
    "CONNECTION_IDS": ("id", "connectionId"),
    "PYTORCH_CALLCHAINS": ("id",),
}
_ID_STRIDE = 10**6
_FRAMES, _HOST_CALLS = 24, 12  # for each kernel, about as in a real export


def repeated_database(source, folder, size):
    """Each copy is a later step, with ids of its own."""
    folder.mkdir(parents=True)
    if source:
        shutil.copyfile(source, folder / NAME)
    with closing(sqlite3.connect(folder / NAME)) as db, db:
        if not source:
            _made_up_step(db)
        kernels = db.execute("SELECT count(*) FROM COMPUTE_TASK_INFO").fetchone()[0]
        span = 2 * db.execute("SELECT max(endNs) - min(startNs) FROM TASK").fetchone()[0]
        db.execute("CREATE TEMP TABLE copies(n)")
        db.executemany("INSERT INTO copies VALUES (?)", [(n,) for n in range(1, size // kernels)])
        for table, ids in _IDS.items():
            shifts = dict.fromkeys(_TIMES, span) | dict.fromkeys(ids, _ID_STRIDE)
            cells = [
                f"CASE WHEN t.{f} + 0 < 0 THEN t.{f} ELSE t.{f} + n * {shifts[f]} END"
                if f in shifts
                else f"t.{f}"
                for _, f, *_ in db.execute(f"PRAGMA table_info({table})")
            ]
            if cells:
                db.execute(f"INSERT INTO {table} SELECT {', '.join(cells)} FROM copies CROSS JOIN {table} t")


def _made_up_step(db):
    db.executescript("""
        CREATE TABLE STRING_IDS(id, value);
        CREATE TABLE TASK(startNs, endNs, deviceId, connectionId, globalTaskId, streamId);
        CREATE TABLE COMPUTE_TASK_INFO(name, opType, taskType, inputShapes, outputShapes, globalTaskId);
        CREATE TABLE TASK_PMU_INFO(globalTaskId, name, value);
        CREATE TABLE STEP_TIME(id, startNs, endNs);
        CREATE TABLE CONNECTION_IDS(id, connectionId);
        CREATE TABLE PYTORCH_CALLCHAINS(id, stack, stackDepth);
        CREATE TABLE PYTORCH_API(startNs TEXT, endNs TEXT, globalTid, connectionId, name, callchainId, type,
            sequenceNumber, fwdThreadId);
    """)
    strings, now = {}, EPOCH_NS

    def insert(table, *cells):
        ids = [strings.setdefault(cell, len(strings)) if isinstance(cell, str) else cell for cell in cells]
        db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(cells))})", ids)

    for task, k in enumerate(layer() * 14):
        end, core = now + round(k.us * 1000), "aic" if k.mac else "aiv"
        insert("TASK", now, end, 0, task, task, 1)
        insert(
            "COMPUTE_TASK_INFO",
            k.op,
            k.op,
            "AI_CORE" if k.mac else "AI_VECTOR_CORE",
            k.inputs,
            k.outputs,
            task,
        )
        ratios = {"vec": k.vec, "mac": k.mac, "mte2": k.load, "mte3": k.store, "scalar": 0.1, "fixpipe": 0.1}
        for kind, (pipe, ratio) in ((kind, each) for kind in ("aic", "aiv") for each in ratios.items()):
            insert("TASK_PMU_INFO", task, f"{kind}_{pipe}_ratio", ratio * (kind == core))
            insert("TASK_PMU_INFO", task, f"{kind}_{pipe}_time", ratio * (kind == core) * (end - now))
        insert("CONNECTION_IDS", task, task)
        insert("PYTORCH_API", now, end, 1, task, k.op, task, 50001, task, 0)
        for depth in range(_FRAMES):
            insert("PYTORCH_CALLCHAINS", task, f"model.py({depth + 1}): forward", depth)
        for _ in range(_HOST_CALLS):
            insert("PYTORCH_API", now, end, 1, None, "model.py(1): forward", None, 50003, None, None)
        now = end + 1000
    insert("STEP_TIME", 1, EPOCH_NS, now)
    db.executemany("INSERT INTO STRING_IDS VALUES (?, ?)", [(key, text) for text, key in strings.items()])
