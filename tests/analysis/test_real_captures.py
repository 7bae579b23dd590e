"""The product on captures that others recorded. Expected figures are from their index and README."""

import csv
import importlib.metadata
import math

import pytest

from support import analysis_of, chains, load, unit, workings_of

PEAKS = ("--peak-bw-gbps", 1600, "--peak-tflops", 350)


def test_every_file_gives_its_indexed_figures(captures, command):
    with (captures / "index.tsv").open() as file:
        index = list(csv.DictReader(file, delimiter="\t"))
    assert index
    for entry in index:
        result = command("check-capture", captures / entry["file"], "--json")
        [capture] = result.json["captures"]
        qualified = entry["has_pipe_ratios"] == "yes"
        assert (capture["rows"], capture["qualified"], result.status) == (
            int(entry["rows"]),
            qualified,
            int(not qualified),
        )
        assert capture["compute_us"] == pytest.approx(float(entry["compute_us"]), abs=0.001), entry["file"]


def test_the_whole_folder_gives_one_capture_and_one_report_a_run(captures, command, tmp_path):
    runs = sorted(path.name for path in captures.iterdir() if path.is_dir())
    result = command("analyze", captures, "--json", "--out", "out")
    assert sorted(capture["id"] for capture in result.json["captures"]) == runs
    for capture in result.json["captures"]:
        assert (tmp_path / "out" / capture["id"] / "fusion_scope.md").exists() == capture["qualified"]


def test_a_spreadsheet_file_is_blamed_on_its_start_times(captures, command):
    folder = captures / "fixture-msinsight-excel-mangled"
    assert "start times were rounded" in command("check-capture", folder).out
    result = command("analyze", folder, "--structure-only")
    assert result.status == 2
    assert "Start Time(us)" in result.err


@pytest.fixture(scope="module")
def llm(captures):
    return analysis_of(load(captures / "llm-train-rank0"))


def test_llm_forward_block(llm):
    [forward] = [block for block in llm.blocks if (block.kernels, block.count) == (31, 28)]
    units = {each.chain: each for each in forward.units}
    assert units["Add+RmsNorm"].count == 2
    # Inside each of 28 layers, and between neighbours in two runs of 14.
    assert len(units["Add+RmsNorm"].rows) == 28 + 2 * 13
    assert units["Add+RmsNorm"].rows[:2] == [[32, 33], [37, 38]]
    assert units["MatMulV3+SwiGlu"].rows[0] == [34, 35]
    [rival] = units["Add+RmsNorm"].rivals
    assert (rival.chain, rival.residual_us) == ("MatMulV3+Add", 0)
    [merge] = [refusal for refusal in forward.refusals if refusal.table == 2]
    assert (merge.code, merge.count) == ("below-share", 2)
    assert {9, 10, 19} < set(merge.row_matrix[0])
    assert {11, 12, 27} < set(merge.row_matrix[1])
    assert [each.action for each in forward.units if "Cos" in each.members] == ["hoist"]


def test_llm_units_respect_anchors_and_each_other(llm, captures):
    with next((captures / "llm-train-rank0").rglob("*.csv")).open() as file:
        types = [row["Type"] for row in csv.DictReader(file)]
    assert (36, 28) in [(block.kernels, block.count) for block in llm.blocks]
    listed = [row for each in llm.units if each.table == 1 for site in each.rows for row in site]
    assert len(listed) == len(set(listed))
    for each in llm.units:
        for site in each.rows:
            assert tuple(types[row] for row in site) == each.members
            assert not any("Attention" in op for op in types[site[0] : site[-1] + 1])
            assert sum("MatMul" in op for op in each.members) <= 1


def test_llm_cast_after_the_norm_gradient_is_credited_with_its_own_cost(captures):
    from pytest_fusionscope.analysis.lookup import find_units

    [pair] = find_units(workings_of(load(captures / "llm-train-rank0")).blocks, "RmsNormGrad+Cast")
    assert 1.0 < pair.saved_us["L0+"][1] < 1.6


