"""Group sites into replacements, found unaided or as the user names them, and count unfused survivors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.table import Mask
from pytest_fusionscope.review.arms import AlikeSteps, Arm, Sites, best_pairs
from pytest_fusionscope.review.matching import (
    MAX_DISTANCE,
    Places,
    describe_unmatched,
    find_swaps,
    untouched_kinds,
)
from pytest_fusionscope.scope.declared import is_named

Pairs = Sequence[tuple[AlikeSteps, AlikeSteps]]


@dataclass(frozen=True, eq=False)
class Replacement:
    """One fusion at one shape. A side is empty when what the user named is not there."""

    before: Sites
    after: Sites


def site_count(sites: Sites) -> int:
    return sum(len(places) for _, places in sites)


class _Groups:
    """Sites by the kinds that they hold."""

    def __init__(self) -> None:
        self.sites: dict[object, dict[AlikeSteps, list[Places]]] = defaultdict(lambda: defaultdict(list))

    def add(self, key: object, form: AlikeSteps, places: Places) -> None:
        self.sites[key][form].append(places)

    def of(self, key: object) -> Sites:
        return [(form, np.array(places)) for form, places in self.sites[key].items()]


def _kinds(form: AlikeSteps, places: Places) -> tuple[int, ...]:
    return tuple(form.kinds[places].tolist())


def _answers_to(form: AlikeSteps, place: int, wanted: str) -> bool:
    return is_named(wanted, form.op(place), form.capture.table.text("name")[form.row(place)])


def find_replacements(
    pairs: Pairs, replaced: Sequence[str], fused: Sequence[str], findings: list[Finding]
) -> list[Replacement]:
    if replaced and not any(_chains(before, replaced) for before, _ in pairs):
        known = ", ".join(sorted(pairs[0][0].capture.op.values)[:40])
        raise FusionscopeError(
            f"{'+'.join(replaced)} does not run in the before arm, whose operators are {known}"
        )
    if replaced and fused:
        return _named(pairs, replaced, fused)
    found = _unaided(pairs, findings)
    if fused:
        found = [each for each in found if _holds(each.after, fused)]
        if not any(_chains(after, fused) for _, after in pairs):
            return [Replacement((), ())]
    elif replaced:
        found = [each for each in found if _holds(each.before, replaced)] or _named(pairs, replaced, ())
    return found


def _holds(sites: Sites, wanted: Sequence[str]) -> bool:
    form, places = sites[0]
    return all(any(_answers_to(form, place, name) for place in places[0].tolist()) for name in wanted)


def _unaided(pairs: Pairs, findings: list[Finding]) -> list[Replacement]:
    removed, added = _Groups(), _Groups()
    leftovers = []
    for before, after in pairs:
        swaps, unmatched = find_swaps(before, after)
        for swap in swaps:
            key = _kinds(before, swap.removed), _kinds(after, swap.added)
            removed.add(key, before, swap.removed)
            added.add(key, after, swap.added)
        leftovers += [describe_unmatched(before, after, unmatched)] if unmatched else []
    if leftovers:
        message = (
            f"changes that belong to no fusion ({leftovers[0]}); if they do, name it with replaced and fused"
        )
        findings.append(warning("unmatched-kernels", message))
    return [Replacement(removed.of(key), added.of(key)) for key in list(removed.sites)]


def _chains(form: AlikeSteps, wanted: Sequence[str], allowed: Mask | None = None) -> list[Places]:
    """Disjoint sites of a chain, each as tight as it can be."""
    kinds, first = np.unique(form.kinds, return_index=True)
    matching = []
    for name in wanted:
        named = np.isin(form.kinds, kinds[[_answers_to(form, place, name) for place in first.tolist()]])
        matching.append(np.flatnonzero(named if allowed is None else named & allowed).tolist())
    sites, taken = [], set()
    candidates = [set(places) for places in matching]
    for last in matching[-1]:
        site = [last]
        for places in reversed(candidates[:-1]):
            earlier = range(site[-1] - 1, site[-1] - MAX_DISTANCE, -1)
            site += [next((place for place in earlier if place in places and place not in taken), -1)]
        if min(site) >= 0 and last not in taken:
            sites.append(site[::-1])
            taken.update(site)
    return sites


def _named(pairs: Pairs, replaced: Sequence[str], fused: Sequence[str]) -> list[Replacement]:
    removed, added = _Groups(), _Groups()
    for before, after in pairs:
        changed = ~untouched_kinds(before, after)
        for site in _named_sites(before, replaced, changed[before.kinds], OpFamily.COMMUNICATION):
            removed.add(_kinds(before, site), before, site)
        for site in _named_sites(after, fused, changed[after.kinds], OpFamily.LAYOUT) if fused else ():
            added.add(_kinds(after, site), after, site)
    olds, news = ([groups.of(key) for key in list(groups.sites)] for groups in (removed, added))
    partner = {id(old): new for old, new in best_pairs(olds, news, _likeness)}
    return [Replacement(old, partner.get(id(old), ())) for old in olds]


def _named_sites(
    form: AlikeSteps, names: Sequence[str], changed: Mask, charged_family: OpFamily
) -> list[Places]:
    """A chain's sites, each with the changed kernels of `charged_family` that stand next to it."""
    # The same operators may run elsewhere, untouched; they count only if nothing else answers.
    sites = _chains(form, names, changed) or _tightest(_chains(form, names))
    free = {place for place in np.flatnonzero(changed).tolist() if form.family(place) == charged_family}
    free -= {place for site in sites for place in site}
    # A kernel on each side first, so that neighbouring sites share what lies between them fairly.
    while grown := [(site, p) for site in sites for p in (max(site) + 1, min(site) - 1) if p in free]:
        for site, place in grown:
            if place in free:
                site.append(place)
                free.remove(place)
    return [sorted(site) for site in sites]


def _tightest(sites: list[Places]) -> list[Places]:
    return [site for site in sites if site[-1] - site[0] == len(site) - 1] or sites


def _likeness(before: Sites, after: Sites) -> int:
    old, new = (set().union(*map(sites[0][0].sizes, sites[0][1][0].tolist())) for sites in (before, after))
    return len(old & new)


def survivors(replacement: Replacement, after: Arm) -> int:
    """Unfused sites anywhere in the after arm, steps that were left out included."""
    if not replacement.before:
        return 0
    form, sites = replacement.before[0]
    places = sites[0][[form.family(place) != OpFamily.COMMUNICATION for place in sites[0].tolist()]]
    if len(places) < 2:  # one kernel alone may run for any reason
        return 0
    offsets, count = places - places[0], 0
    for run in after.runs:
        span = len(run.kinds) - int(offsets[-1])
        if span > 0:
            hits = [
                run.kinds[offset : offset + span] == kind
                for offset, kind in zip(offsets, form.kinds[places], strict=True)
            ]
            count += int(np.logical_and.reduce(hits).sum())
    return count
