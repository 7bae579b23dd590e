"""check-fusion-scope."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_fusionscope.cli import scope_gate
from pytest_fusionscope.gate import cell_rules
from pytest_fusionscope.gate.document import parse
from pytest_fusionscope.gate.fixes import fixed
from pytest_fusionscope.gate.members import members_of
from pytest_fusionscope.gate.samples import MODEL
from pytest_fusionscope.gate.scope_check import check
from pytest_fusionscope.report.scope_markdown import scope_markdown

from made_up import write_capture
from strategies import kernels
from support import CASES, DEMO, PROJECT, plan, vec

CLEAN = (CASES / "accept" / "clean.md").read_text(encoding="utf-8")
REASONS = {
    "FS001": "declaration-incomplete",
    "FS001 FS002 FS003": "empty-file",
    "FS002": "state-missing state-only-in-comment",
    "FS003": "summary-missing table-2-missing table-2-only-in-comment table-2-only-in-fence",
    "FS003 FS008": "delimiter-row-missing",
    "FS005": "sections-out-of-order",
    "FS006": "columns-swapped",
    "FS007": "extra-cell missing-cell",
    "FS009": "row-cut-off-by-blank-line",
    "FS010": "merge-conflict",
    "FS101": "serial-not-a-number",
    "FS101 FS116": "serial-superscript",
    "FS102": "serial-gap",
    "FS103": "name-empty note-in-name",
    "FS104": "detail-empty detail-empty-member",
    "FS105": "note-in-detail",
    "FS106": "detail-full-aclnn-name",
    "FS107": "detail-six-on-a-line",
    "FS108": "attention-absorbed",
    "FS109": "count-not-a-number count-zero",
    "FS110": "benefit-in-words benefit-single-value",
    "FS111": "benefit-over-100 benefit-reversed",
    "FS112": "advice-with-note rejected-row-listed",
    "FS113": "note-empty",
    "FS114": "long-unit-not-staged",
    "FS202": "summary-reduction-wrong",
    "FS204": "summary-exceeds-rows",
}


@pytest.fixture
def gate(command, tmp_path):
    def run(*arguments, text=None):
        if text is not None:
            (tmp_path / "f.md").write_bytes(text if isinstance(text, bytes) else text.encode())
        return command(*arguments, *["f.md"] * (text is not None), main=scope_gate.main)

    return run


def codes(text):
    return {finding.code for finding in check(parse(text, "f.md"))}


def reported(result):
    return {finding["code"] for finding in result.json["findings"]}


@pytest.mark.parametrize("path", sorted((CASES / "accept").iterdir()), ids=lambda path: path.stem)
def test_accepted_cases(gate, path):
    assert gate(path) == (0, "", "")


@pytest.mark.parametrize("path", sorted((CASES / "reject").iterdir()), ids=lambda path: path.stem)
def test_rejected_cases(gate, path):
    [expected] = [key for key, names in REASONS.items() if path.stem in names.split()]
    result = gate("--file", path, "--json")
    assert (result.status, reported(result), result.json["files"]) == (1, set(expected.split()), [str(path)])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<br>", " <BR /> "),
        ("<br>", "<br>+"),
        ("- 数据：", "* **数据**: "),
        ("- 收益模型：L0", "- **收益模型：** `L0`"),
        ("[探索]", "**[探索]**"),
        ("MatMulV3+Gelu", "`a\\|b<T>` + _triton_rope + foo.bar-1"),
        ("`Fused_MatMulV3_Gelu`", "Fused\\_Gelu"),
        ("L0；规则 4a", "see [the design](d.md)"),
        ("\n|", "\n> |"),
        ("42.5%", "43%"),
    ],
)
def test_markdown_as_people_write_it(old, new):
    assert codes(CLEAN.replace(old, new)) == set()


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ("\n| 2 |", "\n<!-- later -->\n| 2 |", "FS009"),
        ("\n| 2 |", "\n    | 2 |", "FS009"),
        ("\n| 2 |", "\n\n<div>\n| 2 |", "FS009"),
        ("## 表 2", "<div><!--\n\n## 表 2", "FS003"),
        ("| 1 | 1.2%", "| 1<!-- 2 --> | 1.2%", "FS115"),
        ("1.2%-2.4%", "~~1.2%-2.4%~~", "FS115"),
        ("+Gelu", "+G\u0435lu", "FS116"),
        ("| 1 | 1.2%", "| 1\u00a0 | 1.2%", "FS116"),
        ("+Gelu", "+`PagedAttentionMaskNdKernel`", "FS108"),
        ("+Gelu", "+flash_attn_fwd", "FS108"),
        ("L0；规则 4a", "<!-- none -->\u200b", "FS113"),
        ("规则版本：1", "规则版本：", "FS001"),
        ("4.7%-9.4% |", "4.7%-9.4% |\n| head | 4 | 4 | 0% | 0% |", "FS203"),
    ],
)
def test_what_the_parser_forgives(old, new, code):
    assert code in codes(CLEAN.replace(old, new))


def test_findings_come_all_at_once_with_line_column_and_fix(gate):
    result = gate(text=CLEAN.replace("1.2%-2.4%", "2.4%-1.2%").replace("| 3 |", "| 4 |"))
    assert result.out.splitlines() == [
        "f.md:21: FS111 收益预期: 2.4%-1.2% is reversed; write the low end first",
        "f.md:27: FS102 序号: 4 breaks the numbering, which runs on across both tables; write 3",
    ]


def test_github_annotations(gate):
    result = gate("--format", "github", text=CLEAN.replace("1.2%-2.4%", "2.4%-1.2%"))
    assert result.out.startswith("::error file=f.md,line=21,title=FS111::收益预期: 2.4%25-1.2%25")


def test_rules_can_be_ignored_by_flag_or_setting(gate, tmp_path):
    bad = CASES / "reject" / "serial-gap.md"
    assert (gate(bad, "--ignore", "FS102").status, gate(bad, "--ignore", "FS999").status) == (0, 2)
    (tmp_path / "pyproject.toml").write_text('[tool.fusionscope]\nignore = ["FS102"]')
    assert gate(bad).status == 0


def test_an_unreadable_file_does_not_hide_the_others(gate):
    result = gate("missing.md", CASES / "reject" / "serial-gap.md", "--json")
    assert (result.status, reported(result), gate().status) == (2, {"unreadable", "FS102"}, 2)
    assert set(result.json) == {"schema", "files", "findings"}


def test_the_selftest_fails_when_a_rule_stops_firing(gate, monkeypatch):
    assert gate("--selftest").status == 0
    monkeypatch.setattr(
        cell_rules, "RULES", tuple(rule for rule in cell_rules.RULES if rule is not cell_rules.counts)
    )
    assert gate("--selftest")[:2] == (1, "FS109 (count-not-positive) no longer fires on its sample\n")


def test_require(gate):
    assert gate("--require", "Fused_RmsNorm", text=CLEAN).status == 0
    assert reported(gate("--require", "Fused_Rope", "--json", text=CLEAN)) == {"FS305"}


@pytest.mark.parametrize(
    ("mark", "encoding", "line_end"),
    [
        *(("", encoding, "\n") for encoding in ("utf-8", "gb18030")),
        *(("\ufeff", encoding, "\r\n") for encoding in ("utf-8", "utf-16-le", "utf-16-be", "gb18030")),
    ],
)
def test_fix_restores_the_clean_bytes(gate, tmp_path, mark, encoding, line_end):
    broken = clean = mark + CLEAN
    for good, bad in {
        "| 3 |": "| ７ |",
        "Rsqrt<br>": "Rsqrt+",
        "1.2%-2.4%": "１.２％ ~ 2.4%",
        "| 23 |": "| ２３ |",
    }.items():
        broken = broken.replace(good, bad)
    broken = broken.replace("，建议分阶段融合", "")
    expected = clean.replace("，建议分阶段", "；建议分阶段").replace("\n", line_end).encode(encoding)
    assert gate("--fix", text=broken.replace("\n", line_end).encode(encoding)).status == 0
    assert (tmp_path / "f.md").read_bytes() == expected
    assert gate("--fix", "f.md") == (0, "", "")


@pytest.mark.parametrize(
    "name", ["benefit-reversed", "summary-reduction-wrong", "row-cut-off-by-blank-line", "note-empty"]
)
def test_fix_leaves_judgement_to_people(name):
    text = (CASES / "reject" / f"{name}.md").read_text(encoding="utf-8")
    assert fixed(text, name) == text


@pytest.mark.parametrize(
    "text",
    [
        "|a" * 2500 + "\n" + "|-" * 2500 + "\n" + "a\n" * 5000,
        "[\n" * 5000,
        ("*a" * 100 + "\n") * 600,
        "x" * 600_000,
        "\n" * 20_000,
        "x" * 30_000,
    ],
    ids=["sparse table", "brackets", "emphasis", "size", "lines", "long line"],
)
def test_budgets(gate, text):
    result = gate(text=text)
    assert result.status == 2
    assert "budget" in result.err or "limit" in result.err


def test_the_script_imports_neither_pandas_nor_pytest():
    script = [sys.executable, "-X", "importtime", PROJECT / "hooks" / "check_fusion_scope.py"]
    result = subprocess.run(
        [*script, "--file", CASES / "accept" / "clean.md"], capture_output=True, text=True, check=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "markdown_it" in imported
    assert not imported & {"pandas", "numpy", "pyarrow", "pytest"}


@given(st.lists(kernels(), min_size=1, max_size=20), st.booleans())
def test_whatever_the_writer_emits_passes(gate, tmp_path, body, structure_only):
    write_capture(tmp_path / "run", [body] * 3)
    text = scope_markdown(plan(body, structure_only=structure_only))
    assert gate("--profile", "run", text=text) == (0, "", "")


@given(st.text("ab_|<>`\\*[]&+ .-$算\u200b", min_size=1, max_size=12))
def test_odd_kernel_names_stay_text(middle):
    name = f"{middle}matmul{middle}".strip()
    text = scope_markdown(plan([vec(name, mac=0.5), vec("Relu")]))
    [(_, _, cells)] = parse(text, "f.md").unit_rows()
    written = [member.name for member in members_of(cells["融合kernel明细"])]
    assert written == [name.replace("\u200b", "\\u200b").replace("\\|", "\\ |"), "Relu"]


ROW = "| 2 | `Fused_Linear` | MatMulV2+Relu | 1 | 2.0%-4.0% | 建议 | 规则 4a |"


@given(
    st.integers(0, 5),
    st.sampled_from(["", "（注）", " x y", "\u200b", "<!--c-->", "|", "+", "%", "*"]),
    st.booleans(),
)
def test_any_one_broken_cell_is_rejected(column, damage, in_front):
    cells = ROW.strip("| ").split(" | ")
    cells[column] = damage and (damage + " " + cells[column] if in_front else cells[column] + damage)
    assert codes(MODEL.replace(ROW, f"| {' | '.join(cells)} |"))


SNIPPETS = st.sampled_from(
    [b"|", b"\n", b"\r", b"`", b"<!--", b"> ", b"\t", b"- ", b"\0", b"\\", b"\x0b", b"<br>"]
) | st.binary(max_size=3)


@given(st.lists(st.tuples(st.integers(0, 1000), SNIPPETS), max_size=8))
def test_no_bytes_crash_the_gate_or_its_fix(gate, tmp_path, edits):
    data = CLEAN.encode()
    for at, inserted in edits:
        data = data[:at] + inserted + data[at:]
    result = gate("--fix", "--json", text=data)
    assert any(each["severity"] == "error" for each in result.json["findings"]) == bool(result.status)
    once = (tmp_path / "f.md").read_bytes()
    gate("--fix", "f.md")
    assert (tmp_path / "f.md").read_bytes() == once


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", set()),
        ("| MatMulV3+Gelu |", "| MatMulV3+Tanh |", {"FS301"}),
        ("| Add+RmsNorm | 2 |", "| Add+RmsNorm | 3 |", {"FS302"}),
        ("%-5.52%", "%-5.62%", {"FS303"}),
        ("%-2.42%", "%-4.00%", {"FS303"}),
        ("| MatMulV3+Gelu | 1 |", "| MatMulV3+Add | 2 |", {"FS304"}),
    ],
)
def test_against_the_profile(gate, command, tmp_path, old, new, expected):
    command("analyze", DEMO / "made-up-baseline", "--out", "out")
    text = (tmp_path / "out" / "fusion_scope.md").read_text(encoding="utf-8")
    assert old in text
    assert reported(gate("--profile", DEMO, "--json", text=text.replace(old, new))) == expected
