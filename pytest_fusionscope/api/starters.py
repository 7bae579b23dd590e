"""The test file that `fusionscope init` writes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.api.analyses import AnalysisResult
from pytest_fusionscope.api.guards import Guard
from pytest_fusionscope.api.workspace import Capture, Where, Workspace
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.records import GuardRecord, path_of_record, write_record
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.base.writing import write_atomically
from pytest_fusionscope.catalogue.operators import is_already_fused
from pytest_fusionscope.report.starter_tests import claim_count, starter_tests

# Stock operators that a framework may fall back to writing out.
_DECOMPOSABLE = (OpFamily.ATTENTION, OpFamily.ROPE, OpFamily.NORM)


@dataclass(frozen=True)
class Starter:
    analysis: AnalysisResult
    # By capture id: each fused operator with its assertion, and the record of the capture's guard.
    engaged: dict[str, dict[str, str]]
    records: dict[str, GuardRecord]

    @property
    def claims(self) -> int:
        return sum(map(claim_count, self.analysis.captures))

    @property
    def guards(self) -> int:
        return sum(map(len, self.engaged.values())) + len(self.records)

    def write(self, module: Path, command: str, *, force: bool) -> None:
        """The tests, and beside them the record of each capture."""
        tests = starter_tests(self.analysis.captures, self.engaged, command)
        paths = {capture: path_of_record(module, test) for capture, test in tests.recorded.items()}
        for path in paths.values():
            if path.exists() and not force:
                raise FusionscopeError(
                    f"{path} exists; give another file with --out, or overwrite it with --force"
                )
        write_atomically(module, tests.text)
        for capture, path in paths.items():
            write_record(path, self.records[capture])


def starter_for(workspace: Workspace, path: Where) -> Starter:
    engaged, records = {}, {}

    def read(capture: Capture) -> Analysis:
        if not len(capture.critical.rows):
            return workspace.analysis(capture)
        guard, warm = Guard(workspace, capture), np.flatnonzero(capture.warm)
        rows = warm[np.unique(capture.op.codes[warm], return_index=True)[1]].tolist()
        engaged[capture.id] = {
            op: guard.engaged_assertion(op)
            for op, family in sorted((capture.op[row], capture.family_at(row)) for row in rows)
            if is_already_fused(op, family) or (family in _DECOMPOSABLE and guard.knows_unfused(op))
        }
        records[capture.id] = guard.record()
        return workspace.analysis(capture)

    def refuse(capture_id: str, error: str) -> NoReturn:
        raise FusionscopeError(error)

    return Starter(AnalysisResult(list(workspace.each(path, read, refuse))), engaged, records)
