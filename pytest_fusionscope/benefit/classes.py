"""Which pipe limits a unit."""

from __future__ import annotations

import math

from pytest_fusionscope.capture.kernels import Pipes

BUSY_PIPE = 0.5
_SATURATED_VEC, _IDLE_LOAD = 0.8, 0.1
VECTOR_SATURATED = "vector-saturated"


def memory_bound(pipes: Pipes) -> float:
    busiest = max(pipes.mac, pipes.vec)
    return pipes.load / busiest if busiest else math.inf


def classify(pipes: Pipes) -> str:
    vec, mac, load, store = (time_us / (pipes.core or 1) for time_us in pipes[1:])
    if max(vec, mac, load, store) < BUSY_PIPE:
        return "overhead-bound"
    if vec >= _SATURATED_VEC and load <= _IDLE_LOAD:
        return VECTOR_SATURATED
    if memory_bound(pipes) > 1 or store > max(vec, mac, load):
        return "mte-saturated"
    return "cube-bound" if mac >= vec else "vector-bound"
