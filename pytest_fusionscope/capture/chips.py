"""The chip that the user names, and the one that a report names."""

from __future__ import annotations

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.vocabulary import Chip


def chip_named(name: str) -> Chip:
    for chip in Chip:
        if name.upper() == chip:
            return chip
    raise FusionscopeError(f"chip must be one of {', '.join(Chip)}, not {name!r}")


def reported_chip(chips: tuple[Chip, ...]) -> Chip | None:
    """An A3 reports itself as an A2. Any other choice of chips names none."""
    return chips[0] if len(chips) == 1 or chips == (Chip.A2, Chip.A3) else None
