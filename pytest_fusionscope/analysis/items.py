"""What there is to act on: the plan's items, and the step's stalls. Times are microseconds a step."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from msgspec import field

from pytest_fusionscope.base.fields import NotInJson, Result
from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.base.vocabulary import Evidence, ItemKind, StallKind
from pytest_fusionscope.benefit.models import Range
from pytest_fusionscope.catalogue.snippets import Snippet


class TensorType(Result, frozen=True, kw_only=True):
    shape: tuple[int, ...] | None
    dtype: str | None


@lru_cache(maxsize=2**12)
def type_of(tensor: Tensor) -> TensorType:
    return TensorType(shape=tensor.shape, dtype=tensor.dtype or None)


class Shape(Result, frozen=True, kw_only=True):
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    # A step's sites with these tensors, and their kernels' time.
    calls: float
    time_us: float


class SiteSnippet:
    """The code for one site, bound to its recorded tensors. Those stay in the process that read them."""

    __slots__ = ("rows", "snippet")

    def __init__(self, rows: tuple[int, ...], snippet: Snippet) -> None:
        # The 0-based data rows of the site's first run.
        self.rows = rows
        self.snippet = snippet


class Total(Result, frozen=True, kw_only=True):
    # Device time alone, as `likely_us` and `step_pct` are.
    saved_us: Range
    likely_us: float
    # The idle gaps before the calls that go: the most that the host can give back.
    host_us: float
    step_pct: Range


class Item(Total, frozen=True, kw_only=True):
    kind: ItemKind
    title: str
    # Of its first site. `chains` has every spelling, each joined by "+".
    members: tuple[str, ...]
    chains: NotInJson[tuple[str, ...]]
    operator: str | None
    call: str | None
    conditions: tuple[str, ...]
    snippet: str
    # Of a call or a removal: the code for each place in a block, which `snippet` joins.
    site_snippets: NotInJson[tuple[SiteSnippet, ...]]
    members_us: float
    estimated_by: str
    # Most of it runs under a collective that outlasts it, so its device time may gain the step nothing.
    is_hidden: NotInJson[bool]
    evidence: tuple[Evidence, ...]
    function: str | None
    module: str | None
    file: str | None
    line: int | None
    # Pairs of indices into `members`, the writer first, and each member's result as text ("" if unknown).
    links: NotInJson[tuple[tuple[int, int], ...]]
    member_shapes: NotInJson[tuple[str, ...]]
    # Those of the first of `shapes`, which is the heaviest.
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    shapes: tuple[Shape, ...]
    # A step's sites at shapes that are too many to be listed.
    unlisted_calls: float
    # 0-based data rows, a line for each site. Shorter sites are filled up with -1.
    row_matrix: np.ndarray = field(name="rows")
    # Of a removal: the capture positions that no longer run, in a matrix for each place in the model.
    gone: NotInJson[tuple[np.ndarray, ...]] = ()

    def __repr__(self) -> str:
        return f"<{self.kind}: {self.title}>"

    def is_named(self, text: str) -> bool:
        """By its title, its members, its operator or its call, in any letter case and spacing."""
        calls = (self.call or "").split(", ")
        names = [self.title, *self.chains, self.operator, *calls, *(c.rsplit(".", 1)[-1] for c in calls)]
        return _key(text) in map(_key, filter(None, names))

    @property
    def rows(self) -> list[list[int]]:
        return row_lists(self.row_matrix)

    @property
    def sites(self) -> int:
        return len(self.row_matrix)

    @property
    def first_row(self) -> int:
        return int(self.row_matrix[0, 0])


def row_lists(rows: np.ndarray) -> list[list[int]]:
    """Without the -1 that fills up a site that is shorter than the others."""
    lists: list[list[int]] = rows.tolist()
    return [[row for row in site if row >= 0] for site in lists] if (rows < 0).any() else lists


def _key(text: str) -> str:
    """A call in place, such as `_foreach_mul_`, goes by its plain name too."""
    return "".join(text.lower().split()).rstrip("_")


@dataclass(frozen=True)
class Stall:
    kind: StallKind
    # A step.
    time_us: float
    # How often it happens in all the steps, and the first rows: the launches, or the kernels after the gaps.
    count: int
    rows: tuple[int, ...]
    what: str
    advice: str
