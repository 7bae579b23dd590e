"""Pipe counters of the core that ran each kernel, where the capture has them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pytest_fusionscope.capture.table import Floats, Mask

BUSY_PIPE = 0.5
# The vector unit is saturated where it is at least this busy, and the load pipe at most this.
SATURATED_VEC, IDLE_LOAD = 0.8, 0.1


@dataclass(frozen=True)
class Counters:
    """Arrays shaped like the rows asked for; NaN is unknown. Pipes are fractions of `core_us`.

    `vec` alone is a fraction of `vec_core_us` and `vec_cycles`, as a mixed kernel runs on both core kinds.
    """

    on_cube: Mask
    duration_us: Floats
    core_us: Floats
    cycles: Floats
    vec_core_us: Floats
    vec_cycles: Floats
    vec: Floats
    mac: Floats
    load: Floats
    store: Floats
    scalar: Floats

    def time_us(self, pipe: str) -> Floats:
        ratio: Floats = getattr(self, pipe)
        return ratio * (self.vec_core_us if pipe == "vec" else self.core_us)

    def busy_cycles(self, pipe: str) -> Floats:
        ratio: Floats = getattr(self, pipe)
        cycles = self.vec_cycles if pipe == "vec" else self.cycles
        # A pipe that was active on a core with no cycles was not counted.
        return np.where((ratio > 0) & ~(cycles > 0), np.nan, np.where(ratio == 0, 0.0, ratio * cycles))


def no_counters(duration_us: Floats) -> Counters:
    unknown = np.full(duration_us.shape, np.nan)
    return Counters(np.zeros(duration_us.shape, bool), duration_us, *[unknown] * 9)
