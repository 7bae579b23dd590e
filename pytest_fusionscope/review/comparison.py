"""Compare a before arm with an after arm. Reviews, guards and combinations all come here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import Outcome, Verdict
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.review import conditions, named
from pytest_fusionscope.review.arms import alike_steps
from pytest_fusionscope.review.changes import Change, changes_in
from pytest_fusionscope.review.drift import Drift, find_drift
from pytest_fusionscope.review.examining import Examined, Examiner
from pytest_fusionscope.review.judging import Surroundings, judge, not_engaged
from pytest_fusionscope.review.kinds import Kinds
from pytest_fusionscope.review.measuring import sides_of
from pytest_fusionscope.review.operators import operator_diff
from pytest_fusionscope.review.pairing import Pairing, pair_steps
from pytest_fusionscope.review.removals import PlannedRemovals
from pytest_fusionscope.review.results import Comparison, Review
from pytest_fusionscope.review.stages import paired_stages
from pytest_fusionscope.review.step import Step, steps_of
from pytest_fusionscope.review.steps import Runs, SteppedCapture, by_repeats, in_phase, reconciled
from pytest_fusionscope.scope.declared import split_chain


@dataclass(frozen=True)
class Stage:
    """The captures of both arms that run the same part of the job."""

    pairing: Pairing
    drift: Drift
    steps: list[Step]
    reviews: list[Review]
    findings: list[Finding]
    # Of the steps that have no like in the other arm: why they may be slower, and what they launch more of.
    in_doubt: str | None
    unfuses: str | None

    @property
    def is_void(self) -> bool:
        """Whether its times mean nothing."""
        is_unequal = any(review.verdict is Verdict.UNEQUAL_WORK for review in self.reviews)
        return is_unequal or any(finding.code in conditions.VOIDING for finding in self.findings)


class Compared(NamedTuple):
    """A comparison with what it was worked out from, so that further claims can be checked on it."""

    comparison: Comparison
    stages: list[Stage]
    # The stage and the step that speak for the job.
    stage: Stage
    step: Step
    settings: Settings

    @property
    def saved_us(self) -> float:
        """A step's compute, with all its drift divided out, so that several arms can be set side by side."""
        compute = self.step.compute
        return compute.before - compute.after * self.step.clock / (self.stage.drift.factor or self.step.clock)


@dataclass(frozen=True)
class _Request:
    replaced: tuple[str, ...]
    fused: tuple[str, ...]
    configuration: Configuration
    after: Runs
    planned: PlannedRemovals
    has_stages: bool


def compare(
    before: Sequence[Capture],
    after: Sequence[Capture],
    configuration: Configuration,
    replaced: str | None = None,
    fused: str | None = None,
) -> Compared:
    _require_comparable([*before, *after])
    before, after = ([capture.mended() for capture in arm] for arm in (before, after))
    kinds = Kinds([*before, *after])
    old, new = ([SteppedCapture.of(capture, kinds) for capture in arm] for arm in (before, after))
    old_ops, new_ops = (split_chain(chain) if chain else () for chain in (replaced, fused))
    arms = [_lined_up(*stage, (len(old_ops), len(new_ops) or 1)) for stage in paired_stages(old, new)]
    recordings = configuration.recordings
    # A recording that the user names is of the code before the change.
    own = recordings.beside_each_capture()
    pairings = [
        pair_steps(alike_steps(was, kinds, recordings), alike_steps(now, kinds, own), kinds)
        for was, now in arms
    ]
    if old_ops:
        named.require_in_before([group for pairing in pairings for group in pairing.groups(0)], old_ops)
    request = _Request(old_ops, new_ops, configuration, new, PlannedRemovals(configuration), len(arms) > 1)
    stages = [_stage(*own, pairing, request) for own, pairing in zip(arms, pairings, strict=True)]
    # A stage may lack the named kernel, as long as another has it.
    if new_ops and not old_ops and not any(named.runs_in(pairing.groups(1), new_ops) for pairing in pairings):
        stages[0].reviews.append(not_engaged(None, new_ops))
    findings = [finding for stage in stages for finding in stage.findings]
    findings += [finding for capture in before for finding in recordings.for_capture(capture).findings]
    return _summed_up(stages, before, after, tuple(dict.fromkeys(findings)), configuration.settings)


def _require_comparable(captures: Sequence[Capture]) -> None:
    for capture in captures:
        if not len(capture.critical.rows):
            raise FusionscopeError(f"{capture.id} holds only communication, so there is nothing to review")
        if capture.backend.name != (first := captures[0]).backend.name:
            raise FusionscopeError(
                f"{first.id} is from the backend {first.backend.name} and {capture.id} from "
                f"{capture.backend.name}, "
                "so their times say nothing about a change; profile both on one device"
            )
        capture.require_order()


def _lined_up(before: Runs, after: Runs, named_lengths: tuple[int, int]) -> tuple[Runs, Runs]:
    before, after = reconciled(*by_repeats(before, after), named_lengths)
    return [in_phase(run, before[0]) for run in before], [in_phase(run, before[0]) for run in after]


