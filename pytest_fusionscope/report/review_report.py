"""Fill the report model from a review or a combination."""

from __future__ import annotations

from pytest_fusionscope.report.analysis_report import kernel_report
from pytest_fusionscope.report.fields import filled
from pytest_fusionscope.report.review_model import (
    CombinationReport,
    ComparisonReport,
    ReviewReport,
    SideReport,
)
from pytest_fusionscope.report.review_text import UNAVAILABLE
from pytest_fusionscope.review.combinations import Combination
from pytest_fusionscope.review.results import Comparison, Review
from pytest_fusionscope.review.sides import Side


def comparison_report(comparison: Comparison) -> ComparisonReport:
    return filled(
        ComparisonReport,
        comparison,
        before=comparison.before_ids,
        after=comparison.after_ids,
        step_us=(comparison.step.before, comparison.step.after),
        step_noise_us=comparison.step.noise,
        step_period_us=comparison.period_us,
        reviews=tuple(map(_review_report, comparison.reviews)),
    )


def _review_report(review: Review) -> ReviewReport:
    sides = (review.before, review.after)
    return filled(
        ReviewReport,
        review,
        busy=UNAVAILABLE if review.busy_ratio is None else review.core_pipe,
        sites=tuple(side.calls if side else 0 for side in sides),
        traffic_bytes=tuple(side and side.traffic_bytes for side in sides),
        before=review.before and _side_report(review.before),
        after=review.after and _side_report(review.after),
    )


def _side_report(side: Side) -> SideReport:
    return filled(
        SideReport,
        side,
        kernels=tuple(map(kernel_report, side.kernels)),
        busy_cycles={pipe: sample.centre for pipe, sample in side.busy_cycles.items()},
    )


def combination_report(combination: Combination, claim_us: float | None = None) -> CombinationReport:
    holds = None if claim_us is None else combination.supports(claim_us)
    return filled(CombinationReport, combination, claim_us=claim_us, claim_holds=holds)
