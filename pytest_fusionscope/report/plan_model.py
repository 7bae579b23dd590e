"""What every output says about the step and the plan. Times are microseconds a step."""

from __future__ import annotations

import numpy as np
from msgspec import field

from pytest_fusionscope.base.vocabulary import Bound, Evidence, ItemKind
from pytest_fusionscope.report.fields import NotInJson, Report, row_lists

Range = tuple[float, float]


class PhaseReport(Report, frozen=True, kw_only=True):
    label: str
    period_us: float
    compute_us: float
    communication_us: float
    idle_us: float
    bound: Bound


class StepReport(PhaseReport, frozen=True, kw_only=True):
    count: int
    numbered: bool
    peer_wait_us: float
    phases: tuple[PhaseReport, ...]

    @property
    def own_period_us(self) -> float:
        return self.period_us - self.peer_wait_us


class TopKernelReport(Report, frozen=True, kw_only=True):
    op: str
    calls: float
    time_us: float
    compute_pct: float
    no_pipe_busy: bool | None


class TensorReport(Report, frozen=True, kw_only=True):
    shape: tuple[int, ...] | None
    dtype: str | None


class ShapeReport(Report, frozen=True, kw_only=True):
    inputs: tuple[TensorReport, ...]
    outputs: tuple[TensorReport, ...]
    calls: float
    time_us: float


class TotalReport(Report, frozen=True, kw_only=True):
    saved_us: Range
    likely_us: float
    host_us: float
    step_pct: Range


class ItemReport(TotalReport, frozen=True, kw_only=True):
    kind: ItemKind
    title: str
    members: tuple[str, ...]
    chains: NotInJson[tuple[str, ...]]
    operator: str | None
    call: str | None
    conditions: tuple[str, ...]
    snippet: str
    members_us: float
    estimated_by: str
    is_hidden: NotInJson[bool]
    evidence: tuple[Evidence, ...]
    function: str | None
    module: str | None
    file: str | None
    line: int | None
    links: NotInJson[tuple[tuple[int, int], ...]]
    member_shapes: NotInJson[tuple[str, ...]]
    inputs: tuple[TensorReport, ...]
    outputs: tuple[TensorReport, ...]
    shapes: tuple[ShapeReport, ...]
    row_matrix: np.ndarray = field(name="rows")

    def __repr__(self) -> str:
        return f"<{self.kind}: {self.title}>"

    def is_named(self, text: str) -> bool:
        """By its title, its members, its operator or its call, in any letter case and spacing."""
        calls = (self.call or "").split(", ")
        names = [self.title, *self.chains, self.operator, *calls, *(c.rsplit(".", 1)[-1] for c in calls)]
        return _key(text) in map(_key, filter(None, names))

    @property
    def rows(self) -> list[list[int]]:
        return row_lists(self.row_matrix)

    @property
    def sites(self) -> int:
        return len(self.row_matrix)

    @property
    def first_row(self) -> int:
        return int(self.row_matrix[0, 0])


def _key(text: str) -> str:
    """A call in place, such as `_foreach_mul_`, goes by its plain name too."""
    return "".join(text.lower().split()).rstrip("_")
