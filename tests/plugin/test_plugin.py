"""The plugin, as a user's project runs it."""

import json
import shutil
import sys
from xml.etree import ElementTree

import pandas as pd
import pytest

from pytest_fusionscope.cli.main import main

from made_up import demo_steps, write_capture
from support import CASES, DEMO, PROJECT, vec

BASELINE = f"--fusion-profile={DEMO / 'made-up-baseline'}"
# Qualified, consistent, and six units. Each of the other two demo captures has fused one of them.
BUILT_IN = 8
BUILT_IN_OF_ALL = 3 * BUILT_IN - 2


def test_with_no_test_files(run, pytester):
    result = run(BASELINE, "--fusion-out=out", "--junitxml=report.xml")
    result.assert_outcomes(passed=BUILT_IN)
    result.stdout.fnmatch_lines(["*fusion plan*", "*2.40%-4.79%*Call npu_add_rms_norm*"])
    result.stdout.no_fnmatch_line("block1*")
    run(BASELINE, "-v").stdout.fnmatch_lines(["block1*Add+RmsNorm*AddRmsNorm*2*8.0-16.0*"])
    case = next(
        each for each in ElementTree.parse("report.xml").iter("testcase") if "Add_RmsNorm" in each.get("name")
    )
    properties = {each.get("name"): each.get("value") for each in case.iter("property")}
    assert float(properties["saved_us_high"]) == pytest.approx(16, abs=0.1)  # the Add keeps its 18 us

    run(BASELINE, "--fusion-out=again", "-k", "Gelu", "-n", "2").assert_outcomes(passed=1)
    for name in ("fusion_scope.md", "fusion_scope.json", "fusion_scope.html"):
        assert (pytester.path / "out" / name).read_bytes() == (pytester.path / "again" / name).read_bytes()


def test_claims_and_their_messages(run, pytester):
    pytester.makepyfile(
        """
        import pytest

        @pytest.mark.fusion_unit("Add+RmsNorm", block=17)
        def test_holds(fusion_unit, fusion_scope, fusion_profile):
            fusion_unit.assert_benefit(at_least=2.7)
            fusion_unit.assert_claim_within_bound(5.5)
            fusion_unit.assert_recommended()
            assert len(fusion_profile[0].frame) == fusion_scope.capture.rows == 3 * (1 + 6 * 17 + 1)
            fusion_scope.unit("MatMulV3+Add").assert_refused("rival")

        @pytest.mark.fusion_unit("RmsNorm+RotaryMul")
        def test_declared(fusion_unit):
            fusion_unit.assert_benefit(at_least=1)

        @pytest.mark.fusion_unit("Add+RmsNorm")
        def test_promise(fusion_unit):
            fusion_unit.assert_claim_within_bound(9)

        @pytest.mark.fusion_unit("RotaryMul+FlashAttentionScore")
        def test_refused(fusion_unit):
            fusion_unit.assert_benefit(at_least=0)

        @pytest.mark.fusion_unit("Add+LayerNorm")
        def test_absent(fusion_unit):
            fusion_unit.assert_benefit(at_least=0)

        @pytest.mark.fusion_combination("MatMulV3+Add", "Add+RmsNorm")
        def test_summed_rivals(fusion_combination):
            cubes = 2 * 18 + 0.1 * 22 + 0.15 * 18
            assert list(fusion_combination.singles_us.values()) == pytest.approx([cubes, 32], abs=0.2)
            assert fusion_combination.combined_us == pytest.approx(cubes, abs=0.2)
            assert set(fusion_combination.residual_us.values()) == {0}
            fusion_combination.assert_claim_within_bound(12)

        @pytest.mark.fusion_combination("MatMulV3+Gelu", "Add+RmsNorm")
        def test_disjoint(fusion_combination):
            fusion_combination.assert_additive()
            assert fusion_combination.combined_us == pytest.approx(20 * 1.15 + 32, abs=0.2)
        """
    )
    result = run(BASELINE, "-m", "not fusion_builtin")
    result.assert_outcomes(passed=3, failed=4)
    result.stdout.fnmatch_lines(
        [
            "E*AssertionError: Add+RmsNorm saves at most 5.52% of its block, not 9%",  # 2 x 16 of 580 us
            "E*claim: Add+RmsNorm can save the promised 9%*",
            "E*: 2.76%-5.52% of block1*",
            "E*members: Add+RmsNorm, 2 a block",
            "E*rows of made-up-baseline/kernel_details.csv: [[]11, 12], [[]16, 17]*",
            "E*AssertionError: RotaryMul+FlashAttentionScore is refused as crosses-attention",
            "E*AssertionError: Add+LayerNorm is absent from made-up-baseline: it runs no LayerNorm",
            "E*nearest: Add+RmsNorm in block1*",
            "E*AssertionError: together they save 7.0?%, not 12%",  # 40.9 of 580 us
            "E*claim: together they save 12%",
            "E*share 36 kernels, from data row 11",
        ]
    )
    result = run("-rs")
    result.assert_outcomes(skipped=7)
    result.stdout.fnmatch_lines(["*pass --fusion-profile=<dir>*"])