def test_decomposed_norm_and_rope_are_rejoined(captures):
    first_sites = {
        each.pattern: each.rows[0] for each in analysis_of(load(captures / "llm-train-head200")).units
    }
    assert first_sites["RMSNorm"] == list(range(111, 119))
    assert first_sites["RoPE"] == list(range(155, 162))


def test_source_ties_chains_to_their_functions(captures):
    try:
        package = importlib.metadata.distribution("transformers")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("the transformers package, whose Qwen3 file is the source, is not installed")
    source = package.locate_file("transformers/models/qwen3/modeling_qwen3.py")
    analysis = analysis_of(load(captures / "llm-train-head200"), source=(str(source),))
    functions = {each.rows[0][0]: each.function for each in analysis.units if each.table == 1}
    assert functions[111].startswith("Qwen3RMSNorm.forward (modeling_qwen3.py:")
    assert functions[155].startswith("apply_rotary_pos_emb (")
    assert functions[122] is None  # LoRA is not in that file
    assert "Qwen3MLP.forward" in analysis.findings[-1].message


@pytest.mark.parametrize("name", ["alexnet-train-l1-rank0", "alexnet-db-l1-rank0"])
def test_conv_reaches_its_relu_and_names_its_modules(captures, name):
    conv = unit(analysis_of(load(captures / name)), "Conv2D+TransData+Relu+TransData")
    assert conv.rows[0][:3] == [2, 3, 4]
    assert {f"{kind}_{index}" for kind in ("Conv2d", "ReLU") for index in range(5)} <= set(conv.modules)
    assert conv.function.startswith("forward (torchvision/models/alexnet.py:48)")


@pytest.mark.parametrize(
    ("name", "measured_us", "l0_covers"),
    [
        ("swiglu-prefill-unfused", 43.4 - 17.5, True),
        ("swiglu-prefill-unfused-run2", 43.7 - 24.2, True),
        ("swiglu-decode-unfused", 15.9 - 8.9, False),
        ("swiglu-decode-unfused-run2", 16.0 - 3.0, False),
    ],
)
def test_swiglu_range_holds_the_measured_saving(captures, name, measured_us, l0_covers):
    analysis = analysis_of(load(captures / name))
    assert chains(analysis) == ["Cast+Cast+Sigmoid+Mul+Mul+Cast"]
    covers = {model: low <= measured_us <= high for model, (low, high) in analysis.units[0].saved_us.items()}
    assert covers == {"L0+": True, "L0": l0_covers}


@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        ("excerpt-310b-resnet-level0", {"Conv+BN+ReLU", "Conv+Add+ReLU"}),
        ("gpt-train-2023", {"MatMul+Add", "MatMul+Add+GELU", "Add+norm"}),
    ],
)
def test_structure_only_finds_catalogue_patterns(captures, command, name, patterns):
    result = command("analyze", captures / name, "--structure-only", "--json", "--out", "out")
    units = [each for block in result.json["captures"][0]["blocks"] for each in block["units"]]
    assert result.status == 0
    assert patterns <= {each["pattern"] for each in units}
    assert {each["benefit_pct"] for each in units} == {None}


def test_corrupt_counters_are_reported(captures):
    [finding] = load(captures / "excerpt-qwen3-moe-decode-graph").findings
    assert finding.code == "impossible-counters"
    assert "rows 3, 6" in finding.message


