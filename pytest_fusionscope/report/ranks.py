"""Group captures by what they run, and find where those of one group disagree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from pytest_fusionscope.analysis.results import Analysis, Unit
from pytest_fusionscope.base.fields import Result
from pytest_fusionscope.benefit.models import Range
from pytest_fusionscope.report.formatting import US, counted
from pytest_fusionscope.report.plan_text import fault

# A ceiling this far from its group's median is a disagreement, not jitter.
_TOLERANCE = 0.25
# A capture with this much more compute than its group's median is pointed out.
_STRAGGLER_PCT = 5
_NAMES_SHOWN = 3
_GROUPS = (
    "The captures run different kernels, so they are {} groups: stages, jobs or versions. "
    "Group 1 has the most compute; if they are a pipeline's stages, the others wait for it."
)


class CaptureGroup(Result, frozen=True, kw_only=True):
    """Captures that run the same operators."""

    captures: list[str]
    # A step's compute in each of them.
    compute_us: list[float]
    # The operators that not every group runs.
    own_operators: list[str]


class ChainAcrossCaptures(Result, frozen=True, kw_only=True):
    members: tuple[str, ...]
    table: int
    # By capture id, in the block where it saves most.
    benefit_pct: dict[str, Range | None]
    # By capture id: its ceiling in a whole step.
    ceiling_us: dict[str, float]
    # Among the captures of one group.
    absent: list[str]
    outliers: list[str]


def groups_of(captures: Sequence[Analysis]) -> list[CaptureGroup]:
    """The group with the most compute comes first."""
    by_operators: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
    for capture in captures:
        if capture.step:
            by_operators[capture.operators][capture.id] = capture.step.compute_us
    groups = [
        CaptureGroup(
            captures=list(times),
            compute_us=list(times.values()),
            own_operators=[op for op in operators if not all(op in other for other in by_operators)],
        )
        for operators, times in by_operators.items()
    ]
    return sorted(groups, key=lambda group: -max(group.compute_us))


def group_sentences(groups: Sequence[CaptureGroup]) -> Iterator[str]:
    if len(groups) > 1:
        yield _GROUPS.format(len(groups))
    for number, group in enumerate(groups, 1):
        ends = "-".join(dict.fromkeys(US.bare(end(group.compute_us)) for end in (min, max)))
        slowest = group.captures[group.compute_us.index(max(group.compute_us))]
        yield (
            f"Group {number} ({few(group.captures)}): {ends} us of compute a step"
            + (f", most in {slowest}" if "-" in ends else "")
            + (f"; it runs {few(group.own_operators)}" if group.own_operators else "")
        )


class GroupView(NamedTuple):
    """A group, as the page and fusion_plan.md show it."""

    # The one with the most compute first.
    captures: list[Analysis]
    # The operators that only some groups run: those that this one runs, and those that it does not.
    runs: list[str]
    lacks: list[str]
    units: list[ChainAcrossCaptures]
    # How much more compute the first capture has than the median, if that is worth saying.
    straggles_pct: float | None

    @property
    def disagreements(self) -> list[str]:
        """A sentence for each capture that stands out, the one that does so most often first."""
        chains: dict[str, list[str]] = defaultdict(list)
        for entry in self.units:
            # Where most captures lack a unit, it is those that have it that stand out.
            odd = min(entry.absent, list(entry.benefit_pct), key=len)
            for name in dict.fromkeys((*odd, *entry.outliers)):
                chains[name].append("+".join(entry.members))
        return [
            f"{name} differs from its group on {counted(len(own), 'fusion unit')}: {few(own)}."
            for name, own in sorted(chains.items(), key=lambda each: -len(each[1]))
        ]


def group_views(captures: Sequence[Analysis]) -> list[GroupView]:
    groups, by_id, views = groups_of(captures), {each.id: each for each in captures}, []
    partial = {op for group in groups for op in group.own_operators}
    for group in groups:
        order = sorted(zip(group.compute_us, group.captures, strict=True), key=lambda each: -each[0])
        members, usual_us = [by_id[name] for _, name in order], median(group.compute_us)
        excess_pct = 100 * (order[0][0] / usual_us - 1) if usual_us else 0.0
        views.append(
            GroupView(
                members,
                group.own_operators,
                sorted(partial - set(group.own_operators)),
                compare_ranks([by_id[name] for name in group.captures]),
                excess_pct if excess_pct >= _STRAGGLER_PCT else None,
            )
        )
    return views


def lead_sentence(groups: Sequence[GroupView]) -> str:
    if not groups:
        return "None of these captures could be analysed."
    first = groups[0]
    if len(groups) > 1:
        why = _GROUPS.format(len(groups))
    elif len(first.captures) > 1:
        why = f"All {len(first.captures)} captures that were analysed run the same operators."
    else:
        why = "Only one capture could be analysed."
    return " ".join([why, *straggler_sentences(groups)])


def straggler_sentences(groups: Sequence[GroupView]) -> Iterator[str]:
    for group in (group for group in groups if group.straggles_pct):
        yield (
            f"{group.captures[0].id} has {group.straggles_pct:.0f}% more compute than the median of its "
            "group; if they are ranks of one job, find out why first."
        )


def disagreement(entry: ChainAcrossCaptures) -> str | None:
    causes = [
        f"{cause} {few(names)}"
        for names, cause in ((entry.absent, "absent in"), (entry.outliers, "differs in"))
        if names
    ]
    return f"{'+'.join(entry.members)}: {'; '.join(causes)}" if causes else None


def shared_faults(captures: Sequence[Analysis]) -> list[tuple[str, str]]:
    """Names, and their fault. A whole job is often profiled with the same wrong flags, which is said once."""
    having = defaultdict(list)
    for capture in captures:
        if text := fault(capture):
            having[text].append(capture.id)
    return [(", ".join(names), text) for text, names in having.items()]


def few(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def compare_ranks(captures: Sequence[Analysis]) -> list[ChainAcrossCaptures]:
    """In microseconds, since a share hides a rank that is slower throughout."""
    groups = [group.captures for group in groups_of([each for each in captures if each.drawn])]
    chains: dict[tuple[int, tuple[str, ...]], dict[str, Unit]] = defaultdict(dict)
    ceilings: dict[tuple[int, tuple[str, ...]], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for capture in captures:
        for unit in sorted(capture.units, key=step_share):
            chains[unit.table, unit.members][capture.id] = unit
            if capture.step and (ends := unit.saved_us.get(capture.model or "")):
                ceilings[unit.table, unit.members][capture.id] += (
                    ends[1] * len(unit.row_matrix) / capture.step.count
                )
    return [
        ChainAcrossCaptures(
            members=chain[1],
            table=chain[0],
            benefit_pct={name: unit.benefit_pct for name, unit in units.items()},
            ceiling_us=dict(ceilings[chain]),
            absent=[name for group in groups if units.keys() & group for name in group if name not in units],
            outliers=[name for group in groups for name in _outliers(ceilings[chain], group)],
        )
        for chain, units in sorted(chains.items(), key=lambda item: -max(map(step_share, item[1].values())))
    ]


def _outliers(ceilings: dict[str, float], group: Sequence[str]) -> list[str]:
    own = {name: ceilings[name] for name in group if name in ceilings}
    usual = median(own.values()) if own else 0.0
    return [name for name, high in own.items() if abs(high - usual) > _TOLERANCE * usual]


def step_share(unit: Unit) -> float:
    """As the JSON rounds it, so that a last digit does not decide between equals."""
    return round(unit.step_pct[1], 4) if unit.step_pct else 0.0
