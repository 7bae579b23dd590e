"""Reviews and combinations as JSON and as text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict

from pytest_fusionscope.base.files import SCHEMA
from pytest_fusionscope.report.formatting import UNKNOWN, number, plain, span
from pytest_fusionscope.report.scope_json import Json
from pytest_fusionscope.review.combinations import Combination
from pytest_fusionscope.review.results import Comparison, Review
from pytest_fusionscope.review.sides import PIPES, Side

UNAVAILABLE = "unavailable"


def comparison_json(comparison: Comparison) -> Json:
    figures = {
        "schema": SCHEMA,
        "before": comparison.before_ids,
        "after": comparison.after_ids,
        "outcome": comparison.outcome,
        "drift": comparison.drift,
        "drift_note": comparison.drift_note,
        "step_us": (comparison.step.before, comparison.step.after),
        "step_noise_us": comparison.step.noise,
        "step_period_us": comparison.period_us,
        "repeats": comparison.repeats,
        "reviews": [_review_json(review) for review in comparison.reviews],
        "findings": [finding.as_json() for finding in comparison.findings],
    }
    return dict(plain(figures))


def _review_json(review: Review) -> Json:
    copied = """replaced fused shape verdict reason outcome state before_us after_us noise_us noise_known
        predicted_us work work_arithmetic busy_ratio load_busy_ratio epilogue_us cores idle_cores
        actionable_us notes suspects"""
    sides = (review.before, review.after)
    return {name: getattr(review, name) for name in copied.split()} | {
        "busy": UNAVAILABLE if review.busy_ratio is None else review.core_pipe,
        "sites": [side.calls if side else 0 for side in sides],
        "traffic_bytes": [side and side.traffic_bytes for side in sides],
    }


def busy_rows(review: Review) -> list[tuple[str, float | None, float | None]]:
    """Busy cycles per site, by pipe, leaving out pipes that neither side used."""

    def cycles(side: Side | None, pipe: str) -> float | None:
        return side.busy_cycles[pipe].centre if side and pipe in side.busy_cycles else None

    rows = [(pipe, cycles(review.before, pipe), cycles(review.after, pipe)) for pipe in PIPES]
    return [row for row in rows if row[1] or row[2]]


def _megabytes(side: Side | None) -> str:
    return UNKNOWN if not side or side.traffic_bytes is None else f"{side.traffic_bytes / 1e6:,.2f} MB"


def review_facts(review: Review) -> Iterator[tuple[str, str]]:
    before, after = review.before, review.after
    if not (before and after and review.before_us is not None and review.after_us is not None):
        return
    noise = number(review.noise_us, 2, " us") + ("" if review.noise_known else " (a fixed allowance)")
    yield (
        "time a site",
        f"{review.before_us:.1f} -> {review.after_us:.1f} us: {review.outcome}, noise {noise}",
    )
    yield (
        "saving",
        f"{review.before_us - review.after_us:.1f} us measured, predicted {span(review.predicted_us)}",
    )
    yield "sites a step", f"{before.calls} -> {after.calls}, at {review.shape}"
    yield "work", f"{review.work}: {review.work_arithmetic}"
    ratios = f"{review.core_pipe} x{number(review.busy_ratio, 2)}, load x{number(review.load_busy_ratio, 2)}"
    yield "busy counts", UNAVAILABLE if review.busy_ratio is None else ratios
    if review.epilogue_us:
        yield (
            "epilogue",
            f"{review.epilogue_us[0]:.1f} -> {review.epilogue_us[1]:.1f} us outside the "
            f"{review.core_pipe} pipe's work",
        )
    yield "traffic", f"{_megabytes(before)} -> {_megabytes(after)}"
    if review.cores:
        yield "cores", f"{review.cores[0]} -> {review.cores[1]}"
    if review.actionable_us is not None:
        yield "actionable", f"{review.actionable_us:.1f} us a site"


def comparison_facts(comparison: Comparison) -> Iterator[tuple[str, str]]:
    step = comparison.step
    yield "arms", f"{', '.join(comparison.before_ids)} -> {', '.join(comparison.after_ids)}"
    yield (
        "compute a step",
        f"{step.before:,.1f} -> {step.after:,.1f} us: {comparison.outcome}, noise {step.noise:,.1f} us",
    )
    yield "step period", " -> ".join(number(period, unit=" us") for period in comparison.period_us)
    yield "repeats", " -> ".join(map(str, comparison.repeats))
    yield "drift", comparison.drift_note


def comparison_text(comparison: Comparison) -> str:
    lines = [f"{label}: {text}" for label, text in comparison_facts(comparison)]
    lines += [f"{finding.severity}: {finding.code}: {finding.message}" for finding in comparison.findings]
    for review in comparison.reviews:
        lines += ["", f"{review.verdict} {review.state}: {review.title}", f"  {review.reason}"]
        lines += [f"  {label}: {text}" for label, text in review_facts(review)]
        lines += [
            *(f"  note: {note}" for note in review.notes),
            *(f"  suspect: {each}" for each in review.suspects),
        ]
    if not comparison.reviews:
        lines += ["", "no fusion found: no kernels were replaced by others"]
    return "\n".join(lines)


def combination_json(combination: Combination) -> Json:
    figures = {
        key: value for key, value in asdict(combination).items() if key not in ("shared_sites", "findings")
    }
    return dict(
        plain(
            {"schema": SCHEMA}
            | figures
            | {"findings": [finding.as_json() for finding in combination.findings]}
        )
    )


def combination_text(combination: Combination) -> str:
    kind = "measured savings" if combination.measured else "predicted ceilings"
    lines = [
        (
            f"{kind} in {combination.scope} ({combination.total_us:,.1f} us, "
            f"noise {number(combination.noise_us, unit=' us')}):"
        )
    ]
    for name, alone in combination.singles_us.items():
        lines.append(
            f"  {name}: {alone:.1f} us alone; "
            f"residual given the others {number(combination.residual_us[name], unit=' us')}"
        )
    verdict = {True: "additive", False: "not additive", None: "additivity is within the noise"}[
        combination.additive
    ]
    lines.append(f"  together: {combination.combined_us:.1f} us ({combination.combined_pct:.2f}%): {verdict}")
    for (one, other), rows in combination.shared_sites.items():
        lines.append(
            f"  {one} and {other} share {len(rows)} kernels, from data row {rows[0] if rows else UNKNOWN}"
        )
    return "\n".join([*lines, *(f"{f.severity}: {f.code}: {f.message}" for f in combination.findings)])
