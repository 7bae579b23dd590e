"""The stored formats of a verdict record and a guard's record."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import json_text, read_json
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.validation import (
    Count,
    Fault,
    LaterSchemaError,
    NotNegative,
    Switch,
    Text,
    Texts,
    faults,
    refuse_later,
)
from pytest_fusionscope.base.verdicts import Outcome, State, Verdict, WorkStatus
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.base.writing import write_atomically

RECORD_SCHEMA = 1
GUARD_SCHEMA = 2
FOLDER = "fusion_records"
_MAX_NAME = 100
_GUARD = "guard"
# A day. Start times are kept in nanoseconds, and must fit in 64 bits.
_LONGEST_US = 86_400e6


class RecordedReview(msgspec.Struct, frozen=True):
    replaced: Texts
    fused: Texts
    verdict: Verdict
    outcome: Outcome
    state: State
    work: WorkStatus
    shape: Text | None = None
    before_us: NotNegative | None = None
    after_us: NotNegative | None = None
    noise_us: NotNegative | None = None
    predicted_us: Annotated[tuple[float, float], msgspec.Meta(description="two numbers")] | None = None
    busy_ratio: NotNegative | None = None
    actionable_us: NotNegative | None = None
    repeats_before: Count | None = None
    repeats_after: Count | None = None

    @property
    def saved_us(self) -> float | None:
        unknown = self.before_us is None or self.after_us is None
        return None if unknown else round((self.before_us or 0) - (self.after_us or 0), 3)

    @property
    def title(self) -> str:
        return f"{'+'.join(self.replaced)} -> {'+'.join(self.fused)} at {self.shape}"


class VerdictRecord(msgspec.Struct, frozen=True):
    reviews: Annotated[tuple[RecordedReview, ...], msgspec.Meta(description="a list of objects")]
    before: Texts = ()
    after: Texts = ()
    schema: int = RECORD_SCHEMA


class RecordedOperator(msgspec.Struct, frozen=True):
    """In the usual step. Times are null for a collective."""

    op: Text
    calls: Count
    # In any step, or in any stretch outside the steps.
    most_calls: Count
    time_us: NotNegative | None = None
    # Null where the capture had too few steps to show it.
    noise_us: NotNegative | None = None


class CountsRecord(msgspec.Struct, frozen=True):
    """A guard's record of schema 1, which is read and no longer written."""

    operators: Annotated[tuple[RecordedOperator, ...], msgspec.Meta(description="a list of objects")]
    capture: Text = ""
    steps: Count = 0


Times = Annotated[tuple[NotNegative, ...], msgspec.Meta(description="a list of numbers, each 0 or more")]


class RecordedKernel(msgspec.Struct, frozen=True):
    op: Text
    name: Text
    family: OpFamily
    # Its shapes, dtypes and formats, of inputs and then of outputs, joined by "|". Once, or else for each
    # step.
    tensors: Texts
    # For each step, what the step waited for all its launches.
    time_us: Times
    # Of one launch.
    cycles: NotNegative | None = None
    # Whether it runs on the Cube, where the capture showed that.
    cube: Switch | None = None


class RecordedSteps(msgspec.Struct, frozen=True):
    """Steps of one kind."""

    kernels: Annotated[tuple[RecordedKernel, ...], msgspec.Meta(description="a list of objects")]
    # The launches of a step, as indices into `kernels`.
    order: Annotated[
        str, msgspec.Meta(pattern=r"^[0-9]{1,9}( [0-9]{1,9})*$", description="numbers between spaces")
    ]
    # For each step: the time between its kernels, and that before the next step, if there was one.
    idle_us: Times
    pause_us: Annotated[
        tuple[NotNegative | None, ...], msgspec.Meta(description="a list of numbers or nulls")
    ]
    # If a recording explained the step: each launch's tensors, as `dataflow/wiring.py` writes them.
    wires: Annotated[
        str, msgspec.Meta(pattern=r"^(?!.*[0-9]{16})[-fb0-9,=/<~. ]*$", description="wires between spaces")
    ] = ""

    @property
    def launches(self) -> list[int]:
        return list(map(int, self.order.split()))


