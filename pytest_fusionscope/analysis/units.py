"""Sum the sites of one kernel sequence, judge the sum, and write it as a unit or as a refusal."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from pytest_fusionscope.analysis import notes
from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.results import Refusal, Unit
from pytest_fusionscope.base.origins import shared_function
from pytest_fusionscope.base.vocabulary import Evidence, RefusalCode, Rule
from pytest_fusionscope.benefit.classes import classify, memory_bound
from pytest_fusionscope.benefit.models import Range
from pytest_fusionscope.benefit.thresholds import Grounds, against_size
from pytest_fusionscope.capture.kernels import Pipes
from pytest_fusionscope.scope.matching import Candidate

_NAMED_OPS = 4
_SITES_FOR_HAZARDS = 256


def grouped(view: BlockView, candidates: Iterable[Candidate]) -> list[list[Candidate]]:
    """Sites that one fused kernel would serve, in block order."""
    graph, groups = view.graph, defaultdict(list)
    if graph.opening:
        candidates = sorted(candidates, key=lambda candidate: graph.ring.in_block(candidate.members))
    else:
        candidates = sorted(candidates, key=attrgetter("members"))
    for candidate in candidates:
        kind = id(candidate.pattern), candidate.whole, candidate.ready_made
        groups[graph.ops(candidate.members), kind].append(candidate)
    return list(groups.values())


@lru_cache(maxsize=4096)
def unit_name(ops: tuple[str, ...]) -> str:
    if len(ops) > _NAMED_OPS:
        distinct = tuple(dict.fromkeys(ops))
        ops = distinct if len(distinct) <= _NAMED_OPS else (*distinct[:2], *distinct[-2:])
    return "Fused_" + "_".join(re.sub(r"\W+", "_", op, flags=re.ASCII).strip("_")[:40] or "op" for op in ops)


class Tally:
    """The figures that decide. All else is worked out only when a unit or a refusal is written."""

    def __init__(
        self,
        view: BlockView,
        candidates: Sequence[Candidate],
        table: int = 1,
        already: Sequence[Sequence[Candidate]] | None = None,
    ) -> None:
        """`already` gives, for each site, the listed units inside it. Their benefit is taken off."""
        self._view, self._candidates, self._table = view, candidates, table
        self._sites = tuple([candidate.members for candidate in candidates])
        self._graph = view.unrolled if candidates[0].rule is Rule.DECLARED else view.graph
        self._ops = self._graph.ops(self._sites[0])
        self._prices = [view.price(candidate) for candidate in candidates] if view.priced else []
        self._saved_us: dict[str, Range] = {}
        self._benefit_pct: Range | None = None
        self._step_pct: Range | None = None
        for model in view.configuration.models if view.priced else ():
            ceilings = self._ceilings_us(model.name, already)
            if ceilings is None:
                continue
            self._saved_us[model.name] = model.range_of(fmean(ceilings))
            if model is view.model and view.compute_us:
                runs = zip(ceilings, self._sites, strict=True)
                in_capture_us = sum(ceiling_us * view.occurrences(site) for ceiling_us, site in runs)
                self._benefit_pct = model.range_of(100 * sum(ceilings) / view.compute_us)
                self._step_pct = model.range_of(100 * in_capture_us / (view.own_us or 1))

    def _ceilings_us(self, model: str, already: Sequence[Sequence[Candidate]] | None) -> list[float] | None:
        """None unless every site has the model's evidence."""
        ceilings = []
        for at, price in enumerate(self._prices):
            if model not in price.ceilings_us:
                return None
            ceiling_us = price.ceilings_us[model]
            if already and already[at]:
                ceiling_us -= sum(self._view.price(part).ceilings_us.get(model, 0.0) for part in already[at])
            ceilings.append(max(0.0, ceiling_us))
        return ceilings

    @property
    def name(self) -> str:
        first = self._candidates[0]
        return unit_name((first.pattern.name,) if first.pattern and first.rejoined else self._ops)

    @property
    def ceiling_pct(self) -> float:
        return self._benefit_pct[1] if self._benefit_pct else 0.0

    def grounds(self) -> Grounds | None:
        """Why it is too small to be listed, if it is."""
        view = self._view
        if not view.priced:
            return None
        figure = "increment" if self._table == 2 else "ceiling"
        grounds = against_size(figure, self.ceiling_pct, view.compute_us, view.noise_us, view.settings)
        if grounds and view.model.from_theory and (unanchored_pct := self._unanchored_pct()):
            reason = (
                f"unanchored: {unanchored_pct:.0f}% of its time has no theory, "
                f"so {view.model.name} cannot rule it out; use L0+"
            )
            return RefusalCode.UNANCHORED, reason
        return grounds

    def judged(self) -> Unit | Refusal:
        grounds = self.grounds()
        return self.refusal(*grounds) if grounds else self.unit()

    def refusal(self, code: RefusalCode, reason: str) -> Refusal:
        pattern, is_unanchored = self._candidates[0].pattern, code is RefusalCode.UNANCHORED
        return Refusal(
            name=self.name,
            members=self._ops,
            parts=self._ops,
            table=self._table,
            count=len(self._sites),
            benefit_pct=None if is_unanchored else self._benefit_pct,
            step_pct=None if is_unanchored else self._step_pct,
            saved_us=self._saved_us,
            pattern=pattern.name if pattern else None,
            function=self._function(),
            modules=self._modules(),
            advice=tuple(notes.advice(self._view, self._candidates)),
            row_matrix=self._view.first_rows(self._sites),
            block=self._view.block.name,
            sites=self._sites,
            rule=self._rule(),
            code=code,
            reason=reason,
        )

    def unit(self) -> Unit:
        view, first = self._view, self._candidates[0]
        evidence = {k.evidence for site in self._sites for k in self._graph.links_within(site) if k.usable}
        if first.rule is Rule.DECLARED:
            evidence.add(Evidence.DECLARED)
        found = [candidate.found for candidate in self._candidates if candidate.found and candidate.whole]
        ready_made = found[0].ready_made if found and first.ready_made else None
        hazards = (notes.hazards(view, candidate) for candidate in self._candidates[:_SITES_FOR_HAZARDS])
        advice = tuple(notes.advice(view, self._candidates))
        unit = Unit(
            name=self.name,
            members=self._ops,
            parts=self._ops,
            table=self._table,
            count=len(self._sites),
            benefit_pct=self._benefit_pct,
            step_pct=self._step_pct,
            saved_us=self._saved_us,
            pattern=first.pattern.name if first.pattern else None,
            function=self._function(),
            modules=self._modules(),
            advice=advice,
            action=advice[0].action if advice else "fuse",
            row_matrix=view.rows(self._sites),
            block=view.block.name,
            sites=self._sites,
            rule=self._rule(),
            evidence=tuple(sorted(evidence)),
            operator=first.ready_made,
            operator_name=ready_made.kernel if ready_made else None,
            conditions=tuple(dict.fromkeys(text for site in found if site.fits for text in site.conditions)),
            nearest_miss=found[0].nearest_miss if found else None,
            hazards=tuple(dict.fromkeys(text for texts in hazards for text in texts)),
        )
        return self._with_measures(unit) if view.priced else unit

    def _with_measures(self, unit: Unit) -> Unit:
        view, sites = self._view, [price.site for price in self._prices]
        known = [site.pipes for site in sites if site.pipes]
        pipes = Pipes(*map(fmean, zip(*known, strict=True))) if len(known) == len(sites) else None
        floors = [floor_us for site in sites if (floor_us := site.bandwidth_floor_us) is not None]
        return replace(
            unit,
            duration_us=sum(site.duration_us for site in sites) / len(sites),
            pipes=pipes,
            unit_class=classify(pipes) if pipes else None,
            memory_bound=memory_bound(pipes) if pipes else None,
            idle_gap_us=_idle_gap_us(view, view.positions(self._sites)),
            bandwidth_floor_us=fmean(floors) if len(floors) == len(sites) else None,
            unanchored_pct=self._unanchored_pct(),
            cube_slack_us=fmean(site.cube_slack_us for site in sites) if view.model.from_theory else None,
        )

    def _unanchored_pct(self) -> float | None:
        if not self._view.peaks:
            return None
        duration_us = sum(price.site.duration_us for price in self._prices)
        return 100 * sum(price.site.unanchored_us for price in self._prices) / (duration_us or 1)

    def _rule(self) -> str:
        return "/".join(sorted({candidate.rule for candidate in self._candidates}))

    def _function(self) -> str | None:
        if not self._view.has_origins:
            return None
        origins = ([self._graph.origins[member] for member in site] for site in self._sites)
        return next(filter(None, map(shared_function, origins)), None)

    def _modules(self) -> tuple[str, ...]:
        if not self._view.has_origins:
            return ()
        origins = (self._graph.origins[member] for site in self._sites for member in site)
        return tuple(dict.fromkeys(origin.module for origin in origins if origin and origin.module))


def _idle_gap_us(view: BlockView, positions: np.ndarray) -> float:
    """The median time per site that the stream stood idle just before a member other than the first."""
    capture, later = view.capture, positions[:, 1:]
    gaps_ns = np.sort(capture.idle_before_ns[later].sum(axis=1))  # np.median is slow on a handful
    return (
        float(gaps_ns[(len(gaps_ns) - 1) // 2] + gaps_ns[len(gaps_ns) // 2]) / 2000
        if len(gaps_ns)
        else math.nan
    )
