"""Verdict records: what is stored, and what counts as a regression against it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.gate.review_records import RECORD_SCHEMA
from pytest_fusionscope.review.results import Comparison, Review

Record = dict[str, Any]


def record_of(comparison: Comparison) -> Record:
    return {
        "schema": RECORD_SCHEMA,
        "before": list(comparison.before_ids),
        "after": list(comparison.after_ids),
        "reviews": sorted(map(_entry, comparison.reviews), key=_title),
    }


def _entry(review: Review) -> Record:
    def rounded(value: float | None) -> float | None:
        return None if value is None else round(value, 3)

    return {
        "replaced": list(review.replaced),
        "fused": list(review.fused),
        "shape": review.shape,
        "verdict": review.verdict,
        "outcome": review.outcome,
        "state": review.state,
        "work": review.work,
        "before_us": rounded(review.before_us),
        "after_us": rounded(review.after_us),
        "noise_us": rounded(review.noise_us) if review.noise_known else None,
        "predicted_us": review.predicted_us and [rounded(end) for end in review.predicted_us],
        "busy_ratio": rounded(review.busy_ratio),
        "actionable_us": rounded(review.actionable_us),
        "repeats_before": review.before.time.repeats if review.before else 0,
        "repeats_after": review.after.time.repeats if review.after else 0,
    }


def _title(entry: Mapping[str, Any]) -> str:
    return f"{'+'.join(entry['replaced'])} -> {'+'.join(entry['fused'])} at {entry.get('shape')}"


def regressions(recorded: Record, current: Record, settings: Settings) -> Iterator[tuple[str, str, Any, Any]]:
    """Review, field, recorded value and current value, for each thing that changed for the worse."""
    unseen = list(current["reviews"])
    for old in recorded["reviews"]:
        title = _title(old)
        new = next((entry for entry in unseen if _title(entry) == title), None)
        if new is None:
            yield title, "verdict", old["verdict"], "not found"
            continue
        unseen.remove(new)
        for field in ("verdict", "work"):
            if old[field] != new[field] and (field, new[field]) != ("work", "equal"):
                yield title, field, old[field], new[field]
        for field, was, now in _worsened(old, new, settings):
            yield title, field, was, now
    for new in unseen:
        yield _title(new), "verdict", "not recorded", new["verdict"]


def _worsened(old: Record, new: Record, settings: Settings) -> Iterator[tuple[str, float, float | str]]:
    noises: list[Any] = [old.get("noise_us"), new["noise_us"]]
    noise_us = settings.shape_noise_pct / 100 * (old.get("after_us") or 0) if None in noises else max(noises)
    allowed = {
        "after_us": noise_us,
        "busy_ratio": settings.busy_noise_pct / 100 * (old.get("busy_ratio") or 0),
    }
    for field, slack in allowed.items():
        if old.get(field) is not None and (new[field] is None or new[field] > old[field] + slack):
            yield field, old[field], "unavailable" if new[field] is None else new[field]
    if all(entry.get(field) is not None for entry in (old, new) for field in ("before_us", "after_us")):
        was, now = (round(entry["before_us"] - entry["after_us"], 3) for entry in (old, new))
        if now < was - noise_us:
            yield "saved_us", was, now
