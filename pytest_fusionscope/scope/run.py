"""What is known of the whole capture, and what is looked for in it."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.catalogue.extensions import Catalogue
from pytest_fusionscope.catalogue.motifs.removals import REMOVALS
from pytest_fusionscope.catalogue.ready_made import Entries, Motif, ReadyMade


@dataclass(frozen=True)
class Run:
    chips: tuple[Chip, ...]
    trains: bool
    catalogue: Catalogue
    # Each motif with its operators, in the order in which they are looked for.
    sought: dict[Motif, list[ReadyMade]]
    # Stretches inside a unit that are better removed.
    removals: tuple[Motif, ...]
    # The motifs of extensions.
    added: frozenset[Motif]

    @staticmethod
    def of(capture: Capture, catalogue: Catalogue, chip: Chip | None) -> Run:
        """An extension's motifs come before the backend's of their kind."""
        backend, added = capture.backend, _by_motif(catalogue.entries)
        removals = [motif for motif in added if motif.in_order and motif.in_order.kind == "advice"]
        sought = {motif: operators for motif, operators in added.items() if motif.becomes}
        sought |= _by_motif(backend.decomposed)
        sought |= {motif: operators for motif, operators in added.items() if motif not in removals}
        sought |= _by_motif(backend.composed)
        chips = (chip,) if chip else backend.chips(capture)
        return Run(chips, capture.trains, catalogue, sought, (*removals, *REMOVALS), frozenset(added))


def _by_motif(entries: Entries) -> dict[Motif, list[ReadyMade]]:
    operators: dict[Motif, list[ReadyMade]] = {}
    for entry in entries:
        if isinstance(entry, ReadyMade):
            operators.setdefault(entry.motif, []).append(entry)
        else:
            operators.setdefault(entry, [])
    return operators
