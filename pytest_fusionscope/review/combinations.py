"""Whether gains add up: predicted from one capture, or measured from an arm for each candidate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations, permutations

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.analysis.lookup import find_in_block, kernels_of, nearest
from pytest_fusionscope.analysis.results import BlockPlan, Located
from pytest_fusionscope.analysis.rivals import residual_us
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.verdicts import Outcome, Verdict
from pytest_fusionscope.base.vocabulary import Rule
from pytest_fusionscope.benefit.thresholds import CANNOT_PAY
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.review.comparison import compare
from pytest_fusionscope.review.results import Combination
from pytest_fusionscope.scope.declared import split_chain
from pytest_fusionscope.scope.matching import Candidate

# Every order of building is tried, so the count is kept small.
MAX_CANDIDATES = 6


def predict(blocks: Sequence[BlockPlan], chains: Sequence[str]) -> Combination:
    if not 2 <= len(set(chains)) == len(chains) <= MAX_CANDIDATES:
        raise FusionscopeError(f"a combination takes 2 to {MAX_CANDIDATES} different candidates")
    found = [(plan, [find_in_block(plan, split_chain(chain)) for chain in chains]) for plan in blocks]
    complete = [(plan, [u for u in units if u]) for plan, units in found if all(units)]
    if not complete:
        missing = [chain for i, chain in enumerate(chains) if not any(units[i] for _, units in found)]
        hints = "".join(
            f"; {c} is in none (nearest: {', '.join(u.chain for u in nearest(blocks, c))})" for c in missing
        )
        raise FusionscopeError(f"no block holds all of {', '.join(chains)}{hints}")
    plan, units = max(complete, key=lambda pair: pair[0].count * pair[0].compute_us)
    for chain, (_, unit) in zip(chains, units, strict=True):
        if plan.view.settings.model not in unit.saved_us or unit.code in CANNOT_PAY:
            raise FusionscopeError(
                f"{chain} has no price: {unit.reason or 'the capture gives no benefit estimates'}"
            )
    by_chain = dict(zip(chains, units, strict=True))
    shared = {
        (one, other): sorted(
            set(by_chain[one].group.row_matrix.ravel().tolist())
            & set(by_chain[other].group.row_matrix.ravel().tolist())
        )
        for one, other in combinations(chains, 2)
        if kernels_of(by_chain[one]) & kernels_of(by_chain[other])
    }
    return Combination(
        measured=False,
        singles_us={chain: _given(unit, ()) for chain, unit in by_chain.items()},
        residual_us={
            chain: _given(unit, [u for u in units if u is not unit]) for chain, unit in by_chain.items()
        },
        combined_us=max(
            sum(_given(u, order[:i]) for i, u in enumerate(order)) for order in permutations(units)
        ),
        additive=not shared,
        total_us=plan.compute_us,
        noise_us=plan.view.noise_us,
        shared_sites=shared,
        scope=f"{plan.name} of {plan.view.capture.id}",
    )


def _given(unit: Located, others: Sequence[Located]) -> float:
    """The unit's ceiling in the block, once `others` hold their kernels."""
    lost = set().union(*map(kernels_of, others))
    total = 0.0
    for site in unit.group.sites:
        candidate = Candidate(site, Rule.DECLARED)
        if lost.isdisjoint(unit.view.graph.ring.folded(site)):
            total += unit.view.ceiling_us(candidate) or 0.0
        else:
            total += residual_us(unit.view, candidate, lost)
    return total


def measure(
    base: Sequence[Capture],
    arms: Mapping[str, Sequence[Capture]],
    combined: Sequence[Capture],
    configuration: Configuration,
) -> Combination:
    if len(arms) < 2:
        raise FusionscopeError("a combination takes two or more arms, each with one candidate applied")
    singles = {name: compare(base, captures, configuration) for name, captures in arms.items()}
    together = compare(base, combined, configuration)
    for name, (comparison, *_) in (*singles.items(), ("combined", together)):
        if comparison.outcome is Outcome.UNKNOWN:
            causes = [r.work_arithmetic for r in comparison.reviews if r.verdict is Verdict.UNEQUAL_WORK]
            causes += [finding.message for finding in comparison.findings]
            raise FusionscopeError(f"arm {name} cannot be compared with the baseline: {'; '.join(causes)}")
    saved = {name: each.saved_us for name, each in singles.items()}
    noise_us = max(each.step.compute.noise for each in (*singles.values(), together))
    additive: bool | None = abs(together.saved_us - sum(saved.values())) <= noise_us
    if additive and min(map(abs, saved.values())) <= noise_us:
        additive = None
    # With three or more rivals, what the others save together was not measured.
    residuals: dict[str, float | None] = {
        name: together.saved_us - (sum(saved.values()) - own) if len(saved) == 2 or additive else None
        for name, own in saved.items()
    }
    findings = dict.fromkeys(f for each in (*singles.values(), together) for f in each.comparison.findings)
    return Combination(
        measured=True,
        singles_us=saved,
        residual_us=residuals,
        combined_us=together.saved_us,
        additive=additive,
        total_us=together.step.compute.before,
        noise_us=noise_us,
        shared_sites={},
        scope=f"a step of {', '.join(together.comparison.before)}",
        findings=tuple(findings),
    )
