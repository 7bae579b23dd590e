"""Rows of a table that today's rules would draw otherwise, but that the capture does not refute.

A table may come from an earlier release, or be drawn by hand. Its row stands if the capture has that many
sites of the chain, free of the other rows, and some reading of the links allows its ceiling.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.benefit.pricing import price
from pytest_fusionscope.benefit.site import measure_site
from pytest_fusionscope.benefit.thresholds import CANNOT_PAY, against_site
from pytest_fusionscope.capture.pieces import MAX_LOOKBACK, SPAN
from pytest_fusionscope.dataflow.graph import Graph, Link, Members, connected_parts
from pytest_fusionscope.dataflow.likeness import data_inputs

# From one first kernel. A pair may be any two of a long batch, but a longer chain stays close together.
_CHOICES, _CHOICES_IN_A_PAIR, _MOST_STEPS = 3, 16, 500


class ListedRow(NamedTuple):
    line: int
    view: BlockView
    ops: tuple[str, ...]
    sites: int
    # The top of its range, less rounding. In table 2, with those of the rows inside it.
    claimed_pct: float
    is_merge: bool


def unrefuted_lines(rows: Sequence[ListedRow]) -> Iterator[int]:
    sites = {row: _possible_sites(row) for row in rows}

    def kernels(row: ListedRow, site: Members) -> set[tuple[BlockView, int]]:
        return {(row.view, member) for member in row.view.graph.ring.folded(site)}

    wanted = Counter(
        kernel
        for row in rows
        if not row.is_merge
        for kernel in set().union(*(kernels(row, s) for s in sites[row]))
    )
    held: set[tuple[BlockView, int]] = set()
    # A longer chain chooses first, since a shorter one may be a part of it.
    for row in sorted(rows, key=lambda each: -len(each.ops)):
        taken = set() if row.is_merge else held
        contested = {site: sum(wanted[kernel] > 1 for kernel in kernels(row, site)) for site in sites[row]}
        plain = [site for site in sites[row] if not contested[site] and _is_beyond_doubt(row.view, site)]
        chosen: list[Members] = []
        for site in sorted(sites[row], key=lambda site: (site[-1] - site[0], contested[site])):
            if len(chosen) < row.sites and taken.isdisjoint(kernels(row, site)):
                chosen.append(site)
                taken |= kernels(row, site)
        ceilings = (
            sorted((_ceiling_pct(row.view, site) for site in sites[row]), reverse=True)
            if row.claimed_pct
            else []
        )
        if len(chosen) == row.sites >= len(plain) and sum(ceilings[: row.sites]) + 1e-9 >= row.claimed_pct:
            yield row.line


def _is_beyond_doubt(view: BlockView, site: Members) -> bool:
    """Any drawing would count it: a run that is a whole Vec operator, or that nothing could be added to."""
    graph = view.unrolled
    if site[-1] - site[0] + 1 > len(site):
        return False
    is_operator = any(found.holds and found.members == site for found in view.patterns.found)
    if is_operator and not graph.kernels[site[0]].is_cube:
        return True
    neighbours = [graph.kernels[at % len(graph)] for at in (site[0] - 1, site[-1] + 1)]
    is_linked = len(connected_parts(site, (link for link in graph.links_within(site) if link.firm))) == 1
    return is_linked and not any(kernel.is_vector for kernel in neighbours[graph.kernels[site[0]].is_cube :])


def _possible_sites(row: ListedRow) -> list[Members]:
    view, graph, sites = row.view, row.view.unrolled, []
    choices = _CHOICES_IN_A_PAIR if len(row.ops) == 2 else _CHOICES
    wanted = [op.lower() for op in row.ops]

    def may_follow(members: Members, position: int) -> bool:
        """A merge's kernels may interleave, so table 2 cannot keep their order."""
        op = graph.kernels[position].op.lower()
        if not row.is_merge:
            return op == wanted[len(members)]
        return wanted.count(op) > [each.lower() for each in graph.ops(members)].count(op)

    for start in (position for position in range(len(view.graph)) if may_follow((), position)):
        pending: list[Members] = [(start,)]
        found: list[Members] = []
        for _ in range(_MOST_STEPS):
            if not pending or len(found) == choices:
                break
            members = pending.pop()
            if len(members) == len(wanted):
                found += [members] if _may_be_a_unit(graph, members) else []
                continue
            ahead = range(members[-1] + 1, min(len(graph), start + len(view.graph), start + MAX_LOOKBACK))
            grown = ((*members, at) for at in ahead if may_follow(members, at))
            # The nearest may be a second input of a later member, and so have no link yet.
            nearest = list(islice(grown, 1))
            linked = (
                each for each in grown if any(k.consumer == each[-1] for k in _possible_links(graph, each))
            )
            pending += reversed([*nearest, *islice(linked, choices - 1)])
        sites += found
    return sites


def _may_be_a_unit(graph: Graph, members: Members) -> bool:
    kernels = [graph.kernels[member] for member in members]
    return (
        graph.region[members[0]] == graph.region[members[-1]]
        and sum(kernel.is_cube for kernel in kernels) < 2
        and len(connected_parts(members, _possible_links(graph, members))) == 1
    )


def _possible_links(graph: Graph, members: Members) -> Iterator[Link]:
    """Unless the code says otherwise, an input may read any earlier member's result of its size."""
    for index, member in enumerate(members):
        own = {link.input_slot: link for link in graph.inputs[member]}
        yield from (link for link in own.values() if link.input_slot is None and link.producer in members)
        for slot, tensor in data_inputs(graph.kernels[member]):
            if slot in own and own[slot].evidence is Evidence.CODE:
                yield own[slot]
                continue
            yield from (
                Link(earlier, member, Evidence.SHAPE, True, at, slot)
                for earlier in members[:index]
                for at, made in enumerate(graph.kernels[earlier].outputs or ())
                if (made.dtype, made.elements) == (tensor.dtype, tensor.elements)
            )


def _ceiling_pct(view: BlockView, site: Members) -> float:
    """With every link that the shapes allow between its members. An Add that feeds a norm keeps its store."""
    if not view.priced or not view.compute_us:
        return 0.0
    graph, first = view.unrolled, site[0]
    window = slice(first, site[-1] + SPAN)
    links = [*_possible_links(graph, site)]
    links += [k for m in site if graph.keeps_store(m) for k in graph.outputs[m] if k.consumer not in site]
    kernels = graph.kernels[window]
    inputs = [
        tuple(k.shifted(-first) for k in links if k.consumer == first + at) for at in range(len(kernels))
    ]
    entries = frozenset(entry - first for entry in graph.norm_entries)
    local = replace(graph, kernels=kernels, inputs=inputs, norm_entries=entries)
    priced = price(
        measure_site(local, tuple(member - first for member in site), view.settings, view.peaks),
        view.configuration.models,
    )
    grounds = against_site(priced, view.model, view.settings)
    if grounds and grounds[0] in CANNOT_PAY:
        return 0.0
    return 100 * priced.ceilings_us.get(view.model.name, 0.0) / view.compute_us
