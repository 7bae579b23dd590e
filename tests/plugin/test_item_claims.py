from dataclasses import replace

import pytest

from made_up import write_capture
from support import vec

# A step of 100 us. The item saves 6 to 12 us on the device, and a gap of 40 us on the host.
PAIR = [vec("Relu"), vec("Neg")]


@pytest.fixture
def claim(pytester, run):
    def outcome(name, assertion, kernels=PAIR, *flags):
        write_capture(pytester.path / "run", [kernels] * 3, gap_us=40)
        pytester.makepyfile(
            f"import pytest\n@pytest.mark.fusion_item({name!r})\n"
            f"def test_it(fusion_item): fusion_item.{assertion}"
        )
        return run("--fusion-profile=run", "-m", "not fusion_builtin", *flags)

    return outcome


@pytest.mark.parametrize(
    ("assertion", "holds"),
    [
        ("assert_recommended('build')", True),
        ("assert_recommended('call')", False),
        ("assert_benefit(5.9)", True),
        ("assert_benefit(6.1)", False),
        ("assert_claim_within_bound(11.9)", True),
        ("assert_claim_within_bound(12.1)", False),
        ("assert_claim_within_bound(51.9, with_host=True)", True),
        ("assert_claim_within_bound(52.1, with_host=True)", False),
    ],
)
def test_assertions(claim, assertion, holds):
    claim("relu + neg", assertion).assert_outcomes(passed=holds, failed=not holds)


def test_an_absent_item_fails_and_the_plan_is_listed(claim):
    result = claim("Relu+Abs", "assert_recommended()")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*absent from the plan*", "*Write one kernel for Relu + Neg*"])


def test_rough_figures_settle_no_claim(claim):
    blind = [replace(kernel, counters=False) for kernel in PAIR]
    result = claim("Relu+Neg", "assert_benefit(1)", blind, "--fusion-structure-only")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*rough, and settle no claim*"])
