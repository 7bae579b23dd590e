"""The pages. Each is one file, with no script and nothing fetched."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.report import formatting, plan_text, review_summary, review_text
from pytest_fusionscope.report.flow_picture import flow_picture
from pytest_fusionscope.report.formatting import TimeUnit
from pytest_fusionscope.report.hazards import Hazards
from pytest_fusionscope.report.operator_text import operator_lines
from pytest_fusionscope.report.ranks import group_views, lead_sentence, shared_faults
from pytest_fusionscope.report.strips import block_strips, colour, item_strips
from pytest_fusionscope.review.results import Comparison
from pytest_fusionscope.tasks.names import task_files

_MAX_ITEMS = 50
# A block stays unfolded if it is among this many heaviest, and has this share of the compute.
_LARGE_BLOCKS, _LARGE_PCT = 4, 10


@cache
def _environment() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": formatting.number,
        "span": formatting.span,
        "percent_span": formatting.percent_span,
        "counted": formatting.counted,
        "sentence": formatting.sentence,
        "share": lambda part, whole: 100 * part / whole if whole else 0.0,
        "colour": colour,
        "quote": quote,
    }
    environment.globals["say"] = plan_text
    environment.globals["task_files"] = task_files
    return environment


def _render(template: str, **values: Any) -> str:
    return str(_environment().get_template(template).render(values))


def scope_html(capture: Analysis) -> str:
    blocks = sorted((block for block in capture.blocks if block.timeline), key=lambda block: -block.total_us)
    units = [unit for block in blocks for unit in block.units]
    numbers = {unit.name: number for number, unit in enumerate(units, 1)}
    total_us = sum(block.total_us for block in capture.blocks) or 1
    large = [b for b in blocks[:_LARGE_BLOCKS] if b is blocks[0] or 100 * b.total_us >= _LARGE_PCT * total_us]
    families = {kernel.op: kernel.family for block in blocks for kernel in block.timeline}
    items = capture.plan[:_MAX_ITEMS]
    return _render(
        "scope.html",
        capture=capture,
        unit=TimeUnit.for_step(capture.step.period_us if capture.step else 0),
        items=items,
        places=item_strips(blocks),
        pictures=[flow_picture(item, families) for item in items],
        hazards=Hazards(items, [text for unit in units for text in unit.hazards]),
        left_out=list(operator_lines(capture)),
        large=large,
        small=blocks[len(large) :],
        total_us=total_us,
        strips={block.name: block_strips(block, numbers) for block in blocks},
        numbers=numbers,
    )


def ranks_html(captures: Sequence[Analysis], *, linked: bool = True) -> str:
    """`linked` says that each capture's own page lies in a folder beside this one."""
    groups = group_views(captures)
    longest_us = max((each.step.period_us for each in captures if each.step), default=0)
    return _render(
        "ranks.html",
        captures=captures,
        groups=groups,
        lead=lead_sentence(groups),
        faults=shared_faults(captures),
        longest_us=longest_us,
        unit=TimeUnit.for_step(longest_us),
        linked=linked,
    )


def review_html(comparison: Comparison) -> str:
    return _render("review.html", comparison=comparison, text=review_text, summary=review_summary)


def in_a_frame(page: str) -> str:
    """For a notebook, whose own styles a whole page would change."""
    return f'<iframe sandbox srcdoc="{escape(page)}" style="width:100%;height:40em;border:0"></iframe>'
