from pytest_fusionscope.api import profile

from support import DEMO


def test_tests_of_the_same_arms_share_one_comparison(pytester, monkeypatch):
    compared, real = [], profile.review_in
    monkeypatch.setattr(profile, "review_in", lambda *given: compared.append(given[2][0].id) or real(*given))
    pytester.makepyfile("""
        import pytest

        @pytest.mark.parametrize("again", [1, 2])
        @pytest.mark.fusion_review(before="made-up-baseline", after="made-up-add-norm")
        def test_norm(fusion_review, again):
            fusion_review.assert_verdict("confirmed")

        @pytest.mark.fusion_review(before="made-up-base*", after="made-up-matmul-gelu")
        def test_gelu(fusion_review):
            fusion_review.assert_verdict("kernel-defect")
    """)
    pytester.runpytest(f"--fusion-profile={DEMO}", "-m", "fusion_review").assert_outcomes(passed=3)
    assert compared == ["made-up-add-norm", "made-up-matmul-gelu"]