def test_several_captures(run, pytester):
    pytester.makepyfile(
        """
        import pytest

        @pytest.mark.fusion_unit("Slice+RmsNorm", capture="made-up-*")
        def test_each(fusion_unit):
            fusion_unit.assert_recommended()

        @pytest.mark.fusion_unit("Slice+RmsNorm")
        def test_which(fusion_unit): ...

        @pytest.mark.fusion_unit("Slice+RmsNorm", capture="nope")
        def test_none(fusion_unit): ...

        @pytest.mark.fusion_combination(base="*baseline", arms={"A": "*norm", "B": "*norm"}, combined="*norm")
        def test_measured(fusion_combination):
            fusion_combination.assert_not_additive()
            assert fusion_combination.combined_us == pytest.approx(12 * (34 - 21), rel=0.03)
        """
    )
    result = run(f"--fusion-profile={DEMO}", "-m", "not fusion_builtin")
    result.assert_outcomes(passed=4, errors=2)
    result.stdout.fnmatch_lines(["*needs capture=*", "*no capture matches 'nope'*"])


@pytest.mark.parametrize("profile", ["missing", "empty"])
def test_a_missing_or_empty_profile_is_a_usage_error(run, pytester, profile):
    pytester.mkdir("empty")
    assert run(f"--fusion-profile={profile}").ret == pytest.ExitCode.USAGE_ERROR


def test_an_unknown_marker_argument_is_an_error_even_without_a_profile(run, pytester):
    pytester.makepyfile(
        "import pytest\n@pytest.mark.fusion_unit('A+B', blok=1)\ndef test_x(fusion_unit): ..."
    )
    result = run()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*unknown argument 'blok'*"])


def test_an_unqualified_capture_fails_once_unless_allowed(run, pytester):
    write_capture(
        pytester.path / "p" / "level0", [[vec("Add", counters=False), vec("RmsNorm", counters=False)]] * 3
    )
    pytester.makepyfile(
        "import pytest\n@pytest.mark.fusion_unit('Add+RmsNorm')\ndef test_x(fusion_unit): "
        "fusion_unit.assert_recommended()"
    )
    run("--fusion-profile=p").assert_outcomes(failed=1, skipped=1)
    run("--fusion-profile=p", "-m", "fusion_unit").assert_outcomes(errors=1)
    run("--fusion-profile=p", "--fusion-structure-only").assert_outcomes(passed=2, skipped=2)
    pytester.makepyprojecttoml('[tool.fusionscope]\nallow_unqualified = ["level*"]')
    run("--fusion-profile=p").assert_outcomes(skipped=2)


def test_scope_files_and_unreadable_captures_are_items(run, pytester):
    shutil.copytree(DEMO / "made-up-baseline", pytester.path / "p" / "good")
    (pytester.path / "p" / "bad").mkdir()
    (pytester.path / "p" / "bad" / "kernel_details.csv").touch()
    shutil.copy(CASES / "accept" / "clean.md", "p/good/fusion_scope.md")
    shutil.copy(CASES / "reject" / "serial-gap.md", "p/fusion_scope.md")
    result = run("--fusion-profile", "p")
    result.assert_outcomes(passed=BUILT_IN + 1, failed=2)
    result.stdout.fnmatch_lines(
        ["*the file is empty*", "*fusion_scope.md:27: FS102*", "*write --fusion-profile=<dir>*"]
    )


