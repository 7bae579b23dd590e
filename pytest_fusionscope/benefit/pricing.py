"""What one site can save, under every model that has the evidence."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from pytest_fusionscope.benefit.models import BenefitModel
from pytest_fusionscope.benefit.site import Site


@dataclass(slots=True)
class Price:
    site: Site
    # By model name. A model that lacks its evidence is absent, never 0.
    ceilings_us: dict[str, float]


def price(site: Site, models: Iterable[BenefitModel]) -> Price:
    return Price(site, {model.name: us for model in models if (us := model.ceiling_us(site)) is not None})
