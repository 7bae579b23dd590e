"""FS301 to FS304: the rows of a fusion_scope.md against the capture that they describe."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.analysis.lookup import find_in_block, kernels_of, nearest
from pytest_fusionscope.analysis.other_drawings import ListedRow, unrefuted_lines
from pytest_fusionscope.analysis.pipeline import Workings, work_out
from pytest_fusionscope.analysis.results import BlockPlan, Located
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.base.progress import silent
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.benefit.models import RULES_VERSION, model_names
from pytest_fusionscope.benefit.thresholds import CANNOT_PAY
from pytest_fusionscope.capture.sources import Source
from pytest_fusionscope.catalogue.extensions import Catalogue
from pytest_fusionscope.gate import grammar as g
from pytest_fusionscope.gate.document import Cell, Document
from pytest_fusionscope.gate.members import member_name, members_of
from pytest_fusionscope.gate.structure_rules import declared
from pytest_fusionscope.gate.summary_rules import block_names, block_of


@dataclass(frozen=True)
class _Listed:
    line: int
    table: int
    ops: tuple[str, ...]
    located: Located
    # The ceiling of everything that it holds, earlier rows included.
    whole_pct: float


def against_profile(
    document: Document, profile: Path, sources: Sequence[Source], settings: Settings, catalogue: Catalogue
) -> Iterator[Finding]:
    workings = _workings(document, profile, sources, settings, catalogue)
    if findings := list(_against_the_plan(document, workings)):
        standing = set(unrefuted_lines(list(_rows(document, workings))))
        yield from (finding for finding in findings if finding.line not in standing)


def _rows(document: Document, workings: Workings) -> Iterator[ListedRow]:
    """The rows that are well formed, and say which block they are in."""
    spelled = {member_name(op): op for op in workings.capture.op.values}
    blocks, views = block_names(document), {plan.name: plan.view for plan in workings.blocks}
    listed: dict[str, ListedRow] = {}
    for table, line, cells in document.unit_rows():
        names = [member.name for member in members_of(cells[g.DETAIL])]
        view, count = views.get(block_of(cells[g.NOTE].text, blocks) or ""), cells[g.COUNT].text
        ends = g.valid_range(cells[g.BENEFIT].text)
        if not (view and ends and all(names) and g.POSITIVE_INTEGER.fullmatch(count)):
            continue
        parents = {name: listed[name] for name in names if table > 1 and name in listed}
        ops = tuple(op for n in names for op in (parents[n].ops if n in parents else [spelled.get(n, n)]))
        is_estimated = view.priced or cells[g.BENEFIT].text != g.NOT_ESTIMATED
        claimed_pct = max(0.0, ends[1].value - ends[1].rounding) if is_estimated else 0.0
        inside = [parents[name] for name in names if name in parents]
        claimed_pct += sum(each.claimed_pct / each.sites * min(each.sites, int(count)) for each in inside)
        row = listed[cells[g.NAME].text] = ListedRow(line, view, ops, int(count), claimed_pct, table > 1)
        yield row


def _against_the_plan(document: Document, workings: Workings) -> Iterator[Finding]:
    spelled = {member_name(op): op for op in workings.capture.op.values}
    blocks = block_names(document)
    listed: dict[str, _Listed] = {}
    holders: dict[str, list[_Listed]] = defaultdict(list)
    for table, line, cells in document.unit_rows():
        names = [member.name for member in members_of(cells[g.DETAIL])]
        if not all(names):
            continue
        parents = [listed[name] for name in names if table > 1 and name in listed]
        ops = tuple(
            op for n in names for op in (listed[n].ops if table > 1 and n in listed else [spelled.get(n, n)])
        )
        named = [plan for plan in workings.blocks if plan.name == block_of(cells[g.NOTE].text, blocks)]
        located = _best_match(named or workings.blocks, table, ops, cells)
        if located is None or (located.group.code and not located.group.rule):
            why = (
                located.group.reason
                if located
                else f"nearest: {', '.join(u.chain for u in nearest(workings.blocks, '+'.join(ops)))}"
            )
            message = (
                f"{'+'.join(ops)} is not a unit of {workings.capture.id} ({why}); list what the capture runs"
            )
            yield Finding("FS301", message, line=line, column=g.DETAIL)
            continue
        unit = located.group
        inherited = sum(p.whole_pct * min(1, unit.count / p.located.group.count) for p in parents)
        own_pct = 0.0 if unit.code in CANNOT_PAY or not unit.benefit_pct else unit.benefit_pct[1]
        # The plan's own table-2 figure is an increment already.
        ceiling_pct = own_pct if unit.table == 2 else max(0.0, own_pct - inherited)
        row = listed[cells[g.NAME].text] = _Listed(line, table, ops, located, ceiling_pct + inherited)
        yield from _figures(row, cells, ceiling_pct)
        yield from _rivals(row, holders[unit.block], parents)
        holders[unit.block].append(row)


def _workings(
    document: Document, profile: Path, sources: Sequence[Source], settings: Settings, catalogue: Catalogue
) -> Workings:
    written = (declared(document, "收益模型") or (0, ""))[1]
    model = max((name for name in model_names() if written.startswith(name)), key=len, default=None)
    # The first release accepted any text as the version, and knew only the first.
    version = re.match(r"[vV]?([0-9])\b", (declared(document, "规则版本") or (0, ""))[1])
    configuration = Configuration.of(
        settings.overridden(model=model, structure_only=not model),
        catalogue,
        min(int(version[1]), RULES_VERSION) if version else 1,
    )
    data = (declared(document, "数据") or (0, ""))[1]
    sources = [s for s in sources if len(sources) == 1 or s.root.name in re.split(r"[/\\\s]", data)]
    captures = sources[0].backend.read(sources[0], catalogue, silent) if len(sources) == 1 else []
    captures = [c for c in captures if len(captures) == 1 or c.id.rsplit("/", 1)[-1] in data.split()]
    if len(captures) != 1:
        raise FusionscopeError(
            f"{profile} holds several captures and 数据 singles out none; give --profile one of them"
        )
    workings = work_out(captures[0], configuration)
    if not workings.analysis.drawn:
        raise FusionscopeError(f"{profile} cannot check benefits: {workings.analysis.findings[0].message}")
    return workings


def _best_match(
    blocks: Sequence[BlockPlan], table: int, ops: tuple[str, ...], cells: dict[str, Cell]
) -> Located | None:
    found: list[Located] = []
    for plan in blocks:
        # A merge's kernels may interleave, so table 2 cannot keep their order.
        own = [
            Located(plan.view, u)
            for u in plan.units
            if u.table == table and (sorted(u.members) == sorted(ops) if table > 1 else u.members == ops)
        ]
        found += own or filter(None, [find_in_block(plan, ops)])
    name, count = cells[g.NAME].text, cells[g.COUNT].text
    return max(
        found,
        key=lambda at: (str(at.group.count) == count, at.group.name == name, at.group.benefit_pct or (0, 0)),
        default=None,
    )


def _figures(row: _Listed, cells: dict[str, Cell], ceiling_pct: float) -> Iterator[Finding]:
    (view, unit), count = row.located, cells[g.COUNT].text
    if g.POSITIVE_INTEGER.fullmatch(count) and int(count) != unit.count:
        yield Finding(
            "FS302",
            f"{unit.block} has {unit.count} such sites, not {count}; write {unit.count}",
            line=row.line,
            column=g.COUNT,
        )
    ends = g.valid_range(cells[g.BENEFIT].text)
    if not ends or (not view.priced and cells[g.BENEFIT].text == g.NOT_ESTIMATED):
        return
    if not unit.benefit_pct and ends[1].value:
        models = ", ".join(model_names())
        why = unit.reason if view.priced else f"收益模型 names none of {models}"
        yield Finding(
            "FS303",
            f"the capture gives no ceiling to check ({why}); write {g.NOT_ESTIMATED}",
            line=row.line,
            column=g.BENEFIT,
        )
    elif ends[1].value - ends[1].rounding > ceiling_pct + 1e-9:
        message = (
            f"{cells[g.BENEFIT].text} exceeds the {view.settings.model} ceiling; "
            f"write at most {ceiling_pct:.2f}%"
        )
        yield Finding("FS303", message, line=row.line, column=g.BENEFIT)


def _rivals(row: _Listed, earlier: Sequence[_Listed], parents: Sequence[_Listed]) -> Iterator[Finding]:
    mine = kernels_of(row.located)
    inherited = set().union(*(kernels_of(parent.located) for parent in parents))
    for other in earlier:
        if (mine - inherited) & kernels_of(other.located):
            message = (
                f"it shares kernels with its rival {other.located.group.chain} on line {other.line}, "
                "so the two cannot be summed"
            )
            yield Finding(
                "FS304",
                f"{message}; keep one, and give the other's residual in {g.NOTE}",
                line=row.line,
                column=g.DETAIL,
            )
