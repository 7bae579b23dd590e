"""Which of a trace's events are its kernels, and the operator and the step of each."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pytest_fusionscope.backends.pytorch.events import Events, Role, Trace, device_kind
from pytest_fusionscope.backends.pytorch.nesting import enclosing, outer_first, outermost, parents
from pytest_fusionscope.capture.table import Floats, Integers, Mask


class Kernels(NamedTuple):
    """In no order. Where a kernel has no launch or no operator, these hold -1."""

    events: Events
    # The host's event that launched each.
    launches: Events
    # The description of its operator.
    operator: Integers
    # Its call launched a longer kernel too, which stands for the operator.
    is_helper: Mask
    is_replayed: Mask


def on_the_cpu(trace: Trace) -> Kernels:
    """An operator that computes, without those inside it. What compiled code does between them counts too."""
    events = trace.events
    operators = outermost(events[Role.OPERATOR].joined(events[Role.CUSTOM]))
    operators = operators.take(enclosing(outermost(events[Role.COLLECTIVE]), operators) < 0)
    regions = outermost(events[Role.COMPILED])
    regions = regions.take(enclosing(operators, regions) < 0)
    others = _between(regions, operators).joined(events[Role.COLLECTIVE])
    kernels = operators.joined(others)
    operator = np.append(operators.what, np.full(len(others.what), -1))
    none = np.zeros(len(operator), bool)
    return Kernels(kernels, kernels, operator, none, none)


def _between(regions: Events, operators: Events) -> Events:
    """The stretches of each region in which none of the operators runs."""
    region = enclosing(regions, operators)
    inside = operators.take(region >= 0)
    owner = np.append(np.arange(len(regions.what)), region[region >= 0])
    starts, ends = np.append(regions.start_ns, inside.end_ns), np.append(regions.end_ns, inside.start_ns)
    starts, ends = (times[np.lexsort((times, owner))] for times in (starts, ends))
    return regions.take(np.sort(owner))._replace(start_ns=starts, end_ns=np.maximum(ends, starts))


def on_the_device(trace: Trace) -> Kernels:
    kernels, calls = trace.events[Role.DEVICE], trace.events[Role.LAUNCH]
    calls = calls.take(calls.correlation >= 0)
    calls = calls.take(np.argsort(calls.correlation, kind="stable"))
    place = np.searchsorted(calls.correlation, kernels.correlation)
    calls = Events(*(np.append(column, -1) for column in calls))
    place = np.where(calls.correlation[place] == kernels.correlation, place, -1)
    launches = calls.take(place)
    call, operator = _operators_of(trace, launches)
    # A graph's replay launches many kernels at once, and no operator is theirs.
    is_replayed = np.bincount(place + 1)[place + 1] > 1
    kinds = np.array([device_kind(trace.descriptions[what]) for what in np.unique(kernels.what).tolist()])
    kind = kinds[np.unique(kernels.what, return_inverse=True)[1]]
    crosses = [event.name.startswith(("Memcpy HtoD", "Memcpy DtoH")) for event in trace.descriptions]
    has_none = is_replayed | np.array(crosses)[kernels.what]
    call, operator = np.where(has_none, -1, call), np.where(has_none, -1, operator)
    is_helper = _are_helpers(kernels, call, operator, kind == "kernel")
    return Kernels(kernels, launches, operator, is_helper, is_replayed & (place >= 0))


def _operators_of(trace: Trace, launches: Events) -> tuple[Integers, Integers]:
    """For each launch: a number for the call that made it, and that call's description.

    It is the outermost operator that computes, or else the innermost of the others, since a GPU may have a
    kernel for an operator that a CPU runs as others.
    """
    operators = outermost(trace.events[Role.OPERATOR])
    call = enclosing(operators, launches)
    others = outer_first(trace.events[Role.COMPOSITE].joined(trace.events[Role.CUSTOM]))
    if len(rest := np.flatnonzero((call < 0) & (launches.lane >= 0))):
        found = enclosing(others, launches.take(rest), parents(others))
        call[rest] = np.where(found < 0, -1, found + len(operators.what))
    return call, np.concatenate((operators.what, others.what, [-1]))[call]


def _are_helpers(kernels: Events, call: Integers, operator: Integers, computes: Mask) -> Mask:
    """A call's main kernel is its longest on average, so that it is the same one in every step."""
    pairs = operator * (kernels.what.max() + 1) + kernels.what
    group = np.unique(pairs, return_inverse=True)[1]
    usual_ns = (np.bincount(group, kernels.end_ns - kernels.start_ns) / np.bincount(group))[group]
    order = np.lexsort((kernels.start_ns, usual_ns, computes, call))
    is_helper = np.zeros(len(call), bool)
    is_helper[order[:-1]] = call[order[:-1]] == call[order[1:]]
    return np.asarray(is_helper & (call >= 0))


def are_backward(trace: Trace, launches: Events) -> Floats:
    """1 for what autograd's engine launched, a recomputed forward pass included, and otherwise 0."""
    return (enclosing(outermost(trace.events[Role.BACKWARD]), launches) >= 0).astype(float)


def step_ids(trace: Trace, launches: Events) -> Floats:
    """A GPU lags behind its host, so a kernel belongs to the step that launched it."""
    steps = trace.events[Role.STEP]
    steps = steps.take(np.argsort(steps.start_ns))
    numbers = [float(trace.descriptions[what].name.partition("#")[2]) for what in steps.what.tolist()]
    place = np.searchsorted(steps.start_ns, launches.start_ns, "right") - 1
    return np.array([*numbers, np.nan])[np.where(launches.lane >= 0, place, -1)]