def test_llm_matmul_flops_and_anchored_share(captures, command):
    assert command("theory", captures / "llm-train-rank0", *PEAKS, "-o", "theory.csv").status == 0
    with open("theory.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["Accelerator Core"] != "COMMUNICATION"]
    matmuls = [row for row in rows if row["Type"].startswith("MatMul")]
    assert len(matmuls) == 336
    for row in matmuls:
        # However they are transposed, the three operands hold MK, KN and MN elements.
        shapes = f"{row['Input Shapes']};{row['Output Shapes']}".replace('"', "").replace(";", ",")
        flops = 2 * math.isqrt(math.prod(map(int, shapes.split(","))))
        assert float(row["theoretical_compute_time_us"]) == pytest.approx(flops / 350e6)
    outside = [row for row in rows if "Attention" not in row["Type"]]
    anchored = [row for row in outside if row["theory_supported"] == "True"]
    assert sum(float(r["Duration(us)"]) for r in anchored) >= 0.9 * sum(
        float(r["Duration(us)"]) for r in outside
    )


def test_cached_kernels_are_unanchored_not_worthless(captures, command):
    result = command("analyze", captures / "swiglu-prefill-unfused", "--model", "L1", *PEAKS, "--json")
    [capture] = result.json["captures"]
    assert capture["unanchored_pct"] == 100
    assert {(each["code"], each["benefit_pct"]) for each in capture["blocks"][0]["refusals"]} == {
        ("unanchored", None)
    }


ADD4 = ("--replaced", "Add+Add+Add", "--fused", "add_kernel")


@pytest.mark.parametrize(
    ("before", "after", "flags", "times", "busy", "periods"),
    [
        ("swiglu-prefill-unfused", "swiglu-prefill-fused-cann", (), (43.4, 17.5), 1.02, (808, 371)),
        ("swiglu-prefill-unfused-run2", "swiglu-prefill-fused-triton", (), (43.7, 24.2), 1.66, (837, 681)),
        ("swiglu-decode-unfused", "swiglu-decode-fused-cann", (), (15.9, 8.9), 0.88, (831, 358)),
        ("swiglu-decode-unfused-run2", "swiglu-decode-fused-triton", (), (16.0, 3.0), 1.15, (823, 672)),
        ("add4-b1-unfused", "add4-b1-fused", ADD4, (8.2, 2.6), 0.79, (27, 6.5)),
    ],
)
def test_real_pairs_are_confirmed(captures, command, before, after, flags, times, busy, periods):
    result = command("review", captures / before, captures / after, *flags, "--json")
    [found] = result.json["reviews"]
    assert (result.status, found["verdict"]) == (0, "confirmed")
    assert (found["before_us"], found["after_us"]) == pytest.approx(times, abs=0.06)
    assert found["busy_ratio"] == pytest.approx(busy, abs=0.01)
    assert result.json["step_period_us"] == pytest.approx(periods, rel=0.02)
    assert found["predicted_us"][0] <= found["before_us"] - found["after_us"] <= found["predicted_us"][1]
    assert any(f"{busy} times the vector work" in note for note in found["notes"]) == (busy > 1.05)


def test_the_database_gives_the_same_review_as_the_csv(captures, command):
    def reviews(suffix):
        files = (next((captures / f"add4-b1-{arm}").rglob(suffix)) for arm in ("unfused", "fused"))
        return command("review", *files, *ADD4, "--json").json["reviews"]

    assert reviews("*.db") == reviews("*.csv") != []


def test_one_repeated_kernel_asks_for_names(captures, command):
    result = command("review", captures / "add4-b1-unfused", captures / "add4-b1-fused")
    assert result.status == 1
    assert "give replaced" in result.out


def test_level0_pair_is_a_gain_without_busy_counts(captures, command):
    result = command(
        "review", captures / "rmsnorm-level0-unfused", captures / "rmsnorm-level0-fused", "--json"
    ).json
    [found] = result["reviews"]
    assert (found["outcome"], found["busy_ratio"], found["busy"]) == ("gain", None, "unavailable")
    assert result["step_us"] == pytest.approx([36.3, 7.9], abs=0.2)


@pytest.mark.parametrize("after", ["swiglu-decode-fused-cann", "swiglu-decode-unfused"])
def test_prefill_against_decode_is_void(captures, command, after):
    result = command("review", captures / "swiglu-prefill-unfused", captures / after, "--json")
    assert (result.status, [each["verdict"] for each in result.json["reviews"]]) == (1, ["unequal-work"])


def test_an_unchanged_job_is_indistinguishable(captures, command):
    result = command(
        "review", captures / "alexnet-train-l1-rank0", captures / "alexnet-train-l2-rank0", "--json"
    )
    assert (result.status, result.json["outcome"], result.json["reviews"]) == (1, "indistinguishable", [])
