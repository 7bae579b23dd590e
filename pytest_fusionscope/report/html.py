"""fusion_scope.html: one file, with no script and nothing fetched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pytest_fusionscope.base.tensors import describe
from pytest_fusionscope.benefit.results import Analysis, BlockPlan, Unit
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.report import formatting
from pytest_fusionscope.report.review_report import busy_rows, comparison_facts, review_facts
from pytest_fusionscope.report.scope_json import Json
from pytest_fusionscope.review.results import Comparison

_STRIP_KERNELS = 48
# The page is for reading. The JSON holds everything.
_MAX_STRIPS, _MAX_BLOCKS, _MAX_REFUSALS, _OPEN_BLOCKS = 10, 40, 60, 4
_KINDS = {
    "attention": "attention",
    "matmul": "cube",
    "conv": "cube",
    "norm": "norm",
    "rope": "norm",
    **dict.fromkeys(("layout", "slice", "assemble", "fill"), "copy"),
    **dict.fromkeys(("communication", "fused-communication"), "communication"),
}


@dataclass
class _Strip:
    """Up to `_STRIP_KERNELS` kernels of a timeline, and the brackets under them."""

    # Each kernel, whether it waits for communication, and the number of its unit.
    kernels: list[tuple[Kernel, bool, int | None]]
    # The unit's number, the unit, and its members' columns.
    brackets: list[tuple[int, Unit, list[int]]] = field(default_factory=list)


def _kind(kernel: Kernel) -> str:
    return _KINDS.get(kernel.family) or ("vector" if kernel.is_vector else "other")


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
        "describe": describe,
        "kind": _kind,
        "quote": quote,
    }
    return environment


def _render(template: str, **values: Any) -> str:
    return str(_environment().get_template(template).render(values))


def _strips(block: BlockPlan, numbers: dict[Unit, int]) -> list[_Strip]:
    view, count = block.view, block.kernels
    shown = min(count, _STRIP_KERNELS * _MAX_STRIPS)
    holder = {
        position: numbers[unit]
        for unit in block.units
        if unit.table == 1
        for site in unit.sites
        for position in view.block_positions(site)
    }
    kernels = [
        (view.graph.kernels[(p - view.shift) % count], bool(view.block.waits[p]), holder.get(p))
        for p in range(shown)
    ]
    strips = [_Strip(kernels[start : start + _STRIP_KERNELS]) for start in range(0, shown, _STRIP_KERNELS)]
    for unit in block.units:
        for site in unit.sites:
            pieces: list[list[int]] = []
            for position in view.block_positions(site):
                # A bracket breaks at the end of a strip, and where the unit wraps round the block.
                if (
                    not pieces
                    or position < pieces[-1][-1]
                    or position // _STRIP_KERNELS != pieces[-1][-1] // _STRIP_KERNELS
                ):
                    pieces.append([])
                pieces[-1].append(position)
            for piece in (piece for piece in pieces if piece[-1] < shown):
                strips[piece[0] // _STRIP_KERNELS].brackets.append(
                    (numbers[unit], unit, [p % _STRIP_KERNELS + 1 for p in piece])
                )
    return strips


def scope_html(analysis: Analysis) -> str:
    heaviest = sorted(analysis.blocks, key=lambda block: -block.count * block.compute_us)
    blocks = heaviest[:_MAX_BLOCKS]
    numbers = {unit: number for number, unit in enumerate((u for block in blocks for u in block.units), 1)}
    total_us = sum(block.count * block.compute_us for block in heaviest) or 1
    sections = [
        {
            "block": block,
            "share": 100 * block.count * block.compute_us / total_us,
            "strips": _strips(block, numbers),
            "refusals": block.refusals[:_MAX_REFUSALS],
            "open": index < _OPEN_BLOCKS and (index == 0 or bool(block.units)),
        }
        for index, block in enumerate(blocks)
    ]
    return _render(
        "scope.html", analysis=analysis, sections=sections, numbers=numbers, strip_kernels=_STRIP_KERNELS
    )


def review_html(comparison: Comparison) -> str:
    reviews = [(review, list(review_facts(review)), busy_rows(review)) for review in comparison.reviews]
    return _render(
        "review.html", comparison=comparison, facts=list(comparison_facts(comparison)), reviews=reviews
    )


def ranks_html(digests: Sequence[Json], ranks: Sequence[Json]) -> str:
    return _render("ranks.html", digests=digests, ranks=ranks)
