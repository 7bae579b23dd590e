"""Sum a pool of proposals over the step, and write it as an item of the plan."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pytest_fusionscope.analysis.allocation import Pool
from pytest_fusionscope.analysis.items import Item, SiteSnippet, Total
from pytest_fusionscope.analysis.proposals import Outline, Proposal
from pytest_fusionscope.analysis.shapes import shapes_of
from pytest_fusionscope.analysis.step_account import StepAccount, launch_gaps_us, under_awaited_collectives
from pytest_fusionscope.base.origins import Place
from pytest_fusionscope.base.text import printable
from pytest_fusionscope.base.vocabulary import ItemKind
from pytest_fusionscope.benefit.estimates import REMOVAL
from pytest_fusionscope.benefit.models import DURATIONS, Range
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.catalogue.snippets import Snippet, joined
from pytest_fusionscope.dataflow.recording.launches import any_layer

_PLACES_NAMED = 3
_HIDDEN = "it runs under a collective that the step then waits for, so the period may not fall at all"
_Outlines = Mapping[Proposal, Outline]


class StepCosts:
    """What kernels cost the step, on the device and in the gaps before them."""

    def __init__(self, capture: Capture, step: StepAccount) -> None:
        self.capture, self.step = capture, step
        self.idle_us = launch_gaps_us(capture)
        self.hidden = under_awaited_collectives(capture)
        self._totals: dict[Pool, Total] = {}

    def pct(self, low_us: float, high_us: float) -> Range:
        period_us = self.step.own_period_us or 1.0
        return 100 * low_us / period_us, 100 * high_us / period_us

    def host_us(self, proposal: Proposal) -> float:
        """In the whole capture."""
        if len(proposal.positions) == 1:  # NumPy takes several times as long over a handful
            return sum([self.idle_us.item(proposal.positions.item(at)) for at in proposal.calls_gone], 0.0)
        return float(self.idle_us[proposal.positions[:, list(proposal.calls_gone)]].sum())

    def total(self, pool: Pool) -> Total:
        if pool not in self._totals:
            self._totals[pool] = self._total(pool)
        return self._totals[pool]

    def _total(self, pool: Pool) -> Total:
        duration, steps, saving = self.capture.duration_us, self.step.count, self._less_what_stays(pool)
        ends = []
        for proposal in saving:
            if proposal.estimate:
                ends.append([end * len(proposal.positions) for end in proposal.estimate[:3]])
            else:
                ends.append([duration[proposal.positions[:, list(proposal.gone)]].sum()] * 3)
        figures = np.sum(ends, axis=0)
        # Estimates are of medians, so they may come to more than the kernels took.
        capped = min(1.0, duration[_kernels(pool)].sum() / (figures[2] or 1))
        low, likely, high = (figures / steps * capped).tolist()
        host_us = sum(map(self.host_us, saving)) / steps
        return Total(saved_us=(low, high), likely_us=likely, host_us=host_us, step_pct=self.pct(low, high))

    def _less_what_stays(self, pool: Pool) -> Sequence[Proposal]:
        """Work that is hoisted is still done once in each step, for each shape."""
        if not pool[0].keeps_one:
            return pool
        starts = np.sort(np.concatenate([proposal.positions[:, 0] for proposal in pool]))
        kinds = np.stack(
            (self.capture.steps.numbers[starts], self.capture.table.text("input_shapes").codes[starts])
        )
        staying = starts[np.unique(kinds, axis=1, return_index=True)[1]]
        return [
            replace(proposal, positions=proposal.positions[~np.isin(proposal.positions[:, 0], staying)])
            for proposal in pool
        ]


def item_of(pool: Pool, costs: StepCosts) -> Item:
    capture, steps, total, kernels = costs.capture, costs.step.count, costs.total(pool), _kernels(pool)
    outlines = {proposal: proposal.outline() for proposal in pool}
    leading = [proposal for proposal in pool if not proposal.follows]
    first = _at_the_commonest_place(leading, outlines)
    place = _in_every_layer(outlines[first].place, outlines)
    members_us = float(capture.duration_us[kernels].sum()) / steps
    is_hidden = bool(capture.duration_us[kernels[costs.hidden[kernels]]].sum() > members_us * steps / 2)
    # A build has no code but a placeholder, so its sites need not be told apart.
    coded = [] if first.edit.kind is ItemKind.BUILD else leading
    conditions = list(_conditions(capture, coded, outlines))
    if is_hidden:
        conditions.append(_HIDDEN)
    if any(proposal.estimate and proposal.estimate.by == DURATIONS.name for proposal in pool):
        estimated_by = DURATIONS.name
    else:
        estimated_by = first.estimate.by if first.estimate else REMOVAL
    shapes, unlisted_calls, member_shapes = shapes_of(capture, outlines, steps, first.ops)
    return Item(
        saved_us=total.saved_us,
        likely_us=total.likely_us,
        host_us=total.host_us,
        step_pct=total.step_pct,
        kind=first.edit.kind,
        title=first.edit.title,
        operator=first.edit.operator,
        call=first.edit.call,
        members=first.ops,
        chains=tuple(map("+".join, dict.fromkeys(proposal.ops for proposal in pool))),
        conditions=tuple(conditions),
        snippet=_snippet(capture, coded, outlines) or leading[0].snippet.text,
        site_snippets=tuple(
            SiteSnippet(tuple(capture.table.row[proposal.positions[0]].tolist()), proposal.snippet)
            for proposal in coded
        ),
        members_us=members_us,
        estimated_by=estimated_by,
        is_hidden=is_hidden,
        evidence=tuple(sorted({evidence for outline in outlines.values() for evidence in outline.evidence})),
        function=_functions([outlines[proposal] for proposal in leading], outlines[first].function),
        module=place.module,
        file=place.file,
        line=place.line,
        links=outlines[first].links,
        member_shapes=member_shapes,
        inputs=shapes[0].inputs,
        outputs=shapes[0].outputs,
        shapes=shapes,
        unlisted_calls=unlisted_calls,
        row_matrix=_rows(capture, pool),
        gone=tuple(each.positions[:, list(each.gone)] for each in pool if each.edit.kind is ItemKind.REMOVE),
    )


def _kernels(pool: Pool) -> Integers:
    return np.asarray(np.concatenate([proposal.positions for proposal in pool], axis=None))


def _snippet(capture: Capture, coded: Sequence[Proposal], outlines: _Outlines) -> str | None:
    """None unless the sites need different code. Then each piece says which sites it is for."""
    variants: dict[Snippet, list[Proposal]] = defaultdict(list)
    for proposal in coded:
        variants[proposal.snippet].append(proposal)
    if len(variants) < 2:
        return None
    headings = {}
    for snippet, proposals in variants.items():
        place = outlines[_at_the_commonest_place(proposals, outlines)].place
        module = f", as in {printable(any_layer(place.module))}" if place.module else ""
        headings[f"For {_which_sites(capture, proposals, coded)}{module}:"] = snippet
    return joined(headings)


def _which_sites(capture: Capture, proposals: Sequence[Proposal], among: Sequence[Proposal]) -> str:
    row = capture.table.row[min(proposal.positions.item(0) for proposal in proposals)]
    sites, of = (sum(len(proposal.positions) for proposal in some) for some in (proposals, among))
    return f"{sites} of {of} sites, the first from row {row}"


def _conditions(capture: Capture, coded: Sequence[Proposal], outlines: _Outlines) -> Iterator[str]:
    """One that goes with only some of the code says which sites it is for."""
    holders: dict[str, list[Proposal]] = {text: [] for o in outlines.values() for text in o.conditions}
    for proposal in coded:
        for text in outlines[proposal].conditions:
            holders[text].append(proposal)
    variants = {proposal.snippet for proposal in coded}
    for text, proposals in holders.items():
        is_for_some = proposals and variants - {proposal.snippet for proposal in proposals}
        yield f"{text} (at {_which_sites(capture, proposals, coded)})" if is_for_some else text


def _rows(capture: Capture, pool: Pool) -> Integers:
    """Sites in the order in which they ran."""
    width = max(len(proposal.ops) for proposal in pool)
    positions, filled = np.full((sum(len(proposal.positions) for proposal in pool), width), -1), 0
    for proposal in pool:
        sites, members = proposal.positions.shape
        positions[filled : filled + sites, :members] = proposal.positions
        filled += sites
    positions = capture.recorded_sites(positions)
    positions = positions[np.argsort(positions[:, 0], kind="stable")]
    return np.where(positions < 0, -1, capture.table.row[positions])


def _at_the_commonest_place(proposals: Sequence[Proposal], outlines: _Outlines) -> Proposal:
    """The one that stands for them all. Without evidence from code, it is the first."""
    sites: Counter[object] = Counter()
    for proposal in proposals:
        sites[outlines[proposal].place[1:]] += len(proposal.positions)
    return max(proposals, key=lambda p: (bool(outlines[p].function), sites[outlines[p].place[1:]]))


def _in_every_layer(place: Place, outlines: _Outlines) -> Place:
    general = any_layer(place.module or "")
    others = {o.place.module for o in outlines.values() if o.place[1:] == place[1:]} - {place.module}
    return place._replace(module=general) if general in map(any_layer, filter(None, others)) else place


def _functions(outlines: Sequence[Outline], first: str | None) -> str | None:
    """The same change may be due in several places."""
    places = list({o.place[1:]: o.function for o in outlines[::-1] if o.function}.values())
    others = [text for text in places[::-1] if text != first]
    if len(others) > _PLACES_NAMED:
        others[_PLACES_NAMED:] = [f"{len(others) - _PLACES_NAMED} more"]
    return first and "; also ".join([first, *others])
