"""Fill the report model from a review or a combination."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeVar

import msgspec

from pytest_fusionscope.analysis.results import ShownKernel
from pytest_fusionscope.base.fields import Result
from pytest_fusionscope.base.verdicts import Outcome
from pytest_fusionscope.report.review_model import (
    CombinationReport,
    ComparisonReport,
    ReviewReport,
    ShapeReport,
    SideReport,
)
from pytest_fusionscope.report.review_text import UNAVAILABLE
from pytest_fusionscope.review.combinations import Combination
from pytest_fusionscope.review.results import Comparison, Review
from pytest_fusionscope.review.sides import Side

R = TypeVar("R", bound=Result)


def filled(kind: type[R], source: object, /, **given: Any) -> R:
    """Each required field that is not given comes from the attribute of `source` that has its name."""
    return kind(**{name: getattr(source, name) for name in _required(kind) if name not in given}, **given)


@cache
def _required(kind: type) -> list[str]:
    return [field.name for field in msgspec.structs.fields(kind) if field.required]


def comparison_report(comparison: Comparison) -> ComparisonReport:
    stage, several = comparison.leading, len(comparison.stages) > 1
    period = stage.step.period
    return filled(
        ComparisonReport,
        comparison,
        before=comparison.before_ids,
        after=comparison.after_ids,
        drift_note=stage.drift.note,
        step_us=(comparison.step.before, comparison.step.after),
        step_noise_us=comparison.step.noise,
        step_period_us=(period.before, period.after) if period else (None, None),
        period_outcome=period.outcome if period and not stage.void else Outcome.UNKNOWN,
        repeats=stage.step.repeats,
        slowed_alone=next(filter(None, (each.step.slowed_alone for each in comparison.stages)), None),
        step_of=stage.after_ids if several else None,
        reviews=tuple(
            _review_report(review, each.before_ids if several else None)
            for each in comparison.stages
            for review in each.reviews
        ),
        objections=tuple(comparison.objections),
    )


def _review_report(review: Review, stage: tuple[str, ...] | None) -> ReviewReport:
    calls = [side.calls if side else 0.0 for side in (review.before, review.after)]
    return filled(
        ReviewReport,
        review,
        shapes=tuple(filled(ShapeReport, each) for each in review.shapes),
        busy=UNAVAILABLE if review.busy_ratio is None else review.core_pipe,
        sites=tuple(int(count) if count.is_integer() else count for count in calls),
        stage=stage,
        before=review.before and _side_report(review.before),
        after=review.after and _side_report(review.after),
    )


def _side_report(side: Side) -> SideReport:
    return filled(
        SideReport,
        side,
        kernels=tuple(map(ShownKernel.of, side.kernels)),
        busy_cycles={pipe: sample.centre for pipe, sample in side.busy_cycles.items()},
    )


def combination_report(combination: Combination, claim_us: float | None = None) -> CombinationReport:
    holds = None if claim_us is None else combination.supports(claim_us)
    return filled(CombinationReport, combination, claim_us=claim_us, claim_holds=holds)
