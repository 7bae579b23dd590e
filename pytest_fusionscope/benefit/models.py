"""The benefit models. Each gives the most that fusing one site can save."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.benefit.site import Site

Range = tuple[float, float]


@dataclass(frozen=True)
class BenefitModel:
    name: str
    # None where the site lacks the evidence that the model needs; never 0 for that.
    ceiling_us: Callable[[Site], float | None]
    # True if it rests on the device's peaks, and not on pipe counters.
    from_theory: bool = False
    # The low end of its range, as a share of the ceiling.
    low_end: float = 0.5

    def range_of(self, ceiling: float) -> Range:
        return self.low_end * ceiling, ceiling


def _removed_traffic_us(site: Site) -> float | None:
    internal = site.internal_us
    return None if internal is None else min(site.duration_us, sum(internal[0]) + sum(internal[1]))


def _above_the_fused_floor_us(site: Site) -> float | None:
    """The fused kernel pays one launch and its busiest pipe, and cannot beat its slowest member."""
    total, internal = site.pipes, site.internal_us
    if total is None or internal is None:
        return None
    loads, stores = internal
    busiest_pipe = max(total.vec, total.mac, total.load - sum(loads), total.store - sum(stores))
    slowest_member = max(
        kernel.duration_us - (0.0 if kernel.is_cube else load + store)
        for kernel, load, store in zip(site.kernels, loads, stores, strict=True)
    )
    return max(0.0, site.duration_us - max(site.launch_us + busiest_pipe, slowest_member))


def _above_theory_us(site: Site) -> float | None:
    known = [slack for slack in site.slack_us if slack is not None]
    if not known or site.peaks is None:
        return None
    overhead_us = site.launch_us if site.peaks.fixed_overhead_us is None else site.peaks.fixed_overhead_us
    return max(0.0, sum(known) - overhead_us)


BENEFIT_MODELS = [
    BenefitModel("L0", _removed_traffic_us),
    BenefitModel("L0+", _above_the_fused_floor_us),
    BenefitModel("L1", _above_theory_us, from_theory=True),
]


def model_named(name: str) -> BenefitModel:
    for model in BENEFIT_MODELS:
        if model.name == name:
            return model
    raise FusionscopeError(f"model must be one of {', '.join(m.name for m in BENEFIT_MODELS)}, not {name!r}")
