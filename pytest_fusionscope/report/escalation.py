"""The note that goes to a kernel's author with a defect verdict."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_fusionscope.base.verdicts import ESCALATING
from pytest_fusionscope.report.formatting import UNKNOWN, markdown_text, number
from pytest_fusionscope.report.review_text import STATES, busy_rows, comparison_facts, review_facts
from pytest_fusionscope.review.results import Comparison, Review


def escalation_note(comparison: Comparison) -> str:
    """Markdown for the kernel's author; empty when no verdict is a defect."""
    defects = [review for review in comparison.reviews if review.verdict in ESCALATING]
    return "\n".join(line for review in defects for line in _escalation(comparison, review))


def _escalation(comparison: Comparison, review: Review) -> Iterator[str]:
    assert review.before and review.after
    sides = (("before", review.before), ("after", review.after))
    facts = dict(review_facts(review))
    yield from (
        f"# {review.verdict}: {markdown_text(review.title)}",
        "",
        f"{markdown_text(review.reason)}. The measurement is {STATES[review.state]}.",
        "",
    )
    yield from (
        "## Actionable bound",
        "",
        f"Mending the kernel can win back up to **{review.recoverable_us:.1f} us a site**. "
        f"It would then save **{review.mended_gain_us:.1f} us a site** over what it replaced."
        if round(review.mended_gain_us or 0, 1)
        else f"Mending the kernel can win back up to **{review.recoverable_us:.1f} us a site**, "
        "which only brings it level with what it replaced.",
        "",
    )
    yield from (
        "## Time",
        "",
        *(
            f"- {key}: {markdown_text(facts[key])}"
            for key in ("time a site", "saving", "sites a step", "traffic")
        ),
        "",
    )
    yield from (
        "## Kernels",
        "",
        "| Arm | Data row | Kernel | us | Inputs | Outputs |",
        "|---|---|---|---|---|---|",
    )
    for arm, side in sides:
        for row, kernel in zip(side.first_rows, side.kernels, strict=True):
            cells = (
                arm,
                str(row),
                kernel.name,
                f"{kernel.duration_us:.1f}",
                kernel.inputs,
                kernel.outputs,
            )
            yield f"| {' | '.join(map(markdown_text, cells))} |"
    yield from ("", "## Work arithmetic", "", facts["work"], "")
    yield from (
        "## Busy counts",
        "",
        "Pipe ratio x cycles, per site.",
        "",
        "| Pipe | Before | After | Ratio |",
        "|---|---|---|---|",
    )
    for pipe, old, new in busy_rows(review):
        yield (
            f"| {pipe} | {number(old, 0)} | {number(new, 0)} | "
            f"{number(new / old, 2) if old and new is not None else 'n/a'} |"
        )
    yield from ("", "## Epilogue", "", f"{facts['epilogue']}. Cores: {facts.get('cores', UNKNOWN)}.", "")
    yield from (
        "## Controls",
        "",
        *(f"- {label}: {markdown_text(text)}" for label, text in comparison_facts(comparison)),
        "",
    )
    yield from ("## Stream overlap", "")
    for arm, side in sides:
        yield f"- {arm}: {100 * side.hidden_share:.0f}% of the members' time ran behind other work"
    yield from (
        "",
        "## Usual suspects",
        "",
        *(f"- {markdown_text(each)}" for each in (*review.suspects, *review.notes)),
        "",
    )
