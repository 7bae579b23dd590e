"""A load that changes from step to step while the shapes stay the same, as that of routed experts does.

The evidence is an untouched kernel whose time moves with the site's, in both arms. Spread that no
untouched kernel shares stays noise.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.capture.table import Floats
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.sides import Side


class Witness(NamedTuple):
    op: str
    # For each step of each arm, its load over the mean of both arms.
    loads: tuple[Floats, Floats]


def witness_of(before: Side, after: Side, settings: Settings) -> Witness | None:
    pairs = (p for p in before.pairing.pairs if [p.before] == [*before.sites] and [p.after] == [*after.sites])
    pair, times = next(pairs, None), (before.time.values, after.time.values)
    if pair is None or before.by_load or min(map(len, times)) < thresholds.WITNESS_STEPS:
        return None
    # A spread that is under what whole runs move is not worth explaining.
    if not all((each > 0).all() and _spread(each) > settings.total_noise_pct / 100 for each in times):
        return None
    found = []
    for token in np.unique(pair.old[pair.untouched[pair.old]]).tolist():
        was, now = (
            side.time.with_values(group.exposed_us[:, tokens == token].sum(axis=1))
            .levelled(side.time_levels)
            .values
            for side, (group, tokens) in zip((before, after), pair.sides, strict=True)
        )
        explains = (
            (seen > 0).all() and _spread(own / seen) < thresholds.WITNESS_LEAVES * _spread(own)
            for own, seen in zip(times, (was, now), strict=True)
        )
        if all(explains):
            mean = np.concatenate((was, now)).mean()
            found.append(
                Witness(pair.before.kernel(int((pair.old == token).argmax())).op, (was / mean, now / mean))
            )
    # Of several, the one that changed least between the arms is the least likely to have regressed.
    return min(found, key=lambda each: abs(each.loads[0].mean() - each.loads[1].mean()), default=None)


def _spread(times: Floats) -> float:
    return float(np.std(np.log(times)))
