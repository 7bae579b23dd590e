"""Review every change between a before arm and an after arm."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.verdicts import Outcome, Verdict
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.review import named, partners
from pytest_fusionscope.review.arms import alike_steps
from pytest_fusionscope.review.autotuning import NOT_STEADY, launch_bursts, swollen_steps
from pytest_fusionscope.review.deciding import Surroundings
from pytest_fusionscope.review.drift import find_drift
from pytest_fusionscope.review.dropped_rows import doubt_of_removal
from pytest_fusionscope.review.judging import judge, not_engaged
from pytest_fusionscope.review.kinds import Kinds
from pytest_fusionscope.review.measuring import Measurement, measure, with_noise_of_other_shapes
from pytest_fusionscope.review.pairing import Pairing, pair_steps
from pytest_fusionscope.review.ranks import slow_ranks
from pytest_fusionscope.review.replacements import Replacement, found_unaided, survivors
from pytest_fusionscope.review.results import Comparison, Review, Stage
from pytest_fusionscope.review.sides import Side, cores_seen
from pytest_fusionscope.review.stages import paired_stages
from pytest_fusionscope.review.steps import (
    Runs,
    SteppedCapture,
    by_repeats,
    findings_of,
    in_phase,
    reconciled,
)
from pytest_fusionscope.review.whole_step import whole_step
from pytest_fusionscope.review.workloads import (
    DIFFERENT_WORKLOADS,
    DRIFTED,
    NEEDS_NAMES,
    cube_work_lost_elsewhere,
    mismatch,
    workload_findings,
)
from pytest_fusionscope.scope.declared import split_chain


@dataclass(frozen=True)
class _Request:
    replaced: tuple[str, ...]
    fused: tuple[str, ...]
    configuration: Configuration
    kinds: Kinds
    # Of every stage, since a site may stay unfused on one rank alone.
    after: Runs


@dataclass(frozen=True)
class _Arms:
    before: Runs
    after: Runs
    pairing: Pairing
    findings: list[Finding]


def compare(
    before: Sequence[Capture],
    after: Sequence[Capture],
    configuration: Configuration,
    replaced: str | None = None,
    fused: str | None = None,
) -> Comparison:
    for capture in (*before, *after):
        if not len(capture.critical.rows):
            raise FusionscopeError(f"{capture.id} holds only communication, so there is nothing to review")
        capture.require_order()
    before, after = ([capture.mended() for capture in arm] for arm in (before, after))
    kinds = Kinds([*before, *after])
    old, new = ([SteppedCapture.of(capture, kinds) for capture in arm] for arm in (before, after))
    old_ops, new_ops = (split_chain(chain) if chain else () for chain in (replaced, fused))
    request = _Request(old_ops, new_ops, configuration, kinds, new)
    every = [_arms(*stage, request) for stage in paired_stages(old, new)]
    if old_ops:
        named.require_in_before([group for arms in every for group in arms.pairing.groups(0)], old_ops)
    # A stage may lack the named kernel, as long as another has it.
    absent = (
        bool(new_ops) and not old_ops and not any(named.runs_in(a.pairing.groups(1), new_ops) for a in every)
    )
    stages = [_stage(arms, request, absent and arms is every[0]) for arms in every]
    findings = dict.fromkeys(finding for arms in every for finding in arms.findings)
    findings |= dict.fromkeys(
        f for each in before for f in configuration.recordings.for_capture(each).findings
    )
    return Comparison(stages, tuple(findings), configuration.settings)


def _arms(before: Runs, after: Runs, request: _Request) -> _Arms:
    before, after = by_repeats(before, after)
    findings = [finding for run in after for finding in launch_bursts(before[0], run)]
    lengths = len(request.replaced), len(request.fused) or 1
    before, after = reconciled(before, after, lengths)
    old, new = ([in_phase(run, before[0]) for run in arm] for arm in (before, after))
    for run in (*old, *new):
        findings += [*swollen_steps(run), *findings_of(run.capture, run.steps)]
    kinds = request.kinds
    return _Arms(old, new, pair_steps(alike_steps(old, kinds), alike_steps(new, kinds), kinds), findings)


def _stage(arms: _Arms, request: _Request, fused_is_absent: bool) -> Stage:
    pairing, findings, configuration = arms.pairing, arms.findings, request.configuration
    drift = find_drift(pairing)
    findings += workload_findings(pairing, drift)
    needs_names = len(pairing.pairs[0].old) == 1 and not (arms.before[0].steps.numbered or request.replaced)
    if needs_names:
        message = (
            "the before arm repeats one kernel and has no Step Id, so names cannot say how many make one call"
        )
        findings.append(warning(NEEDS_NAMES, f"{message}; give replaced (such as Add+Add+Add) and fused"))
    replacements, missed = ([], []) if needs_names else _replacements(pairing, request, findings)
    captures = [run.capture for run in (*arms.before, *arms.after)]
    cores = cache(lambda cube: cores_seen(captures, cube=cube))
    measured: list[tuple[Measurement, Counter[Capture], str | None]] = []
    for each in replacements:
        unfused = survivors(each, request.after, request.kinds)
        if figures := measure(each, pairing, drift, configuration, cores, partly_fused=bool(unfused)):
            measured.append(
                (figures, unfused, None if request.replaced else doubt_of_removal(each, pairing, findings))
            )
    every = [figures for figures, _, _ in measured]
    measured = [
        (with_noise_of_other_shapes(figures, every, configuration.settings), n, doubt)
        for figures, n, doubt in measured
    ]
    step = whole_step(pairing, [figures for figures, _, _ in measured], drift, configuration.settings)
    incomparable = next((f.message for f in findings if f.code in (NOT_STEADY, DRIFTED)), None)
    if different := mismatch(pairing, replacements + missed):
        findings.append(warning(DIFFERENT_WORKLOADS, different))
    reviews: list[Review] = []
    for figures, unfused, doubt in measured:
        slow = slow_ranks(figures, drift, configuration.settings)
        in_doubt = doubt or next((rank.message for rank in slow if not rank.gains), step.in_doubt)
        around = Surroundings(
            incomparable,
            different,
            step.slower,
            in_doubt,
            unfused.total(),
            bool(request.replaced),
            _on(list(unfused), request),
        )
        reviews.append(judge(figures, around, configuration.settings))
        if reviews[-1].outcome is not Outcome.UNKNOWN:
            findings += [warning("slow-rank", rank.message) for rank in slow]
    where = _on([run.capture for run in arms.after], request) if missed else ""
    reviews += [
        not_engaged(Side(each.before, pairing, by_load=False), request.fused, where) for each in missed
    ]
    reviews += [not_engaged(None, request.fused)] if fused_is_absent else []
    if step.compute.outcome is Outcome.GAIN and step.period and step.period.outcome is Outcome.LOSS:
        message = (
            f"the device gained, but the step period rose from {step.period.before:,.1f} to "
            f"{step.period.after:,.1f} us"
        )
        findings.append(warning("host-loss", f"{message}; look at host dispatch"))
    void = bool(incomparable or needs_names or different) or any(
        r.verdict is Verdict.UNEQUAL_WORK for r in reviews
    )
    old_ids, new_ids = (tuple(run.capture.id for run in arm) for arm in (arms.before, arms.after))
    return Stage(old_ids, new_ids, step, drift, tuple(reviews), void, pairing)


def _on(captures: Sequence[Capture], request: _Request) -> str:
    """Names them, unless they are the whole after arm."""
    return f", on {partners.named(captures)}" if 0 < len(captures) < len(request.after) else ""


def _replacements(
    pairing: Pairing, request: _Request, findings: list[Finding]
) -> tuple[list[Replacement], list[Replacement]]:
    """What changed, and the named chains for which no fused kernel runs."""
    replaced, fused = request.replaced, request.fused
    found = [] if replaced and fused else found_unaided(pairing, findings)
    if not (replaced or fused):
        return found, []
    found = [each for each in found if named.holds(each.before, replaced) and named.holds(each.after, fused)]
    missed = []
    if replaced and not found:
        by_name = named.found_by_name(pairing, replaced, fused)
        found, missed = [each for each in by_name if each.after], [each for each in by_name if not each.after]
    findings += cube_work_lost_elsewhere(pairing, found + missed)
    return found, missed
