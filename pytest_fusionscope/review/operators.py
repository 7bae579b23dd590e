"""What each operator launches and takes in a step, before and after."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from pytest_fusionscope.capture.table import column_medians
from pytest_fusionscope.review import thresholds
from pytest_fusionscope.review.pairing import Pairing
from pytest_fusionscope.review.ranks import View
from pytest_fusionscope.review.results import OperatorDiff
from pytest_fusionscope.review.samples import LEFT_OUT


def operator_diff(pairing: Pairing, view: View, noise_us: float) -> tuple[OperatorDiff, ...]:
    """The largest change first. Both arms' steps are weighted as the before arm runs them."""
    strata = [each.strata[each.strata != LEFT_OUT] for each in view.of(pairing.samples(lambda g: g.span_us))]
    size = max(int(own.max(initial=0)) for own in pairing.strata.values()) + 1
    old, new = (np.bincount(own, minlength=size) for own in strata)
    shares = old * (new > 0) / max((old * (new > 0)).sum(), 1)
    # By operator, a row of calls and a row of times.
    figures: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, 2)))
    for side, steps in enumerate((old, new)):
        for group in pairing.groups(side):
            kept = (pairing.strata[group] != LEFT_OUT) & np.isin(group.capture_numbers, view.captures[side])
            weights = (shares / np.maximum(steps, 1))[pairing.strata[group][kept]]
            if not weights.sum():
                continue
            durations = group.matrix(lambda capture, rows: capture.duration_us[rows])[kept]
            times = weights @ durations if group.varies.any() else weights.sum() * column_medians(durations)
            labels = group.known.label[group.kinds[0]]
            calls, totals = np.bincount(labels), np.bincount(labels, times)
            for label in np.flatnonzero(calls).tolist():
                figures[group.known.labels[label].op][:, side] += weights.sum() * calls[label], totals[label]
    found = (_diff(op, own[0].tolist(), own[1].tolist(), noise_us) for op, own in figures.items())
    return tuple(sorted(found, key=lambda each: (-abs(each.time_us[1] - each.time_us[0]), each.op)))


def _diff(op: str, calls: list[float], times: list[float], noise_us: float) -> OperatorDiff:
    """`noise_us` is that of the step's compute."""
    old, new = map(_count, calls)
    moved = old != new or abs(times[1] - times[0]) > max(noise_us / 2, thresholds.PART_MOVES * times[0])
    return OperatorDiff(op=op, calls=(old, new), time_us=(times[0], times[1]), moved=moved)


def _count(calls: float) -> float:
    calls = round(calls, 6)
    return int(calls) if calls.is_integer() else calls
