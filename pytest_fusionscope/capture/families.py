"""Each kernel's family, as a column of a capture."""

from __future__ import annotations

from typing import NamedTuple

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.table import Labels, Mask

FAMILIES = list(OpFamily)


def in_families(family: Labels, *wanted: OpFamily) -> Mask:
    return family.where(value in wanted for value in family.values)


class Strangers(NamedTuple):
    """What the counters and task types say of kernels that are known only by name."""

    uses_cube: Mask
    # Neither held nor crossed by a unit, since it may be attention or a collective.
    opaque: Mask
