"""Verdict records: what is stored, and what counts as a regression against it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_fusionscope.base.records import RecordedReview, VerdictRecord
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import WorkStatus
from pytest_fusionscope.capture.signatures import VARYING
from pytest_fusionscope.review.results import Comparison, Regression, Review


def record_of(comparison: Comparison) -> VerdictRecord:
    entries = sorted(map(_entry, comparison.reviews), key=lambda entry: entry.title)
    return VerdictRecord(tuple(entries), comparison.before, comparison.after)


def _entry(review: Review) -> RecordedReview:
    def rounded(value: float | None) -> float | None:
        return None if value is None else round(float(value), 3)

    predicted = review.predicted_us
    return RecordedReview(
        review.replaced,
        review.fused,
        review.verdict,
        review.outcome,
        review.state,
        review.work,
        review.shape,
        before_us=rounded(review.before_us),
        after_us=rounded(review.after_us),
        noise_us=rounded(review.noise_us) if review.noise_known else None,
        predicted_us=(round(predicted[0], 3), round(predicted[1], 3)) if predicted else None,
        busy_ratio=rounded(review.busy_ratio),
        actionable_us=rounded(_worth_of_mending(review)),
        repeats_before=review.repeats[0],
        repeats_after=review.repeats[1],
    )


def _worth_of_mending(review: Review) -> float | None:
    """The gain that is left to have or, if mending only wins back a loss, that much."""
    recoverable, gain = review.recoverable_us, review.mended_gain_us
    if recoverable is None or gain is None:
        return None
    return gain if gain > 0.05 * recoverable else recoverable


def regressions(recorded: VerdictRecord, current: VerdictRecord, settings: Settings) -> Iterator[Regression]:
    unseen = list(current.reviews)
    for old in recorded.reviews:
        new = next((entry for entry in unseen if _is_same(old, entry)), None)
        if new is None:
            yield Regression(old.title, "verdict", old.verdict, "not found")
            continue
        unseen.remove(new)
        if old.verdict is not new.verdict:
            yield Regression(old.title, "verdict", old.verdict, new.verdict)
        if new.work not in (old.work, WorkStatus.EQUAL):
            yield Regression(old.title, "work", old.work, new.work)
        yield from _worsened(old, new, settings)
    for new in unseen:
        yield Regression(new.title, "verdict", "not recorded", new.verdict)


def _is_same(old: RecordedReview, new: RecordedReview) -> bool:
    """A dimension that varies is written `*`, which stands for any size."""
    sizes = re.escape(new.title).replace(re.escape(VARYING), r"(\d+|\*)")
    return re.fullmatch(sizes, old.title) is not None


def _worsened(old: RecordedReview, new: RecordedReview, settings: Settings) -> Iterator[Regression]:
    """The allowance is the record's own. A noisy new run must not widen it."""
    noise_us = old.noise_us
    if noise_us is None:
        noise_us = settings.shape_noise_pct / 100 * (old.after_us or old.before_us or 0)
    for field, was, now, slack in (
        ("after_us", old.after_us, new.after_us, noise_us),
        ("busy_ratio", old.busy_ratio, new.busy_ratio, settings.busy_noise_pct / 100 * (old.busy_ratio or 0)),
    ):
        if was is not None and (now is None or now > was + slack):
            yield Regression(old.title, field, was, "unavailable" if now is None else now)
    if old.saved_us is not None and new.saved_us is not None and new.saved_us < old.saved_us - noise_us:
        yield Regression(old.title, "saved_us", old.saved_us, new.saved_us)
