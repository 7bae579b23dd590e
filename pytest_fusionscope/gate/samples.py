"""A made-up valid file, and for each rule one edit that breaks it."""

from __future__ import annotations

from typing import NamedTuple

_HEADER = "| 序号 | 融合kernel名 | 融合kernel明细 | 次数 | 收益预期 | 是否建议融合 | 说明 |\n"
_DELIMITER = "|---|---|---|---|---|---|---|\n"
_DECLARATION = "- 数据：demo/kernel_details.csv\n- 规则版本：2\n- 收益模型：L0+\n- 状态：[探索]\n"
_SUMMARY = """| block | 融合前算子数 | 融合后算子数 | 降幅 | 块内收益合计 |
|---|---|---|---|---|
| layer | 20 | 13 | 35.0% | 6.0%-12.0% |
"""
_TABLE_2 = (
    f"## 表 2\n\n{_HEADER}{_DELIMITER}| 3 | `Fused_Tail` | Fused_Gate+Neg | 1 | 1.0%-2.0% | 建议 | 规则 5 |\n"
)
MODEL = f"""{_DECLARATION}
{_SUMMARY}
## 表 1

{_HEADER}{_DELIMITER}\
| 1 | `Fused_Gate` | Cast+Cast+Sigmoid+Mul+Mul<br>Cast | 1 | 3.0%-6.0% | 建议 | 规则 1；建议分阶段融合 |
| 2 | `Fused_Linear` | MatMulV2+Relu | 1 | 2.0%-4.0% | 建议 | 规则 4a |

{_TABLE_2}"""


class Sample(NamedTuple):
    code: str
    name: str
    good: str
    bad: str

    @property
    def text(self) -> str:
        return MODEL.replace(self.good, self.bad, 1)


SAMPLES = (
    Sample("FS001", "declaration-incomplete", "- 规则版本：2\n", ""),
    Sample("FS002", "state-missing", "[探索]", "<!-- [探索] -->"),
    Sample("FS003", "table-missing", _TABLE_2, f"<!--\n{_TABLE_2}-->\n"),
    Sample("FS004", "table-repeated", _TABLE_2, f"{_TABLE_2}\n{_HEADER}{_DELIMITER}"),
    Sample("FS005", "sections-out-of-order", f"{_DECLARATION}\n{_SUMMARY}", f"{_SUMMARY}\n{_DECLARATION}"),
    Sample("FS006", "wrong-columns", "| 次数 | 收益预期 |", "| 收益预期 | 次数 |"),
    Sample("FS007", "cell-count", "规则 4a", "规则 4a | 4b"),
    Sample("FS008", "delimiter-row-missing", _DELIMITER, ""),
    Sample("FS009", "row-cut-off", "\n| 2 |", "\n\n| 2 |"),
    Sample("FS010", "conflict-marker", "## 表 2", "<<<<<<< HEAD\n## 表 2"),
    Sample("FS101", "serial-not-a-number", "| 2 |", "| 2a |"),
    Sample("FS102", "serial-out-of-sequence", "| 3 |", "| 1 |"),
    Sample("FS103", "name-not-an-identifier", "`Fused_Linear`", "Fused Linear"),
    Sample("FS104", "member-empty", "MatMulV2+Relu", "MatMulV2+Relu+"),
    Sample("FS105", "member-not-a-name", "+Relu", "+Relu(待定)"),
    Sample("FS106", "member-full-aclnn-name", "+Relu", "+aclnnRelu_ReluAiCore_Relu"),
    Sample("FS107", "line-too-long", "Mul<br>Cast", "Mul+Cast"),
    Sample("FS108", "member-is-attention", "MatMulV2", "IncreFlashAttention"),
    Sample("FS109", "count-not-positive", "Relu | 1", "Relu | 0"),
    Sample("FS110", "benefit-not-a-range", "2.0%-4.0%", "4.0%"),
    Sample("FS111", "benefit-impossible", "2.0%-4.0%", "4.0%-2.0%"),
    Sample("FS112", "not-recommended", "建议 | 规则 4a", "待定 | 规则 4a"),
    Sample("FS113", "note-empty", "规则 4a", ""),
    Sample("FS114", "long-unit-not-staged", "；建议分阶段融合", ""),
    Sample("FS115", "markup-in-data-cell", "2.0%-4.0%", "[2.0%-4.0%](run.html)"),
    Sample("FS116", "deceptive-character", "Relu", "Re\u200blu"),
    Sample("FS201", "summary-cell", "| 20 | 13 |", "| 13 | 20 |"),
    Sample("FS202", "reduction-wrong", "35.0%", "65.0%"),
    Sample("FS203", "block-not-named", "规则 4a", "block=other；规则 4a"),
    Sample("FS204", "total-exceeds-rows", "6.0%-12.0%", "8.0%-16.0%"),
)
