"""A block's recognised operators, whether or not table 1's rules allow them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.results import RecognisedOperator, Unit
from pytest_fusionscope.scope.matches import weakest
from pytest_fusionscope.scope.recognition import Found


def recognised_operators(view: BlockView, units: Sequence[Unit]) -> Iterator[RecognisedOperator]:
    """Sites with the same kernels, operator and fit are one entry, in the order of the block."""
    holder = {
        member: (unit, site) for unit in units if unit.table == 1 for site in unit.sites for member in site
    }
    groups: dict[object, list[Found]] = defaultdict(list)

    def is_exclusive(found: Found) -> bool:
        sites = {holder[member][1] for member in found.members if member in holder}
        return found.holds and found.fits and sites <= {found.members}

    for found in sorted(view.patterns.found, key=lambda each: view.graph.ring.in_block(each.members)):
        if found.ready_made and not found.is_inside_another:
            ops = view.graph.ops(found.members)
            fit = found.conditions, found.misses, found.snippet
            groups[found.ready_made, ops, fit, is_exclusive(found)].append(found)
    for sites in groups.values():
        first = sites[0]
        assert first.ready_made
        unit, site = holder.get(first.members[0], (None, None))
        yield RecognisedOperator(
            view=view,
            ready_made=first.ready_made,
            members=view.graph.ops(first.members),
            sites=tuple(each.members for each in sites),
            evidence=weakest(each.evidence for each in sites),
            conditions=first.conditions if first.fits else (),
            snippets=tuple(each.snippet for each in sites),
            nearest_miss=first.nearest_miss,
            exclusive=is_exclusive(first),
            still_run=tuple(map(first.members.index, first.still_run)),
            unit=unit.name if unit and site == first.members else None,
        )
