"""When a unit that could be built would not pay. Each check gives a refusal's code and reason, or None."""

from __future__ import annotations

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.vocabulary import RefusalCode
from pytest_fusionscope.benefit.classes import is_vector_saturated
from pytest_fusionscope.benefit.models import BenefitModel
from pytest_fusionscope.benefit.pricing import Price
from pytest_fusionscope.capture.kernels import Pipes

Grounds = tuple[RefusalCode, str]
# Refused for what they are, so that no figure of theirs can be claimed.
CANNOT_PAY = (RefusalCode.VECTOR_SATURATED, RefusalCode.AT_BANDWIDTH_FLOOR)


def is_saturated(pipes: Pipes, duration_us: float) -> bool:
    """Work that is mostly launches gains by fusing, however busy the vector unit is while it runs."""
    return is_vector_saturated(pipes) and pipes.core >= duration_us / 2


def against_site(price: Price, model: BenefitModel, settings: Settings) -> Grounds | None:
    """What rules a site out whatever its size."""
    site = price.site
    floor, margin = site.bandwidth_floor_us, settings.theory_margin_pct / 100
    if floor and abs(site.duration_us - floor) <= margin * floor:
        reason = f"its {site.duration_us:.1f} us is already the {floor:.1f} us that its external bytes need"
        return RefusalCode.AT_BANDWIDTH_FLOOR, f"unreachable: {reason}"
    if model.name not in price.ceilings_us:
        if model.from_theory:
            reason = "every member has unknown shapes or beats theory (cache); use L0+, or larger sizes"
            return RefusalCode.UNANCHORED, f"unanchored: {reason}"
        blind = ", ".join(kernel.op for kernel in site.kernels if not kernel.pipes)
        return RefusalCode.NO_COUNTERS, f"{blind} has no usable pipe counters; collect again"
    if site.pipes and is_saturated(site.pipes, site.duration_us):
        vec, load = site.pipes.vec / site.pipes.core, site.pipes.load / site.pipes.core
        return RefusalCode.VECTOR_SATURATED, f"vec {vec:.2f} and mte2 {load:.2f} leave no traffic to remove"
    return None


def against_size(
    figure: str, ceiling_pct: float, block_us: float, noise_us: float | None, settings: Settings
) -> Grounds | None:
    """Too small a share of its block, or within the block's noise. `figure` says what the ceiling is of."""
    ceiling_us = ceiling_pct / 100 * block_us
    what = f"its {figure} of {ceiling_us:.1f} us ({ceiling_pct:.2f}% of the block)"
    if ceiling_pct < settings.min_share_pct or not ceiling_pct:
        return RefusalCode.BELOW_SHARE, f"{what} is under {settings.min_share_pct:g}%"
    if noise_us is not None and ceiling_us < noise_us:
        reason = f"{what} is indistinguishable from the block's noise of {noise_us:.1f} us"
        return RefusalCode.INDISTINGUISHABLE, reason
    return None
