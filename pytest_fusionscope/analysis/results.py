"""An analysis, as users get it and as every report reads it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import field
from msgspec.structs import replace

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.items import Item, SiteSnippet, Total
from pytest_fusionscope.analysis.step_account import StepAccount, TopKernel
from pytest_fusionscope.base.fields import InJsonIfSet, NotInJson, Result
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.peaks import Peaks
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.tensors import describe
from pytest_fusionscope.base.vocabulary import Chip, Evidence, OpFamily, RefusalCode
from pytest_fusionscope.benefit.models import Range
from pytest_fusionscope.capture.kernels import Kernel, Pipes
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.sources import is_listed
from pytest_fusionscope.dataflow.graph import Members

# The `table` of a chain that only the user named.
NOT_IN_PLAN = 0


class Advice(Result, frozen=True, kw_only=True):
    action: str
    text: str
    # Per site: the time of the kernels that would no longer run.
    removes_us: float | None


class Rival(Result, frozen=True, kw_only=True):
    members: tuple[str, ...]
    residual_us: float | None

    @property
    def chain(self) -> str:
        return "+".join(self.members)


class KernelGroup(Result, frozen=True, kw_only=True, eq=False):
    """Kernels that might become one, at every place in a block where that sequence stands.

    Times are per site. Percentages are totals in the block, and in table 2 increments. None is unknown.
    """

    name: str
    members: tuple[str, ...]
    table: int
    count: int
    benefit_pct: Range | None = None
    saved_us: dict[str, Range] = field(default_factory=dict)
    pattern: str | None = None
    function: str | None = None
    modules: tuple[str, ...] = ()
    advice: tuple[Advice, ...] = ()
    # The rank, from 1, of the plan's item that holds all the kernels of one of its sites.
    item: int | None = None
    # For each site in the capture, its members' 0-based data rows.
    row_matrix: np.ndarray = field(name="rows")
    block: NotInJson[str]
    # Positions in its block's graph.
    sites: NotInJson[tuple[Members, ...]]

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.chain} in {self.block}>"

    @property
    def chain(self) -> str:
        return "+".join(self.members)

    @property
    def rows(self) -> list[list[int]]:
        return list(self.row_matrix.tolist())

    @property
    def first_row(self) -> int:
        return int(self.row_matrix[0, 0])


class Unit(KernelGroup, frozen=True, kw_only=True):
    """A group that stands."""

    # The members as fusion_scope.md lists them: in table 2, an earlier row's name stands for its kernels.
    parts: tuple[str, ...]
    step_pct: Range | None = None
    duration_us: float | None = None
    idle_gap_us: float | None = None
    bandwidth_floor_us: float | None = None
    unanchored_pct: float | None = None
    # Under L1: the part of the ceiling that is the Cube's own distance from theory.
    cube_slack_us: float | None = None
    # The rules that drew its sites, joined by "/".
    rule: str
    unit_class: str | None = field(name="class", default=None)
    memory_bound: float | None = None
    evidence: tuple[Evidence, ...]
    # The label of the operator that replaces it, and its kernel type alone.
    operator: str | None
    operator_name: NotInJson[str | None]
    conditions: tuple[str, ...]
    nearest_miss: str | None
    action: str
    hazards: tuple[str, ...]
    rivals: tuple[Rival, ...] = ()
    code: NotInJson[None] = None
    reason: NotInJson[str] = ""
    pipes: NotInJson[Pipes | None] = None

    @property
    def recommended(self) -> bool:
        return self.table != NOT_IN_PLAN


class Refusal(KernelGroup, frozen=True, kw_only=True):
    """A group that was turned down, with whatever figures are known.

    Its rows are those of a few sites in the first repeat, since a long capture has very many refusals.
    """

    code: RefusalCode
    reason: str = field(name="evidence")
    # For a rival: who holds the shared kernels, and the ceiling of what is left.
    rival_of: tuple[str, ...] = ()
    residual_us: float | None = None
    parts: NotInJson[tuple[str, ...]]
    step_pct: NotInJson[Range | None] = None
    # Empty if no rule drew it, so that it could never be built, or if it was too brief to be priced.
    rule: NotInJson[str] = ""

    @property
    def recommended(self) -> bool:
        return False


class AlreadyFused(Result, frozen=True, kw_only=True):
    """Rule 6: a kernel that already fuses a stretch."""

    op: str
    count: int
    at_every_site: bool


class RecognisedOperator(Result, frozen=True, kw_only=True):
    """The sites in one block of a ready-made operator, or of its nearest miss."""

    pattern: str
    # None for a near miss, which must not be named as a replacement.
    operator: str | None
    call: str | None
    snippet: str | None
    conditions: tuple[str, ...]
    nearest_miss: str | None
    members: tuple[str, ...]
    count: int
    # Its members' time, per site.
    duration_us: float
    # Of its weakest link.
    evidence: Evidence
    # These sites are the operator's backward pass, which goes away when its forward is called.
    is_backward: bool
    # Whether it fits, and shares no kernel with another such operator or another unit of table 1.
    exclusive: bool
    # The row of table 1 that has the same kernels.
    unit: str | None
    row_matrix: np.ndarray = field(name="rows")
    # The operator's kernel type, whether it fits or not.
    kernel: NotInJson[str]
    # It is one of several ways to treat its kernels, and so may lose its place in the plan to a rival.
    is_alternative: NotInJson[bool]
    site_snippets: NotInJson[tuple[SiteSnippet, ...]]

    @property
    def fits(self) -> bool:
        return self.nearest_miss is None

    @property
    def first_row(self) -> int:
        return int(self.row_matrix[0, 0])

    @property
    def total_us(self) -> float:
        return self.duration_us * len(self.row_matrix)


class UnknownOperator(Result, frozen=True, kw_only=True):
    op: str
    # Of the capture's compute time.
    time_pct: float | None


class ShownKernel(Result, frozen=True, kw_only=True):
    name: str
    op: str
    family: OpFamily
    duration_us: float
    inputs: str
    outputs: str
    # Whether compute waits for communication just before it.
    waits: bool
    # The rank in the plan, from 1, of the item that holds it.
    item: int | None

    @staticmethod
    def of(kernel: Kernel, *, waits: bool = False, item: int | None = None) -> ShownKernel:
        return ShownKernel(
            name=kernel.name,
            op=kernel.op,
            family=kernel.family,
            duration_us=kernel.duration_us,
            inputs=describe(kernel.inputs),
            outputs=describe(kernel.outputs),
            waits=waits,
            item=item,
        )


class AnalysedBlock(Result, frozen=True, kw_only=True):
    name: str
    # What a person would call it, such as "forward layer".
    label: str
    kernels: int
    count: int
    # One repeat: the sum of its kernels' medians, less those that wait for peers.
    compute_us: float
    noise_us: float | None
    shapes_vary: bool
    carried: tuple[AlreadyFused, ...]
    units: tuple[Unit, ...]
    refusals: tuple[Refusal, ...]
    operators: tuple[RecognisedOperator, ...]
    # Its first kernels. Only the blocks that a page shows have them.
    timeline: NotInJson[tuple[ShownKernel, ...]]

    @property
    def total_us(self) -> float:
        return self.count * self.compute_us

    @property
    def kernels_after(self) -> int:
        return self.kernels - sum(unit.count * (len(unit.parts) - 1) for unit in self.units)


class Qualification(Result, frozen=True, kw_only=True):
    """A capture that cannot be read has its `id` and `error` alone."""

    id: str
    error: InJsonIfSet[str | None] = None
    backend: str | None = None
    file: str | None = None
    rows: int | None = None
    compute_us: float | None = None
    qualified: bool = False
    findings: tuple[Finding, ...] = ()
    # Whether the setting `allow_unqualified` lists it.
    allowed: NotInJson[bool] = False


def qualification_of(capture: Capture, settings: Settings) -> Qualification:
    return Qualification(
        id=capture.id,
        backend=capture.backend.name,
        file=capture.file_label,
        rows=capture.rows,
        compute_us=capture.compute_us,
        qualified=capture.qualified,
        findings=capture.findings,
        allowed=is_listed(capture.id, capture.root, settings.allow_unqualified),
    )


class Analysis(Qualification, frozen=True, kw_only=True):
    rules_version: int | None = None
    # None if nothing is priced.
    model: str | None = None
    # Of the capture's compute time; known only with peaks.
    unanchored_pct: float | None = None
    chip: Chip | None = None
    # The share of compute kernels that a recording explains. None without one.
    aligned_pct: float | None = None
    # None where the capture has lost its order, or holds no compute.
    step: StepAccount | None = None
    top_kernels: tuple[TopKernel, ...] = ()
    plan: tuple[Item, ...] = ()
    total: Total | None = None
    unknown_operators: tuple[UnknownOperator, ...] = ()
    blocks: tuple[AnalysedBlock, ...] = ()
    # An unqualified capture gets units only when structure alone is asked for.
    drawn: NotInJson[bool] = False
    from_theory: NotInJson[bool] = False
    peaks: NotInJson[Peaks | None] = None
    # The types of its compute kernels, by which ranks are grouped.
    operators: NotInJson[tuple[str, ...]] = ()
    # What the check of the finished plan against the capture's own rows found.
    problems: NotInJson[tuple[str, ...]] = ()

    def __repr__(self) -> str:
        return f"<analysis of {self.id}: {self.error or f'{len(self.units)} units'}>"

    @property
    def units(self) -> list[Unit]:
        return [unit for block in self.blocks for unit in block.units]

    @property
    def refusals(self) -> list[Refusal]:
        return [refusal for block in self.blocks for refusal in block.refusals]

    def portable(self) -> Analysis:
        """For another process: without the snippets' bindings to the recording."""
        blocks = (
            replace(block, operators=tuple(replace(found, site_snippets=()) for found in block.operators))
            for block in self.blocks
        )
        plan = (replace(item, site_snippets=()) for item in self.plan)
        return replace(self, blocks=tuple(blocks), plan=tuple(plan))


@dataclass(frozen=True, eq=False)
class BlockPlan:
    """A block's tables, with the graph in which a chain that they lack can be priced."""

    view: BlockView
    units: tuple[Unit, ...]
    refusals: tuple[Refusal, ...]

    @property
    def name(self) -> str:
        return self.view.block.name

    @property
    def count(self) -> int:
        return len(self.view.block.rows)

    @property
    def compute_us(self) -> float:
        return self.view.compute_us


class Located(NamedTuple):
    """A unit or a refusal, with the block that its sites are in."""

    view: BlockView
    group: Unit | Refusal
