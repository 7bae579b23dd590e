"""One site of a unit, measured: everything that a benefit model may use."""

from __future__ import annotations

from collections.abc import Sequence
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
        self.duration_us = sum([kernel.duration_us for kernel in self.kernels])
        outside_us = [k.duration_us - k.pipes.core for k in self.kernels if k.pipes]
        self.launch_us = max(0.0, min(outside_us, default=0.0))
        known = [kernel.pipes for kernel in self.kernels if kernel.pipes]
        if len(known) == len(self.kernels):
            self.pipes = Pipes(*map(sum, zip(*known, strict=True)))
            shares = list(zip(known, self.traffic, strict=True))
            self.internal_us = [p.load * s.load for p, s in shares], [p.store * s.store for p, s in shares]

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
    links = graph.links_within(members) + (bridging_links(graph, members) if declared else [])
    traffic = [_traffic(graph, member, members, links) for member in members]
    return Site(kernels, traffic, peaks, [_slack_us(k, peaks, settings) if peaks else None for k in kernels])


def _slack_us(kernel: Kernel, peaks: Peaks, settings: Settings) -> float | None:
    """Duration above theory; None for a member that is unanchored."""
    theory = theory_of(kernel, peaks)
    if not isinstance(theory, Theory) or kernel.duration_us < theory.time_us:
        return None
    near_theory = kernel.duration_us <= theory.time_us * (1 + settings.theory_margin_pct / 100)
    return 0.0 if near_theory else kernel.duration_us - theory.time_us


def _traffic(graph: Graph, member: int, members: Members, links: Sequence[Link]) -> Traffic:
    fed = {link.input_slot for link in links if link.consumer == member}
    passed_on = {link.output_slot for link in links if link.producer == member}
    # A result that something outside reads must still be written.
    needed = graph.needed_outside(member, members)
    if graph.keeps_store(member) or None in needed:
        passed_on = set()
    touched = touched_bytes(graph.kernels[member])
    if touched is None:
        return Traffic(float(bool(fed)), float(bool(passed_on - needed)), None)
    read, written = touched
    loaded, stored = _bytes_in(fed, read, set()), _bytes_in(passed_on, written, needed)
    return Traffic(
        loaded / (sum(read) or 1), stored / (sum(written) or 1), sum(read) - loaded + sum(written) - stored
    )


def _bytes_in(slots: set[int | None], sizes: list[float], excluded: set[int | None]) -> float:
    """A link that names no slot stands for the largest."""
    named = {sizes.index(max(sizes)) if slot is None else slot for slot in slots}
    return sum(sizes[slot] for slot in named - excluded)
