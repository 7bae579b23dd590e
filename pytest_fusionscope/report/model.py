"""What every output says about an analysis. JSON, Markdown, HTML and the terminal read nothing else.

A field without a default is filled from the analysis's attribute of the same name, unless
`analysis_report.py` gives it. docs/reports.md says what the JSON fields mean.
"""

from __future__ import annotations

import numpy as np
from msgspec import field

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.peaks import Peaks
from pytest_fusionscope.base.vocabulary import Chip, Evidence, OpFamily, RefusalCode
from pytest_fusionscope.capture.kernels import Pipes
from pytest_fusionscope.report.fields import InJsonIfSet, NotInJson, Report
from pytest_fusionscope.report.plan_model import ItemReport, Range, StepReport, TopKernelReport, TotalReport


class KernelReport(Report, frozen=True, kw_only=True):
    name: str
    op: str
    family: OpFamily
    duration_us: float
    inputs: str
    outputs: str
    # Whether compute waits for communication just before it.
    waits: bool = False
    # The rank in the plan, from 1, of the item that holds it.
    item: int | None = None


class AdviceReport(Report, frozen=True, kw_only=True):
    action: str
    text: str
    removes_us: float | None


class RivalReport(Report, frozen=True, kw_only=True):
    members: tuple[str, ...]
    residual_us: float | None

    @property
    def chain(self) -> str:
        return "+".join(self.members)


class AlreadyFusedReport(Report, frozen=True, kw_only=True):
    op: str
    count: int
    at_every_site: bool


class ProposalReport(Report, frozen=True, kw_only=True):
    name: str
    members: tuple[str, ...]
    table: int
    count: int
    benefit_pct: Range | None
    saved_us: dict[str, Range]
    pattern: str | None
    function: str | None
    modules: tuple[str, ...]
    advice: tuple[AdviceReport, ...]
    row_matrix: np.ndarray = field(name="rows")
    block: NotInJson[str]

    @property
    def chain(self) -> str:
        return "+".join(self.members)

    @property
    def rows(self) -> list[list[int]]:
        return list(self.row_matrix.tolist())

    @property
    def first_row(self) -> int:
        return int(self.row_matrix[0, 0])


class UnitReport(ProposalReport, frozen=True, kw_only=True):
    parts: tuple[str, ...]
    step_pct: Range | None
    duration_us: float | None
    idle_gap_us: float | None
    bandwidth_floor_us: float | None
    unanchored_pct: float | None
    cube_slack_us: float | None
    rule: str
    unit_class: str | None = field(name="class")
    memory_bound: float | None
    evidence: tuple[Evidence, ...]
    operator: str | None
    # The operator's kernel type alone; for an extension's operator, its text.
    operator_name: NotInJson[str | None]
    conditions: tuple[str, ...]
    nearest_miss: str | None
    action: str
    hazards: tuple[str, ...]
    rivals: tuple[RivalReport, ...]
    code: NotInJson[None]
    reason: NotInJson[str]
    pipes: NotInJson[Pipes | None]
    # For each site, its members' positions in the block.
    places: NotInJson[list[list[int]]]


class RefusalReport(ProposalReport, frozen=True, kw_only=True):
    """Its rows are those of the first repeat."""

    code: RefusalCode
    reason: str = field(name="evidence")
    parts: NotInJson[tuple[str, ...]]
    rival_of: tuple[str, ...]
    residual_us: float | None


class OperatorReport(Report, frozen=True, kw_only=True):
    """For a near miss, `operator`, `call` and `snippet` are None."""

    pattern: str
    operator: str | None
    call: str | None
    snippet: str | None
    conditions: tuple[str, ...]
    nearest_miss: str | None
    members: tuple[str, ...]
    count: int
    duration_us: float
    evidence: Evidence
    is_backward: bool
    exclusive: bool
    unit: str | None
    row_matrix: np.ndarray = field(name="rows")

    @property
    def first_row(self) -> int:
        return int(self.row_matrix[0, 0])

    @property
    def total_us(self) -> float:
        return self.duration_us * len(self.row_matrix)


class UnknownOperatorReport(Report, frozen=True, kw_only=True):
    op: str
    time_pct: float | None


class BlockReport(Report, frozen=True, kw_only=True):
    name: str
    label: str
    kernels: int
    count: int
    compute_us: float
    noise_us: float | None
    shapes_vary: bool
    carried: tuple[AlreadyFusedReport, ...]
    units: tuple[UnitReport, ...]
    refusals: tuple[RefusalReport, ...]
    operators: tuple[OperatorReport, ...]
    # Its first kernels. Only the blocks that a page shows have them.
    timeline: NotInJson[tuple[KernelReport, ...]]

    @property
    def total_us(self) -> float:
        return self.count * self.compute_us

    @property
    def kernels_after(self) -> int:
        return self.kernels - sum(unit.count * (len(unit.parts) - 1) for unit in self.units)


class QualificationReport(Report, frozen=True, kw_only=True):
    """A capture that cannot be read has its `id` and `error` alone."""

    id: str
    error: InJsonIfSet[str | None] = None
    file: str | None = None
    rows: int | None = None
    compute_us: float | None = None
    qualified: bool = False
    findings: tuple[Finding, ...] = ()
    # Whether the setting `allow_unqualified` lists it.
    allowed: NotInJson[bool] = False


class CaptureReport(QualificationReport, frozen=True, kw_only=True):
    rules_version: int | None = None
    model: str | None = None
    unanchored_pct: float | None = None
    chip: Chip | None = None
    aligned_pct: float | None = None
    step: StepReport | None = None
    top_kernels: tuple[TopKernelReport, ...] = ()
    plan: tuple[ItemReport, ...] = ()
    total: TotalReport | None = None
    unknown_operators: tuple[UnknownOperatorReport, ...] = ()
    blocks: tuple[BlockReport, ...] = ()
    # An unqualified capture gets units only when structure alone is asked for.
    drawn: NotInJson[bool] = False
    from_theory: NotInJson[bool] = False
    peaks: NotInJson[Peaks | None] = None
    operators: NotInJson[tuple[str, ...]] = ()
    # What the check of the finished plan against the capture's own rows found.
    problems: NotInJson[tuple[str, ...]] = ()

    def __repr__(self) -> str:
        return f"<analysis of {self.id}: {self.error or f'{len(self.units)} units'}>"

    @property
    def units(self) -> list[UnitReport]:
        return [unit for block in self.blocks for unit in block.units]

    @property
    def refusals(self) -> list[RefusalReport]:
        return [refusal for block in self.blocks for refusal in block.refusals]


class ChainAcrossCaptures(Report, frozen=True, kw_only=True):
    members: tuple[str, ...]
    table: int
    # By capture id, in the block where it saves most.
    benefit_pct: dict[str, Range | None]
    # By capture id: its ceiling in a whole step.
    ceiling_us: dict[str, float]
    # Among the captures of one group.
    absent: list[str]
    outliers: list[str]


class CaptureGroup(Report, frozen=True, kw_only=True):
    """Captures that run the same operators."""

    captures: list[str]
    # A step's compute in each of them.
    compute_us: list[float]
    # The operators that not every group runs.
    own_operators: list[str]


class TheoryReport(Report, frozen=True, kw_only=True):
    id: str
    unanchored_pct: float | None
    anchored_outside_attention_pct: float | None
    unanchored_us: dict[str, float]
    bound_type_checked: int
    bound_type_disagrees: dict[str, int]
