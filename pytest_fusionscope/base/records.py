"""The stored formats of a verdict record and a guard's record."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import json_text, read_json
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.validation import (
    Count,
    Fault,
    LaterSchemaError,
    NotNegative,
    Text,
    Texts,
    faults,
    refuse_later,
)
from pytest_fusionscope.base.verdicts import Outcome, State, Verdict, WorkStatus
from pytest_fusionscope.base.writing import write_atomically

RECORD_SCHEMA = 1
GUARD_SCHEMA = 1
_GUARD = "guard"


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
    """In the usual step. Times are null for a collective, which waits for its peers."""

    op: Text
    calls: Count
    # In any step, or in any stretch outside the steps.
    most_calls: Count
    time_us: NotNegative | None = None
    # Null where the capture had too few steps to show it.
    noise_us: NotNegative | None = None


class GuardRecord(msgspec.Struct, frozen=True):
    operators: Annotated[tuple[RecordedOperator, ...], msgspec.Meta(description="a list of objects")]
    capture: Text = ""
    steps: Count = 0
    kind: str = _GUARD
    schema: int = GUARD_SCHEMA


R = TypeVar("R", VerdictRecord, GuardRecord)


class MalformedRecord(FusionscopeError):
    def __init__(self, path: Path, found: list[Fault]) -> None:
        remedy = "rewrite the record with `pytest --fusion-update`"
        self.findings = [
            Finding("FR001", f"it must be {expected}; {remedy}", column=field) for field, expected in found
        ]
        super().__init__("\n".join(finding.render(str(path)) for finding in self.findings))


def read_any_record(path: Path) -> VerdictRecord | GuardRecord:
    stored = read_json(path)
    if isinstance(stored, dict) and stored.get("kind") == _GUARD:
        return _converted(path, stored, GuardRecord, GUARD_SCHEMA, "operators", RecordedOperator)
    return _converted(path, stored, VerdictRecord, RECORD_SCHEMA, "reviews", RecordedReview)


def read_record(path: Path, kind: type[R]) -> R:
    record = read_any_record(path)
    if not isinstance(record, kind):
        raise MalformedRecord(path, [Fault("kind", f'"{_GUARD}"' if kind is GuardRecord else "left out")])
    return record


def _converted(
    path: Path, stored: Any, kind: type[R], known_schema: int, listed: str, entry: type[msgspec.Struct]
) -> R:
    schema = stored.get("schema") if isinstance(stored, dict) else None
    refuse_later(schema, known_schema, path)
    if schema != known_schema:
        raise MalformedRecord(path, [Fault("schema", str(known_schema))])
    stored["schema"] = known_schema
    entries = stored[listed] if isinstance(stored.get(listed), list) else []
    found = [
        Fault(f"{listed}[{index}].{field}", expected)
        for index, each in enumerate(entries)
        for field, expected in (faults(each, entry) if isinstance(each, dict) else ())
    ]
    if found := found or list(faults(stored, kind)):
        raise MalformedRecord(path, found)
    return msgspec.convert(stored, kind)


def write_record(path: Path, record: VerdictRecord | GuardRecord) -> None:
    try:
        read_any_record(path)
    except LaterSchemaError:
        raise
    except FusionscopeError:
        pass  # a missing or damaged record is what an update is for
    write_atomically(path, json_text(msgspec.to_builtins(record), sort_keys=True))
