"""Write fusion_scope.md, and pass it through the gate before anyone stores it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.benefit.results import RULES_VERSION, Analysis, BlockPlan, Unit
from pytest_fusionscope.gate import grammar as g
from pytest_fusionscope.gate.cell_rules import FULL_ACLNN_NAME
from pytest_fusionscope.gate.document import parse
from pytest_fusionscope.gate.scope_check import check
from pytest_fusionscope.report.formatting import markdown_text, number, percent_span, printable, span

# Keeps the file within the gate's budget. The JSON holds every unit.
_MAX_ROWS = 300
_MAX_NAME_CHARACTERS = 200
_MAX_RIVALS = 4


def scope_markdown(analysis: Analysis) -> str:
    blocks = _listed_blocks(analysis)
    lines = ["# 融合范围与收益", "", "## 口径声明", "", *_declaration(analysis, blocks), "", "## 汇总", ""]
    lines += _table(g.SUMMARY_COLUMNS, [_summary_row(analysis, block) for block in blocks])
    serial = 1
    for table, title in ((1, "表 1 融合单元与收益"), (2, "表 2 递进融合建议")):
        units = [(block, unit) for block in blocks for unit in block.units if unit.table == table]
        rows = [_unit_row(at, block, unit, len(blocks) > 1) for at, (block, unit) in enumerate(units, serial)]
        lines += ["", f"## {title}", "", *_table(g.UNIT_COLUMNS, rows)]
        serial += len(rows)
    text = "\n".join(lines) + "\n"
    if findings := check(parse(text, "fusion_scope.md")):
        raise FusionscopeError(
            f"the report of {analysis.capture.id} fails its own gate: {findings[0].render('fusion_scope.md')}"
        )
    return text


def _listed_blocks(analysis: Analysis) -> list[BlockPlan]:
    heaviest_first = sorted(analysis.blocks, key=lambda block: -block.count * block.compute_us)
    chosen, rows = set(), 0
    for block in heaviest_first:
        if block.units and rows + len(block.units) <= _MAX_ROWS:
            chosen.add(block)
            rows += len(block.units)
    if not chosen:
        return [
            BlockPlan(block.view, block.units[:_MAX_ROWS], block.refusals, ()) for block in heaviest_first[:1]
        ]
    return [block for block in analysis.blocks if block in chosen]


def _declaration(analysis: Analysis, blocks: Sequence[BlockPlan]) -> Iterator[str]:
    yield f"- 数据：{markdown_text(analysis.capture.file_label)}"
    yield f"- 规则版本：{RULES_VERSION}"
    yield f"- 收益模型：{analysis.model or f'无（仅结构；{g.NOT_ESTIMATED} 表示未估算）'}"
    yield f"- 状态：{g.EXPLORATORY}"
    if analysis.peaks and analysis.priced:
        yield f"- 峰值：{analysis.peaks.bw_gbps:g} GB/s，{analysis.peaks.tflops:g} TFLOP/s"
        yield f"- 未锚定（unanchored）：计算时间的 {number(analysis.unanchored_pct, unit='%')}"
    if analysis.priced:
        yield "- 百分比以各 block 一次重复的计算时间为分母，不同 block 的百分比不可相加"
    if unanchored := sum(refusal.code == "unanchored" for refusal in analysis.refusals):
        yield f"- {unanchored} 个单元未锚定（unanchored）：L1 无法估算，不代表没有收益"
    if omitted := len(analysis.units) - sum(len(block.units) for block in blocks):
        yield f"- 另有 {omitted} 个单元未列出，见 fusion_scope.json"
    for finding in analysis.findings:
        yield f"- 注意（{finding.code}）：{markdown_text(finding.message[:600].replace('|', '/'))}"


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    return [
        f"| {' | '.join(columns)} |",
        "|---" * len(columns) + "|",
        *(f"| {' | '.join(row)} |" for row in rows),
    ]


def _summary_row(analysis: Analysis, block: BlockPlan) -> list[str]:
    total = "0%"
    if block.units:
        ends = [
            min(100.0, sum(round((u.benefit_pct or (0, 0))[end], 2) for u in block.units)) for end in (0, 1)
        ]
        total = span(ends, 2, "%") if analysis.priced else g.NOT_ESTIMATED
    reduction = 100 * (1 - block.kernels_after / block.kernels)
    return [block.name, str(block.kernels), str(block.kernels_after), f"{reduction:.1f}%", total]


def member_name(op: str) -> str:
    """The operator as the table spells it."""
    if match := FULL_ACLNN_NAME.fullmatch(op):
        op = match[1]
    # Inside a table, a backslash before a pipe would be taken for the pipe's escape.
    return printable(op[:_MAX_NAME_CHARACTERS]).strip().replace("\\|", "\\ |") or "?"


def _member(op: str) -> str:
    name = member_name(op)
    # An underscore at the edge of a word would start emphasis.
    if g.BARE_MEMBER.fullmatch(name) and not re.search(r"(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", name):
        return name
    fence = "`" * (1 + max(map(len, re.findall("`+", name)), default=0))
    padding = " " if "`" in (name[0], name[-1]) else ""
    return f"{fence}{padding}{name}{padding}{fence}".replace("|", "\\|")


def _unit_row(serial: int, block: BlockPlan, unit: Unit, several_blocks: bool) -> list[str]:
    benefit = span(unit.benefit_pct, 2, "%") if unit.benefit_pct else g.NOT_ESTIMATED
    note = "；".join(
        [*([f"block={block.name}"] if several_blocks else []), *map(markdown_text, _note(block, unit))]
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


def _note(block: BlockPlan, unit: Unit) -> Iterator[str]:
    model = block.view.settings.model
    yield f"规则 {unit.rule}" + ("，收益为增量" if unit.table == 2 else "")
    if unit.benefit_pct:
        yield unit.unit_class or "类别未知"
        yield f"{model} 每处 {span(unit.saved_us[model])} us，占整个 step 的 {percent_span(unit.step_pct)}"
    else:
        yield "仅结构，收益未估算"
    if unit.benefit_pct and block.view.noise_us is None:
        yield "重复不足 3 次，噪声未知"
    if unit.unanchored_pct and model == "L1":
        yield f"未锚定（unanchored）{unit.unanchored_pct:.0f}%"
    if unit.cube_slack_us:
        yield f"其中 {unit.cube_slack_us:.1f} us 是 Cube 自身与理论值的差距，仅靠融合省不掉"
    yield f"证据 {'/'.join(unit.evidence) or 'shape'}"
    for label, value in (("模式", unit.pattern), ("现成算子", unit.operator), ("函数", unit.function)):
        if value:
            yield f"{label} {value[:_MAX_NAME_CHARACTERS]}"
    for advice in unit.advice:
        yield advice.text + (f"（每处 {advice.removes_us:.1f} us）" if advice.removes_us else "")
    for rival in block.rivals_of(unit)[:_MAX_RIVALS]:
        residual = "" if rival.residual_us is None else f" 残余 {rival.residual_us:.1f} us"
        yield f"竞争方案 {rival.chain[:_MAX_NAME_CHARACTERS]}{residual}，不可相加"
    if len(unit.parts) > g.MEMBERS_PER_LINE:
        yield f"成员 {len(unit.parts)} 个，{g.STAGED}"
