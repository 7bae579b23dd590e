"""Theory columns, peak files and the probe."""

import csv

import pytest

from made_up import cube, write_capture
from support import DEMO, vec

# A byte then takes 1e-3 us, and a FLOP 1e-6 us.
PEAKS = ("--peak-bw-gbps", 1, "--peak-tflops", 1)
LONG = 1e6


@pytest.fixture
def theory(command, tmp_path):
    def rows(*kernels, flags=PEAKS):
        assert (
            command("theory", write_capture(tmp_path / "run", [kernels]), *flags, "-o", "t.csv").status == 0
        )
        with open("t.csv", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    return rows


@pytest.mark.parametrize(
    ("kernel", "byte_count", "macs"),
    [
        (vec("Add", LONG, "4,8;4,8", "4,8", dtype="DT_BF16"), 192, 0),
        (vec("Mul", LONG, "4,8;", "4,8", dtype="FLOAT"), 260, 0),
        (vec("RmsNorm", LONG, "4,8;", "4,8", dtype="FLOAT;DT_UNDEFINED"), 256, 0),
        (vec("Cast", LONG, "64", "64", dtype="DT_INT4", out_dtype="FLOAT32_"), 32 + 256, 0),
        (vec("Cast", LONG, "64", "64", dtype="DT_FLOAT6_E3M2", out_dtype="DT_UINT1"), 48 + 8, 0),
        (vec("Cast", LONG, "2", "2", dtype="COMPLEX128", out_dtype="DT_FLOAT8_E4M3FN"), 34, 0),
        (vec("ZerosLike", LONG, "100", "100"), 200, 0),
        (vec("Slice", LONG, "100,100;2;2", "10,10", dtype="FLOAT16;INT64;INT64"), 200 + 32 + 200, 0),
        (vec("GatherV2", LONG, "1000,8;5;1", "5,8", dtype="FLOAT16;INT64;INT64"), 80 + 48 + 80, 0),
        (
            vec("ScatterUpdate", LONG, "1000,8;5;5,8", "1000,8", dtype="FLOAT16;INT32;FLOAT16"),
            20 + 80 + 80,
            0,
        ),
        (cube("MatMulV2", LONG, "2,3;3,5", "2,5"), 62, 30),
        (cube("MatMulV2", LONG, "2,3;5,3", "2,5"), 62, 30),
        (cube("MatMulV3", LONG, "3,2;3,5", "2,5"), 62, 30),
        (cube("BatchMatMulV2", LONG, "7,2,3;7,3,5", "7,2,5"), 434, 210),
        (cube("GroupedMatmul", LONG, "8,3;4,3,5", "8,5"), 248, 120),
        (cube("GroupedMatmul", LONG, "8,3;8,5", "4,3,5"), 248, 120),
        (
            cube(
                "QuantBatchMatmulV3", LONG, "2,3;3,5;5", "2,5", dtype="INT8;INT8;FLOAT", out_dtype="FLOAT16"
            ),
            61,
            30,
        ),
        (cube("WeightQuantBatchMatmulV2", LONG, "2,3;3,2", "2,16", dtype="FLOAT16;INT32"), 100, 96),
        (
            cube("MatMulV2", LONG, "2,32;4,2,16,16", "2,64", layout="ND;FRACTAL_NZ"),
            128 + 4096 + 256,
            2 * 32 * 64,
        ),
        (cube("Conv2D", LONG, "1,3,6,6;4,3,3,3", "1,4,4,4", layout="NCHW"), 560, 64 * 27),
        (
            cube("Conv2D", LONG, "1,1,6,6,16;9,1,16,16", "1,1,4,4,16", layout="NC1HWC0;FRACTAL_Z"),
            6272,
            256 * 144,
        ),
        (cube("Conv2DBackpropFilter", LONG, "1,3,6,6;4;1,4,4,4", "4,3,3,3", layout="NCHW"), 568, 64 * 27),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_bytes_and_flops(theory, kernel, byte_count, macs):
    [row] = theory(kernel)
    times = [float(row[f"theoretical_{kind}_time_us"]) for kind in ("memory", "compute", "operator")]
    expected = [byte_count / 1e3, 2 * macs / 1e6]
    assert times == pytest.approx([*expected, max(expected)])
    assert (row["theory_supported"], row["bound_type"]) == ("True", "memory")


def test_a_compute_bound_row(theory):
    [row] = theory(cube("MatMul", 256e3, "4000,4000;4000,4000", "4000,4000", launch_us=3))
    assert (row["bound_type"], float(row["duration_over_theoretical"]), float(row["fixed_overhead_us"])) == (
        "compute",
        2,
        3,
    )


@pytest.mark.parametrize(
    "kernel",
    [
        vec("Relu", LONG, None, None),
        vec("Relu", LONG, "4294967295,8", "4,8"),
        vec("Relu", LONG, dtype="FLOAT_"),
        vec("Frobnicate", LONG),
        cube("MatMul", LONG, "2,3;4,5", "2,5"),
        cube("FlashAttentionScore", LONG, "8,8", "8,8"),
    ],
)
def test_unknown_is_never_invented(theory, kernel):
    [row] = theory(kernel)
    assert (row["theory_supported"], row["theoretical_operator_time_us"], row["bound_type"]) == (
        "False",
        "",
        "",
    )


def test_faster_than_theory_is_unsupported(theory):
    assert theory(vec("Relu", 1))[0]["theory_supported"] == "False"


def test_names_that_look_like_formulas_stay_text(theory):
    rows = theory(*(vec("Relu", name=name) for name in ("=cmd()", "+x", "-x", "@x", "x")))
    assert [row["Name"] for row in rows] == ["'=cmd()", "'+x", "'-x", "'@x", "x"]


def test_bound_type_is_cross_checked(command, tmp_path):
    write_capture(tmp_path / "run", [[vec("Relu", LONG), vec("Tanh", LONG, vec=0.9)]])
    [summary] = command("theory", "run", *PEAKS, "--json").json["captures"]
    assert (summary["bound_type_checked"], summary["bound_type_disagrees"]) == (2, {"Tanh": 1})


@pytest.mark.parametrize(
    "arguments", [("theory",), ("analyze", "--model", "L1"), ("theory", "--peak-tflops", "3")]
)
def test_there_are_no_default_peaks(command, arguments):
    result = command(*arguments, DEMO / "made-up-baseline")
    assert result.status == 2
    assert "--peak-bw-gbps" in result.err


def test_the_capture_is_never_overwritten(command, tmp_path):
    path = write_capture(tmp_path / "run", [[vec("Relu")]]) / "kernel_details.csv"
    assert command("theory", path, *PEAKS, "-o", path).status == 2


def test_a_peak_file_of_schema_1(theory, tmp_path):
    (tmp_path / "p.json").write_text(
        '{"schema": 1, "bw_gbps": 2, "tflops_bf16": 1, "fixed_overhead_us": 1.5, "plausible": true}'
    )
    [row] = theory(vec("Relu", LONG, "500", "500"), flags=("--peaks", "p.json"))
    assert (float(row["theoretical_memory_time_us"]), float(row["fixed_overhead_us"])) == (1, 1.5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "not a peak file"),
        ('{"bw_gbps": 0}', "bw_gbps"),
        ('{"bw_gbps": 1%s, "tflops_bf16": 1}' % ("0" * 400), "bw_gbps must be a number above 0"),
        ('{"bw_gbps": 1, "tflops_bf16": Infinity}', "tflops_bf16 must be a number above 0"),
        ('{"bw_gbps": 1}', "tflops_bf16 must be a number above 0, but it is missing"),
        ('{"schema": 2}', "later release"),
        ('{"schema": "1"}', "must be the number 1"),
    ],
)
def test_bad_peak_files(command, tmp_path, text, cause):
    (tmp_path / "p.json").write_text(text)
    assert cause in command("theory", DEMO, "--peaks", "p.json").err


def test_csv_is_another_way_to_give_the_path(command):
    run = DEMO / "made-up-baseline" / "kernel_details.csv"
    result = command("theory", "--csv", run, *PEAKS)
    assert (result.status, result.out) == (0, command("theory", run, *PEAKS).out)


def test_the_selftest_notices_a_wrong_formula(command, monkeypatch):
    assert command("theory", "--selftest").status == 0
    monkeypatch.setattr("pytest_fusionscope.base.peaks.Peaks.compute_us", lambda _, flops: flops / 2e8)
    result = command("theory", "--selftest")
    assert (result.status, "10, expected 20" in result.out) == (1, True)
