"""Signs that a change reads the wrong tensors, where the sizes of its work show nothing amiss."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pytest_fusionscope.base.verdicts import WorkStatus
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.review.functions import COMMUNICATING
from pytest_fusionscope.review.measuring import Measurement
from pytest_fusionscope.review.sides import Side


def why_miswired(measured: Measurement, work: WorkStatus, verified: Sequence[Measurement]) -> str | None:
    """`verified` are the changes whose work is equal."""
    old, new = measured.before, measured.after
    if not (old and new):
        return None
    short = _short_of_operands(old, new, verified) if work is WorkStatus.UNVERIFIED else None
    return short or _ahead_of_a_collective(old, new)


def _short_of_operands(old: Side, new: Side, verified: Sequence[Measurement]) -> str | None:
    """Unverified work is not taken on trust where the same kernel takes more tensors in a like place."""
    elsewhere = [
        kernel
        for each in verified
        if each.before and each.after and (each.before.ops, each.after.ops) == (old.ops, new.ops)
        for kernel in each.after.kernels
    ]
    for kernel in (kernel for kernel in new.kernels if kernel.inputs):
        alike = [*elsewhere, *(each for each in old.kernels if each.outputs == kernel.outputs)]
        usual = min((len(each.inputs or ()) for each in alike if each.op == kernel.op), default=0)
        if (taken := len(kernel.inputs or ())) < usual:
            return (
                f"{kernel.op} takes {taken} of its usual {usual} operands here, and the work is unverified; "
                "record the before arm, or compare the model's outputs"
            )
    return None


def _ahead_of_a_collective(old: Side, new: Side) -> str | None:
    """What waited for a collective reads its result, as a norm reads an all-reduce's sum."""
    if any(kernel.family in COMMUNICATING for kernel in (*old.kernels, *new.kernels)):
        return None
    (ahead, behind), (now_ahead, now_behind) = _waits(old), _waits(new)
    for op in ahead - now_ahead:
        if now_behind[op] > behind[op]:
            return f"it now runs before the {op} that it waited for; check that it does not need that result"
    return None


def _waits(side: Side) -> tuple[Counter[str], Counter[str]]:
    """The collectives that a step's sites wait for, and those that the kernels right after them wait for."""
    group, sites = next(iter(side.sites.items()))
    capture, rows = group.capture, group.rows[group.capture][1]
    stream = capture.busiest_stream.rows
    following = np.searchsorted(stream, rows[:, [site[-1] for site in sites]], "right")
    return _awaited(capture, rows[:, side.places(group)]), _awaited(
        capture, stream.take(following, mode="clip")
    )


def _awaited(capture: Capture, rows: Integers) -> Counter[str]:
    """`rows` has a row for each step, and a wait counts if most steps have it."""
    awaited = capture.awaited[rows]
    usual = (awaited >= 0).mean(axis=0) > 0.5
    return Counter(map(capture.op.__getitem__, awaited.max(axis=0)[usual].tolist()))


def reading_padding(side: Side) -> list[Kernel]:
    """Of kernels that made a mask, those that alone read an input of the step. It takes a recording.

    A causal mask comes from positions or from a square table. Any other input says which keys are padding.
    """
    group, sites = next(iter(side.sites.items()))
    if not (recorded := group.recorded(sites[0])):
        return []
    graph, site = recorded
    read_elsewhere = {
        view.storage for at, facts in graph.facts.items() if at not in site for view in facts.views.values()
    }
    found = []
    for place in (place for place in site if place in graph.facts):
        kernel, linked = graph.kernels[place], {link.input_slot for link in graph.inputs[place]}
        for slot, tensor in enumerate(() if kernel.family is OpFamily.FILL else kernel.inputs or ()):
            view, shape = graph.facts[place].views.get(slot), tensor.shape or ()
            is_by_key = len(shape) > 1 and shape[-1] != shape[-2]
            if view and is_by_key and slot not in linked and view.storage not in read_elsewhere:
                found.append(kernel)
    return found
