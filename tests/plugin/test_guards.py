"""Guards, --fusion-require, and a slower step under pytest. All captures are made up."""

import json
import random
import re

import pytest

from pytest_fusionscope.api import review
from pytest_fusionscope.cli import review_gate
from pytest_fusionscope.cli.main import main

from made_up import cube, write_capture
from programs import t, written
from review_kernels import ADD, CONTROLS, NORM, add_norm, at_a_slower_clock, slower
from spellings import rms_norm
from support import X, vec

GUARDS = """
import pytest

pytestmark = pytest.mark.fusion_guard(capture="p")

def test_engaged(fusion_guard):
    fusion_guard.assert_engaged("AddRmsNorm")

def test_absent(fusion_guard):
    fusion_guard.assert_absent("Add+RmsNorm")

def test_calls(fusion_guard):
    fusion_guard.assert_no_regression()

def test_times(fusion_guard):
    fusion_guard.assert_no_regression(time=True)
"""
FLAGS = ("--fusion-profile=p", "-m", "fusion_guard")


def layers(unfused=(), fused=None):
    body = [cube("MatMul", 50, "64,32;32,256", X), *CONTROLS]
    return [
        k for at in range(8) for k in (*body, *([ADD, NORM] if at in unfused else [fused or add_norm(12)]))
    ]


@pytest.fixture
def profile(pytester):
    def write(step, steps=4, seed=0, **options):
        rng = random.Random(seed)
        write_capture(
            pytester.path / "p",
            [[k.but(us=k.us * rng.uniform(0.99, 1.01)) for k in step] for _ in range(steps)],
            **options,
        )

    return write


@pytest.mark.parametrize(("steps", "step_ids"), [(4, True), (4, False), (1, False)])
@pytest.mark.parametrize("lost", [0, 3, 7])
def test_one_layer_of_eight_loses_its_fusion(run, pytester, profile, steps, step_ids, lost):
    pytester.makepyfile(GUARDS)
    profile(layers(), steps, step_ids=step_ids)
    run(*FLAGS, "--fusion-update").assert_outcomes(passed=4)
    profile(layers(), steps + 1, seed=1, step_ids=step_ids)
    run(*FLAGS).assert_outcomes(passed=4)
    profile(layers([lost]), steps, step_ids=step_ids)
    result = run(*FLAGS)
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(["E*Add+RmsNorm at data rows*", "E*record is*--fusion-update"])


def test_the_record(run, pytester, profile):
    pytester.makepyfile(test_g=GUARDS)
    profile(layers())
    run(*FLAGS).assert_outcomes(passed=2, failed=2)
    assert not (pytester.path / "fusion_records").exists()
    run(*FLAGS, "--fusion-update")
    path = pytester.path / "fusion_records" / "test_g" / "test_calls.json"
    record = json.loads(path.read_bytes())
    [fused] = [each for each in record["kinds_of_step"][0]["kernels"] if each["op"] == "AddRmsNorm"]
    assert (record["schema"], fused["time_us"]) == (2, pytest.approx([8 * 12] * 4, rel=0.01))
    assert review_gate.main([str(path)]) == 0
    run(*FLAGS).stdout.no_fnmatch_line("*stale*")

    path.write_text(json.dumps(record | {"schema": 3}))
    run(*FLAGS, "--fusion-update").assert_outcomes(passed=3, failed=1)
    assert json.loads(path.read_bytes())["schema"] == 3


@pytest.mark.parametrize(
    ("step", "failed"),
    [
        (at_a_slower_clock(layers(), 1.15), 0),
        (slower(layers(), 1.15), 1),
        (layers(fused=add_norm(12.4)), 0),
        (layers(fused=add_norm(14)), 1),
        (slower(layers(), 1.6), 1),
    ],
    ids=["the clock", "every kernel", "noise", "slower", "too much for drift"],
)
def test_times(run, pytester, profile, step, failed):
    pytester.makepyfile(GUARDS)
    profile(layers())
    run(*FLAGS, "--fusion-update")
    profile(step, seed=1)
    run(*FLAGS).assert_outcomes(passed=4 - failed, failed=failed)


