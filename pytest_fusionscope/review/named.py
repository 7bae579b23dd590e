"""Changes as the user names them, for where the captures alone cannot say."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import product, zip_longest

import numpy as np

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.table import Mask
from pytest_fusionscope.dataflow.boundary import is_copy
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.arms import AlikeSteps
from pytest_fusionscope.review.changes import Change, Sites, pooled
from pytest_fusionscope.review.functions import computes
from pytest_fusionscope.review.pairing import Pairing, StepPair
from pytest_fusionscope.review.scales import Places, Scales
from pytest_fusionscope.scope.declared import is_named


def runs_in(groups: Sequence[AlikeSteps], chain: Sequence[str]) -> bool:
    return any(_chains(group, chain) for group in groups)


def require_in_before(groups: Sequence[AlikeSteps], replaced: Sequence[str]) -> None:
    if not runs_in(groups, replaced):
        known = ", ".join(sorted({op for group in groups for op in group.capture.op.values})[:40])
        raise FusionscopeError(
            f"{'+'.join(replaced)} does not run in the before arm, whose operators are {known}"
        )


def among(changes: Sequence[Change], replaced: Sequence[str], fused: Sequence[str]) -> list[Change]:
    """The changes that one chain of names means. Where none holds it all, it may list several removals."""
    if not (replaced or fused):
        return []
    found = [change for change in changes if _holds(change.before, replaced) and _holds(change.after, fused)]
    if fused:
        return [change for change in changes if change in found or are_all(change.after, fused)]
    return found or [change for change in changes if not change.after and are_all(change.before, replaced)]


def are_all(sites: Sites, names: Sequence[str]) -> bool:
    """Whether there are kernels, and each has one of these names."""
    kernels = [group.kernel(place) for group, places in sites.items() for place in places[0]]
    return bool(kernels) and all(any(is_named(name, k.op, k.name) for name in names) for k in kernels)


def _holds(sites: Sites, wanted: Sequence[str]) -> bool:
    kernels = [group.kernel(place) for group, places in sites.items() for place in places[0]]
    return all(any(is_named(name, kernel.op, kernel.name) for kernel in kernels) for name in wanted)


def covers(names: Sequence[str], kernels: Iterable[Kernel]) -> bool:
    """Whether the user named each of these that computes something."""
    return all(any(is_named(name, k.op, k.name) for name in names) for k in kernels if computes(k))


def found_by_name(pairing: Pairing, replaced: Sequence[str], fused: Sequence[str]) -> list[Change]:
    """`after` is empty where the fused kernel does not run."""
    found: dict[object, Change] = defaultdict(Change)
    for pair in pairing.pairs:
        olds, news = defaultdict(list), defaultdict(list)
        for site in _named_sites(pair.before, replaced, ~pair.untouched[pair.old], _may_be_absorbed):
            olds[tuple(pair.old[site].tolist())].append(site)
        for site in _named_sites(pair.after, fused, ~pair.untouched[pair.new], is_copy) if fused else ():
            news[tuple(pair.new[site].tolist())].append(site)
        for key, added in zip(olds, _partners(pair, list(olds.values()), list(news.values())), strict=True):
            for was, now in zip_longest(olds[key], added):
                found[key].add(pair, was or [], now or [])
    return pooled(list(found.values()), pairing)


def _may_be_absorbed(kernel: Kernel) -> bool:
    return kernel.family is OpFamily.COMMUNICATION


def _partners(pair: StepPair, olds: list[list[Places]], news: list[list[Places]]) -> list[list[Places]]:
    """For each shape before, the sites after that share the most tensor sizes with it."""
    scales = Scales(pair)

    def likeness(old: int, new: int) -> int:
        return len(scales.sizes(olds[old][0], []) & scales.sizes([], news[new][0]))

    partner: dict[int, int] = {}
    for old, new in sorted(product(range(len(olds)), range(len(news))), key=lambda each: -likeness(*each)):
        if old not in partner and new not in partner.values():
            partner[old] = new
    partners = [list(news[partner[old]]) if old in partner else [] for old in range(len(olds))]
    # Every launch of the fused kernel is charged, whatever its shape.
    for new in (new for new in range(len(news)) if olds and new not in partner.values()):
        old = max(range(len(olds)), key=lambda old: likeness(old, new))
        partners[old] += news[new] if not pair.untouched[pair.new[news[new][0]]].all() else []
    return partners


def _chains(group: AlikeSteps, wanted: Sequence[str], allowed: Mask | None = None) -> list[Places]:
    """Disjoint sites of a chain, each as tight as it can be."""
    kinds = np.unique(group.kinds[0])
    kernels = list(map(group.known.kernel, kinds.tolist()))
    matching = []
    for name in wanted:
        named = np.isin(group.kinds[0], kinds[[is_named(name, kernel.op, kernel.name) for kernel in kernels]])
        matching.append(np.flatnonzero(named if allowed is None else named & allowed).tolist())
    sites, taken = [], set()
    candidates = [set(places) for places in matching]
    for last in matching[-1]:
        site = [last]
        for places in reversed(candidates[:-1]):
            earlier = range(site[-1] - 1, site[-1] - thresholds.SITE_REACH, -1)
            site += [next((place for place in earlier if place in places and place not in taken), -1)]
        if min(site) >= 0 and last not in taken:
            sites.append(site[::-1])
            taken.update(site)
    return sites


def _named_sites(
    group: AlikeSteps, names: Sequence[str], changed: Mask, is_charged: Callable[[Kernel], bool]
) -> list[Places]:
    """A chain's sites, each with the changed kernels beside it that are charged to it."""
    # The same operators may run elsewhere, untouched; they count only if nothing else answers.
    sites = _chains(group, names, changed) or _tightest(_chains(group, names))
    free = {place for place in np.flatnonzero(changed).tolist() if is_charged(group.kernel(place))}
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
