"""A review's results, as frozen values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import CLOSING, Outcome, State, Verdict, WorkStatus
from pytest_fusionscope.review.arms import AlikeSteps
from pytest_fusionscope.review.samples import Change
from pytest_fusionscope.review.sides import Side


@dataclass(frozen=True)
class Review:
    """One fusion at one shape. Times are per site, with drift divided out. None is unknown."""

    replaced: tuple[str, ...]
    fused: tuple[str, ...]
    verdict: Verdict
    reason: str
    shape: str = ""
    outcome: Outcome = Outcome.UNKNOWN
    state: State = State.EXPLORATORY
    work: WorkStatus = WorkStatus.UNVERIFIED
    work_arithmetic: str = ""
    before_us: float | None = None
    after_us: float | None = None
    noise_us: float | None = None
    noise_known: bool = False
    predicted_us: tuple[float, float] | None = None
    # The pipe that does the work: mac, or vec for a pure-Vec unit.
    core_pipe: str = "vec"
    busy_ratio: float | None = None
    busy_higher: bool = False
    load_busy_ratio: float | None = None
    epilogue_us: tuple[float, float] | None = None
    cores: tuple[int, int] | None = None
    idle_cores: int | None = None
    actionable_us: float | None = None
    notes: tuple[str, ...] = ()
    suspects: tuple[str, ...] = ()
    before: Side | None = field(default=None, repr=False)
    after: Side | None = field(default=None, repr=False)

    @property
    def closes(self) -> bool:
        return self.verdict in CLOSING

    @property
    def title(self) -> str:
        return f"{'+'.join(self.replaced) or '?'} -> {'+'.join(self.fused) or '?'}"


@dataclass(frozen=True)
class Comparison:
    before_ids: tuple[str, ...]
    after_ids: tuple[str, ...]
    outcome: Outcome
    # Critical-stream compute per step, and the collectives that a fusion absorbed.
    step: Change
    repeats: tuple[int, int]
    period_us: tuple[float | None, float | None]
    drift: float | None
    drift_note: str
    reviews: tuple[Review, ...]
    findings: tuple[Finding, ...]
    settings: Settings = field(repr=False)
    pairs: Sequence[tuple[AlikeSteps, AlikeSteps]] = field(repr=False)

    @property
    def holds(self) -> bool:
        return bool(self.reviews) and all(review.closes for review in self.reviews)
