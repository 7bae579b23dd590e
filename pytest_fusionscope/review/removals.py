"""Whether kernels may simply go. One that computed something is a lost result, unless the plan lists it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.analysis.pipeline import work_out
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.dataflow.graph import connected_parts
from pytest_fusionscope.review.arms import AlikeSteps
from pytest_fusionscope.review.functions import computes


class PlannedRemovals:
    """The before arm is analysed only if a removal asks for it."""

    def __init__(self, configuration: Configuration) -> None:
        # A removal that is too small to be listed is no less right.
        settings = configuration.settings.overridden(min_step_pct=0)
        self._configuration = replace(configuration, settings=settings)
        self._gone: dict[Capture, list[Integers]] = {}
        self._sites: dict[AlikeSteps, list[list[int]]] = {}

    def among(self, steps: AlikeSteps, vanished: Collection[int]) -> set[int]:
        """The vanished places that make up whole removals of the plan."""
        return {
            place
            for site in self._sites_in(steps)
            if all(place in vanished or _may_stay(steps.kernel(place)) for place in site)
            for place in site
            if place in vanished
        }

    def _sites_in(self, steps: AlikeSteps) -> list[list[int]]:
        capture = steps.capture
        if capture not in self._gone:
            plan = work_out(capture, self._configuration).analysis.plan
            self._gone[capture] = [positions for item in plan for positions in item.gone]
        if steps not in self._sites:
            place, rows = np.full(capture.rows, -1), steps.rows[capture][1]
            place[rows] = np.arange(rows.shape[1])
            places = (np.unique(place[positions], axis=0) for positions in self._gone[capture])
            sites = (site for each in places for site in each.tolist() if min(site, default=-1) >= 0)
            self._sites[steps] = [part for site in sites for part in _parts(steps, site)]
        return self._sites[steps]


def _parts(steps: AlikeSteps, site: list[int]) -> list[list[int]]:
    """Tables that share only their positions, as a mask and a RoPE's angles do, may go one at a time."""
    if not (recorded := steps.recorded(site)):
        return [site]
    links = [
        link
        for link in recorded[0].links_within(set(site))
        if not _gives_integers(steps.kernel(link.producer))
    ]
    staying = {place for place in site if _may_stay(steps.kernel(place))}
    parts = (part for part in connected_parts(site, links) if not staying.issuperset(part))
    return [sorted(staying.union(part)) for part in parts] or [site]


def _gives_integers(kernel: Kernel) -> bool:
    return any(each.dtype in ("INT32", "INT64") for each in (kernel.outputs or ())[:1])


def _may_stay(kernel: Kernel) -> bool:
    """A copy, or the positions from which a table was made: the caller may go on working those out."""
    return not computes(kernel) or _gives_integers(kernel)
