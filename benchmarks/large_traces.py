"""A large trace for the benchmark: one step's events, repeated as later steps."""

import gzip
import json
import sys
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "fixtures"))
from made_up_traces import MadeUpTrace

_IDS = ("correlation", "External id", "Python id", "Python parent id", "Ev Idx")
_IDS_A_STEP = 10**7


def _made_up():
    trace, x = MadeUpTrace(), [512, 1024]

    def layers():
        for _ in range(200):
            trace.operator("aten::mm", [x, [1024, 1024]], ("gemm", 40))
            trace.operator("aten::silu", [x], ("silu", 8))
            trace.operator("aten::mul", [x, x], ("mul", 9))

    trace.step(1, layers)
    return {"traceEvents": trace.events}


def repeated_trace(source, folder, size):
    """`size` is in bytes. An event takes a line, about as the profiler writes it."""
    if source is None:
        document = _made_up()
    else:
        with (gzip.open if source.suffix == ".gz" else open)(source, "rb") as file:
            document = json.load(file)
    events = document.pop("traceEvents")
    timed = [event for event in events if event["ph"] != "M"]
    period_us = round(max(e["ts"] + e.get("dur", 0) for e in timed) - min(e["ts"] for e in timed)) + 100
    folder.mkdir(parents=True)
    with (folder / "large.pt.trace.json").open("w") as file:
        file.write(json.dumps(document | {"traceEvents": []}).removesuffix("]}") + "\n")
        for step in count():
            lines = (json.dumps(_later(event, step, period_us)) for event in (timed if step else events))
            file.write((",\n" if step else "") + ",\n".join(lines))
            if file.tell() >= size:
                break
        file.write("\n]}\n")


def _later(event, step, period_us):
    given = event.get("args", {})
    ids = {name: given[name] + step * _IDS_A_STEP for name in _IDS if isinstance(given.get(name), int)}
    later = event | {"ts": round(event["ts"] + step * period_us, 3)}
    if given:
        later["args"] = given | ids
    if isinstance(event.get("id"), int):
        later["id"] += step * _IDS_A_STEP
    if event["name"].startswith("ProfilerStep#"):
        later["name"] = f"ProfilerStep#{step + 1}"
    return later
