"""fusion_plan.md."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_fusionscope.base.text import printable
from pytest_fusionscope.report import plan_text as say
from pytest_fusionscope.report.formatting import markdown_text
from pytest_fusionscope.report.model import CaptureReport
from pytest_fusionscope.report.operator_text import operator_lines
from pytest_fusionscope.report.plan_model import ItemReport


def plan_markdown(capture: CaptureReport) -> str:
    return "\n\n".join(_paragraphs(capture)) + "\n"


def _listed(lines: list[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)


def _paragraphs(capture: CaptureReport) -> Iterator[str]:
    assert capture.step is not None
    assert capture.total is not None
    yield f"# Fusion plan: {markdown_text(capture.id)}"
    yield " ".join(say.step_sentences(capture.step))
    if capture.findings:
        yield _listed([f"{each.severity} ({each.code}): {each.message}" for each in capture.findings])
    yield "## What to change"
    yield say.plan_heading(capture)
    if capture.plan:
        yield f"**Total:** {say.saving(capture.total)}. No two items share a kernel."
    if note := say.host_note(capture):
        yield markdown_text(note)
    for rank, item in enumerate(capture.plan, 1):
        yield from _item(rank, item)
    if gaps := list(operator_lines(capture)):
        yield "## Not in the plan"
        yield _listed(gaps)
    yield "## Phases"
    yield _listed([f"Phase {each.label}: {say.split(each)}" for each in capture.step.phases])
    yield "## Heaviest kernels"
    yield _listed([f"Kernel {say.kernel_share(each)}" for each in capture.top_kernels])


def _item(rank: int, item: ItemReport) -> Iterator[str]:
    yield f"### {rank}. {markdown_text(item.title)}"
    yield _listed(
        [
            f"Kind: {item.kind}",
            f"Saves: {say.saving(item)}",
            f"Kernels: {say.where(item)}",
            *([f"Reads: {say.tensors(item.inputs)}"] if item.inputs else []),
            *([f"Writes: {say.tensors(item.outputs)}"] if item.outputs else []),
            *(f"Check: {text}" for text in item.conditions),
        ]
    )
    if item.snippet:
        yield "\n".join(["```python", *map(printable, item.snippet.splitlines()), "```"])
