"""What a change will save on the device: a range, and one likely value inside it."""

from __future__ import annotations

from typing import NamedTuple

from pytest_fusionscope.benefit.models import DURATIONS, BenefitModel
from pytest_fusionscope.benefit.site import Site

REMOVAL = "removal"
# A small MatMul's set-up, in launches. It is paid once where several are packed.
_SET_UP = 5
# What one launch is taken to cost where no counters show it, in us.
_LAUNCH_US = 1.5
# The most of the shorter part that a MatMul and its collective hide of each other, tile by tile.
_OVERLAP = 0.6


class Estimate(NamedTuple):
    """Microseconds, and the name of the model that gave them."""

    low: float
    likely: float
    high: float
    by: str


def removed(time_us: float) -> Estimate:
    return Estimate(time_us, time_us, time_us, REMOVAL)


def fused(site: Site, model: BenefitModel) -> Estimate:
    """By the given model, or from durations where the site lacks that model's evidence."""
    ceiling = model.ceiling_us(site)
    if ceiling is None:
        return fused(site, DURATIONS)
    low, high = model.range_of(ceiling)
    return Estimate(low, model.likely_us(site, ceiling), high, model.name)


def _below(ceiling: float, by: str) -> Estimate:
    return Estimate(ceiling / 2, 0.75 * ceiling, ceiling, by)


def packed(site: Site, model: BenefitModel) -> Estimate:
    """MatMuls that read one input. Their work stays: they save launches, and loading that input again.

    A gated activation takes two results packed. More than two need a split, which costs a launch.
    """
    others = sorted(site.kernels, key=lambda kernel: kernel.duration_us)[:-1]
    splits, pipes = len(site.kernels) > 2, site.pipes
    if pipes is None or model is DURATIONS:
        set_up = sum(min(kernel.duration_us, _SET_UP * _LAUNCH_US) for kernel in others)
        return _below(max(0.0, set_up - splits * _LAUNCH_US), DURATIONS.name)
    launch_us = site.launch_us or _LAUNCH_US
    most = len(others) * _SET_UP * launch_us
    for kernel in others:
        sizes = [tensor.bytes or 0.0 for tensor in kernel.inputs or ()]
        if kernel.pipes and sum(sizes):
            most += min(
                kernel.pipes.load * sizes[0] / sum(sizes), max(0.0, kernel.pipes.core - kernel.pipes.mac)
            )
    above_the_floor = site.duration_us - launch_us - max(pipes[1:])
    return _below(max(0.0, min(above_the_floor, most) - splits * launch_us), model.name)


def overlapped(compute_us: float, collective_us: float) -> Estimate:
    return _below(_OVERLAP * min(compute_us, collective_us), DURATIONS.name)


def batched(durations_us: list[float], launches: int) -> Estimate:
    """A loop over tensors, as one call for each operator. The traffic stays, and most launches go."""
    launch_us = min(_LAUNCH_US * 2, *durations_us)
    return _below(launch_us * max(0, len(durations_us) - launches), DURATIONS.name)
