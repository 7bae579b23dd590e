"""The first line of a failed review claim is its cause, since pytest's summary shows no more."""

import pytest

from made_up import write_capture
from review_kernels import ADD, CONTROLS, NORM, add_norm
from support import vec

UNFUSED = [ADD, NORM]
NO_FUSION = "no fusion found: no kernels were replaced by others"


@pytest.mark.parametrize(
    ("after", "assertion", "headline"),
    [
        (UNFUSED, "assert_equal_work()", NO_FUSION),
        (UNFUSED, "assert_busy_not_higher()", NO_FUSION),
        (UNFUSED, "assert_verdict('confirmed')", NO_FUSION),
        (UNFUSED, "assert_verdict_unchanged()", NO_FUSION),
        ([add_norm(12)], "assert_verdict('hidden')", "confirmed for Add+RmsNorm -> AddRmsNorm: a gain*"),
        ([add_norm(12).but(counters=False)], "assert_busy_not_higher()", "the busy counts of * unavailable*"),
        ([add_norm(12).but(inputs=None, outputs=None)], "assert_equal_work()", "the work of * unverified*"),
        # Each of the two had 2 us of vector work.
        (
            [add_norm(12).but(vec=0.8, launch_us=2)],
            "assert_busy_not_higher()",
            "* keeps the core busy 2.00 times as long",
        ),
    ],
)
def test_the_headline(run, pytester, after, assertion, headline):
    write_capture(pytester.path / "p" / "before", [UNFUSED] * 4)
    write_capture(pytester.path / "p" / "after", [after] * 4)
    pytester.makepyfile(
        "import pytest\n@pytest.mark.fusion_review(before='before', after='after')\n"
        f"def test_it(fusion_review): fusion_review.{assertion}"
    )
    result = run("--fusion-profile=p", "-m", "fusion_review")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"E*AssertionError: {headline}", "E*claim: *"], consecutive=True)


def first_line(run, pytester, assertion="assert_equal_work()", names=""):
    pytester.makepyfile(
        f"import pytest\n@pytest.mark.fusion_review(before='before', after='after', {names})\n"
        f"def test_it(fusion_review): fusion_review.{assertion}"
    )
    lines = run("--fusion-profile=p", "-m", "fusion_review").stdout.lines
    return next(line for line in lines if line.startswith("E ")).split("AssertionError: ")[1]


def test_a_warning_that_only_qualifies_is_not_the_cause(run, pytester):
    write_capture(pytester.path / "p" / "before", [[ADD]] * 30, step_ids=False)
    write_capture(pytester.path / "p" / "after", [[ADD.but(op="add_kernel")]] * 10, step_ids=False)
    assert first_line(run, pytester).startswith("the arms cannot be compared: the before arm repeats one")


@pytest.mark.parametrize(
    ("assertion", "names"),
    [
        ("assert_equal_work()", ""),
        ("assert_verdict('confirmed')", ""),
        ("assert_isolated('T < 9')", ""),
        ("assert_equal_work()", "replaced='Add+RmsNorm', fused='AddRmsNorm'"),
    ],
)
def test_another_sequence_length(run, pytester, assertion, names):
    def others(shape):
        return [vec(op, inputs=shape, outputs=shape) for op in ("Exp", "Log", "Sin", "Abs") * 20]

    write_capture(pytester.path / "p" / "before", [[*others("64,256"), *UNFUSED]] * 3)
    write_capture(pytester.path / "p" / "after", [[*others("40,256"), add_norm(12, "40,256")]] * 3)
    line = first_line(run, pytester, assertion, names)
    assert "the shapes differ (Exp takes float16[64,256] before and float16[40,256] after)" in line
    assert len(line) < 250


def test_a_fused_kernel_that_does_half_the_work_is_no_other_length(run, pytester):
    write_capture(pytester.path / "p" / "before", [[*CONTROLS, *UNFUSED]] * 3)
    write_capture(pytester.path / "p" / "after", [[*CONTROLS, add_norm(6, "32,256")]] * 3)
    assert "the work differs" in first_line(run, pytester)
