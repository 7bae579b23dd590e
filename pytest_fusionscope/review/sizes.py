"""The Amdahl check: removing traffic should save the same percentage at every size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.verdicts import Outcome
from pytest_fusionscope.review.results import Comparison


@dataclass(frozen=True)
class SizeCheck:
    # By the before arm's id: the step's time before, and the percentage saved.
    sizes: tuple[tuple[str, float, float], ...]
    holds: bool
    message: str


def check_sizes(comparisons: Sequence[Comparison]) -> SizeCheck:
    if len(comparisons) < 2:
        raise FusionscopeError("the Amdahl check takes a before and an after arm at two or more sizes")
    for each in comparisons:
        if each.outcome is Outcome.UNKNOWN or not each.step.before:
            raise FusionscopeError(
                f"{each.before_ids[0]} and {each.after_ids[0]} do not compare; review that pair first"
            )
    ordered = sorted(comparisons, key=lambda each: each.step.before)
    sizes = tuple(
        (each.before_ids[0], each.step.before, 100 * each.step.saved / each.step.before) for each in ordered
    )
    shares = [share for _, _, share in sizes]
    noise_pct = max(100 * each.step.noise / each.step.before for each in ordered)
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
    return SizeCheck(sizes, holds, f"{reading}: {figures}")
