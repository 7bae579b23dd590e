"""The Amdahl check: removing traffic should save the same percentage at every size."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.verdicts import Outcome
from pytest_fusionscope.review.comparison import Compared
from pytest_fusionscope.review.results import SizeCheck


def check_sizes(pairs: Sequence[Compared]) -> SizeCheck:
    if len(pairs) < 2:
        raise FusionscopeError("the Amdahl check takes a before and an after arm at two or more sizes")
    for comparison in (each.comparison for each in pairs):
        if comparison.outcome is Outcome.UNKNOWN or not comparison.step_us[0]:
            raise FusionscopeError(
                f"{comparison.before[0]} and {comparison.after[0]} do not compare; review that pair first"
            )
    ordered = sorted(pairs, key=lambda each: each.step.compute.before)
    sizes = [
        (each.comparison.before[0], each.step.compute.before, 100 * each.saved_us / each.step.compute.before)
        for each in ordered
    ]
    shares = [share for _, _, share in sizes]
    noise_pct = max(100 * each.step.compute.noise / each.step.compute.before for each in ordered)
    allowed = max(noise_pct, ordered[0].settings.size_tolerance_pct / 100 * max(map(abs, shares)))
    holds = max(shares) - min(shares) <= allowed
    figures = ", ".join(f"{share:.1f}% of {time_us:,.1f} us ({name})" for name, time_us, share in sizes)
    if holds:
        reading = "the saving keeps its percentage"
    elif shares[-1] < shares[0]:
        reading = (
            "the saving shrinks with size, so it is launch overhead and not traffic; do not extrapolate it"
        )
    else:
        reading = "the saving does not keep its percentage: at small sizes a fixed cost or the cache hides it"
    return SizeCheck(holds=holds, message=f"{reading}: {figures}")
