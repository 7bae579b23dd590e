"""What one site of a unit can save under L0, L0+ and L1, and its class."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_fusionscope.base.peaks import Peaks
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.benefit.theory import Theory, theory_of
from pytest_fusionscope.benefit.work import touched_bytes
from pytest_fusionscope.capture.kernels import Kernel, Pipes
from pytest_fusionscope.scope.declared import bridging_links
from pytest_fusionscope.scope.graph import Graph, Link, Members

_BUSY_PIPE = 0.5
_SATURATED_VEC, _IDLE_LOAD = 0.8, 0.1
LOW_END = 0.5  # of the ceiling


@dataclass(frozen=True, slots=True)
class Price:
    duration_us: float
    # By model. A model that lacks its evidence is absent, never 0.
    ceilings_us: dict[str, float]
    pipes: Pipes | None
    external_bytes: float | None
    bandwidth_floor_us: float | None = None
    unanchored_us: float | None = None
    # The part of L1 that is a Cube's own distance from theory, which fusing alone does not remove.
    cube_slack_us: float = 0.0


@dataclass(frozen=True, slots=True)
class _Traffic:
    """The share of a member's load and store that passes between members, and the bytes that do not."""

    load: float
    store: float
    external_bytes: float | None


def price(
    graph: Graph, members: Members, settings: Settings, peaks: Peaks | None, *, declared: bool = False
) -> Price:
    kernels = [graph.kernels[member] for member in members]
    links = graph.links_within(members) + (bridging_links(graph, members) if declared else [])
    traffic = [_traffic(graph, member, members, links) for member in members]
    duration_us = sum(kernel.duration_us for kernel in kernels)
    known = [kernel.pipes for kernel in kernels if kernel.pipes]
    total = Pipes(*map(sum, zip(*known, strict=True))) if len(known) == len(kernels) else None
    sizes = [each.external_bytes for each in traffic if each.external_bytes is not None]
    external_bytes = sum(sizes) if len(sizes) == len(members) else None

    ceilings = {}
    launch_us = max(0.0, min((k.duration_us - k.pipes.core for k in kernels if k.pipes), default=0.0))
    if total:
        loads = [pipes.load * share.load for pipes, share in zip(known, traffic, strict=True)]
        stores = [pipes.store * share.store for pipes, share in zip(known, traffic, strict=True)]
        busiest_pipe = max(total.vec, total.mac, total.load - sum(loads), total.store - sum(stores))
        slowest_member = max(
            kernel.duration_us - (0.0 if kernel.is_cube else load + store)
            for kernel, load, store in zip(kernels, loads, stores, strict=True)
        )
        ceilings["L0"] = min(duration_us, sum(loads) + sum(stores))
        ceilings["L0+"] = max(0.0, duration_us - max(launch_us + busiest_pipe, slowest_member))
    if peaks is None:
        return Price(duration_us, ceilings, total, external_bytes)

    slack = [_slack_us(kernel, peaks, settings) for kernel in kernels]
    if any(each is not None for each in slack):
        overhead_us = launch_us if peaks.fixed_overhead_us is None else peaks.fixed_overhead_us
        ceilings["L1"] = max(0.0, sum(each or 0.0 for each in slack) - overhead_us)
    return Price(
        duration_us,
        ceilings,
        total,
        external_bytes,
        None if external_bytes is None else peaks.memory_us(external_bytes),
        sum(kernel.duration_us for kernel, each in zip(kernels, slack, strict=True) if each is None),
        sum(each or 0.0 for kernel, each in zip(kernels, slack, strict=True) if kernel.is_cube),
    )


def _slack_us(kernel: Kernel, peaks: Peaks, settings: Settings) -> float | None:
    """Duration above theory; None for a member that is unanchored."""
    theory = theory_of(kernel, peaks)
    if not isinstance(theory, Theory) or kernel.duration_us < theory.time_us:
        return None
    near_theory = kernel.duration_us <= theory.time_us * (1 + settings.theory_margin_pct / 100)
    return 0.0 if near_theory else kernel.duration_us - theory.time_us


def _traffic(graph: Graph, member: int, members: Members, links: Sequence[Link]) -> _Traffic:
    fed = {link.input_slot for link in links if link.consumer == member}
    passed_on = {link.output_slot for link in links if link.producer == member}
    # A result that something outside reads must still be written.
    needed = {k.output_slot for k in graph.outputs[member] if k.firm and k.consumer not in members}
    if graph.keeps_store(member) or None in needed:
        passed_on = set()
    touched = touched_bytes(graph.kernels[member])
    if touched is None:
        return _Traffic(float(bool(fed)), float(bool(passed_on - needed)), None)
    read, written = touched
    loaded, stored = _bytes_in(fed, read, set()), _bytes_in(passed_on, written, needed)
    return _Traffic(
        loaded / (sum(read) or 1), stored / (sum(written) or 1), sum(read) - loaded + sum(written) - stored
    )


def _bytes_in(slots: set[int | None], sizes: list[float], excluded: set[int | None]) -> float:
    """A link that names no slot stands for the largest."""
    named = {sizes.index(max(sizes)) if slot is None else slot for slot in slots}
    return sum(sizes[slot] for slot in named - excluded)


def memory_bound(pipes: Pipes) -> float:
    busiest = max(pipes.mac, pipes.vec)
    return pipes.load / busiest if busiest else math.inf


def classify(pipes: Pipes) -> str:
    vec, mac, load, store = (time_us / (pipes.core or 1) for time_us in pipes[1:])
    if max(vec, mac, load, store) < _BUSY_PIPE:
        return "overhead-bound"
    if vec >= _SATURATED_VEC and load <= _IDLE_LOAD:
        return "vector-saturated"
    if memory_bound(pipes) > 1 or store > max(vec, mac, load):
        return "mte-saturated"
    return "cube-bound" if mac >= vec else "vector-bound"
