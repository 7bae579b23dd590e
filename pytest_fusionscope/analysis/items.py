"""The plan, as frozen values. Times are microseconds a step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.analysis.shapes import Shape
from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.base.vocabulary import Evidence, ItemKind
from pytest_fusionscope.benefit.models import Range
from pytest_fusionscope.catalogue.snippets import Snippet


@dataclass(frozen=True, kw_only=True)
class Total:
    # Device time alone, as `likely_us` and `step_pct` are.
    saved_us: Range
    likely_us: float
    # The idle gaps before the calls that go: the most that the host can give back.
    host_us: float
    step_pct: Range


class SiteSnippet(NamedTuple):
    # The 0-based data rows of the first site that it is for.
    rows: tuple[int, ...]
    snippet: Snippet


@dataclass(frozen=True, eq=False, kw_only=True)
class Item(Total):
    kind: ItemKind
    title: str
    snippet: str
    operator: str | None
    call: str | None
    # The code for each place in a block, which `snippet` joins.
    site_snippets: tuple[SiteSnippet, ...] = field(repr=False)
    # Of its first site. `chains` has every spelling, each joined by "+".
    members: tuple[str, ...]
    chains: tuple[str, ...]
    # 0-based data rows, a line for each site. Shorter sites are filled up with -1.
    row_matrix: np.ndarray = field(repr=False)
    conditions: tuple[str, ...]
    # Most of it runs under a collective that outlasts it, so its device time may gain the step nothing.
    is_hidden: bool
    members_us: float
    estimated_by: str
    evidence: tuple[Evidence, ...]
    function: str | None
    module: str | None
    file: str | None
    line: int | None
    # Pairs of indices into `members`, the writer first, and each member's result as text ("" if unknown).
    links: tuple[tuple[int, int], ...]
    member_shapes: tuple[str, ...]
    # The heaviest first.
    shapes: tuple[Shape, ...]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.shapes[0].inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.shapes[0].outputs


@dataclass(frozen=True)
class Plan:
    items: tuple[Item, ...]
    total: Total
