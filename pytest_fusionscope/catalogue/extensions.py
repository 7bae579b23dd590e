"""The built-in operator families, together with what extensions add."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.catalogue.extension_types import CaptureReader
from pytest_fusionscope.catalogue.operators import family_of, listed_family, stem
from pytest_fusionscope.catalogue.ready_made import Entries


@dataclass(frozen=True)
class Catalogue:
    entries: Entries = ()
    readers: tuple[CaptureReader, ...] = ()
    added_families: Mapping[str, OpFamily] = field(default_factory=dict)

    def family(self, op: str) -> OpFamily:
        return self.added_families.get(stem(op)) or family_of(op)

    def lists(self, op: str) -> bool:
        """Whether a table gives its family, and not a guess from its name."""
        return stem(op) in self.added_families or listed_family(op) is not None
