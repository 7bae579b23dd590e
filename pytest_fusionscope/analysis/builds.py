"""Proposals to write a kernel. Table 1 chooses among them, and the plan among what is left of them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial

from pytest_fusionscope.analysis import notes
from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.proposals import Edit, Outline, Proposal, fusion_at, outline_at
from pytest_fusionscope.analysis.refusals import site_objection
from pytest_fusionscope.base.vocabulary import Evidence, ItemKind, OpFamily, Rule
from pytest_fusionscope.benefit.thresholds import CANNOT_PAY
from pytest_fusionscope.catalogue.operators import is_backward
from pytest_fusionscope.catalogue.snippets import Snippet
from pytest_fusionscope.dataflow.graph import Graph, Link, Members, connected_parts
from pytest_fusionscope.scope.matching import Candidate
from pytest_fusionscope.scope.objections import objection_to

_OPERATORS_IN_A_TITLE = 5
_GUESSES = (Evidence.SHAPE, Evidence.ORDER)
_INFERRED = (
    "confirm in the code that these kernels feed each other, or give a recording: the links are inferred"
)


def build_at(view: BlockView, candidate: Candidate) -> Proposal:
    site = candidate.members
    edit, snippet = _writing(view.graph.ops(site), view.capture.backend.own_kernel)
    outline = partial(_outline, view, candidate)
    return fusion_at(view, edit, snippet, site, view.estimate(site), outline, candidate=candidate)


def builds_left(view: BlockView, builds: Iterable[Proposal], lost: set[int]) -> Iterator[Proposal]:
    """What the plan may still propose of each, without the kernels in `lost`."""
    graph = view.graph
    for build in builds:
        for part in _parts(graph, build.candidate.members, lost):
            # The framework launches these on its own, so the model has no place to call a kernel from.
            if all("transdata" in graph.kernels[member].words for member in part):
                continue
            if part == build.candidate.members:
                yield build
                continue
            rest = view.patterns.named(part, Rule.VECTOR)
            objection = site_objection(view, rest)
            if not (objection and objection.code in CANNOT_PAY):
                yield build_at(view, rest)


def _parts(graph: Graph, site: Members, lost: set[int]) -> list[Members]:
    left = tuple([member for member in site if member not in lost])
    if len(left) < 2:
        return []
    links = [link for link in graph.links_within(left) if not _is_summed_over_rows(graph, link)]
    # Order alone holds a whole pattern together, but no piece of one.
    parts = connected_parts(left, (link for link in links if link.firm or left == site))
    return [part for part in parts if len(part) > 1 and not objection_to(graph, part)]


def _is_summed_over_rows(graph: Graph, link: Link) -> bool:
    """A norm's weight gradient is complete only when every core is done, so nothing can follow it."""
    producer = graph.kernels[link.producer]
    return producer.family is OpFamily.NORM and is_backward(producer.op) and bool(link.output_slot)


def _outline(view: BlockView, candidate: Candidate) -> Outline:
    conditions = []
    if candidate.found and candidate.whole and candidate.found.nearest_miss:
        conditions.append(candidate.found.nearest_miss)
    conditions += notes.hazards(view, candidate)
    if any(link.evidence in _GUESSES for link in view.graph.links_within(candidate.members)):
        conditions.append(_INFERRED)
    return outline_at(view.graph, candidate.members, conditions)


@lru_cache(maxsize=4096)
def _writing(ops: tuple[str, ...], own_kernel: str) -> tuple[Edit, Snippet]:
    names = [re.sub(r"(?<=[a-z])(V\d)?D?$", "", op) for op in ops]
    shown = (
        names if len(names) <= _OPERATORS_IN_A_TITLE else [*names[:2], f"{len(names) - 4} more", *names[-2:]]
    )
    function = re.sub(r"\W+", "_", "_".join(dict.fromkeys(names)), flags=re.ASCII).lower()[:40].strip("_")
    return (
        Edit(ItemKind.BUILD, f"Write one kernel for {' + '.join(shown)}"),
        Snippet(f"outputs = fused_{function}(*inputs)  # {own_kernel}"),
    )
