"""One site of a unit, measured: everything that a benefit model may use."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_fusionscope.base.peaks import Peaks
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.benefit.theory import Theory, theory_of
from pytest_fusionscope.capture.kernels import Kernel, Pipes
from pytest_fusionscope.capture.work import touched_bytes
from pytest_fusionscope.dataflow.declared_links import bridging_links
from pytest_fusionscope.dataflow.graph import Graph, Link, Members


class Traffic(NamedTuple):
    """The share of a member's load and store that passes between members, and the bytes that do not."""

    load: float
    store: float
    external_bytes: float | None


@dataclass(slots=True)
class Site:
    """Sequences run over the members. None is unknown."""

    kernels: Sequence[Kernel]
    traffic: Sequence[Traffic]
    peaks: Peaks | None
    # Each member's duration above theory. None for a member that has no theory, or beats it.
    slack_us: Sequence[float | None]
    duration_us: float = field(init=False)
    pipes: Pipes | None = field(init=False, default=None)
    # The least time that any member spends outside its core.
    launch_us: float = field(init=False)
    # Each member's time spent loading from other members, and storing for them.
    internal_us: tuple[list[float], list[float]] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        # One plain pass, since a capture that does not repeat has a site for every other kernel.
        duration_us = core = vec = mac = load = store = 0.0
        outside_us, loads, stores = [], [], []
        for kernel, traffic in zip(self.kernels, self.traffic, strict=True):
            duration_us += kernel.duration_us
            if pipes := kernel.pipes:
                core += pipes.core
                vec += pipes.vec
                mac += pipes.mac
                load += pipes.load
                store += pipes.store
                outside_us.append(kernel.duration_us - pipes.core)
                loads.append(pipes.load * traffic.load)
                stores.append(pipes.store * traffic.store)
        self.duration_us = duration_us
        self.launch_us = max(0.0, min(outside_us)) if outside_us else 0.0
        if len(loads) == len(self.kernels):
            self.pipes, self.internal_us = Pipes(core, vec, mac, load, store), (loads, stores)

    @property
    def external_bytes(self) -> float | None:
        sizes = [each.external_bytes for each in self.traffic if each.external_bytes is not None]
        return sum(sizes) if len(sizes) == len(self.kernels) else None

    @property
    def bandwidth_floor_us(self) -> float | None:
        external_bytes = self.external_bytes if self.peaks else None
        return self.peaks.memory_us(external_bytes) if self.peaks and external_bytes is not None else None

    @property
    def unanchored_us(self) -> float:
        """The time of the members that have no theory."""
        return sum(
            k.duration_us for k, slack in zip(self.kernels, self.slack_us, strict=True) if slack is None
        )

    @property
    def cube_slack_us(self) -> float:
        """A Cube's own distance from theory, which fusing alone does not remove."""
        return sum(slack or 0.0 for k, slack in zip(self.kernels, self.slack_us, strict=True) if k.is_cube)


def measure_site(
    graph: Graph, members: Members, settings: Settings, peaks: Peaks | None, *, declared: bool = False
) -> Site:
    kernels = [graph.kernels[member] for member in members]
    links = graph.links_within(members)
    if declared:
        links += bridging_links(graph, members)
    traffic = [_traffic(graph, member, members, links) for member in members]
    slack_us = [_slack_us(kernel, peaks, settings) for kernel in kernels] if peaks else [None] * len(kernels)
    return Site(kernels, traffic, peaks, slack_us)


def _slack_us(kernel: Kernel, peaks: Peaks, settings: Settings) -> float | None:
    """Duration above theory; None for a member that is unanchored."""
    theory = theory_of(kernel, peaks)
    if not isinstance(theory, Theory) or kernel.duration_us < theory.time_us:
        return None
    near_theory = kernel.duration_us <= theory.time_us * (1 + settings.theory_margin_pct / 100)
    return 0.0 if near_theory else kernel.duration_us - theory.time_us


def _traffic(graph: Graph, member: int, members: Members, links: Sequence[Link]) -> Traffic:
    fed, passed_on, needed = set(), set(), set()
    for link in links:
        if link.consumer == member:
            fed.add(link.input_slot)
        if link.producer == member:
            passed_on.add(link.output_slot)
    if passed_on:
        # A result that something outside reads must still be written.
        needed = graph.needed_outside(member, members)
        if None in needed or graph.keeps_store(member):
            passed_on.clear()
    touched = touched_bytes(graph.kernels[member])
    if touched is None:
        return Traffic(float(bool(fed)), float(bool(passed_on - needed)), None)
    read, written = touched
    loaded = _bytes_in(fed, read) if fed else 0.0
    stored = _bytes_in(passed_on, written, needed) if passed_on else 0.0
    all_read, all_written = sum(read), sum(written)
    return Traffic(
        loaded / (all_read or 1), stored / (all_written or 1), all_read - loaded + all_written - stored
    )


def _bytes_in(slots: set[int | None], sizes: list[float], excluded: Container[int | None] = ()) -> float:
    """A link that names no slot stands for the largest."""
    if None in slots:
        slots = slots | {sizes.index(max(sizes))}
    total = 0.0
    for slot in slots:
        if slot is not None and slot not in excluded:
            total += sizes[slot]
    return total
