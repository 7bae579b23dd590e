"""The pages. Each is one file, which fetches nothing and can be read without its script."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.report import formatting, page_text, plan_text, review_summary, review_text
from pytest_fusionscope.report.flow_picture import flow_picture
from pytest_fusionscope.report.formatting import TimeUnit
from pytest_fusionscope.report.operator_picture import FATES, operator_parts
from pytest_fusionscope.report.operator_text import operator_lines
from pytest_fusionscope.report.ranks import group_views, lead_sentence, shared_faults
from pytest_fusionscope.report.strips import block_strips, colour, item_strips, time_of
from pytest_fusionscope.review.results import Comparison
from pytest_fusionscope.tasks.names import task_files, why_no_task

_TEMPLATES = Path(__file__).with_name("templates")
# An item weighs up to 20 kB. Only a plan with no threshold is so long.
_MAX_ITEMS = 200
# A block stays unfolded if it is among this many heaviest, and has this share of the compute.
_LARGE_BLOCKS, _LARGE_PCT = 4, 10


@cache
def _environment() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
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
        "basis": formatting.basis,
        "colour": colour,
        "time_of": time_of,
        "quote": quote,
    }
    script = (_TEMPLATES / "page.js").read_text(encoding="utf-8")
    environment.globals |= {
        "say": plan_text,
        "words": page_text,
        "task_files": task_files,
        "why_no_task": why_no_task,
        "script": script,
        "script_hash": b64encode(sha256(script.encode()).digest()).decode(),
    }
    return environment


def _render(template: str, **values: Any) -> str:
    return str(_environment().get_template(template).render(values))


def scope_html(capture: Analysis) -> str:
    blocks = sorted((block for block in capture.blocks if block.timeline), key=lambda block: -block.total_us)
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
        left_out=list(operator_lines(capture)),
        large=large,
        small=blocks[len(large) :],
        total_us=total_us,
        strips={block.name: block_strips(block) for block in blocks},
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
    return _render(
        "review.html",
        comparison=comparison,
        text=review_text,
        summary=review_summary,
        operators=operator_parts(comparison.operators),
        fates=FATES,
    )


def in_a_frame(page: str) -> str:
    """For a notebook, whose own styles a whole page would change. The script cannot reach the notebook."""
    # Without this base, a link to an item would load the notebook's own address into the frame.
    framed = page.replace("<head>", '<head><base href="about:srcdoc">', 1)
    return (
        f'<iframe sandbox="allow-scripts" allow="clipboard-write *" srcdoc="{escape(framed)}" '
        'style="width:100%;height:40em;border:0"></iframe>'
    )