def _stage(before: Runs, after: Runs, pairing: Pairing, request: _Request) -> Stage:
    settings, drift = request.configuration.settings, find_drift(pairing)
    findings = list(conditions.conditions(before, after, pairing, drift, settings))
    examiner = Examiner(pairing, drift, request.planned, request.after, request.replaced, settings)
    asked: list[Change] = []
    missed: list[Change] = []
    examined: list[Examined] = []
    if len(pairing.pairs[0].old) == 1 and not (before[0].steps.numbered or request.replaced):
        message = (
            "the before arm repeats one kernel and has no Step Id, so names cannot say how many make one call"
        )
        findings.append(
            warning(conditions.NEEDS_NAMES, f"{message}; give replaced (such as Add+Add+Add) and fused")
        )
    elif not any(finding.code == conditions.NOT_STEADY for finding in findings):
        asked, missed, others = _changes(pairing, request)
        examined = examiner.examine(asked, others)
    findings += [warning("slow-rank", each.slow_rank) for each in examined if each.slow_rank]
    codes = {finding.code for finding in findings}
    measured = [each.measured for each in examined]
    steps = steps_of(
        pairing, measured, drift, settings, profiled_alike=conditions.SETTINGS_DIFFER not in codes
    )
    in_doubt = conditions.unpaired_and_slower(pairing, settings)
    around = Surroundings(
        next((finding.message for finding in findings if finding.code in conditions.VOIDING), None),
        next((step.slower for step in steps if step.slower and not step.is_explained), None),
        next(filter(None, (step.in_doubt for step in steps)), in_doubt),
        tuple(run.capture.id for run in before) if request.has_stages else None,
    )
    where = examiner.where([run.capture for run in after])
    reviews = [not_engaged(sides_of(change, pairing, drift)[0], request.fused, where) for change in missed]
    judged = [(each, judge(each, around, request.configuration)) for each in examined]
    if request.replaced or request.fused:
        # Names choose what is shown, but hide no harm. What an unfused site leaves over is no further harm.
        is_engaged = not missed and not any(each.survivors for each in examined if each.is_named)
        judged = [
            (each, review)
            for each, review in judged
            if (each.is_named and review.replaced) or (is_engaged and review.harms and not each.is_named)
        ]
    reviews = [review for _, review in judged] + reviews
    for step in steps:
        is_offset = step.compute.outcome is Outcome.GAIN and step.period_outcome is Outcome.LOSS
        if is_offset and step.period and step.idle_grew:
            rose = f"the step period rose from {step.period.before:,.1f} to {step.period.after:,.1f} us"
            findings.append(warning("host-loss", f"the device gained, but {rose}; look at host dispatch"))
            break
    expected = {op for review in reviews for op in review.fused}
    not_steady = (finding.message for finding in findings if finding.code == conditions.NOT_STEADY)
    unfuses = next(not_steady, conditions.other_depth(pairing) or conditions.launched_more(pairing, expected))
    return Stage(pairing, drift, steps, reviews, findings, in_doubt, unfuses)


def _changes(pairing: Pairing, request: _Request) -> tuple[list[Change], list[Change], list[Change]]:
    """Those that the user named, the named chains for which no fused kernel runs, and all the others."""
    replaced, fused = request.replaced, request.fused
    if not (replaced and fused):
        found = changes_in(pairing, request.planned)
        asked = named.among(found, replaced, fused)
        if asked or not replaced:
            return asked, [], [change for change in found if change not in asked]
    by_name = named.found_by_name(pairing, replaced, fused)
    others = changes_in(pairing, request.planned, by_name)
    brought = [change for change in others if not change.before and named.are_all(change.after, fused)]
    asked = [change for change in by_name if change.after] + brought
    return asked, [change for change in by_name if not change.after], [c for c in others if c not in brought]


def _summed_up(
    stages: list[Stage],
    before: Sequence[Capture],
    after: Sequence[Capture],
    findings: tuple[Finding, ...],
    settings: Settings,
) -> Compared:
    def weight(each: tuple[Stage, Step]) -> tuple[bool, bool, bool, float]:
        stage, step = each
        if step.slower or step.in_doubt:
            return stage.is_void, bool(step.slower), True, step.compute.rise
        return stage.is_void, False, False, step.compute.after * step.view.is_sure

    # The job is as slow as its slowest rank, unless one got slower.
    stage, step = max(((stage, step) for stage in stages for step in stage.steps), key=weight)
    reviews = tuple(review for each in stages for review in each.reviews)
    slower = [own for each in stages if not each.is_void for own in each.steps if own.slower]
    in_doubt = (
        None if stage.is_void else next(filter(None, (step.in_doubt, *(s.in_doubt for s in stages))), None)
    )
    # A loss of the changes themselves has their verdicts.
    objections = [own.slower for own in slower if own.slower and not own.is_explained][:1]
    objections += [finding.message for finding in findings if finding.severity == "error"]
    objections += [
        each.reason for each in reviews if each.verdict in (Verdict.STEP_LOSS, Verdict.NOT_ENGAGED)
    ]
    measured_on = tuple(stage.pairing.captures(1)[number].id for number in step.view.captures[1])
    comparison = Comparison(
        before=tuple(capture.id for capture in before),
        after=tuple(capture.id for capture in after),
        outcome=Outcome.UNKNOWN if stage.is_void else step.compute.outcome,
        drift=stage.drift.factor,
        drift_note=stage.drift.note,
        step_us=(step.compute.before, step.compute.after),
        step_noise_us=step.compute.noise,
        step_period_us=(step.period.before, step.period.after) if step.period else (None, None),
        period_outcome=Outcome.UNKNOWN if stage.is_void else step.period_outcome,
        repeats=step.repeats,
        operators=operator_diff(stage.pairing, step.view, step.compute.noise),
        reviews=reviews,
        findings=findings,
        objections=tuple(objections),
        step_of=measured_on if len(measured_on) < len(after) else None,
        clock=step.clock,
        slower=slower[0].slower if slower else None,
        in_doubt=in_doubt,
        incomparable=next((each.message for each in findings if each.code in conditions.VOIDING), None),
        unfuses=next(filter(None, (each.unfuses for each in stages)), None),
    )
    return Compared(comparison, stages, stage, step, settings)
