"""A review's results, as frozen values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import CLOSING, Outcome, State, Verdict, WorkStatus
from pytest_fusionscope.review.drift import Drift
from pytest_fusionscope.review.measuring import AtShape
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.samples import Change
from pytest_fusionscope.review.sides import Side
from pytest_fusionscope.review.whole_step import WholeStep


@dataclass(frozen=True)
class Review:
    """One fusion or removal. Times are per site, with drift divided out. None is unknown."""

    replaced: tuple[str, ...]
    fused: tuple[str, ...]
    verdict: Verdict
    reason: str
    shape: str = ""
    shapes: tuple[AtShape, ...] = ()
    outcome: Outcome = Outcome.UNKNOWN
    state: State = State.EXPLORATORY
    work: WorkStatus = WorkStatus.UNVERIFIED
    work_arithmetic: str = ""
    before_us: float | None = None
    after_us: float | None = None
    noise_us: float | None = None
    noise_known: bool = False
    repeats: tuple[int, int] = (0, 0)
    predicted_us: tuple[float, float] | None = None
    likely_us: float | None = None
    estimated_by: str | None = None
    # The pipe that does the work: mac, or vec for a pure-Vec unit.
    core_pipe: str = "vec"
    busy_ratio: float | None = None
    busy_higher: bool = False
    load_busy_ratio: float | None = None
    epilogue_us: tuple[float, float] | None = None
    traffic_bytes: tuple[float | None, float | None] = (None, None)
    cores: tuple[int, int] | None = None
    idle_cores: int | None = None
    recoverable_us: float | None = None
    mended_gain_us: float | None = None
    notes: tuple[str, ...] = ()
    suspects: tuple[str, ...] = ()
    before: Side | None = field(default=None, repr=False)
    after: Side | None = field(default=None, repr=False)

    @property
    def closes(self) -> bool:
        return self.verdict in CLOSING

    @property
    def title(self) -> str:
        nothing = "?" if self.after_us is None else "removed"
        return f"{'+'.join(self.replaced) or '?'} -> {'+'.join(self.fused) or nothing}"


@dataclass(frozen=True)
class Stage:
    """The captures of both arms that run the same part of the job."""

    before_ids: tuple[str, ...]
    after_ids: tuple[str, ...]
    step: WholeStep
    drift: Drift
    reviews: tuple[Review, ...]
    # True if the arms cannot be compared.
    void: bool
    pairing: Pairing = field(repr=False)

    @property
    def outcome(self) -> Outcome:
        return Outcome.UNKNOWN if self.void else self.step.compute.outcome


@dataclass(frozen=True)
class Comparison:
    stages: Sequence[Stage]
    findings: tuple[Finding, ...]
    settings: Settings = field(repr=False)

    @property
    def before_ids(self) -> tuple[str, ...]:
        return tuple(each for stage in self.stages for each in stage.before_ids)

    @property
    def after_ids(self) -> tuple[str, ...]:
        return tuple(each for stage in self.stages for each in stage.after_ids)

    @property
    def leading(self) -> Stage:
        """The stage that speaks for the job: a void one, one that lost, or the one with most compute."""
        return max(
            self.stages,
            key=lambda s: (s.void, bool(s.step.slower), s.outcome is Outcome.LOSS, s.step.compute.after),
        )

    @property
    def outcome(self) -> Outcome:
        return self.leading.outcome

    @property
    def step(self) -> Change:
        return self.leading.step.compute

    @property
    def drift(self) -> float | None:
        return self.leading.drift.time

    @property
    def reviews(self) -> tuple[Review, ...]:
        return tuple(review for stage in self.stages for review in stage.reviews)

    @property
    def objections(self) -> list[str]:
        """What speaks against the change as a whole, whatever its sites' own figures say."""
        found = [finding.message for finding in self.findings if finding.severity == "error"]
        if self.reviews:
            found += [stage.step.slower for stage in self.stages if stage.step.slower and not stage.void]
        return found + [
            r.reason for r in self.reviews if r.verdict in (Verdict.STEP_LOSS, Verdict.NOT_ENGAGED)
        ]

    @property
    def sound(self) -> bool:
        """Nothing is wrong, though there may be no fusion."""
        return (
            self.outcome is not Outcome.UNKNOWN
            and not self.objections
            and all(r.closes for r in self.reviews)
        )

    @property
    def holds(self) -> bool:
        return bool(self.reviews) and self.sound
