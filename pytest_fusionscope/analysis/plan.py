"""The plan: one ranked list of what to change in a capture, and what the step will gain."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pytest_fusionscope.analysis.backward import tied_backward
from pytest_fusionscope.analysis.cacheable import TABLE, is_built_in_each_layer, recorded_constants
from pytest_fusionscope.analysis.fusions import build_offer, buildable_sites, calls
from pytest_fusionscope.analysis.items import Item, Plan, SiteSnippet, Total
from pytest_fusionscope.analysis.loops import SUM_OF_NORMS, loop_offers
from pytest_fusionscope.analysis.offers import Change, Offer
from pytest_fusionscope.analysis.removals import removals
from pytest_fusionscope.analysis.results import BlockPlan
from pytest_fusionscope.analysis.shapes import shapes_of
from pytest_fusionscope.analysis.step_account import StepAccount, launch_gaps_us, under_awaited_collectives
from pytest_fusionscope.base.origins import Place
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.text import printable
from pytest_fusionscope.base.vocabulary import ItemKind
from pytest_fusionscope.benefit.estimates import REMOVAL
from pytest_fusionscope.benefit.models import DURATIONS
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.catalogue.snippets import Snippet, joined
from pytest_fusionscope.dataflow.recording.explaining import Explainer
from pytest_fusionscope.dataflow.recording.launches import any_layer

_PLACES_NAMED = 3
_ROUNDING = 1e-9
_HIDDEN = "it runs under a collective that the step then waits for, so the period may not fall at all"


def plan_of(
    capture: Capture,
    blocks: Sequence[BlockPlan],
    step: StepAccount,
    settings: Settings,
    explainer: Explainer | None,
) -> Plan:
    """Removing beats calling, and calling beats building, since each is less work and saves no less."""
    board = _Board(capture, step, settings)
    loops = list(loop_offers(capture, explainer))
    board.take(
        [offer for offer in loops if offer.change.kind is ItemKind.REMOVE or offer.change is SUM_OF_NORMS]
    )
    board.take([offer for block in blocks for offer in removals(block.view)])
    recorded = [block for block in blocks if block.view.graph.facts]
    board.take([offer for block in recorded for offer in recorded_constants(block.view, board.lost(block))])
    exclusive = [offer for block in blocks for offer in calls(block, exclusive=True)]
    board.take([*exclusive, *tied_backward([block.view for block in recorded])])
    board.take(loops)
    rivals = [*(offer for block in blocks for offer in calls(block, exclusive=False)), *board.builds(blocks)]
    # Of two that gain about the same, the one that exists already.
    board.take(
        sorted(
            rivals,
            key=lambda offer: -board.gain_us(offer) * (1.25 if offer.change.kind is ItemKind.CALL else 1),
        )
    )
    items = sorted(board.items, key=lambda item: -(item.likely_us + item.host_us))
    low, high = (sum(item.saved_us[end] for item in items) for end in (0, 1))
    likely, host = sum(item.likely_us for item in items), sum(item.host_us for item in items)
    return Plan(
        tuple(items),
        Total(saved_us=(low, high), likely_us=likely, host_us=host, step_pct=board.share_pct(low, high)),
    )


@dataclass
class _Board:
    """Hands out kernels, each to one item at most."""

    capture: Capture
    step: StepAccount
    settings: Settings
    items: list[Item] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._taken = np.zeros(self.capture.rows, bool)
        self._hidden = under_awaited_collectives(self.capture)
        self._idle_us = launch_gaps_us(self.capture)

    def lost(self, block: BlockPlan) -> set[int]:
        """The block's graph positions that items hold in most repeats."""
        taken = np.flatnonzero(self._taken[block.view.block.rows].mean(axis=0) > 0.5)
        return set(map(block.view.graph.ring.in_line, taken.tolist()))

    def builds(self, blocks: Sequence[BlockPlan]) -> list[Offer]:
        """A kernel too small to be listed is not priced, and keeps no rival out."""
        sites = [(block.view, *each) for block in blocks for each in buildable_sites(block, self.lost(block))]
        kernels: dict[Change, list[Integers]] = defaultdict(list)
        for view, change, site in sites:
            kernels[change].append(view.positions([site]).ravel())
        large = {change for change, parts in kernels.items() if self._could_matter(np.concatenate(parts))}
        return [offer for each in sites if each[1] in large and (offer := build_offer(*each))]

    def gain_us(self, offer: Offer) -> float:
        return (offer.estimate.likely if offer.estimate else 0.0) + self._host_us(offer) / len(
            offer.positions
        )

    def take(self, offers: Iterable[Offer]) -> None:
        """Earlier offers choose first. An item that is not worth listing gives its kernels back."""
        pools: dict[object, list[Offer]] = defaultdict(list)
        for offer in offers:
            if np.count_nonzero(taken := self._taken[offer.positions]):
                offer = replace(offer, positions=offer.positions[~taken.any(axis=1)])
            if len(offer.positions):
                self._taken[offer.positions] = True
                pools[_pool(offer)].append(offer)
        for pool in _with_their_leaders(pools):
            kernels = np.concatenate([offer.positions.ravel() for offer in pool])
            pool.sort(key=lambda offer: (offer.follows, offer.positions[0, 0]))
            # A backward pass goes only with a forward pass that we can write the code for.
            could_matter = not pool[0].follows and self._could_matter(kernels)
            if could_matter and self._is_worth_listing(total := self._total(pool, kernels), pool):
                self.items.append(self._item(pool, kernels, total))
            else:
                self._taken[kernels] = False

    def _could_matter(self, kernels: Integers) -> bool:
        """Even if they went altogether, with the gaps before them."""
        share = self.settings.min_step_pct / 100 * self.step.count * (1 - _ROUNDING)
        return bool(
            self.capture.duration_us[kernels].sum() >= share * self.step.compute_us
            or self._idle_us[kernels].sum() >= share * self.step.own_period_us
        )

    def _is_worth_listing(self, item: Total, pool: Sequence[Offer]) -> bool:
        if pool[0].change is TABLE:
            starts = np.concatenate([offer.positions[:, 0] for offer in pool])
            if not is_built_in_each_layer(self.capture, starts):
                return False
        share = self.settings.min_step_pct / 100
        on_device = item.likely_us > 0 and item.likely_us >= share * self.step.compute_us
        if pool[0].change.kind is ItemKind.BUILD:  # graph mode removes host time with no new kernel
            return on_device
        return on_device or (item.host_us > 0 and item.host_us >= share * self.step.own_period_us)

    def _host_us(self, offer: Offer) -> float:
        return (
            float(self._idle_us.take(offer.positions.take(offer.calls_gone, axis=1)).sum())
            if offer.calls_gone
            else 0.0
        )

    def share_pct(self, low: float, high: float) -> tuple[float, float]:
        period_us = self.step.own_period_us or 1.0
        return 100 * low / period_us, 100 * high / period_us

    def _total(self, pool: Sequence[Offer], kernels: Integers) -> Total:
        duration, steps = self.capture.duration_us, self.step.count
        figures, saving = np.zeros(3), self._less_what_stays(pool)
        for offer in saving:
            if offer.estimate:
                figures += np.array(offer.estimate[:3]) * len(offer.positions)
            else:
                figures += duration[offer.positions[:, list(offer.gone)]].sum()
        low, likely, high = (figures / steps * min(1.0, duration[kernels].sum() / (figures[2] or 1))).tolist()
        host_us = sum(map(self._host_us, saving)) / steps
        return Total(
            saved_us=(low, high), likely_us=likely, host_us=host_us, step_pct=self.share_pct(low, high)
        )

    def _less_what_stays(self, pool: Sequence[Offer]) -> Sequence[Offer]:
        """Work that is hoisted is still done once in each step, for each shape."""
        if not pool[0].keeps_one:
            return pool
        starts = np.sort(np.concatenate([offer.positions[:, 0] for offer in pool]))
        kinds = np.stack(
            (self.capture.step_numbers[starts], self.capture.table.text("input_shapes").codes[starts])
        )
        staying = starts[np.unique(kinds, axis=1, return_index=True)[1]]
        return [
            replace(each, positions=each.positions[~np.isin(each.positions[:, 0], staying)]) for each in pool
        ]

    def _item(self, pool: Sequence[Offer], kernels: Integers, total: Total) -> Item:
        first, duration, steps = _at_the_commonest_place(pool), self.capture.duration_us, self.step.count
        members_us = float(duration[kernels].sum()) / steps
        rough = (
            offer.estimate.by for offer in pool if offer.estimate and offer.estimate.by == DURATIONS.name
        )
        hidden_us = duration[kernels[self._hidden[kernels]]].sum()
        is_hidden = bool(hidden_us > members_us * steps / 2)
        shapes, leading = shapes_of(self.capture, pool, steps), [offer for offer in pool if not offer.follows]
        drawn = next((shape for shape in shapes if shape.members == first.members), None)
        return Item(
            **{name: getattr(first.change, name) for name in Change._fields},
            **vars(total),
            snippet=self._snippet(leading),
            site_snippets=tuple(
                SiteSnippet(tuple(self.capture.table.row[offer.positions[0]].tolist()), offer.snippet)
                for offer in leading
            ),
            members=first.members,
            chains=tuple(dict.fromkeys("+".join(offer.members) for offer in pool)),
            row_matrix=self._rows(pool),
            conditions=(*self._conditions(pool), *[_HIDDEN] * is_hidden),
            is_hidden=is_hidden,
            members_us=members_us,
            estimated_by=next(rough, first.estimate.by if first.estimate else REMOVAL),
            evidence=tuple(sorted({each for offer in pool for each in offer.evidence})),
            function=_functions(pool, first.function),
            **_in_every_layer(first.place, pool)._asdict(),
            links=first.outline().links,
            member_shapes=tuple(str(each or "") for each in drawn.results)
            if drawn
            else ("",) * len(first.members),
            shapes=tuple(shapes),
        )

    def _snippet(self, leading: Sequence[Offer]) -> str:
        """Where the sites need different code, each piece says which sites it is for."""
        variants: dict[Snippet, list[Offer]] = defaultdict(list)
        for offer in leading:
            variants[offer.snippet].append(offer)
        if len(variants) == 1 or leading[0].change.kind is ItemKind.BUILD:
            return leading[0].snippet.text
        headings = {}
        for snippet, offers in variants.items():
            place = _at_the_commonest_place(offers).place
            module = f", as in {printable(any_layer(place.module))}" if place.module else ""
            headings[f"For {self._which_sites(offers, leading)}{module}:"] = snippet
        return joined(headings)

    def _which_sites(self, offers: Sequence[Offer], among: Sequence[Offer]) -> str:
        row = self.capture.table.row[min(offer.positions[0, 0] for offer in offers)]
        sites, of = (sum(len(offer.positions) for offer in each) for each in (offers, among))
        return f"{sites} of {of} sites, the first from row {row}"

    def _conditions(self, pool: Sequence[Offer]) -> Iterator[str]:
        """One that goes with only some of the code says which sites it is for."""
        leading = [offer for offer in pool if not offer.follows]
        holders: dict[str, list[Offer]] = {text: [] for offer in pool for text in offer.conditions}
        for offer in leading:
            for text in offer.conditions:
                holders[text].append(offer)
        variants = (
            {offer.snippet for offer in leading} if pool[0].change.kind is not ItemKind.BUILD else set()
        )
        for text, offers in holders.items():
            is_for_some = offers and variants - {offer.snippet for offer in offers}
            yield f"{text} (at {self._which_sites(offers, leading)})" if is_for_some else text

    def _rows(self, pool: Sequence[Offer]) -> np.ndarray:
        """Sites in the order in which they ran."""
        width = max(offer.positions.shape[1] for offer in pool)
        joined, filled = np.full((sum(len(offer.positions) for offer in pool), width), -1), 0
        for offer in pool:
            sites, members = offer.positions.shape
            joined[filled : filled + sites, :members] = offer.positions
            filled += sites
        joined = self.capture.recorded_sites(joined)
        joined = joined[np.argsort(joined[:, 0], kind="stable")]
        return np.where(joined < 0, -1, self.capture.table.row[joined])


