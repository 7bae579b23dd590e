"""fusion_review.md: a review in English, short enough for a pull request's comment."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_fusionscope.report import markdown as md
from pytest_fusionscope.report import review_summary as summary
from pytest_fusionscope.report import review_text as say
from pytest_fusionscope.report.formatting import counted, number, sentence, span
from pytest_fusionscope.report.review_model import ComparisonReport, ReviewReport

_MAX_REVIEWS, _MAX_LINES = 15, 8


def review_markdown(comparison: ComparisonReport) -> str:
    return md.document(_paragraphs(comparison))


def _paragraphs(comparison: ComparisonReport) -> Iterator[str]:
    reviews = summary.failing_first(comparison)[:_MAX_REVIEWS]
    yield f"# Fusion review: {'passes' if comparison.holds else 'fails'}"
    yield f"**{md.text(sentence(say.headline(comparison)))}**"
    if cause := summary.cause(comparison):
        yield f"Why it fails: {md.text(cause)}."
    yield f"Next: {summary.overall_next_step(comparison)}"
    if reviews:
        columns = ("Change", "Verdict", "Before, us a site", "After", "Noise", "Predicted saving", "Work")
        yield md.table(columns, map(_row, reviews), figures=(2, 3, 4, 5))
    if hidden := len(comparison.reviews) - len(reviews):
        yield f"The HTML page has {counted(hidden, 'more change')}."
    lines = [
        *(f"{each.severity} ({each.code}): {each.message}" for each in comparison.findings),
        *(f"error: {text}" for text in say.untold_objections(comparison)),
        *say.claim_lines(comparison),
    ]
    hidden = len(lines) - _MAX_LINES
    yield md.bullets([*lines[:_MAX_LINES], *[f"and {hidden:,} more"] * (hidden > 0)])
    yield from md.folded("The evidence", _evidence(comparison, reviews))


def _row(review: ReviewReport) -> tuple[str, ...]:
    times = number(review.before_us), number(review.after_us), number(review.noise_us, 2)
    return review.title, review.verdict, *times, span(review.predicted_us), review.work


def _evidence(comparison: ComparisonReport, reviews: list[ReviewReport]) -> Iterator[str]:
    yield md.bullets(f"{label}: {text}" for label, text in say.comparison_facts(comparison))
    for review in reviews:
        yield f"**{md.text(review.title)}**"
        yield md.bullets(
            [
                f"{review.verdict}: {review.reason}",
                f"measurement: {summary.STATES[review.state]}",
                *(f"{label}: {text}" for label, text in say.review_facts(review)),
                *(f"note: {note}" for note in review.notes),
                *(f"suspect: {each}" for each in review.suspects),
            ]
        )
