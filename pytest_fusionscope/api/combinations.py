"""`combine`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from pytest_fusionscope.api.workspace import Where, Workspace
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.report.documents import Json, document, document_text
from pytest_fusionscope.report.review_text import combination_text
from pytest_fusionscope.review.combinations import measure
from pytest_fusionscope.review.results import Combination


class CombinationResult:
    """Microseconds are ceilings per repeat of the block if predicted, and savings per step if measured.

    Public: the attributes below, `holds` and `to_json`.
    """

    def __init__(self, combination: Combination, claim_us: float | None = None) -> None:
        holds = None if claim_us is None else combination.supports(claim_us)
        self._report = report = replace(combination, claim_us=claim_us, claim_holds=holds)
        self.singles_us = report.singles_us
        self.residual_us = report.residual_us
        self.combined_us = report.combined_us
        self.combined_pct = report.combined_pct
        self.shared_sites = report.shared_sites
        self.additive = report.additive

    @property
    def holds(self) -> bool:
        """Whether `fusionscope combine` exits 0."""
        return self._report.claim_holds is not False

    def to_json(self) -> Json:
        """What `fusionscope combine --json` prints."""
        return document(self._report)

    def json_text(self) -> str:
        return document_text(self._report)

    def supports_pct(self, claimed_pct: float) -> bool:
        return self._report.supports(claimed_pct / 100 * self._report.total_us)

    def __repr__(self) -> str:
        return combination_text(self._report)


def combine(
    base: Where,
    arms: Mapping[str, Where],
    combined: Where,
    *,
    claim_us: float | None = None,
    extensions: Iterable[object] = (),
    **settings: Any,
) -> CombinationResult:
    """Measure whether gains add up. Each of `arms` has one candidate applied, and `combined` has all."""
    return combine_in(Workspace(settings, extensions), base, arms, combined, claim_us)


def combine_in(
    workspace: Workspace,
    base: Where,
    arms: Mapping[str, Where],
    combined: Where,
    claim_us: float | None = None,
) -> CombinationResult:
    if not isinstance(arms, Mapping):
        raise FusionscopeError(f"arms must map each candidate's name to its capture, not {arms!r}")
    configuration = workspace.configuration
    singles = {name: workspace.captures(where) for name, where in arms.items()}
    measured = measure(workspace.captures(base), singles, workspace.captures(combined), configuration)
    return CombinationResult(measured, claim_us)
