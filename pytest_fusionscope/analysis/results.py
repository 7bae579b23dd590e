"""The analysis, as frozen values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.analysis.items import Plan
from pytest_fusionscope.analysis.step_account import StepAccount, TopKernel
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.vocabulary import Chip, Evidence, RefusalCode, Rule
from pytest_fusionscope.benefit.models import Range
from pytest_fusionscope.capture.kernels import Pipes
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.catalogue.ready_made import ReadyMade
from pytest_fusionscope.catalogue.snippets import Snippet
from pytest_fusionscope.dataflow.graph import Members

# The `table` of a chain that only the user named.
NOT_IN_PLAN = 0
_SAMPLE_SITES = 16


@dataclass(frozen=True)
class Advice:
    action: str
    text: str
    # Per site: the time of the kernels that would no longer run.
    removes_us: float | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Proposal:
    """Kernels proposed as one, at every place in a block where that sequence stands.

    Times are per site. Percentages are totals in the block, and in table 2 increments. None is unknown.
    """

    name: str
    members: tuple[str, ...]
    table: int
    # The rules that drew its sites. It has none if it could never be built.
    rules: tuple[Rule, ...] = ()
    view: BlockView = field(repr=False)
    sites: tuple[Members, ...] = field(repr=False)
    # The members as fusion_scope.md lists them: in table 2, an earlier row's name stands for its kernels.
    parts: tuple[str, ...] = ()
    reason: str = ""
    evidence: tuple[Evidence, ...] = ()
    pattern: str | None = None
    # The label of the operator that replaces it. An extension's is any text, and has no `ready_made`.
    operator: str | None = None
    ready_made: ReadyMade | None = None
    conditions: tuple[str, ...] = ()
    nearest_miss: str | None = None
    function: str | None = None
    modules: tuple[str, ...] = ()
    hazards: tuple[str, ...] = ()
    advice: tuple[Advice, ...] = ()
    duration_us: float | None = None
    saved_us: Mapping[str, Range] = field(default_factory=dict)
    benefit_pct: Range | None = None
    step_pct: Range | None = None
    unit_class: str | None = None
    memory_bound: float | None = None
    pipes: Pipes | None = None
    idle_gap_us: float | None = None
    bandwidth_floor_us: float | None = None
    unanchored_pct: float | None = None
    # Under L1: the part of the ceiling that is the Cube's own distance from theory.
    cube_slack_us: float | None = None

    @property
    def block(self) -> str:
        return self.view.block.name

    @property
    def chain(self) -> str:
        return "+".join(self.members)

    @property
    def count(self) -> int:
        return len(self.sites)

    @property
    def rule(self) -> str:
        return "/".join(self.rules)

    @property
    def action(self) -> str:
        return self.advice[0].action if self.advice else "fuse"

    @cached_property
    def row_matrix(self) -> np.ndarray:
        return self.view.rows(self.sites)

    @property
    def rows(self) -> list[list[int]]:
        """For each site in the capture, its members' 0-based data rows."""
        return list(self.row_matrix.tolist())

    @property
    def first_rows(self) -> np.ndarray:
        """The same for a few sites only, in the first repeat."""
        sites = self.sites[:_SAMPLE_SITES]
        return np.asarray(self.view.capture.table.row[self.view.positions(sites)[: len(sites)]])


@dataclass(frozen=True, eq=False, kw_only=True)
class Unit(Proposal):
    """A proposal that stands."""

    code: None = None

    @property
    def recommended(self) -> bool:
        return self.table != NOT_IN_PLAN

    def refused(self, code: RefusalCode, reason: str) -> Refusal:
        kept = {each.name: getattr(self, each.name) for each in fields(Proposal) if each.name != "reason"}
        return Refusal(**kept, code=code, reason=reason)


@dataclass(frozen=True, eq=False, kw_only=True)
class Refusal(Proposal):
    """A proposal that was turned down, with whatever figures are known. `reason` is the evidence."""

    code: RefusalCode
    # For a rival: who holds the shared kernels, and the ceiling of what is left.
    rival_of: tuple[str, ...] = ()
    residual_us: float | None = None
    recommended = False