@pytest.mark.parametrize("pair", ["swiglu-prefill-unfused{}", "swiglu-decode-unfused{}", "alexnet"])
def test_a_real_rerun_passes(run, pytester, captures, pair):
    names = (
        ["alexnet-train-l1-rank0", "alexnet-train-l2-rank0"]
        if pair == "alexnet"
        else map(pair.format, ("", "-run2"))
    )
    pytester.makepyfile("def test_x(fusion_guard):\n    fusion_guard.assert_no_regression(time=True)")
    for name, flags in zip(names, (["--fusion-update"], []), strict=True):
        run(f"--fusion-profile={captures / name}", "-k", "test_x", *flags).assert_outcomes(passed=1)


def test_a_kernel_of_ones_own_and_chains_that_only_look_alike(run, pytester, profile):
    blind = {"counters": False}
    profile(
        [
            vec("my_kernel", **blind),
            vec("Neg", **blind),
            vec("Tan", **blind),
            vec("Abs", 1, "7", "7", **blind),
        ]
    )
    pytester.makepyfile(
        """
        import pytest

        def test_x(fusion_guard):
            fusion_guard.assert_engaged("my_kernel", replaces="Tan+Abs")
            fusion_guard.assert_engaged("my_kernel", replaces="Neg+Tan", everywhere=False)
            with pytest.raises(AssertionError, match="also runs unfused"):
                fusion_guard.assert_engaged("my_kernel", replaces="Neg+Tan")
            with pytest.raises(AssertionError, match="my_kernal does not run in p; nearest: my_kernel"):
                fusion_guard.assert_engaged("my_kernal")
        """
    )
    run("--fusion-profile=p", "-k", "test_x").assert_outcomes(passed=1)


def test_init_writes_a_guard_for_each_fused_kernel(run, pytester, profile):
    profile(layers())
    assert main(["init", "p"]) == 0
    run(*FLAGS).assert_outcomes(passed=2)
    profile(layers([5]))
    run(*FLAGS).assert_outcomes(failed=2)
    assert main(["init", "p", "--force"]) == 0
    run(*FLAGS).assert_outcomes(passed=3)  # RmsNorm now runs too
    profile(layers([4, 5]))
    run(*FLAGS).assert_outcomes(passed=1, failed=2)
    profile(layers())  # a larger fusion absorbs the RmsNorm
    run(*FLAGS).assert_outcomes(passed=3)


def test_init_guards_stock_operators_whose_unfused_form_is_known(run, pytester, profile):
    attention = cube("FusedInferAttentionScore", 30, "1,4,512,64;1,4,512,64;1,4,512,64", "1,4,512,64")
    rest = [vec("RotaryMul"), *CONTROLS, vec("InstanceNorm"), vec("my_kernel"), vec("Relu"), attention]
    profile([NORM, *rest] * 2)
    assert main(["init", "p", "-o", "test_init.py"]) == 0
    assert re.findall(
        r"assert_engaged\((.*?)(?:, at_least=2)?\)", (pytester.path / "test_init.py").read_text()
    ) == [
        '"FusedInferAttentionScore"',
        '"RmsNorm"',
        '"RotaryMul"',
        '"my_kernel", everywhere=False',
    ]
    run(*FLAGS).assert_outcomes(passed=5, warnings=0)
    profile([NORM, *rest, *written(lambda k: rms_norm(k, t(64, 256))).kernels, *rest])
    result = run(*FLAGS)
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(["E*RmsNorm runs, but what it fuses also runs unfused*"])


@pytest.mark.parametrize(
    ("arguments", "warnings"),
    [
        ('"my_kernel"', 1),
        ('"my_kernel", replaces="Neg+Tan"', 0),
        ('"my_kernel", everywhere=False', 0),
        ('"AddRmsNorm"', 0),
    ],
)
def test_an_unknown_unfused_form_warns(run, pytester, profile, arguments, warnings):
    profile([vec("my_kernel"), *layers()])
    pytester.makepyfile(f"def test_x(fusion_guard):\n    fusion_guard.assert_engaged({arguments})")
    result = run("--fusion-profile=p", "-k", "test_x", "-W", "always::pytest.PytestWarning")
    result.assert_outcomes(passed=1, warnings=warnings)
    assert ("the unfused form of 'my_kernel' is not known" in result.stdout.str()) == bool(warnings)