def _pool(offer: Offer) -> object:
    """An operator's backward pass goes with its forward, since one call replaces both."""
    change = offer.change
    return (change.call, change.operator) if change.kind is ItemKind.CALL and change.call else change


def _with_their_leaders(pools: dict[object, list[Offer]]) -> Iterable[list[Offer]]:
    """A backward pass whose own call is not made goes with a call whose snippet runs that backward pass."""
    led = {key: pool for key, pool in pools.items() if not all(offer.follows for offer in pool)}
    for key, pool in pools.items():
        if key not in led:
            backward = f"{pool[0].change.call}_backward("
            holders = (each for each in led.values() if any(backward in offer.snippet.text for offer in each))
            if holder := next(holders, None):
                holder += pool
            else:
                led[key] = pool
    return led.values()


def _at_the_commonest_place(pool: Sequence[Offer]) -> Offer:
    """The offer that stands for the pool. Without evidence from code, it is the first."""
    sites: Counter[object] = Counter()
    for offer in pool:
        sites[offer.place[1:]] += len(offer.positions) * (not offer.follows)
    return max(pool, key=lambda offer: (not offer.follows, bool(offer.function), sites[offer.place[1:]]))


def _in_every_layer(place: Place, pool: Sequence[Offer]) -> Place:
    general = any_layer(place.module or "")
    others = {offer.place.module for offer in pool if offer.place[1:] == place[1:]} - {place.module}
    return place._replace(module=general) if general in map(any_layer, filter(None, others)) else place


def _functions(pool: Sequence[Offer], first: str | None) -> str | None:
    """The same change may be due in several places."""
    leading = [offer for offer in pool if not offer.follows] or pool
    places = list({offer.place[1:]: offer.function for offer in leading[::-1] if offer.function}.values())
    others = [text for text in places[::-1] if text != first]
    more = [f"{len(others) - _PLACES_NAMED} more"] * (len(others) > _PLACES_NAMED)
    return first and "; also ".join([first, *others[:_PLACES_NAMED], *more])
