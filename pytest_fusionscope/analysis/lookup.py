"""Find the unit that a user names: in the plan, among the refusals, or priced on their word."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from fnmatch import fnmatchcase

from msgspec.structs import replace

from pytest_fusionscope.analysis.pipeline import Workings
from pytest_fusionscope.analysis.refusals import (
    refusals_from,
    refused_sites,
    site_objection,
)
from pytest_fusionscope.analysis.results import NOT_IN_PLAN, BlockPlan, KernelGroup, Located, Refusal, Unit
from pytest_fusionscope.analysis.units import Tally
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.vocabulary import RefusalCode, Rule
from pytest_fusionscope.scope.declared import find_chain, split_chain
from pytest_fusionscope.scope.objections import objection_to


def select_blocks(workings: Workings, block: str | int | None) -> list[BlockPlan]:
    """`block` is a glob of block names, or a number of kernels."""
    chosen = [
        plan
        for plan in workings.blocks
        if block is None
        or (len(plan.view.graph) == block if isinstance(block, int) else fnmatchcase(plan.name, block))
    ]
    if block is not None and not chosen:
        known = ", ".join(f"{plan.name} ({len(plan.view.graph)} kernels)" for plan in workings.blocks[:30])
        raise FusionscopeError(f"no block matches {block!r} in {workings.capture.id}; it has {known}")
    return chosen


def find_units(blocks: Sequence[BlockPlan], chain: str) -> list[Unit | Refusal]:
    """One unit for each block that holds the chain, the largest saving in the step first."""
    found = [located.group for plan in blocks if (located := find_in_block(plan, split_chain(chain)))]
    return sorted(found, key=lambda unit: -(unit.step_pct or (0, 0))[1])


def find_in_block(plan: BlockPlan, ops: Sequence[str]) -> Located | None:
    wanted = tuple(op.lower() for op in ops)

    def answers(unit: Unit | Refusal) -> bool:
        spellings = [unit.members, unit.parts, *([(unit.name,)] if unit.recommended else [])]
        return any(tuple(op.lower() for op in spelling) == wanted for spelling in spellings)

    # A refusal without a price is judged afresh, since the user's word may supply its missing link.
    refusals = [refusal for refusal in plan.refusals if refusal.saved_us or refusal.code is RefusalCode.RIVAL]
    listed: list[Unit | Refusal] = [*plan.units, *refusals]
    group = next(filter(answers, listed), None) or _declared_unit(plan, ops)
    if isinstance(group, Refusal):
        group = with_all_rows(plan, group)
    return Located(plan.view, group) if group else None


def with_all_rows(plan: BlockPlan, refusal: Refusal) -> Refusal:
    return replace(refusal, row_matrix=plan.view.rows(refusal.sites))


def _declared_unit(plan: BlockPlan, ops: Sequence[str]) -> Unit | Refusal | None:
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
        unit = Tally(view, viable, NOT_IN_PLAN).judged()
        return (
            unit
            if isinstance(unit, Refusal)
            else replace(unit, reason="priced on its own, as you declared it; the plan does not hold it")
        )
    return refused_sites(
        view, [(candidate, objection) for candidate, objection in checked if objection], NOT_IN_PLAN
    )[0]


def kernels_of(located: Located) -> set[int]:
    """Graph positions, a wrapped site folded into the block."""
    return located.view.graph.ring.folded(member for site in located.group.sites for member in site)


def nearest(blocks: Sequence[BlockPlan], chain: str, most: int = 3) -> list[KernelGroup]:
    def likeness(unit: KernelGroup) -> float:
        return SequenceMatcher(None, chain.lower(), unit.chain.lower()).ratio()

    units: list[KernelGroup] = [unit for plan in blocks for unit in plan.units]
    units = units or [refusal for plan in blocks for refusal in plan.refusals[:200]]
    return sorted(units, key=likeness, reverse=True)[:most]
