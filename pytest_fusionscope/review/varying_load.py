"""Take out of a site's times a load that changes from step to step while its shapes stay the same.

Routed experts are the usual case. The evidence is an untouched kernel whose time moves with the site's,
in both arms. Spread that no untouched kernel shares stays noise.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.capture.table import Floats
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


def shared_load(before: Side, after: Side) -> Load | None:
    pairs = [p for p in before.pairing.pairs if [p.before] == [*before.sites] and [p.after] == [*after.sites]]
    if not pairs or before.by_load or min(len(before.time), len(after.time)) < _LEAST_STEPS:
        return None
    pair, times = pairs[0], (before.time.values, after.time.values)
    if not all((each > 0).all() and np.log(each).std() >= _LEAST_SPREAD for each in times):
        return None
    places: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, (_, tokens) in enumerate(pair.sides):
        for place in np.flatnonzero(pair.untouched[tokens]).tolist():
            places[int(tokens[place])][side].append(place)
    found = []
    for old, new in places.values():
        was = pair.before.exposed_us[:, old].sum(axis=1)
        now = pair.after.exposed_us[:, new].sum(axis=1) / (after.time_drift or 1)
        if (was > 0).all() and (now > 0).all():
            left = (
                np.log(own / load).std() / np.log(own).std()
                for own, load in zip(times, (was, now), strict=True)
            )
            if max(left) < _MOST_LEFT:
                mean = np.concatenate((was, now)).mean()
                found.append(Load(pair.before.kernel(old[0]).op, (was / mean, now / mean)))
    # Of several witnesses, the one that changed least between the arms is the least likely to have regressed.
    return min(found, key=lambda load: abs(load.factors[0].mean() - load.factors[1].mean()), default=None)
