"""Review every fusion between a before arm and an after arm."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.verdicts import Outcome, Verdict
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.review.arms import AlikeSteps, Arm, Sites, build_arm, paired_forms, step_total
from pytest_fusionscope.review.deciding import StepFacts, judge
from pytest_fusionscope.review.drift import Drift, find_drift
from pytest_fusionscope.review.measuring import measure_fusion
from pytest_fusionscope.review.replacements import Pairs, Replacement, find_replacements, survivors
from pytest_fusionscope.review.results import Comparison, Review
from pytest_fusionscope.review.samples import Sample, change
from pytest_fusionscope.review.sides import cores_seen, measure_side
from pytest_fusionscope.review.steps import NOT_STEADY, complete_steps, launch_bursts, read_runs, reconciled
from pytest_fusionscope.scope.declared import split_chain


def compare(
    before: Sequence[Capture],
    after: Sequence[Capture],
    configuration: Configuration,
    replaced: str | None = None,
    fused: str | None = None,
) -> Comparison:
    old_ops, new_ops = (split_chain(chain) if chain else () for chain in (replaced, fused))
    findings: list[Finding] = []
    old, new = _arms(before, after, (len(old_ops), len(new_ops) or 1), findings)
    pairs = paired_forms(old, new, findings)
    drift = find_drift(pairs)
    replacements = []
    unnamed = old.runs[0].inferred and len(pairs[0][0].kinds) == 1 and not old_ops
    if unnamed:
        message = (
            "the before arm repeats one kernel and has no Step Id, so names cannot say how many make one call"
        )
        findings.append(warning("needs-names", f"{message}; give replaced (such as Add+Add+Add) and fused"))
    else:
        replacements = find_replacements(pairs, old_ops, new_ops, findings)

    totals = [
        _step_time([pair[0] for pair in pairs], [each.before for each in replacements]),
        _step_time([pair[1] for pair in pairs], [each.after for each in replacements]).divided(drift.time),
    ]
    step = change(totals[0], totals[1], configuration.settings, configuration.settings.total_noise_pct)
    steady = not any(finding.code == NOT_STEADY for finding in findings)
    mismatch = _mismatch(pairs, replacements)
    cores_of_kind = cache(partial(cores_seen, [*before, *after]))
    reviews = []
    for each in replacements:
        if not each.before or not each.after:
            reviews.append(_not_engaged(each, new_ops))
            continue
        sides = measure_side(each.before), measure_side(each.after, drift.time, drift.cycles)
        cores = cores_of_kind(cube=any(kernel.is_cube for kernel in sides[0].kernels))
        reviews.append(
            judge(
                measure_fusion(*sides, cores, configuration),
                StepFacts(step.outcome, steady, mismatch),
                survivors(each, new),
            )
        )

    void = (
        not steady or unnamed or mismatch or any(review.verdict is Verdict.UNEQUAL_WORK for review in reviews)
    )
    periods = old.period_us, new.period_us
    findings += _period_findings(step.outcome, periods, drift, configuration)
    return Comparison(
        old.ids,
        new.ids,
        Outcome.UNKNOWN if void else step.outcome,
        step,
        (totals[0].repeats, totals[1].repeats),
        periods,
        drift.time,
        drift.note,
        tuple(reviews),
        (*findings, *([warning("different-workloads", mismatch)] if mismatch else [])),
        configuration.settings,
        pairs,
    )


def _arms(
    before: Sequence[Capture], after: Sequence[Capture], named: tuple[int, int], findings: list[Finding]
) -> tuple[Arm, Arm]:
    for capture in (*before, *after):
        if not len(capture.critical.rows):
            raise FusionscopeError(f"{capture.id} holds only communication, so there is nothing to review")
    runs = read_runs([*before, *after])
    old, new = runs[: len(before)], runs[len(before) :]
    findings += [finding for run in new for finding in launch_bursts(old[0], run)]
    arms = [
        build_arm([complete_steps(run, findings) for run in side]) for side in reconciled(old, new, named)
    ]
    return arms[0], arms[1]


def _step_time(forms: Sequence[AlikeSteps], sides: Sequence[Sites]) -> Sample:
    counted = {form: form.critical.copy() for form in forms}
    for form, places in (site for sites in sides for site in sites):
        counted[form][places] |= form.capture.communication[form.rows[form.capture][0][places]]
    return step_total(forms, list(counted.values()))


def _mismatch(pairs: Pairs, replacements: Sequence[Replacement]) -> str | None:
    """Most kernels that both arms run must run as often in a step of either."""
    sites = [site for each in replacements for site in (*each.before, *each.after)]
    members = {kind for form, places in sites for kind in form.kinds[places].ravel().tolist()}
    shared, differing = 0, []
    for before, after in pairs:
        old, new = (Counter(form.kinds.tolist()) for form in (before, after))
        shared += len(old.keys() & new.keys())
        differing += [kind for kind in old.keys() & new.keys() if old[kind] != new[kind]]
    # A member or two may also run elsewhere, unfused.
    if 2 * len(differing) > shared and (len(differing) > 2 or not members.issuperset(differing)):
        return (
            f"{len(differing)} of {shared} kinds of kernel in both arms run a different number "
            "of times a step"
        )
    return None


def _not_engaged(replacement: Replacement, fused: tuple[str, ...]) -> Review:
    reason = (
        f"{'+'.join(fused) or 'no fused kernel'} {'does not run' if fused else 'runs'} in the after arm "
        "for these members"
    )
    if not replacement.before:
        return Review((), fused, Verdict.NOT_ENGAGED, reason)
    side = measure_side(replacement.before)
    return Review(
        side.ops, fused, Verdict.NOT_ENGAGED, reason, side.shape, before_us=side.time.centre, before=side
    )


def _period_findings(
    outcome: Outcome, periods: tuple[float | None, float | None], drift: Drift, configuration: Configuration
) -> Iterator[Finding]:
    old, new = periods
    if (
        outcome is Outcome.GAIN
        and old
        and new
        and new / (drift.time or 1) > old * (1 + configuration.settings.total_noise_pct / 100)
    ):
        message = (
            f"the device gained, but the step period rose from {old:,.1f} to {new:,.1f} us; "
            "look at host dispatch"
        )
        yield warning("host-loss", message)
