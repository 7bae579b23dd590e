"""Take out of a site's times a load that changes from step to step while its shapes stay the same.

Routed experts are the usual case. The evidence is an untouched kernel whose time moves with the site's,
in both arms. Spread that no untouched kernel shares stays noise.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.capture.table import Floats, Integers
from pytest_fusionscope.review.samples import Partners, by_step
from pytest_fusionscope.review.sides import Side

# With fewer steps, some kernel of a large model moves with the site by chance.
_LEAST_STEPS = 4
# A relative spread under this is jitter, and not worth explaining.
_LEAST_SPREAD = 0.03
# The most of that spread which may be left once the witness is divided out.
_MOST_LEFT = 1 / 3


class Load(NamedTuple):
    witness: str
    # For each step of each arm, its load over the mean of both arms.
    factors: tuple[Floats, Floats]
    # False if it is steady within each capture.
    within_captures: bool


def shared_load(before: Side, after: Side, partners: Partners) -> Load | None:
    pairs = [p for p in before.pairing.pairs if [p.before] == [*before.sites] and [p.after] == [*after.sites]]
    if not pairs or before.by_load or min(len(before.time), len(after.time)) < _LEAST_STEPS:
        return None
    pair, times = pairs[0], (before.time.values, after.time.values)
    if not all((each > 0).all() for each in times):
        return None
    captures = before.time.captures, after.time.captures
    spreads = _spreads(times, captures, partners)
    if min(spreads) < _LEAST_SPREAD:
        return None
    within = all(
        np.std(logs - _means(logs, own)[own]) >= _LEAST_SPREAD / 2
        for logs, own in zip(map(np.log, times), captures, strict=True)
    )
    places: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, (_, tokens) in enumerate(pair.sides):
        for place in np.flatnonzero(pair.untouched[tokens]).tolist():
            places[int(tokens[place])][side].append(place)
    found = []
    for old, new in places.values():
        was = pair.before.exposed_us[:, old].sum(axis=1)
        now = pair.after.exposed_us[:, new].sum(axis=1) / by_step(after.time_drift or {}, captures[1])
        if (was > 0).all() and (now > 0).all():
            left = _spreads((times[0] / was, times[1] / now), captures, partners)
            if all(own < _MOST_LEFT * spread for own, spread in zip(left, spreads, strict=True)):
                mean = np.concatenate((was, now)).mean()
                found.append(Load(pair.before.kernel(old[0]).op, (was / mean, now / mean), within))
    # Of several witnesses, the one that changed least between the arms is the least likely to have regressed.
    return min(found, key=lambda load: abs(load.factors[0].mean() - load.factors[1].mean()), default=None)


def _means(values: Floats, labels: Integers) -> Floats:
    return np.asarray(np.bincount(labels, values) / np.maximum(np.bincount(labels), 1))


def _spreads(
    times: tuple[Floats, Floats], captures: tuple[Integers, Integers], partners: Partners
) -> list[float]:
    """Of each arm, as a fraction. What sets a rank apart in both arms is no varying load."""
    logs = [np.log(each) - np.log(each).mean() for each in times]
    ranks = [np.zeros(len(each), np.int64) for each in times]
    for rank, pair in enumerate(partners):
        for labels, numbers, own in zip(ranks, captures, pair, strict=True):
            labels[np.isin(numbers, own)] = rank
    levels = _means(np.concatenate(logs), np.concatenate(ranks))
    return [float(np.std(each - levels[own])) for each, own in zip(logs, ranks, strict=True)]