@dataclass(frozen=True)
class AlreadyFused:
    """Rule 6: a kernel that already fuses a stretch."""

    op: str
    count: int
    at_every_site: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class RecognisedOperator:
    """The sites in one block of a ready-made operator, or of its nearest miss."""

    view: BlockView = field(repr=False)
    ready_made: ReadyMade
    members: tuple[str, ...]
    sites: tuple[Members, ...] = field(repr=False)
    # Of its weakest link.
    evidence: Evidence
    conditions: tuple[str, ...]
    # One for each site. They differ only in the recorded tensors that they are bound to.
    snippets: tuple[Snippet, ...]
    # Set if the operator does not fit, and so must not be named as a replacement.
    nearest_miss: str | None
    # Whether it fits, and shares no kernel with another such operator or another unit of table 1.
    exclusive: bool
    # Indices into `members` of the kernels that its call still launches.
    still_run: tuple[int, ...]
    # The row of table 1 that has the same kernels.
    unit: str | None

    @property
    def fits(self) -> bool:
        return self.nearest_miss is None

    @property
    def is_backward(self) -> bool:
        """These sites are the operator's backward pass, which goes away when its forward is called."""
        return self.ready_made.motif.is_backward

    @property
    def count(self) -> int:
        return len(self.sites)

    @property
    def duration_us(self) -> float:
        """Its members' time, per site."""
        kernels = self.view.graph.kernels
        return sum(kernels[member].duration_us for site in self.sites for member in site) / self.count

    @cached_property
    def row_matrix(self) -> np.ndarray:
        return self.view.rows(self.sites)


@dataclass(frozen=True)
class UnknownOperator:
    op: str
    # Of the capture's compute time.
    time_pct: float | None


@dataclass(frozen=True, eq=False)
class BlockPlan:
    view: BlockView = field(repr=False)
    units: tuple[Unit, ...]
    refusals: tuple[Refusal, ...]
    carried: tuple[AlreadyFused, ...]
    operators: tuple[RecognisedOperator, ...]
    # What a person would call it, such as "forward layer".
    label: str = ""

    @property
    def name(self) -> str:
        return self.view.block.name

    @property
    def kernels(self) -> int:
        return len(self.view.graph)

    @property
    def count(self) -> int:
        return len(self.view.block.rows)

    @property
    def compute_us(self) -> float:
        """One repeat: the sum of its kernels' medians."""
        return self.view.compute_us

    def rivals_of(self, unit: Unit) -> list[Refusal]:
        return [refusal for refusal in self.refusals if unit.name in refusal.rival_of]


@dataclass(frozen=True, eq=False)
class Analysis:
    capture: Capture
    configuration: Configuration
    blocks: tuple[BlockPlan, ...]
    findings: tuple[Finding, ...]
    # Of the capture's compute time; known only with peaks.
    unanchored_pct: float | None = None
    chip: Chip | None = None
    # None where the capture has lost its order, or holds no compute.
    step: StepAccount | None = None
    top_kernels: tuple[TopKernel, ...] = ()
    plan: Plan | None = None
    # The share of compute kernels that a recording explains. None without one.
    aligned_pct: float | None = None

    @property
    def settings(self) -> Settings:
        return self.configuration.settings

    @property
    def priced(self) -> bool:
        return self.capture.qualified and not self.settings.structure_only

    @property
    def drawn(self) -> bool:
        """An unqualified capture gets units only when structure alone is asked for."""
        return self.capture.qualified or self.settings.structure_only

    @property
    def model(self) -> str | None:
        return self.settings.model if self.priced else None

    @property
    def units(self) -> list[Unit]:
        return [unit for block in self.blocks for unit in block.units]

    @property
    def refusals(self) -> list[Refusal]:
        return [refusal for block in self.blocks for refusal in block.refusals]
