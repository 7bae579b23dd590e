"""The stored format of a verdict record."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import json_text, read_json, write_atomically
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.validation import Count, Fault, NotNegative, Text, Texts, faults
from pytest_fusionscope.base.verdicts import Outcome, State, Verdict, WorkStatus

RECORD_SCHEMA = 1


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


class LaterRecord(FusionscopeError):
    """A record that this release can neither check nor safely overwrite."""


class MalformedRecord(FusionscopeError):
    def __init__(self, path: Path, found: list[Fault]) -> None:
        remedy = "rewrite the record with `pytest --fusion-update`"
        self.findings = [
            Finding("FR001", f"it must be {expected}; {remedy}", column=field) for field, expected in found
        ]
        super().__init__("\n".join(finding.render(str(path)) for finding in self.findings))


def read_record(path: Path) -> VerdictRecord:
    stored = read_json(path)
    schema = stored.get("schema") if isinstance(stored, dict) else None
    if isinstance(schema, int | float) and schema > RECORD_SCHEMA:
        raise LaterRecord(f"{path}: schema {schema} is from a later release; upgrade pytest-fusionscope")
    if schema != RECORD_SCHEMA:
        raise MalformedRecord(path, [Fault("schema", str(RECORD_SCHEMA))])
    stored["schema"] = RECORD_SCHEMA
    if found := list(_entry_faults(stored.get("reviews"))) or list(faults(stored, VerdictRecord)):
        raise MalformedRecord(path, found)
    return msgspec.convert(stored, VerdictRecord)


def _entry_faults(entries: Any) -> Iterator[Fault]:
    for index, entry in enumerate(entries if isinstance(entries, list) else ()):
        for field, expected in faults(entry, RecordedReview) if isinstance(entry, dict) else ():
            yield Fault(f"reviews[{index}].{field}", expected)


def write_record(path: Path, record: VerdictRecord) -> None:
    try:
        read_record(path)
    except LaterRecord:
        raise
    except FusionscopeError:
        pass  # a missing or damaged record is what an update is for
    write_atomically(path, json_text(msgspec.to_builtins(record), sort_keys=True))
