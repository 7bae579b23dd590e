"""Files as people save them give the clean result, or an error that names the cause."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.backends.ascend.files import csv_reader, table_builder
from pytest_fusionscope.backends.ascend.kernel_names import operator_of
from pytest_fusionscope.catalogue.operators import family_of

from made_up import EPOCH_NS, HEADER, capture_rows, layer, write_capture, write_rows
from support import analysis_of, load, made, vec

ROWS = list(capture_rows([layer() * 3]))
START, DURATION = HEADER.index("Start Time(us)"), HEADER.index("Duration(us)")


def outcome(path):
    capture = load(path)
    units = [(unit.chain, unit.count, dict(unit.saved_us)) for unit in analysis_of(capture).units]
    return capture.rows, capture.compute_us, capture.table.start_ns.tolist(), units


def commas(rows):
    return [[str(cell).replace(".", ",") for cell in row] for row in rows]


@pytest.fixture
def clean(tmp_path):
    return write_rows(tmp_path / "clean" / "kernel_details.csv", ROWS)


BYTE_VARIANTS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "gb18030 bom": lambda text: ("\ufeff" + text).encode("gb18030"),
    "gb18030 title": lambda text: ("算子明细，第一次\n\n" + text).encode("gb18030"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "blank rows": lambda text: text.replace(
        "\n1,", "\n\n  \n,,,\n" + "," * (len(HEADER) - 1) + "\n1,", 5
    ).encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("variant", BYTE_VARIANTS)
def test_resaved_bytes(clean, tmp_path, variant):
    other = tmp_path / "数据 run 1" / ("kernel_details.csv" + ".gz" * (variant == "gzip"))
    other.parent.mkdir()
    other.write_bytes(BYTE_VARIANTS[variant](clean.read_text()))
    assert outcome(other.parent) == outcome(clean)


@pytest.mark.parametrize(
    ("rows", "header", "delimiter"),
    [
        (ROWS, HEADER, ";"),
        (ROWS, HEADER, "\t"),
        (commas(ROWS), HEADER, ";"),
        (commas(ROWS), HEADER, ","),
        (ROWS, [f" {title.upper().replace('(', ' (')} " for title in HEADER], ","),
        ([row[::-1] for row in ROWS], HEADER[::-1], ","),
        (sorted(ROWS, key=lambda row: float(row[DURATION])), HEADER, ","),
        ([[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in ROWS], HEADER, ","),
    ],
    ids=["semicolons", "tabs", "decimal commas", "quoted commas", "header", "columns", "sorted", "thousands"],
)
def test_resaved_cells(clean, tmp_path, rows, header, delimiter):
    assert outcome(write_rows(tmp_path / "x.csv", rows, header, delimiter=delimiter)) == outcome(clean)


def test_chunks_join_up_and_gb18030_may_start_late(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "CHUNK_BYTES", 1000)
    path = write_capture(tmp_path, [[vec("Relu")] * 900 + [vec("融合核")]]) / "kernel_details.csv"
    path.write_bytes(path.read_text(encoding="utf-8").encode("gb18030"))
    capture = load(path)
    assert (capture.rows, capture.compute_us, capture.op[900]) == (901, 9010, "融合核")


def test_start_times_are_exact_nanoseconds():
    frame = made([[vec("Relu", 1.001), vec("Neg")]]).frame
    assert frame["start_ns"].tolist() == [EPOCH_NS + 1000, EPOCH_NS + 3001]
    assert frame["op"].tolist() == ["Relu", "Neg"]


def with_cell(column, text):
    return [
        [text if (row, at) == (4, column) else cell for at, cell in enumerate(cells)]
        for row, cells in enumerate(ROWS)
    ]


@pytest.mark.parametrize(
    ("rows", "column", "cause"),
    [
        (with_cell(DURATION, "-3.5"), "Duration(us)", "negative"),
        (with_cell(DURATION, "fast"), "Duration(us)", "not a number"),
        (with_cell(DURATION, "N/A"), "Duration(us)", "missing"),
        (with_cell(DURATION, "inf"), "Duration(us)", "not a duration"),
        (with_cell(DURATION, "1,5"), "Duration(us)", "decimal marks"),
        (with_cell(START, ""), "Start Time(us)", "missing"),
        (with_cell(START, "2026-01-01"), "Start Time(us)", "not a number"),
        (with_cell(HEADER.index("aiv_vec_ratio"), "#REF!"), "aiv_vec_ratio", "not a number"),
        ([*ROWS[:4], ROWS[4][:-1], *ROWS[5:]], "aiv_mte3_ratio", "short"),
        ([*ROWS[:4], [*ROWS[4], "x"], *ROWS[5:]], "aiv_mte3_ratio", "long"),
    ],
)
def test_lost_meaning_names_file_row_column_and_cause(command, tmp_path, rows, column, cause):
    result = command("analyze", write_rows(tmp_path / "bad.csv", rows))
    assert result.status == 2
    for part in ("bad.csv:6", "data row 4", column, cause):
        assert part in result.err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-30], "cut off"),
        (lambda data: gzip.compress(data)[:-30], "cut off"),
        (lambda data: data.replace(b"Block Dim", b"duration (us)"), "duplicated"),
        (lambda data: data.replace(b"Duration(us)", b"Duration(ms)"), "no column 'Duration"),
        (lambda data: data[: data.index(b"\n") + 1], "no kernel rows"),
        (lambda data: b"", "empty"),
        (lambda data: b"PK\x03\x04" + data, "workbook"),
        (lambda data: data + b"x" * 2**18, "limit"),
    ],
)
def test_damaged_files(clean, damage, cause):
    clean.write_bytes(damage(clean.read_bytes()))
    with pytest.raises(FusionscopeError, match=cause):
        load(clean)


def test_the_row_limit(clean, monkeypatch):
    monkeypatch.setattr(table_builder, "MAX_ROWS", 10)
    with pytest.raises(FusionscopeError, match="limit of 10 rows"):
        load(clean)


@pytest.mark.parametrize("rounded", [lambda us: f"{us:.5E}", lambda us: str(int(us) // 100 * 100)])
def test_rounded_start_times_disqualify(tmp_path, rounded):
    rows = [[rounded(float(cell)) if at == START else cell for at, cell in enumerate(row)] for row in ROWS]
    capture = load(write_rows(tmp_path / "x.csv", rows))
    assert (capture.qualified, capture.findings[0].code) == (False, "start-times-rounded")


def test_rounding_that_keeps_the_order_is_a_warning(tmp_path):
    rows = [
        [int(float(cell)) // 10 * 10 if at == START else cell for at, cell in enumerate(row)] for row in ROWS
    ]
    capture = load(write_rows(tmp_path / "x.csv", rows))
    assert (capture.qualified, capture.findings[0].code) == (True, "start-times-coarse")


@given(edits=st.lists(st.tuples(st.integers(0, 7000), st.binary(max_size=4), st.integers(0, 9)), max_size=4))
def test_no_bytes_give_a_traceback(command, clean, edits):
    data = clean.read_bytes()
    for at, inserted, removed in edits:
        data = data[:at] + inserted + data[at + removed :]
    clean.with_name("edited.csv").write_bytes(data)
    result = command("analyze", clean.with_name("edited.csv"), "--json", "--out", "out")
    assert ("error" in result.json) == (result.status == 2)


@pytest.mark.parametrize(
    ("name", "recorded", "op", "family"),
    [
        ("aclnnMul_SliceAiCore_Slice", "", "Slice", "slice"),
        (
            "Mul_" + "a1" * 16 + "_high_performance_8",
            "Mul_" + "a1" * 16 + "_high_performance_8",
            "Mul",
            "elementwise",
        ),
        ("MatMulV2_ND_ND_FP16_FP16_false_true_all_98499", "", "MatMulV2", "matmul"),
        ("GatherV282", "", "GatherV2", "gather"),
        ("Conv2D41", "", "Conv2D", "conv"),
        ("trans_Cast_5", "", "Cast", "elementwise"),
        ("Default/net/Relu12", "", "Relu", "activation"),
        ("hcom_allReduce__445_2", "", "hcom_allReduce_", "communication"),
        ("_triton_rope", "", "_triton_rope", "rope"),
        ("fused_gdn_gating_kernel_1", "", "fused_gdn_gating_kernel_1", "fused"),
        ("x", "InplaceAddRmsNorm", "InplaceAddRmsNorm", "norm"),
        ("x", "LayerNormGradV3", "LayerNormGradV3", "norm"),
        ("x", "GemmaRmsNorm", "GemmaRmsNorm", "norm"),
        ("x", "AddBF16Tactic", "AddBF16Tactic", "elementwise"),
        ("x", "PagedAttentionMaskNdKernel", "PagedAttentionMaskNdKernel", "attention"),
        ("chunk_gated_delta_rule_fwd", "", "chunk_gated_delta_rule_fwd", "attention"),
        ("x", "AttentionUpdate", "AttentionUpdate", "other"),
        ("x", "MatmulAllReduce", "MatmulAllReduce", "fused-communication"),
    ],
)
def test_names_give_operators(name, recorded, op, family):
    assert (operator_of(name, recorded), family_of(op)) == (op, family)
