"""Whether gains add up: predicted from one capture, or measured from an arm for each candidate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.analysis.lookup import find_in_block, kernels_of, nearest
from pytest_fusionscope.analysis.results import BlockPlan, Located
from pytest_fusionscope.analysis.rivals import residual_us
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.verdicts import Outcome, Verdict
from pytest_fusionscope.base.vocabulary import Rule
from pytest_fusionscope.benefit.thresholds import CANNOT_PAY
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.review.comparison import compare
from pytest_fusionscope.scope.declared import split_chain
from pytest_fusionscope.scope.matching import Candidate

# Every order of building is tried, so the count is kept small.
MAX_CANDIDATES = 6


@dataclass(frozen=True)
class Combination:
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
    # For each pair of candidates that share kernels, the data rows that they share.
    shared_sites: dict[tuple[str, str], list[int]]
    scope: str
    findings: tuple[Finding, ...] = ()

    @property
    def combined_pct(self) -> float:
        return 100 * self.combined_us / self.total_us if self.total_us else 0.0

    def supports(self, claim_us: float) -> bool:
        return claim_us <= self.combined_us + ((self.noise_us or 0.0) if self.measured else 1e-9)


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
    for name, comparison in (*singles.items(), ("combined", together)):
        if comparison.outcome is Outcome.UNKNOWN:
            causes = [r.work_arithmetic for r in comparison.reviews if r.verdict is Verdict.UNEQUAL_WORK]
            causes += [finding.message for finding in comparison.findings]
            raise FusionscopeError(f"arm {name} cannot be compared with the baseline: {'; '.join(causes)}")
    saved = {name: comparison.step.saved for name, comparison in singles.items()}
    noise_us = max(comparison.step.noise for comparison in (*singles.values(), together))
    additive: bool | None = abs(together.step.saved - sum(saved.values())) <= noise_us
    if additive and min(map(abs, saved.values())) <= noise_us:
        additive = None
    # With three or more rivals, what the others save together was not measured.
    residuals: dict[str, float | None] = {
        name: together.step.saved - (sum(saved.values()) - own) if len(saved) == 2 or additive else None
        for name, own in saved.items()
    }
    findings = dict.fromkeys(f for comparison in (*singles.values(), together) for f in comparison.findings)
    scope = f"a step of {', '.join(together.before_ids)}"
    return Combination(
        True,
        saved,
        residuals,
        together.step.saved,
        additive,
        together.step.before,
        noise_us,
        {},
        scope,
        tuple(findings),
    )
