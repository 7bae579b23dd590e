"""Find the unit that a user names: in the plan, among the refusals, or priced on their word."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from fnmatch import fnmatchcase

from pytest_fusionscope.analysis.refusals import (
    judged,
    refusals_from,
    refused_sites,
    site_objection,
)
from pytest_fusionscope.analysis.results import NOT_IN_PLAN, Analysis, BlockPlan, Proposal, Refusal, Unit
from pytest_fusionscope.analysis.units import build_unit
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.vocabulary import RefusalCode, Rule
from pytest_fusionscope.scope.declared import find_chain, split_chain
from pytest_fusionscope.scope.objections import objection_to


def select_blocks(analysis: Analysis, block: str | int | None) -> list[BlockPlan]:
    """`block` is a glob of block names, or a number of kernels."""
    chosen = [
        plan
        for plan in analysis.blocks
        if block is None
        or (plan.kernels == block if isinstance(block, int) else fnmatchcase(plan.name, block))
    ]
    if block is not None and not chosen:
        known = ", ".join(f"{plan.name} ({plan.kernels} kernels)" for plan in analysis.blocks[:30])
        raise FusionscopeError(f"no block matches {block!r} in {analysis.capture.id}; it has {known}")
    return chosen


def find_units(blocks: Sequence[BlockPlan], chain: str) -> list[Unit | Refusal]:
    """One unit for each block that holds the chain, the largest saving in the step first."""
    found = [unit for plan in blocks if (unit := find_in_block(plan, split_chain(chain)))]
    return sorted(found, key=lambda unit: -(unit.step_pct or (0, 0))[1])


def find_in_block(plan: BlockPlan, ops: Sequence[str]) -> Unit | Refusal | None:
    wanted = tuple(op.lower() for op in ops)

    def answers(unit: Unit | Refusal) -> bool:
        spellings = [unit.members, unit.parts, *([(unit.name,)] if unit.recommended else [])]
        return any(tuple(op.lower() for op in spelling) == wanted for spelling in spellings)

    # A refusal without a price is judged afresh, since the user's word may supply its missing link.
    refusals = [refusal for refusal in plan.refusals if refusal.saved_us or refusal.code is RefusalCode.RIVAL]
    listed: list[Unit | Refusal] = [*plan.units, *refusals]
    return next(filter(answers, listed), None) or declared_unit(plan, ops)


def declared_unit(plan: BlockPlan, ops: Sequence[str]) -> Unit | Refusal | None:
    view = plan.view
    sites = find_chain(view.unrolled, ops, view.graph.ring) if len(ops) > 1 else []
    if not sites:
        return None
    objections = {site: objection for site in sites if (objection := objection_to(view.unrolled, site))}
    if len(objections) == len(sites):
        return refusals_from(view, objections.values(), NOT_IN_PLAN)[0]
    checked = [
        (c, site_objection(view, c))
        for c in (view.patterns.named(s, Rule.DECLARED) for s in sites if s not in objections)
    ]
    if viable := [candidate for candidate, objection in checked if not objection]:
        unit = judged(build_unit(view, viable, NOT_IN_PLAN))
        return (
            unit
            if isinstance(unit, Refusal)
            else replace(unit, reason="priced on its own, as you declared it; the plan does not hold it")
        )
    return refused_sites(
        view, [(candidate, objection) for candidate, objection in checked if objection], NOT_IN_PLAN
    )[0]


def kernels_of(unit: Proposal) -> set[int]:
    """Graph positions, a wrapped site folded into the block."""
    return unit.view.graph.ring.folded(member for site in unit.sites for member in site)


def nearest(blocks: Sequence[BlockPlan], chain: str, most: int = 3) -> list[Proposal]:
    def likeness(unit: Proposal) -> float:
        return SequenceMatcher(None, chain.lower(), unit.chain.lower()).ratio()

    units: list[Proposal] = [unit for plan in blocks for unit in plan.units]
    units = units or [refusal for plan in blocks for refusal in plan.refusals[:200]]
    return sorted(units, key=likeness, reverse=True)[:most]
