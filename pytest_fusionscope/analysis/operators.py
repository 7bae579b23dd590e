"""A block's recognised operators, whether or not table 1's rules allow them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.items import SiteSnippet
from pytest_fusionscope.analysis.results import RecognisedOperator, Unit
from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.catalogue.ready_made import ReadyMade
from pytest_fusionscope.scope.matches import weakest
from pytest_fusionscope.scope.recognition import Found


class OperatorSites(NamedTuple):
    """Sites with the same kernels, operator and fit."""

    ready_made: ReadyMade
    sites: list[Found]
    exclusive: bool
    # The row of table 1 that has the same kernels.
    unit: str | None

    @property
    def evidence(self) -> Evidence:
        return weakest(found.evidence for found in self.sites)


def operator_sites(view: BlockView, first_table: Sequence[Unit]) -> Iterator[OperatorSites]:
    """In the order of the block."""
    holder = {member: (unit, site) for unit in first_table for site in unit.sites for member in site}
    groups: dict[tuple[ReadyMade, bool, object], list[Found]] = defaultdict(list)
    for found in sorted(view.patterns.found, key=lambda found: view.graph.ring.in_block(found.members)):
        if found.ready_made and not found.is_inside_another:
            held_by = {holder[member][1] for member in found.members if member in holder}
            is_exclusive = found.holds and found.fits and held_by <= {found.members}
            fit = view.graph.ops(found.members), found.conditions, found.misses, found.snippet
            groups[found.ready_made, is_exclusive, fit].append(found)
    for (ready_made, is_exclusive, _), sites in groups.items():
        unit, site = holder.get(sites[0].members[0], (None, None))
        name = unit.name if unit and site == sites[0].members else None
        yield OperatorSites(ready_made, sites, is_exclusive, name)


def recognised(view: BlockView, operator: OperatorSites) -> RecognisedOperator:
    ready_made, first = operator.ready_made, operator.sites[0]
    kernels, sites = view.graph.kernels, [found.members for found in operator.sites]
    return RecognisedOperator(
        pattern=ready_made.motif.name,
        operator=ready_made.kernel if first.fits else None,
        call=ready_made.call if first.fits else None,
        snippet=first.snippet.text if first.fits else None,
        conditions=first.conditions if first.fits else (),
        nearest_miss=first.nearest_miss,
        members=view.graph.ops(first.members),
        count=len(sites),
        duration_us=sum(kernels[member].duration_us for site in sites for member in site) / len(sites),
        evidence=operator.evidence,
        is_backward=ready_made.motif.is_backward,
        exclusive=operator.exclusive,
        unit=operator.unit,
        row_matrix=view.rows(sites),
        kernel=ready_made.kernel,
        is_alternative=ready_made.motif.is_alternative,
        site_snippets=tuple(
            SiteSnippet(tuple(view.first_rows([found.members])[0].tolist()), found.snippet)
            for found in operator.sites
        ),
    )