class GuardRecord(msgspec.Struct, frozen=True):
    kinds_of_step: Annotated[tuple[RecordedSteps, ...], msgspec.Meta(description="a list of objects")]
    backend: Text
    step_ids: Switch
    capture: Text = ""
    profiled_with: Annotated[dict[str, str], msgspec.Meta(description="an object of strings")] = {}
    # Without step ids: the most launches of each operator before or after what repeats.
    outside_steps: Annotated[dict[str, Count], msgspec.Meta(description="an object of whole numbers")] = {}
    # The profiler lost rows, so a kind of step may be another that lacks some.
    rows_lost: Switch = False
    kind: str = _GUARD
    schema: int = GUARD_SCHEMA

    def contradictions(self) -> Iterator[Fault]:
        if not self.kinds_of_step:
            yield Fault("kinds_of_step", "a list of one or more")
        for index, steps in enumerate(self.kinds_of_step):
            here, count = f"kinds_of_step[{index}]", len(steps.idle_us)
            if not 0 < count == len(steps.pause_us):
                yield Fault(f"{here}.pause_us", "as long as idle_us, and not empty")
            if set(steps.launches) != set(range(len(steps.kernels))):
                yield Fault(f"{here}.order", "a list of each of the kernels, and of no other")
            if steps.wires and len(steps.wires.split()) != len(steps.launches):
                yield Fault(f"{here}.wires", "as long as order")
            for at, kernel in enumerate(steps.kernels):
                if len(kernel.time_us) != count or max(kernel.time_us, default=0) > _LONGEST_US:
                    yield Fault(f"{here}.kernels[{at}].time_us", "a time for each step")
                if len(kernel.tensors) not in (1, count) or any(
                    each.count("|") != 5 for each in kernel.tensors
                ):
                    yield Fault(f"{here}.kernels[{at}].tensors", "six cells, once or for each step")
            if max((*steps.idle_us, *filter(None, steps.pause_us)), default=0) > _LONGEST_US:
                yield Fault(f"{here}.idle_us", "a time for each step")


Record = VerdictRecord | GuardRecord | CountsRecord
# By kind: the field that lists its entries, and theirs.
_ENTRIES: dict[type, tuple[str, type[msgspec.Struct]]] = {
    VerdictRecord: ("reviews", RecordedReview),
    CountsRecord: ("operators", RecordedOperator),
    GuardRecord: ("kinds_of_step", RecordedSteps),
    RecordedSteps: ("kernels", RecordedKernel),
}


class MalformedRecord(FusionscopeError):
    def __init__(self, path: Path, found: list[Fault]) -> None:
        remedy = "rewrite the record with `pytest --fusion-update`"
        self.findings = [
            Finding("FR001", f"it must be {expected}; {remedy}", column=field) for field, expected in found
        ]
        super().__init__("\n".join(finding.render(str(path)) for finding in self.findings))


def as_file_name(test: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "-", test).strip("-.")
    if safe == test and len(test) <= _MAX_NAME:
        return test
    # Two parameter ids may differ only in what a file name cannot hold.
    return f"{safe[:_MAX_NAME]}-{hashlib.sha256(test.encode()).hexdigest()[:8]}"


def path_of_record(module: Path, test: str) -> Path:
    """One file per test, so that workers never write the same one."""
    return module.parent / FOLDER / module.stem / f"{as_file_name(test)}.json"


def read_any_record(path: Path) -> Record:
    stored = read_json(path)
    is_guard = isinstance(stored, dict) and stored.get("kind") == _GUARD
    kinds: dict[int, type[Record]] = (
        {1: CountsRecord, GUARD_SCHEMA: GuardRecord} if is_guard else {1: VerdictRecord}
    )
    schema = stored.get("schema") if isinstance(stored, dict) else None
    refuse_later(schema, max(kinds), path)
    if schema not in list(kinds):
        raise MalformedRecord(path, [Fault("schema", " or ".join(map(str, kinds)))])
    stored["schema"] = int(stored["schema"])
    kind = kinds[stored["schema"]]
    if found := _faults(stored, kind):
        raise MalformedRecord(path, found)
    record: Record = msgspec.convert(stored, kind)
    if isinstance(record, GuardRecord) and (found := list(record.contradictions())):
        raise MalformedRecord(path, found)
    return record


def read_verdict_record(path: Path) -> VerdictRecord:
    record = read_any_record(path)
    if not isinstance(record, VerdictRecord):
        raise MalformedRecord(path, [Fault("kind", "left out")])
    return record


def read_guard_record(path: Path) -> GuardRecord | CountsRecord:
    record = read_any_record(path)
    if isinstance(record, VerdictRecord):
        raise MalformedRecord(path, [Fault("kind", f'"{_GUARD}"')])
    return record


def _faults(stored: dict[str, Any], kind: type[msgspec.Struct]) -> list[Fault]:
    """Those of its entries, or else its own."""
    listed, entry = _ENTRIES.get(kind, ("", kind))
    entries = stored[listed] if listed and isinstance(stored.get(listed), list) else []
    found = [
        Fault(f"{listed}[{index}].{field}", expected)
        for index, each in enumerate(entries)
        for field, expected in (_faults(each, entry) if isinstance(each, dict) else ())
    ]
    return found or list(faults(stored, kind))


def write_record(path: Path, record: VerdictRecord | GuardRecord) -> None:
    try:
        read_any_record(path)
    except LaterSchemaError:
        raise
    except FusionscopeError:
        pass  # a missing or damaged record is what an update is for
    write_atomically(path, json_text(msgspec.to_builtins(record), sort_keys=True))
