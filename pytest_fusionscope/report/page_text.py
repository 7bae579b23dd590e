"""Words that only the pages use. Most explain a name where it stands."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pytest_fusionscope.analysis.items import Item, Stall
from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.analysis.step_account import StepAccount
from pytest_fusionscope.base.vocabulary import Evidence, ItemKind

SITE = "A site is one place where the kernels run."
PIPE = "A pipe is a part of the core: mac works on matrices, vec on vectors, and load and store move data."
KINDS = {
    ItemKind.REMOVE: "take out work that is not needed",
    ItemKind.CALL: "use an operator that exists",
    ItemKind.BUILD: "write a new kernel",
}
_EVIDENCE = {
    Evidence.DECLARED: "your claim",
    Evidence.RECORDED: "the recording",
    Evidence.CODE: "call stacks or source",
    Evidence.CALL: "the call that launched them",
    Evidence.SHAPE: "matching shapes, which is a guess",
    Evidence.ORDER: "launch order, which is a guess",
}
_LIMITS = {
    "overhead-bound": "limited by overhead, with no pipe busy",
    "vector-saturated": "limited by vector arithmetic, whose pipe is full",
    "mte-saturated": "limited by moving data to and from memory",
    "cube-bound": "limited by matrix arithmetic",
    "vector-bound": "limited by vector arithmetic",
}


def how_often(item: Item, step: StepAccount) -> str:
    times = round(item.sites / step.count, 1)
    if not times:
        return "in few steps"
    return "once a step" if times == 1 else f"{times:,g} times a step"


def evidence(kinds: Iterable[Evidence]) -> str:
    return "; ".join(_EVIDENCE[kind] for kind in kinds)


def limit(unit_class: str) -> str:
    return _LIMITS.get(unit_class, unit_class)


def by_advice(stalls: Sequence[Stall]) -> dict[str, list[Stall]]:
    """Stalls with one remedy stand together, so that it is said once."""
    grouped: dict[str, list[Stall]] = {}
    for stall in stalls:
        grouped.setdefault(stall.advice, []).append(stall)
    return grouped


def stall_beyond_the_plan(capture: Analysis) -> Stall | None:
    """The largest stall, if it costs more than the whole plan could save."""
    if not (capture.step and capture.step.stalls and capture.total):
        return None
    largest = capture.step.stalls[0]
    return largest if largest.time_us > capture.total.saved_us[1] + capture.total.host_us else None


def largest_stall(captures: Sequence[Analysis]) -> tuple[str, Stall] | None:
    """With the name of its capture."""
    found = [(each.id, each.step.stalls[0]) for each in captures if each.step and each.step.stalls]
    return max(found, key=lambda pair: pair[1].time_us, default=None)