def test_a_partly_fused_model_keeps_its_calls(run, pytester, profile):
    assertion = 'assert_engaged("AddRmsNorm", everywhere=False, at_least=6)'
    pytester.makepyfile(f"def test_x(fusion_guard):\n    fusion_guard.{assertion}")
    profile(layers([0, 1]))
    run("--fusion-profile=p", "-k", "test_x").assert_outcomes(passed=1)
    profile(layers([0, 1, 2]))
    run("--fusion-profile=p", "-k", "test_x").stdout.fnmatch_lines(
        ["E*AddRmsNorm has 5 of 6 calls a step in p"]
    )


PLAIN, UPDATING = layers(), [*layers(), vec("ApplyAdamW")]


@pytest.mark.parametrize(
    ("old", "new", "failed"),
    [
        ([PLAIN, UPDATING, PLAIN, UPDATING, PLAIN], [UPDATING, PLAIN, UPDATING, PLAIN, UPDATING], 0),
        ([PLAIN, UPDATING, PLAIN, UPDATING, PLAIN], [UPDATING] * 5, 2),
        ([[*PLAIN, vec("triton_poi_fused_add_3")]] * 3, [[*PLAIN, vec("triton_poi_fused_add_7")]] * 3, 0),
        ([[*PLAIN, vec("triton_poi_fused_add_3")]] * 3, [[*PLAIN, vec("triton_poi_fused_mul_3")]] * 3, 2),
    ],
    ids=["accumulation in another phase", "no accumulation", "renumbered", "another kernel"],
)
def test_what_is_no_regression(run, pytester, old, new, failed):
    pytester.makepyfile(GUARDS)
    write_capture(pytester.path / "p", old)
    run(*FLAGS, "--fusion-update")
    write_capture(pytester.path / "p", new)
    run(*FLAGS).assert_outcomes(passed=4 - failed, failed=failed)


def test_require_turns_skips_into_failures(run, pytester):
    pytester.makepyfile(GUARDS + "\ndef test_fixture(fusion_scope): ...")
    pytester.makepyfile(test_other="import pytest\ndef test_other():\n    pytest.skip()")
    run().assert_outcomes(skipped=6)
    result = run("--fusion-require")
    result.assert_outcomes(failed=5, skipped=1)
    result.stdout.fnmatch_lines(["--fusion-require allows no skip: no profile*"])
    assert result.ret == 1


def test_a_slower_step_fails_each_assertion_of_the_readme(run, pytester):
    write_capture(pytester.path / "p" / "unfused", [[ADD, NORM, *CONTROLS]] * 3)
    write_capture(pytester.path / "p" / "fused", [[add_norm(12), CONTROLS[0].but(us=90), *CONTROLS[1:]]] * 3)
    pytester.makepyfile(
        """
        import pytest

        @pytest.mark.parametrize("name", ["equal_work", "busy_not_higher", "verdict_unchanged"])
        @pytest.mark.fusion_review(before="unfused", after="fused")
        def test_built(fusion_review, name):
            fusion_review.assert_verdict("step-loss")
            getattr(fusion_review, f"assert_{name}")()
        """
    )
    result = run("--fusion-profile=p", "-m", "fusion_review", "--fusion-update")
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(
        ["E*AssertionError: the step's compute rose from 220.0 to 262.0 us; what grew: Exp*"] * 3
    )


def test_dropped_rows_warn_and_a_kernel_that_every_step_lacks_fails(run, pytester):
    pytester.makepyfile(GUARDS)
    write_capture(pytester.path / "p", [PLAIN] * 3)
    run(*FLAGS, "--fusion-update").assert_outcomes(passed=4, warnings=0)
    write_capture(pytester.path / "p", [PLAIN[:at] + PLAIN[at + 1 :] for at in (6, 15, 30)])
    result = run(*FLAGS, "-W", "always::pytest.PytestWarning")
    result.assert_outcomes(passed=4, warnings=4)
    result.stdout.fnmatch_lines(["*rows-lost: p: 3 kernels*"])
    write_capture(pytester.path / "p", [PLAIN[:15] + PLAIN[16:]] * 3)
    run(*FLAGS).assert_outcomes(passed=2, failed=2)


PRODUCT = cube("MatMulV3", 50, "64,32;32,256", X)


