"""The report model's part for reviews and combinations. docs/reports.md says what the fields mean."""

from __future__ import annotations

from pytest_fusionscope.analysis.results import ShownKernel
from pytest_fusionscope.base.fields import InJsonIfSet, NotInJson, Result
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.verdicts import Outcome, State, Verdict, WorkStatus
from pytest_fusionscope.benefit.models import Range


class SideReport(Result, frozen=True, kw_only=True):
    kernels: tuple[ShownKernel, ...]
    first_rows: tuple[int, ...]
    # Per site, by pipe; a pipe whose counters are unavailable is absent.
    busy_cycles: dict[str, float]
    hidden_share: float


class ShapeReport(Result, frozen=True, kw_only=True):
    shape: str
    steps: int
    before_us: float
    after_us: float


class ReviewReport(Result, frozen=True, kw_only=True):
    """Pairs are before and after."""

    replaced: tuple[str, ...]
    fused: tuple[str, ...]
    shape: str
    # Where several shapes are pooled: each of them, the quickest first.
    shapes: tuple[ShapeReport, ...]
    verdict: Verdict
    reason: str
    outcome: Outcome
    state: State
    before_us: float | None
    after_us: float | None
    noise_us: float | None
    noise_known: bool
    predicted_us: Range | None
    likely_us: float | None
    estimated_by: str | None
    work: WorkStatus
    work_arithmetic: str
    busy_ratio: float | None
    load_busy_ratio: float | None
    epilogue_us: tuple[float, float] | None
    cores: tuple[int, int] | None
    idle_cores: int | None
    recoverable_us: float | None
    mended_gain_us: float | None
    notes: tuple[str, ...]
    suspects: tuple[str, ...]
    busy: str
    sites: tuple[float, float]
    traffic_bytes: tuple[float | None, float | None]
    # The before arm's captures that it is about, where the arms hold several stages.
    stage: tuple[str, ...] | None
    title: NotInJson[str]
    closes: NotInJson[bool]
    core_pipe: NotInJson[str]
    busy_higher: NotInJson[bool]
    before: NotInJson[SideReport | None]
    after: NotInJson[SideReport | None]


class SizesReport(Result, frozen=True, kw_only=True):
    holds: bool
    message: str


class ComparisonReport(Result, frozen=True, kw_only=True):
    before: tuple[str, ...]
    after: tuple[str, ...]
    outcome: Outcome
    drift: float | None
    drift_note: str
    step_us: tuple[float, float]
    step_noise_us: float
    step_period_us: tuple[float | None, float | None]
    period_outcome: Outcome
    repeats: tuple[int, int]
    # The after arm's captures that the step's figures are from, where the arms hold several stages.
    step_of: NotInJson[tuple[str, ...] | None]
    # How one rank slowed as a whole, in any stage.
    slowed_alone: NotInJson[str | None]
    reviews: tuple[ReviewReport, ...]
    findings: tuple[Finding, ...]
    objections: tuple[str, ...]
    # What changed outside the domain `only_in`, where one was declared.
    leaks: InJsonIfSet[tuple[str, ...] | None] = None
    only_in: NotInJson[str | None] = None
    sizes: InJsonIfSet[SizesReport | None] = None
    # Nothing is wrong, though there may be no fusion.
    sound: NotInJson[bool]

    @property
    def holds(self) -> bool:
        """Whether `fusionscope review` exits 0."""
        if self.leaks or (self.sizes and not self.sizes.holds):
            return False
        # A new route inside one kernel replaces nothing, and `only_in` can hold all the same.
        return self.sound and (bool(self.reviews) or self.leaks is not None)


class CombinationReport(Result, frozen=True, kw_only=True):
    measured: bool
    singles_us: dict[str, float]
    residual_us: dict[str, float | None]
    combined_us: float
    additive: bool | None
    total_us: float
    noise_us: float | None
    scope: str
    findings: tuple[Finding, ...]
    claim_holds: bool | None
    claim_us: NotInJson[float | None]
    combined_pct: NotInJson[float]
    shared_sites: NotInJson[dict[tuple[str, str], list[int]]]
