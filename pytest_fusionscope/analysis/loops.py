"""Python loops in a capture: the same few operators over and over, whatever their shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from pytest_fusionscope.analysis.offers import Change, Offer
from pytest_fusionscope.base.vocabulary import Evidence, ItemKind
from pytest_fusionscope.benefit.estimates import Estimate, batched
from pytest_fusionscope.capture.families import in_families
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import find_runs
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.catalogue.operators import CUBE_FAMILIES, HARD_ANCHORS, stem

_LONGEST_BODY = 24
_LEAST_TURNS = 4
_MOSTLY_A_LAUNCH_US = 20.0
# Their result's size is data, so the host must wait for it before it can go on.
_SYNCS = frozenset({"nonzero", "maskedselect", "unique", "uniqueconsecutive", "uniquewithcountsandsorting"})
# An operator's stem, and its torch._foreach function.
_FOREACH = {
    stem: function
    for function, stems in {
        "add": "add adds axpy",
        "sub": "sub subs",
        "mul": "mul muls",
        "div": "div realdiv divs",
        "pow": "pow pows square",
        "norm": "lpnorm",
        "zero": "zeroslike",
        "copy": "tensormove cast",
    }.items()
    for stem in stems.split()
} | {
    name: name
    for name in (
        "sqrt",
        "addcmul",
        "addcdiv",
        "lerp",
        "neg",
        "abs",
        "reciprocal",
        "exp",
        "sign",
        "maximum",
        "minimum",
    )
}
FOREACH_NORM = Change(
    ItemKind.CALL,
    "Replace the loop over gradient norms with torch._foreach_norm",
    "total = torch.stack(torch._foreach_norm(gradients)).norm()",
    "ForeachNorm",
    "torch._foreach_norm",
)
_SYNC = Change(
    ItemKind.REMOVE,
    "Take the host sync out of the loop",
    "hits = (table > 0).nonzero().tolist()  # once for the whole table, not once for each column",
)


def loop_offers(capture: Capture) -> Iterator[Offer]:
    stems = [stem(op) for op in capture.op.values]
    if _SYNCS.isdisjoint(stems) and not capture.trains:
        return
    rows = capture.critical.rows
    # A loop's body holds only these, so the rest of the capture need not be searched.
    small = (
        capture.op.where(name in _FOREACH for name in stems)
        if _SYNCS.isdisjoint(stems)
        else ~capture.communication
    )
    kept = np.flatnonzero(small[rows])
    codes = capture.op.codes[rows[kept]]
    breaks = np.flatnonzero((np.diff(kept) > 1) | (np.diff(capture.step_numbers[rows[kept]]) != 0)) + 1
    tokens = np.insert(codes, breaks, len(stems) + np.arange(len(breaks)))
    positions = np.insert(rows[kept], breaks, -1)
    # One loop of the code runs in every step, and all those runs make one offer.
    loops: dict[tuple[bytes, ...], list[Integers]] = defaultdict(list)
    shapes = capture.table.text("input_shapes").codes
    for run in find_runs(tokens, _LONGEST_BODY):
        if run.coverage >= _LEAST_TURNS * run.period:
            turns = positions[run.start : run.start + run.coverage].reshape(-1, run.period)
            loops[capture.op.codes[turns[0]].tobytes(), shapes[turns].tobytes()].append(turns)
    for runs in loops.values():
        body = [stems[code] for code in capture.op.codes[runs[0][0]].tolist()]
        if offer := _sync(capture, np.concatenate(runs), body) or _over_tensors(capture, runs, body):
            yield offer


def _ops(capture: Capture, turns: Integers) -> tuple[str, ...]:
    return tuple(capture.op[row] for row in turns[0].tolist())


def _sync(capture: Capture, turns: Integers, body: list[str]) -> Offer | None:
    """Only a loop that does little else: beside a Cube, the sync is the lesser part of each turn."""
    if (
        _SYNCS.isdisjoint(body)
        or in_families(capture.family.take(turns[0]), *CUBE_FAMILIES, *HARD_ANCHORS).any()
    ):
        return None
    everything = tuple(range(len(body)))
    condition = (
        "confirm that no turn needs the answer of the one before; "
        "one turn's work stays, which the figure does not take off"
    )
    # Work on a large tensor is still to be done, in one call for the whole loop.
    gone = tuple(np.flatnonzero(np.median(capture.duration_us[turns], axis=0) < _MOSTLY_A_LAUNCH_US).tolist())
    return Offer(_SYNC, _ops(capture, turns), turns, None, gone, everything, (condition,), (Evidence.ORDER,))


def _over_tensors(capture: Capture, runs: list[Integers], body: list[str]) -> Offer | None:
    """Turns on tensors of different shapes cannot be a chain, so they walk a list."""
    turns, shapes = np.concatenate(runs), capture.table.text("input_shapes").codes[runs[0]]
    if not (capture.trains and all(name in _FOREACH for name in body) and (shapes != shapes[0]).any()):
        return None
    sized = [
        name
        for name, row in zip(body, turns[0].tolist(), strict=True)
        if any(t.shape for t in capture.tensors(row)[0] or ())
    ]
    calls = [f"torch._foreach_{_FOREACH[name]}" for name in dict.fromkeys(sized or body)]
    change = Change(
        ItemKind.CALL,
        f"Replace the loop over parameters with {calls[0] if len(calls) == 1 else 'torch._foreach calls'}",
        "# torch.optim does this with foreach=True\n" * (len(calls) > 2)
        + "\n".join(f"{call}(tensors, ...)" for call in dict.fromkeys(calls)),
        call=", ".join(dict.fromkeys(calls)),
    )
    if "lpnorm" in body and {_FOREACH[name] for name in body} <= {"norm", "pow", "add"}:
        change = FOREACH_NORM
    estimates = [batched(capture.duration_us[run].ravel().tolist(), len(body)) for run in runs]
    low, likely, high = (np.sum([each[:3] for each in estimates], axis=0) / len(turns)).tolist()
    each = Estimate(low, likely, high, estimates[0].by)
    condition = "confirm that each turn works on tensors of its own, all of one dtype"
    everything = tuple(range(len(body)))
    return Offer(
        change, _ops(capture, turns), turns, each, everything, everything, (condition,), (Evidence.ORDER,)
    )
