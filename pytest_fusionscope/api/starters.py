"""The test file that `fusionscope init` writes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.api.analyses import AnalysisResult
from pytest_fusionscope.api.guards import Guard
from pytest_fusionscope.api.workspace import Capture, Where, Workspace
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.catalogue.operators import is_already_fused
from pytest_fusionscope.report.starter_tests import claim_count, starter_tests

# Stock operators that a framework may fall back to writing out.
_DECOMPOSABLE = (OpFamily.ATTENTION, OpFamily.ROPE, OpFamily.NORM)


@dataclass(frozen=True)
class Starter:
    analysis: AnalysisResult
    # By capture id: each fused operator, and its calls a step, or None if it is known to run at every site.
    fused: dict[str, dict[str, int | None]]

    @property
    def claims(self) -> int:
        return sum(map(claim_count, self.analysis.captures))

    @property
    def guards(self) -> int:
        return sum(map(len, self.fused.values()))

    def text(self, command: str) -> str:
        return starter_tests(self.analysis.captures, self.fused, command)


def starter_for(workspace: Workspace, path: Where) -> Starter:
    fused = {}

    def read(capture: Capture) -> Analysis:
        guard, warm = Guard(workspace, capture), np.flatnonzero(capture.warm)
        rows = warm[np.unique(capture.op.codes[warm], return_index=True)[1]].tolist()
        fused[capture.id] = {
            op: None if guard.knows_unfused(op) and not guard.not_engaged(op) else guard.most_calls(op)
            for op, family in sorted((capture.op[row], capture.family_at(row)) for row in rows)
            if is_already_fused(op, family) or (family in _DECOMPOSABLE and guard.knows_unfused(op))
        }
        return workspace.analysis(capture)

    def refuse(capture_id: str, error: str) -> NoReturn:
        raise FusionscopeError(error)

    return Starter(AnalysisResult(list(workspace.each(path, read, refuse))), fused)
