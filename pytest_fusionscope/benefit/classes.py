"""Which pipe limits a unit."""

from __future__ import annotations

import math

from pytest_fusionscope.capture.counters import BUSY_PIPE, IDLE_LOAD, SATURATED_VEC
from pytest_fusionscope.capture.kernels import Pipes


def memory_bound(pipes: Pipes) -> float:
    busiest = max(pipes.mac, pipes.vec)
    return pipes.load / busiest if busiest else math.inf


def is_vector_saturated(pipes: Pipes) -> bool:
    core_us = pipes.core or 1
    return pipes.vec / core_us >= SATURATED_VEC and pipes.load / core_us <= IDLE_LOAD


def classify(pipes: Pipes) -> str:
    vec, mac, load, store = (time_us / (pipes.core or 1) for time_us in pipes[1:])
    if max(vec, mac, load, store) < BUSY_PIPE:
        return "overhead-bound"
    if is_vector_saturated(pipes):
        return "vector-saturated"
    if memory_bound(pipes) > 1 or store > max(vec, mac, load):
        return "mte-saturated"
    return "cube-bound" if mac >= vec else "vector-bound"
