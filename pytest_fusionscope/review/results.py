"""A review's results. docs/reports.md says what the fields mean. Pairs are before and after."""

from __future__ import annotations

from typing import NamedTuple

from pytest_fusionscope.analysis.results import ShownKernel
from pytest_fusionscope.base.fields import InJsonIfSet, NotInJson, Result
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.verdicts import CLOSING, Outcome, State, Verdict, WorkStatus
from pytest_fusionscope.benefit.models import Range

UNAVAILABLE = "unavailable"
PIPES = ("mac", "vec", "load", "store", "scalar")


class ShownSide(Result, frozen=True, kw_only=True):
    kernels: tuple[ShownKernel, ...]
    first_rows: tuple[int, ...]
    # Per site, by pipe; a pipe whose counters are unavailable is absent.
    busy_cycles: dict[str, float]
    hidden_share: float


class AtShape(Result, frozen=True, kw_only=True):
    shape: str
    steps: int
    before_us: float
    after_us: float


class Review(Result, frozen=True, kw_only=True):
    """One change. Times are per site, with drift divided out. None is unknown."""

    replaced: tuple[str, ...]
    fused: tuple[str, ...]
    shape: str = ""
    # Where several shapes are pooled: each of them, the quickest first.
    shapes: tuple[AtShape, ...] = ()
    verdict: Verdict
    reason: str
    outcome: Outcome = Outcome.UNKNOWN
    state: State = State.EXPLORATORY
    before_us: float | None = None
    after_us: float | None = None
    noise_us: float | None = None
    noise_known: bool = False
    predicted_us: Range | None = None
    likely_us: float | None = None
    estimated_by: str | None = None
    work: WorkStatus = WorkStatus.UNVERIFIED
    work_arithmetic: str = ""
    busy_ratio: float | None = None
    load_busy_ratio: float | None = None
    epilogue_us: tuple[float, float] | None = None
    cores: tuple[int, int] | None = None
    idle_cores: int | None = None
    recoverable_us: float | None = None
    mended_gain_us: float | None = None
    notes: tuple[str, ...] = ()
    suspects: tuple[str, ...] = ()
    # The pipe that does the work, if its counts are known.
    busy: str = UNAVAILABLE
    sites: tuple[float, float] = (0, 0)
    traffic_bytes: tuple[float | None, float | None] = (None, None)
    # The before arm's captures that it is about, where the arms hold several stages.
    stage: tuple[str, ...] | None = None
    repeats: NotInJson[tuple[int, int]] = (0, 0)
    core_pipe: NotInJson[str] = "vec"
    busy_higher: NotInJson[bool] = False
    before: NotInJson[ShownSide | None] = None
    after: NotInJson[ShownSide | None] = None
    # Why a guard fails on it: one that compares no times, and one that does.
    unfuses: NotInJson[str | None] = None
    harms: NotInJson[bool] = False

    def __repr__(self) -> str:
        return f"<{self.verdict}: {self.title}>"

    @property
    def closes(self) -> bool:
        return self.verdict in CLOSING

    @property
    def title(self) -> str:
        old, new = ("?", "?") if self.after_us is None else ("nothing", "removed")
        return f"{'+'.join(self.replaced) or old} -> {'+'.join(self.fused) or new}"


class OperatorDiff(Result, frozen=True, kw_only=True):
    """In a step."""

    op: str
    calls: tuple[float, float]
    time_us: tuple[float, float]
    # Its calls changed, or its time by more than one part of a step does between runs.
    moved: NotInJson[bool]


class SizeCheck(Result, frozen=True, kw_only=True):
    holds: bool
    message: str


class NextItem(Result, frozen=True, kw_only=True):
    title: str
    saved_us: Range


class Comparison(Result, frozen=True, kw_only=True):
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
    operators: tuple[OperatorDiff, ...]
    reviews: tuple[Review, ...]
    findings: tuple[Finding, ...]
    # What speaks against the change as a whole, whatever its sites' own figures say.
    objections: tuple[str, ...]
    # Of a review that passes: a test that keeps the change in place, and what the after arm's plan begins
    # with.
    guard: str | None = None
    next_items: tuple[NextItem, ...] = ()
    # What changed outside the domain `only_in`, where one was declared.
    leaks: InJsonIfSet[tuple[str, ...] | None] = None
    only_in: NotInJson[str | None] = None
    sizes: InJsonIfSet[SizeCheck | None] = None
    # The after arm's captures that the step's figures are from, unless they are all of them.
    step_of: NotInJson[tuple[str, ...] | None]
    # What was divided out of the step, since cycle counts show that only the clock moved.
    clock: NotInJson[float]
    # How the step got slower, or else why it may have.
    slower: NotInJson[str | None]
    in_doubt: NotInJson[str | None]
    # Why the arms' times mean nothing, other than for unequal work.
    incomparable: NotInJson[str | None]
    # A guard's objection to a step that could not be compared.
    unfuses: NotInJson[str | None]

    @property
    def sound(self) -> bool:
        """Nothing is wrong, though there may be no change."""
        is_no_slower = self.outcome is not Outcome.UNKNOWN and not (self.slower or self.in_doubt)
        return is_no_slower and not self.objections and all(review.closes for review in self.reviews)

    @property
    def holds(self) -> bool:
        """Whether `fusionscope review` exits 0."""
        if self.leaks or (self.sizes and not self.sizes.holds):
            return False
        # A new route inside one kernel replaces nothing, and `only_in` can hold all the same.
        return self.sound and (bool(self.reviews) or self.leaks is not None)


class Combination(Result, frozen=True, kw_only=True):
    """Savings in microseconds: ceilings per repeat of the block when predicted, per step when measured.

    A residual is what a candidate adds once all the others are in. `additive` is None if the noise hides it.
    """

    measured: bool
    singles_us: dict[str, float]
    residual_us: dict[str, float | None]
    combined_us: float
    additive: bool | None
    total_us: float
    noise_us: float | None
    scope: str
    findings: tuple[Finding, ...] = ()
    # Whether they save `claim_us` together, where that was claimed.
    claim_holds: bool | None = None
    claim_us: NotInJson[float | None] = None
    # For each pair of candidates that share kernels, the data rows that they share.
    shared_sites: NotInJson[dict[tuple[str, str], list[int]]]

    @property
    def combined_pct(self) -> float:
        return 100 * self.combined_us / self.total_us if self.total_us else 0.0

    def supports(self, claim_us: float) -> bool:
        return claim_us <= self.combined_us + ((self.noise_us or 0.0) if self.measured else 1e-9)


class Regression(NamedTuple):
    """A figure that differs from a stored record's."""

    subject: str
    field: str
    old: object
    new: object
