"""Why a review fails, and what to do next. The page, the Markdown and a failed claim open with these."""

from __future__ import annotations

from pytest_fusionscope.base.verdicts import Outcome, Verdict, WorkStatus
from pytest_fusionscope.report.review_text import NO_FUSION, claim_lines, headline, short_title
from pytest_fusionscope.review.results import Comparison, Review

_MEND = "Keep the idea and mend the kernel: escalation.md has the evidence for its author."
_NEXT_STEPS = {
    Verdict.NOT_ENGAGED: "Make the fused kernel run at every site, then profile again.",
    Verdict.UNEQUAL_WORK: "Make both arms do the same work, then profile again. These times say nothing.",
    Verdict.NEEDS_EVIDENCE: "Decide nothing yet. Supply what is missing, then review again.",
    Verdict.CONFIRMED: "Keep the change, and add a guard so that it stays in place.",
    Verdict.HIDDEN: "Spend no more time here: the step did not wait for these kernels.",
    Verdict.STRUCTURAL_LIMIT: "Spend no more time here: at this shape the fusion has nothing more to give.",
    Verdict.KERNEL_DEFECT: _MEND,
    Verdict.EPILOGUE_DEFECT: _MEND,
    Verdict.STEP_LOSS: "Hold the change back until you have mended what slows the step.",
}
_NEAR_TO_NOTHING = 0.05


def failing_first(comparison: Comparison) -> list[Review]:
    return sorted(comparison.reviews, key=lambda review: review.closes)


def verdict_line(review: Review) -> str:
    return f"{review.verdict} for {short_title(review)}: {review.reason}"


def why_no_review(comparison: Comparison) -> str:
    """Where the arms could not be compared, nothing is known about a fusion."""
    if comparison.outcome is Outcome.UNKNOWN:
        causes = [comparison.incomparable] if comparison.incomparable else []
        causes += [each.reason for each in comparison.reviews if each.verdict is Verdict.UNEQUAL_WORK]
        return ": ".join([headline(comparison), *causes[:1]])
    return NO_FUSION


def cause(comparison: Comparison) -> str | None:
    """The first thing that makes the review fail; None if it holds."""
    if comparison.holds:
        return None
    causes = [
        *(verdict_line(review) for review in comparison.reviews if not review.closes),
        *comparison.objections,
        *filter(None, (comparison.slower, comparison.in_doubt)),
        *(claim_lines(comparison) if comparison.leaks else ()),
        *([comparison.sizes.message] if comparison.sizes and not comparison.sizes.holds else []),
    ]
    return causes[0] if causes else why_no_review(comparison)


def next_step(review: Review) -> str:
    if review.verdict is Verdict.CONFIRMED and review.work is not WorkStatus.EQUAL:
        return (
            "Check the model's outputs, since the work is unverified. Then keep the change, and add a guard."
        )
    return _NEXT_STEPS[review.verdict]


def overall_next_step(comparison: Comparison) -> str:
    reviews = failing_first(comparison)
    if reviews and not reviews[0].closes:
        return next_step(reviews[0])
    if comparison.holds:
        # What asks most of the reader: a check, then a guard, then nothing.
        asking = sorted(
            reviews, key=lambda r: (r.verdict is not Verdict.CONFIRMED, r.work is WorkStatus.EQUAL)
        )
        return next_step(asking[0]) if asking else "Nothing is left to do."
    if reviews or comparison.leaks or not comparison.sound:
        return "Mend that, then review again."
    return (
        "Check that the fused kernel runs in the after arm. If it does, name it with --replaced and --fused."
    )


def change_pct(before: float | None, after: float | None) -> str:
    if not before or after is None:
        return "unknown"
    change = 100 * (after / before - 1)
    return "0.0%" if abs(change) < _NEAR_TO_NOTHING else f"{change:+.1f}%"
