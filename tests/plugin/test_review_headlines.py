"""The first line of a failed review claim is its cause, since pytest's summary shows no more."""

import pytest

from made_up import write_capture
from review_kernels import ADD, NORM, add_norm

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
