"""One block under the rules of fusion_scope.md: both tables, and all that was turned down."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.first_round import FirstRound, Names, first_round
from pytest_fusionscope.analysis.merges import later_rounds
from pytest_fusionscope.analysis.operators import OperatorSites, operator_sites
from pytest_fusionscope.analysis.refusals import refusals_from
from pytest_fusionscope.analysis.results import Refusal, Unit
from pytest_fusionscope.base.vocabulary import RefusalCode
from pytest_fusionscope.dataflow.link_source import Overruled
from pytest_fusionscope.scope.objections import Objection
from pytest_fusionscope.scope.rules import draw


@dataclass(frozen=True, eq=False)
class Tables:
    view: BlockView
    first_round: FirstRound
    units: tuple[Unit, ...]
    refusals: tuple[Refusal, ...]
    operators: tuple[OperatorSites, ...]


def tables_of(view: BlockView, names: Names, overruled: Sequence[Overruled]) -> Tables:
    candidates, objections = draw(view.patterns)
    objections += [Objection(RefusalCode.CODE_OVERRULES, (one, other), why) for one, other, why in overruled]
    first = first_round(view, candidates, names)
    merges, refused_merges = later_rounds(view, first, names) if view.priced else ([], [])
    units = (*first.units, *merges)
    # An early objection is moot where its kernels ended up in one unit after all.
    home = {member: site for unit in units for site in unit.sites for member in site}
    standing = [o for o in objections if len({home.get(m, (m,)) for m in o.members}) > 1]
    stated = {objection.members for objection in standing}
    refused_merges = [merge for merge in refused_merges if not stated.issuperset(merge.sites)]
    refusals = (*first.refusals, *refused_merges, *refusals_from(view, standing))
    return Tables(view, first, units, refusals, tuple(operator_sites(view, first.units)))
