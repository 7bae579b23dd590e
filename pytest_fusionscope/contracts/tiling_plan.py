"""What a tiling function declares. Sizes and offsets are bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Platform:
    cores: int
    buffer_bytes: int
    cache_line_bytes: int
    # Each on-chip buffer is rounded up to a multiple of this.
    buffer_alignment: int = 1


@dataclass(frozen=True)
class Route:
    """A route and the shapes that must take it. Where domains overlap, the route listed first wins."""

    name: str
    domain: str
    # The least share of the cores that it must launch.
    min_busy: float = 0.0
    # Buffers that its plans must count.
    buffers: Sequence[str] = ()


@dataclass(frozen=True)
class Write:
    """One core's store to global memory. All cores meet at a barrier between phases."""

    core: int
    tensor: str
    start: int
    size: int
    kind: Literal["dma", "scalar", "atomic"] = "dma"
    phase: int = 0


@dataclass(frozen=True)
class Scratch:
    """Part of an output that holds temporary values up to and including `last_phase`."""

    tensor: str
    start: int
    size: int
    last_phase: int = 0


@dataclass(frozen=True)
class Plan:
    """Core c runs tasks c, c + stride, c + 2 * stride and so on, unless `owners` lists each core's tasks."""

    route: str
    tasks: int
    launched_cores: int
    stride: int
    buffers: Mapping[str, int] = field(default_factory=dict)
    writes: Sequence[Write] = ()
    scratch: Sequence[Scratch] = ()
    owners: Sequence[Sequence[int]] | None = None
