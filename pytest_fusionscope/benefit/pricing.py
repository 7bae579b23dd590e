"""What one site can save, under every model that has the evidence."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from pytest_fusionscope.benefit.models import BenefitModel
from pytest_fusionscope.benefit.site import Site
from pytest_fusionscope.capture.kernels import Pipes


@dataclass(frozen=True, slots=True)
class Price:
    duration_us: float
    # By model name. A model that lacks its evidence is absent, never 0.
    ceilings_us: dict[str, float]
    pipes: Pipes | None
    bandwidth_floor_us: float | None
    # The time of the members that have no theory.
    unanchored_us: float
    # A Cube's own distance from theory, which fusing alone does not remove.
    cube_slack_us: float


def price(site: Site, models: Iterable[BenefitModel]) -> Price:
    ceilings = ((model.name, model.ceiling_us(site)) for model in models)
    members = list(zip(site.kernels, site.slack_us, strict=True))
    external_bytes = site.external_bytes if site.peaks else None
    return Price(
        site.duration_us,
        {name: ceiling for name, ceiling in ceilings if ceiling is not None},
        site.pipes,
        site.peaks.memory_us(external_bytes) if site.peaks and external_bytes is not None else None,
        sum(kernel.duration_us for kernel, slack in members if slack is None),
        sum(slack or 0.0 for kernel, slack in members if kernel.is_cube),
    )
