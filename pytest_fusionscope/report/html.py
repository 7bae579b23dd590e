"""fusion_scope.html: one file, with no script and nothing fetched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.catalogue.operators import CUBE_FAMILIES, SOFT_ANCHORS, VECTOR_FAMILIES
from pytest_fusionscope.report import formatting, plan_text
from pytest_fusionscope.report.model import (
    BlockReport,
    CaptureReport,
    KernelReport,
    UnitReport,
)
from pytest_fusionscope.report.ranks import compare_ranks, group_sentences, groups_of
from pytest_fusionscope.report.review_model import ComparisonReport
from pytest_fusionscope.report.review_text import (
    busy_rows,
    claim_lines,
    comparison_facts,
    headline,
    review_facts,
)

_STRIP_KERNELS = 48
_MAX_REFUSALS, _OPEN_BLOCKS = 60, 4
# Each is a class of page.css.
_COLOURS = {
    **dict.fromkeys(VECTOR_FAMILIES, "vector"),
    **dict.fromkeys(CUBE_FAMILIES, "cube"),
    **dict.fromkeys(SOFT_ANCHORS, "norm"),
    **dict.fromkeys((OpFamily.LAYOUT, OpFamily.SLICE, OpFamily.ASSEMBLE, OpFamily.FILL), "copy"),
    **dict.fromkeys((OpFamily.COMMUNICATION, OpFamily.FUSED_COMMUNICATION), "communication"),
    OpFamily.ATTENTION: "attention",
}


@dataclass
class _Strip:
    """Up to `_STRIP_KERNELS` kernels of a timeline, and the brackets under them."""

    # Each kernel, and the number of its unit.
    kernels: list[tuple[KernelReport, int | None]]
    # The unit's number, the unit, and its members' columns.
    brackets: list[tuple[int, UnitReport, list[int]]] = field(default_factory=list)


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
        "kind": lambda kernel: _COLOURS.get(kernel.family, "other"),
        "quote": quote,
    }
    environment.globals["say"] = plan_text
    return environment


def _render(template: str, **values: Any) -> str:
    return str(_environment().get_template(template).render(values))


def _strips(block: BlockReport, numbers: dict[str, int]) -> list[_Strip]:
    holder = {p: numbers[u.name] for u in block.units if u.table == 1 for site in u.places for p in site}
    kernels = [(kernel, holder.get(position)) for position, kernel in enumerate(block.timeline)]
    strips = [_Strip(kernels[at : at + _STRIP_KERNELS]) for at in range(0, len(kernels), _STRIP_KERNELS)]
    for unit in block.units:
        for piece in (piece for site in unit.places for piece in _pieces(site) if piece[-1] < len(kernels)):
            columns = [position % _STRIP_KERNELS + 1 for position in piece]
            strips[piece[0] // _STRIP_KERNELS].brackets.append((numbers[unit.name], unit, columns))
    return strips


def _pieces(site: list[int]) -> list[list[int]]:
    """A bracket breaks at the end of a strip, and where the unit wraps round the block."""
    pieces = [site[:1]]
    for last, position in pairwise(site):
        if position < last or position // _STRIP_KERNELS != last // _STRIP_KERNELS:
            pieces.append([])
        pieces[-1].append(position)
    return pieces


def scope_html(capture: CaptureReport) -> str:
    blocks = sorted((block for block in capture.blocks if block.timeline), key=lambda block: -block.total_us)
    numbers = {unit.name: number for number, unit in enumerate((u for b in blocks for u in b.units), 1)}
    total_us = sum(block.total_us for block in capture.blocks) or 1
    sections = [
        {
            "block": block,
            "share": 100 * block.total_us / total_us,
            "strips": _strips(block, numbers),
            "refusals": block.refusals[:_MAX_REFUSALS],
            "open": index < _OPEN_BLOCKS and (index == 0 or bool(block.units)),
        }
        for index, block in enumerate(blocks)
    ]
    return _render("scope.html", capture=capture, sections=sections, numbers=numbers)


def ranks_html(captures: Sequence[CaptureReport], *, linked: bool = True) -> str:
    """`linked` says that each capture's own page lies in a folder beside this one."""
    return _render(
        "ranks.html",
        captures=captures,
        ranks=compare_ranks(captures),
        groups=list(group_sentences(groups_of(captures))),
        linked=linked,
    )


def review_html(comparison: ComparisonReport) -> str:
    reviews = [(review, list(review_facts(review)), busy_rows(review)) for review in comparison.reviews]
    facts = [*comparison_facts(comparison), *(("claim", line) for line in claim_lines(comparison))]
    return _render(
        "review.html", comparison=comparison, headline=headline(comparison), facts=facts, reviews=reviews
    )


def in_a_frame(page: str) -> str:
    """For a notebook, whose own styles a whole page would change."""
    return f'<iframe sandbox srcdoc="{escape(page)}" style="width:100%;height:40em;border:0"></iframe>'
