"""fusion_review.md: a review in English, short enough for a pull request's comment."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_fusionscope.report import markdown as md
from pytest_fusionscope.report import review_summary as summary
from pytest_fusionscope.report import review_text as say
from pytest_fusionscope.report.formatting import counted, number, sentence, span
from pytest_fusionscope.report.review_text import STATES
from pytest_fusionscope.review.results import Comparison, Review

_MAX_REVIEWS, _MAX_LINES = 15, 8


def review_markdown(comparison: Comparison) -> str:
    return md.document(_paragraphs(comparison))


def _paragraphs(comparison: Comparison) -> Iterator[str]:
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
    if moved := say.moved_operators(comparison)[:_MAX_LINES]:
        rows = ((e.op, *(f"{calls:g}" for calls in e.calls), *map(number, e.time_us)) for e in moved)
        yield md.table(("Operator", "Calls before", "After", "Us a step before", "After"), rows, (1, 2, 3, 4))
    if comparison.holds and comparison.guard:
        yield from ("Keep it in place with this test:", md.code(comparison.guard))
        if left := say.left_to_do(comparison):
            yield from ("Left to do:", md.bullets(left))
    lines = [
        *(f"{each.severity} ({each.code}): {each.message}" for each in comparison.findings),
        *(f"error: {text}" for text in say.untold_objections(comparison)),
        *say.claim_lines(comparison),
    ]
    hidden = len(lines) - _MAX_LINES
    yield md.bullets([*lines[:_MAX_LINES], *[f"and {hidden:,} more"] * (hidden > 0)])
    yield from md.folded("The evidence", _evidence(comparison, reviews))


def _row(review: Review) -> tuple[str, ...]:
    times = number(review.before_us), number(review.after_us), number(review.noise_us, 2)
    return review.title, review.verdict, *times, span(review.predicted_us), review.work


def _evidence(comparison: Comparison, reviews: list[Review]) -> Iterator[str]:
    yield md.bullets(f"{label}: {text}" for label, text in say.comparison_facts(comparison))
    for review in reviews:
        yield f"**{md.text(review.title)}**"
        yield md.bullets(
            [
                f"{review.verdict}: {review.reason}",
                f"measurement: {STATES[review.state]}",
                *(f"{label}: {text}" for label, text in say.review_facts(review)),
                *(f"note: {note}" for note in review.notes),
                *(f"suspect: {each}" for each in review.suspects),
            ]
        )
