"""The benefit models. Each gives the most that fusing one site can save."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.benefit.site import Site
from pytest_fusionscope.capture.work import touched_bytes

Range = tuple[float, float]
# Of the figures. fusion_scope.md declares it, and is checked by the version that it declares.
RULES_VERSION = 2
# These four are fitted to measured pairs; benchmarks/back_test.py scores them.
_USUAL_SHARE = 0.8
_CUBE_RELIEF = 0.15
_ROUGH_HEADROOM = 1.25
_VEC_SHARE = 0.95


@dataclass(frozen=True)
class BenefitModel:
    name: str
    # None where the site lacks the evidence that the model needs; never 0 for that.
    ceiling_us: Callable[[Site], float | None]
    # True if it rests on the device's peaks, and not on pipe counters.
    from_theory: bool = False
    # The low end of its range, as a share of the ceiling.
    low_end: float = 0.5
    # Given the site and its ceiling.
    expected_us: Callable[[Site, float], float] = lambda site, ceiling: _USUAL_SHARE * ceiling

    def likely_us(self, site: Site, ceiling: float) -> float:
        low, high = self.range_of(ceiling)
        return min(max(self.expected_us(site, ceiling), low), high)

    def range_of(self, ceiling: float) -> Range:
        return self.low_end * ceiling, ceiling


def _removed_traffic_us(site: Site) -> float | None:
    internal = site.internal_us
    return None if internal is None else min(site.duration_us, sum(internal[0]) + sum(internal[1]))


def _above_the_fused_floor_us(site: Site) -> float | None:
    """The fused kernel pays one launch and its busiest pipe, and cannot beat its slowest member."""
    total, internal = site.pipes, site.internal_us
    if total is None or internal is None:
        return None
    loads, stores = internal
    busiest_pipe = max(total.vec, total.mac, total.load - sum(loads), total.store - sum(stores))
    slowest_member = max(
        kernel.duration_us - (0.0 if kernel.is_cube else load + store)
        for kernel, load, store in zip(site.kernels, loads, stores, strict=True)
    )
    return max(0.0, site.duration_us - max(site.launch_us + busiest_pipe, slowest_member))


def _with_relieved_cubes_us(site: Site) -> float | None:
    """A Cube that no longer stores its result runs a little faster than it did alone.

    Several Cubes share one pipe, so each keeps the time that it does not spend on the others.
    """
    ceiling, internal = _above_the_fused_floor_us(site), site.internal_us
    if ceiling is None or internal is None:
        return None
    stores_us = kept_us = 0.0
    for kernel, load, store in zip(site.kernels, *internal, strict=True):
        if kernel.is_cube:
            stores_us += store
            kept_us += max(0.0, kernel.duration_us - load - store)
    return min(ceiling + min(stores_us, _CUBE_RELIEF * ceiling), site.duration_us - kept_us)


def _hidden_behind_cubes_us(site: Site) -> float | None:
    """Cubes keep their time and pay for their extra operands. The rest of the Vec time goes."""
    if not any(kernel.is_cube for kernel in site.kernels):
        return None
    vec_us = sum(kernel.duration_us for kernel in site.kernels if not kernel.is_cube)
    moved = {True: 0.0, False: 0.0}
    for kernel in site.kernels:
        moved[kernel.is_cube] += sum(map(sum, touched_bytes(kernel) or ()))
    if site.external_bytes is None or not moved[False]:
        return _USUAL_SHARE * vec_us
    return vec_us * (1 - min(1.0, max(0.0, site.external_bytes - moved[True]) / moved[False]))


def _expected_us(site: Site, ceiling: float) -> float:
    hidden = _hidden_behind_cubes_us(site)
    return _USUAL_SHARE * ceiling if hidden is None else hidden


def _from_durations_us(site: Site) -> float:
    """A Vec chain comes down to little more than its slowest member."""
    hidden, slowest = _hidden_behind_cubes_us(site), max(k.duration_us for k in site.kernels)
    return _VEC_SHARE * (site.duration_us - slowest) if hidden is None else hidden


def _rough_ceiling_us(site: Site) -> float:
    """One launch stays, which is at least half of a tiny kernel."""
    launch_us = min(k.duration_us for k in site.kernels) / 2
    return min(_ROUGH_HEADROOM * _from_durations_us(site), site.duration_us - launch_us)


def _passes_over_memory_us(site: Site) -> float:
    """A CPU has one kind of core, so nothing hides behind a MatMul. The slowest other member stays too."""
    times_us = [kernel.duration_us for kernel in site.kernels if not kernel.is_cube]
    return sum(times_us) - max(times_us, default=0.0)


def _ceiling_on_a_cpu_us(site: Site) -> float:
    """At best that member loses half its time. After a MatMul it may lose all, and the MatMul its stores."""
    times_us = [kernel.duration_us for kernel in site.kernels if not kernel.is_cube]
    if len(times_us) == len(site.kernels):
        return sum(times_us) - max(times_us) / 2
    return sum(times_us) + min(sum(times_us) / 2, (site.duration_us - sum(times_us)) / 3)


def _above_theory_us(site: Site) -> float | None:
    if site.peaks is None or not (known := [slack for slack in site.slack_us if slack is not None]):
        return None
    overhead_us = site.launch_us if site.peaks.fixed_overhead_us is None else site.peaks.fixed_overhead_us
    return max(0.0, sum(known) - overhead_us)


BENEFIT_MODELS = [
    BenefitModel("L0", _removed_traffic_us),
    BenefitModel("L0+", _with_relieved_cubes_us, expected_us=_expected_us),
    BenefitModel("L1", _above_theory_us, from_theory=True),
]
# It needs no counters, so the plan falls back on it. Its top is an estimate, and no bound.
DURATIONS = BenefitModel("durations", _rough_ceiling_us, expected_us=lambda site, _: _from_durations_us(site))
# Its range is wide, since much of a CPU's time is the faults of new pages, which differ from run to run.
DURATIONS_ON_A_CPU = BenefitModel(
    DURATIONS.name,
    _ceiling_on_a_cpu_us,
    low_end=0.15,
    expected_us=lambda site, _: _USUAL_SHARE * _passes_over_memory_us(site),
)


def model_names() -> list[str]:
    return [model.name for model in (*BENEFIT_MODELS, DURATIONS)]


def models_for(chosen: str, rules_version: int = RULES_VERSION) -> dict[str, BenefitModel]:
    """Those that price every unit, by name."""
    if chosen not in model_names():
        raise FusionscopeError(f"model must be one of {', '.join(model_names())}, not {chosen!r}")
    models = {model.name: model for model in BENEFIT_MODELS}
    if rules_version < 2:
        models["L0+"] = replace(models["L0+"], ceiling_us=_above_the_fused_floor_us)
    return models | {chosen: DURATIONS} if chosen == DURATIONS.name else models