def test_a_project_that_does_not_use_it_pays_no_import(pytester):
    pytester.makepyfile(
        "import sys\ndef test_x():\n"
        "    assert not {'pandas', 'numpy', 'pyarrow', 'msgspec'} & set(sys.modules)"
    )
    result = pytester.runpytest_subprocess("-p", "no:hypothesispytest")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["plugins:*fusionscope*"])


def test_a_misspelt_hook_in_a_conftest_is_refused(run, pytester):
    pytester.makeconftest("def fusionscope_pattern():\n    return []")
    result = run(BASELINE)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*conftest.py: there is no hook fusionscope_pattern; *patterns?*"])


def test_init_writes_claims_that_pass(run, pytester):
    assert main(["init", str(DEMO)]) == 0
    run(f"--fusion-profile={DEMO}", "-m", "fusion_unit").assert_outcomes(passed=0)
    run(f"--fusion-profile={DEMO}", "-m", "fusion_item").assert_outcomes(passed=4 + 3 + 3)
    assert pytester.run(sys.executable, "-m", "pytest_fusionscope", "init", DEMO).ret == 2


def test_extension_hooks(run, pytester):
    """The examples of docs/extending.md, as they stand there."""
    pytester.makeconftest(
        (PROJECT / "docs" / "extending.md").read_text().split("```python\n")[1].split("```")[0]
    )
    folder = write_capture(pytester.path / "p", [[vec("Mul"), vec("StarRelu")]] * 3)
    pd.read_csv(folder / "kernel_details.csv", dtype=str).to_parquet(folder / "run.kernels.parquet")
    (folder / "kernel_details.csv").unlink()
    pytester.makepyfile(
        """
        def test_x(fusion_scope):
            [unit] = fusion_scope.units
            assert (unit.chain, unit.pattern) == ("Mul+StarRelu", "scaled StarReLU")
            assert unit.operator == "my_ops.scaled_star_relu"
        """
    )
    run("--fusion-profile=p").assert_outcomes(passed=4)


@pytest.mark.parametrize("workers", [2, 3])
def test_each_rank_is_read_once_by_the_worker_that_tests_it(run, pytester, workers):
    for rank in range(4):
        steps = demo_steps(rank, layers=3, steps=1)
        write_capture(
            pytester.path / "p" / f"rank{rank}", [[k for k in steps[0] if rank != 3 or k.op != "Gelu"]]
        )
    pytester.makeconftest(
        """
        import os, re
        from pytest_fusionscope.api.workspace import Workspace

        def log(kind, name):
            with open("log", "a") as file:
                file.write(f"{kind} {name} {os.getpid()}\\n")

        real = Workspace.read
        Workspace.read = lambda self, source: log("read", source.id) or real(self, source)

        def pytest_runtest_setup(item):
            log("test", re.search("rank[0-9]", item.nodeid)[0])
        """
    )
    pytester.makepyfile("def test_x(fusion_scope):\n    assert fusion_scope.capture.rows")
    result = run("--fusion-profile=p", "--fusion-out=out", "-n", str(workers))
    result.assert_outcomes(passed=4 * BUILT_IN - 1 + 4)
    result.stdout.fnmatch_lines(["Group ? (rank3): * us of compute a step*"])
    events = [line.split() for line in (pytester.path / "log").read_text().splitlines()]
    reads = sorted((name, pid) for kind, name, pid in events if kind == "read")
    assert reads == sorted({(name, pid) for kind, name, pid in events if kind == "test"})
    assert (len(reads), len({pid for _, pid in reads})) == (4, workers)
    assert json.loads((pytester.path / "out" / "fusion_ranks.json").read_text())["captures"] == [
        f"rank{n}" for n in range(4)
    ]


