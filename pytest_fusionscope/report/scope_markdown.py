"""Write fusion_scope.md, and pass it through the gate before anyone stores it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from pytest_fusionscope.analysis.results import AnalysedBlock, Analysis, Unit
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.verdicts import State
from pytest_fusionscope.base.vocabulary import RefusalCode
from pytest_fusionscope.gate import grammar as g
from pytest_fusionscope.gate.document import parse
from pytest_fusionscope.gate.members import MAX_NAME_CHARACTERS, member_name
from pytest_fusionscope.gate.scope_check import check
from pytest_fusionscope.report.formatting import markdown_text, number, percent_span, span

# Keeps the file within the gate's budget. The JSON holds every unit.
_MAX_ROWS = 300
_MAX_RIVALS = 4
_MAX_CONDITIONS, _MAX_CONDITION = 6, 200


def scope_markdown(capture: Analysis) -> str:
    blocks = _listed_blocks(capture)
    lines = ["# 融合范围与收益", "", "## 口径声明", "", *_declaration(capture, blocks), "", "## 汇总", ""]
    lines += _table(g.SUMMARY_COLUMNS, [_summary_row(capture, block) for block in blocks])
    serial = 1
    for table, title in ((1, "表 1 融合单元与收益"), (2, "表 2 递进融合建议")):
        units = [(block, unit) for block in blocks for unit in block.units if unit.table == table]
        rows = [
            _unit_row(at, capture, block, unit, len(blocks) > 1)
            for at, (block, unit) in enumerate(units, serial)
        ]
        lines += ["", f"## {title}", "", *_table(g.UNIT_COLUMNS, rows)]
        serial += len(rows)
    text = "\n".join(lines) + "\n"
    if findings := check(parse(text, "fusion_scope.md")):
        raise FusionscopeError(
            f"the report of {capture.id} fails its own gate: {findings[0].render('fusion_scope.md')}"
        )
    return text


def _listed_blocks(capture: Analysis) -> list[AnalysedBlock]:
    heaviest_first = sorted(capture.blocks, key=lambda block: -block.total_us)
    chosen, rows = set(), 0
    for block in heaviest_first:
        if block.units and rows + len(block.units) <= _MAX_ROWS:
            chosen.add(block.name)
            rows += len(block.units)
    if not chosen:
        return [replace(block, units=block.units[:_MAX_ROWS]) for block in heaviest_first[:1]]
    return [block for block in capture.blocks if block.name in chosen]


def _declaration(capture: Analysis, blocks: Sequence[AnalysedBlock]) -> Iterator[str]:
    yield f"- 数据：{markdown_text(capture.file or capture.id)}"
    yield f"- 规则版本：{capture.rules_version}"
    yield f"- 收益模型：{capture.model or f'无（仅结构；{g.NOT_ESTIMATED} 表示未估算）'}"
    yield f"- 状态：{State.EXPLORATORY}"
    if capture.peaks and capture.model:
        yield f"- 峰值：{capture.peaks.bw_gbps:g} GB/s，{capture.peaks.tflops:g} TFLOP/s"
        yield f"- 未锚定（unanchored）：计算时间的 {number(capture.unanchored_pct, unit='%')}"
    if capture.model:
        yield "- 百分比以各 block 一次重复的计算时间为分母，不同 block 的百分比不可相加"
    if unanchored := sum(refusal.code is RefusalCode.UNANCHORED for refusal in capture.refusals):
        yield f"- {unanchored} 个单元未锚定（unanchored）：L1 无法估算，不代表没有收益"
    if omitted := len(capture.units) - sum(len(block.units) for block in blocks):
        yield f"- 另有 {omitted} 个单元未列出，见 fusion_scope.json"
    apart = (each for block in capture.blocks for each in block.operators if each.exclusive and not each.unit)
    if calls := dict.fromkeys(f"{each.pattern}: {each.operator}" for each in apart):
        yield f"- 表外的现成算子（见 fusion_scope.json）：{markdown_text('；'.join(calls))}"
    for finding in capture.findings:
        yield f"- 注意（{finding.code}）：{markdown_text(finding.message[:600].replace('|', '/'))}"


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [
        f"| {' | '.join(columns)} |",
        "|---" * len(columns) + "|",
        *(f"| {' | '.join(row)} |" for row in rows),
    ]


def _summary_row(capture: Analysis, block: AnalysedBlock) -> list[str]:
    total = "0%"
    if block.units:
        ends = [
            min(100.0, sum(round((u.benefit_pct or (0, 0))[end], 2) for u in block.units)) for end in (0, 1)
        ]
        total = span(ends, 2, "%") if capture.model else g.NOT_ESTIMATED
    reduction = 100 * (1 - block.kernels_after / block.kernels)
    return [block.name, str(block.kernels), str(block.kernels_after), f"{reduction:.1f}%", total]


def _member(op: str) -> str:
    name = member_name(op)
    # An underscore at the edge of a word would start emphasis.
    if g.BARE_MEMBER.fullmatch(name) and not re.search(r"(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", name):
        return name
    fence = "`" * (1 + max(map(len, re.findall("`+", name)), default=0))
    padding = " " if "`" in (name[0], name[-1]) else ""
    return f"{fence}{padding}{name}{padding}{fence}".replace("|", "\\|")


def _unit_row(
    serial: int, capture: Analysis, block: AnalysedBlock, unit: Unit, several_blocks: bool
) -> list[str]:
    benefit = span(unit.benefit_pct, 2, "%") if unit.benefit_pct else g.NOT_ESTIMATED
    note = "；".join(
        [
            *([f"block={block.name}"] if several_blocks else []),
            *map(markdown_text, _note(capture, block, unit)),
        ]
    )
    return [
        str(serial),
        f"`{unit.name}`",
        g.wrapped(list(map(_member, unit.parts))),
        str(unit.count),
        benefit,
        g.RECOMMENDED,
        note,
    ]


def _note(capture: Analysis, block: AnalysedBlock, unit: Unit) -> Iterator[str]:
    model = capture.model or ""
    yield f"规则 {unit.rule}" + ("，收益为增量" if unit.table == 2 else "")
    if unit.benefit_pct:
        yield unit.unit_class or "类别未知"
        whole = (
            "整个 step（不含等待对端的时间）" if capture.step and capture.step.peer_wait_us else "整个 step "
        )
        yield f"{model} 每处 {span(unit.saved_us[model])} us，占{whole}的 {percent_span(unit.step_pct)}"
    else:
        yield "仅结构，收益未估算"
    if unit.benefit_pct and block.noise_us is None:
        yield "重复不足 3 次，噪声未知"
    if unit.unanchored_pct and capture.from_theory:
        yield f"未锚定（unanchored）{unit.unanchored_pct:.0f}%"
    if unit.cube_slack_us:
        yield f"其中 {unit.cube_slack_us:.1f} us 是 Cube 自身与理论值的差距，仅靠融合省不掉"
    yield f"证据 {'/'.join(unit.evidence) or 'shape'}"
    for label, value in (("模式", unit.pattern), ("现成算子", unit.operator), ("函数", unit.function)):
        if value:
            yield f"{label} {value[:MAX_NAME_CHARACTERS]}"
    yield from (f"条件 {condition[:_MAX_CONDITION]}" for condition in unit.conditions[:_MAX_CONDITIONS])
    if unit.nearest_miss:
        yield f"不适用 {unit.nearest_miss}"
    for advice in unit.advice:
        yield advice.text + (f"（每处 {advice.removes_us:.1f} us）" if advice.removes_us else "")
    for rival in unit.rivals[:_MAX_RIVALS]:
        residual = "" if rival.residual_us is None else f" 残余 {rival.residual_us:.1f} us"
        yield f"竞争方案 {rival.chain[:MAX_NAME_CHARACTERS]}{residual}，不可相加"
    if len(unit.parts) > g.MEMBERS_PER_LINE:
        yield f"成员 {len(unit.parts)} 个，{g.STAGED}"