@pytest.mark.parametrize(
    ("chain", "said"),
    [
        ("MatMul+Gelu", "*MatMulV3+Gelu at data rows*"),
        ("MatMul+GELU", "*MatMulV3+Gelu at data rows*"),
        ("matmulv2 + gelu", "*MatMulV3+Gelu at data rows*"),
        ("Silu+Mul", "*Swish+Mul at data rows*"),
        ("Pow+ReduceMean", "*Pows+ReduceMean at data rows*"),
        ("Muls", None),
        ("MatMul", "*MatMulV3 at data rows*"),
        ("up_proj+Gelu", "*MatMulV3+Gelu at data rows*"),
        ("Add+norm", "*'norm' is neither in p nor an operator that we know*RmsNorm*"),
        ("Add+RmsNrom", "*'RmsNrom' is neither*nearest: RmsNorm*"),
        ("Add, RmsNorm", "*join operator names with '+'*"),
        ("my_old_kernel+Mul", "*declare it in a fusionscope_operator_families hook*"),
        ("Add+RmsNorm", None),
        ("MatMul+Relu", None),
        ("MatMul+AllReduce", None),
        ("MatMulV2", None),
        ("my_declared_kernel+Mul", None),
    ],
)
def test_a_chain_is_absent_only_if_it_could_have_been_found(run, pytester, profile, chain, said):
    others = map(vec, ("Swish", "Mul", "Pows", "ReduceMean"))
    profile([PRODUCT.but(name="up_proj"), vec("Gelu"), add_norm(12), *others])
    pytester.makeconftest(
        "from pytest_fusionscope import Family\n"
        "def fusionscope_operator_families(): return [Family('activation', ['my_declared_kernel'])]"
    )
    pytester.makepyfile(
        f"def test_x(fusion_guard): fusion_guard.assert_absent({chain!r})\n"
        f"def test_x2(fusion_guard): fusion_guard.assert_engaged('AddRmsNorm', replaces={chain!r})"
    )
    result = run("--fusion-profile=p", "-k", "test_x")
    result.assert_outcomes(**{"failed" if said else "passed": 2})
    result.stdout.fnmatch_lines([said] * 2 if said else [])


@pytest.mark.parametrize(
    ("at_most", "said"),
    [(2, None), (1, "E*Add+RmsNorm still runs 2 times a step, not 1, in*"), (-1, "E*at_most must be*")],
)
def test_a_chain_may_stay_so_many_times(run, pytester, profile, at_most, said):
    profile(layers([0, 5]))
    pytester.makepyfile(
        f"def test_x(fusion_guard): fusion_guard.assert_absent('Add+RmsNorm', at_most={at_most})"
    )
    result = run("--fusion-profile=p", "-k", "test_x")
    result.assert_outcomes(**{"failed" if said else "passed": 1})
    result.stdout.fnmatch_lines([said] if said else [])


def test_init_overwrites_no_record_unasked(pytester, profile, capsys):
    profile(layers())
    record = pytester.path / "fusion_records" / "test_init" / "test_no_regression.json"
    record.parent.mkdir(parents=True)
    record.write_text("mine")
    assert (main(["init", "p", "-o", "test_init.py"]), record.read_text()) == (2, "mine")
    assert "test_no_regression.json exists" in capsys.readouterr().err


def test_the_guard_that_a_review_gives_can_be_pasted(run, pytester):
    copy = vec("Transpose", 30, "77", "77")
    before, after = (
        [copy, *CONTROLS, ADD, NORM, vec("Cos")] * 3,
        [copy, *[*CONTROLS, add_norm(12), vec("Cos")] * 3],
    )
    guard = review(
        write_capture(pytester.path / "old", [before] * 3), write_capture(pytester.path / "p", [after] * 3)
    ).guard
    assert 'assert_engaged("AddRmsNorm")' in guard
    assert 'assert_absent("Transpose", at_most=1)' in guard
    pytester.makepyfile(guard)
    run("--fusion-profile=p", "-k", "stays_fast", "--fusion-update").assert_outcomes(passed=1)
    run("--fusion-profile=p", "-k", "stays_fast").assert_outcomes(passed=1)
    run("--fusion-profile=old", "-k", "stays_fast").assert_outcomes(failed=1)


@pytest.mark.parametrize(("name", "is_stale"), [("test_calls-rank1-0a1b2c3d", False), ("test_gone", True)])
def test_a_record_for_another_profiles_capture_is_not_stale(run, pytester, profile, name, is_stale):
    pytester.makepyfile(test_g=GUARDS)
    profile(layers())
    run(*FLAGS, "--fusion-update")
    (pytester.path / "fusion_records" / "test_g" / f"{name}.json").write_text("{}")
    assert ("stale record" in run(*FLAGS).stdout.str()) == is_stale