def test_a_worker_that_dies_while_reading_does_not_hang_the_rest(run, pytester):
    pytester.makeconftest(
        """
        import os
        from pytest_fusionscope.api.workspace import Workspace

        if os.environ.get("PYTEST_XDIST_WORKER") == "gw1":
            Workspace.read = lambda *arguments: os._exit(1)
        """
    )
    run(f"--fusion-profile={DEMO}", "-n", "2").assert_outcomes(passed=BUILT_IN_OF_ALL)


def test_isolation_and_sizes(run, pytester):
    for name, times in {"b1": (100, 100), "a1": (50, 100), "b2": (1000, 1000), "a2": (950, 1000)}.items():
        kernels = [vec("Tanh", us, shape, shape) for us, shape in zip(times, ("4,64", "9,64"), strict=True)]
        write_capture(pytester.path / "p" / name, [kernels] * 3)
    pytester.makepyfile(
        """
        import pytest

        @pytest.mark.fusion_review(before="a1", after="b1")
        def test_x(fusion_review):
            fusion_review.assert_isolated("T <= 8", dims=["T", "H"])
            with pytest.raises(AssertionError, match="got slower: 50.00 to 100.00"):
                fusion_review.assert_isolated("T > 8 and H == 64")
            with pytest.raises(AssertionError, match="no fusion found"):
                fusion_review.assert_equal_work()

        @pytest.mark.fusion_review(before="b1", after="a1")
        def test_y(fusion_review):
            with pytest.raises(AssertionError, match="shrinks with size.*25.0%.*2.5%"):
                fusion_review.assert_holds_across_sizes(("b2", "a2"))
        """
    )
    run("--fusion-profile=p", "-m", "fusion_review").assert_outcomes(passed=2)


REVIEW = """
import pytest

@pytest.mark.parametrize("tag", ["a/b", "a:b"])
@pytest.mark.fusion_review(before="before*", after="after")
def test_norm(fusion_review, tag):
    fusion_review.assert_verdict_unchanged()
"""


def test_verdict_records(run, pytester):
    def write_after(us):
        write_capture(pytester.path / "p" / "after", [[vec("AddRmsNorm", us, vec=4 / us, launch_us=0)]] * 3)

    write_capture(pytester.path / "p" / "before", [[vec("Add"), vec("RmsNorm")]] * 3)
    write_after(12)
    module = pytester.makepyfile(REVIEW)
    flags = ("--fusion-profile=p", "-m", "fusion_review")
    result = run(*flags)
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["E*no verdict record*--fusion-update"])
    assert not list(pytester.path.glob("fusion_records"))

    run(*flags, "--fusion-update", "-n", "2").assert_outcomes(passed=2)
    records = sorted(pytester.path.glob("fusion_records/*/*.json"))
    record = json.loads(records[0].read_text(encoding="utf-8"))
    assert (len(records), list(record), record["schema"]) == (2, ["after", "before", "reviews", "schema"], 1)

    stored = records[0].read_bytes()
    records[0].write_text('{"schema": 2}')
    records[1].write_text("{")
    run(*flags, "--fusion-update").assert_outcomes(passed=1, failed=1)
    assert [path.read_bytes() for path in records] == [b'{"schema": 2}', stored]
    records[0].write_bytes(stored)

    write_after(11)
    result = run(*flags, "-k", "a/b")
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*stale*")
    write_after(30)
    run(*flags).stdout.fnmatch_lines(
        ["E*AssertionError: *: verdict went from confirmed to epilogue-defect", "E*after_us*12.0*30.0"]
    )

    module.write_text(REVIEW.replace(', "a:b"', "").replace("assert_verdict_unchanged", "assert_equal_work"))
    result = run(*flags, "-n", "2", "--fusion-out=out")
    result.stdout.fnmatch_lines(["stale record*test_norm-a-b*"] * 2)
    assert all(path.exists() for path in records)
    assert "epilogue-defect" in next(pytester.path.glob("out/reviews/*/*/escalation.md")).read_text(
        encoding="utf-8"
    )


def test_the_demo_passes_against_its_stored_records(run):
    claims = PROJECT / "fixtures" / "test_demo_claims.py"
    run(claims, f"--fusion-profile={DEMO}", "-p", "no:cacheprovider").assert_outcomes(
        passed=BUILT_IN_OF_ALL + 6
    )
