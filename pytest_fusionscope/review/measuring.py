"""From two measured sides to the figures of one review. Nothing here decides or advises."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.base.verdicts import WorkStatus
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.benefit.models import Range
from pytest_fusionscope.benefit.pricing import price
from pytest_fusionscope.benefit.site import measure_site
from pytest_fusionscope.dataflow.linking import Linker
from pytest_fusionscope.review.equal_work import WorkCheck, compare_work
from pytest_fusionscope.review.samples import Change, change
from pytest_fusionscope.review.sides import Side

_HIDDEN_SHARE = 0.8


@dataclass(frozen=True)
class Measurement:
    """Per site, with drift divided out. Pairs are before and after. None is unknown."""

    before: Side
    after: Side
    work: WorkCheck
    time: Change
    hidden: bool
    predicted_us: Range | None
    # The pipe that does the work: mac, or vec for a pure-Vec unit.
    core_pipe: str
    busy: Change | None
    load_busy: Change | None
    epilogue_us: tuple[float, float] | None
    cores: tuple[int, int] | None
    idle_cores: int | None
    # How far the epilogue may move by chance.
    tolerance_us: float


def measure_fusion(
    before: Side, after: Side, cores_seen: int | None, configuration: Configuration
) -> Measurement:
    settings = configuration.settings
    work = compare_work(before.kernels, after.kernels, (before.calls, after.calls))
    if work.status is WorkStatus.EQUAL and after.calls != before.calls:
        after = after.spread_over(before.calls)
    time = _time_change(before, after, settings)
    pipe = "mac" if any(kernel.is_cube for kernel in before.kernels) else "vec"
    epilogue = cores = None
    if pipe in before.busy_us and pipe in after.busy_us:
        epilogue = time.before - before.busy_us[pipe], time.after - after.busy_us[pipe]
    if before.blocks and after.blocks and cores_seen:
        cores = min(before.blocks, cores_seen), min(after.blocks, cores_seen)
    return Measurement(
        before,
        after,
        work,
        time,
        hidden=before.hidden_share >= _HIDDEN_SHARE,
        predicted_us=_predicted_us(before, configuration),
        core_pipe=pipe,
        busy=_busy(before, after, pipe, settings),
        load_busy=_busy(before, after, "load", settings),
        epilogue_us=epilogue,
        cores=cores,
        idle_cores=cores_seen - cores[1] if cores and cores_seen else None,
        tolerance_us=time.noise if time.noise_known else settings.busy_noise_pct / 100 * time.before,
    )


def _time_change(before: Side, after: Side, settings: Settings) -> Change:
    """A single step of many layers still shows a spread, though not how whole runs move."""
    time = change(before.time, after.time, settings, settings.shape_noise_pct)
    if time.noise_known:
        return time
    by_site = change(before.site_times, after.site_times, settings, settings.shape_noise_pct)
    noise = max(by_site.noise, settings.total_noise_pct / 100 * time.before)
    return replace(time, noise=noise, noise_known=True) if by_site.noise_known else time


def _busy(before: Side, after: Side, pipe: str, settings: Settings) -> Change | None:
    if pipe not in before.busy_cycles or pipe not in after.busy_cycles:
        return None
    busy = change(before.busy_cycles[pipe], after.busy_cycles[pipe], settings, 0.0)
    return replace(busy, noise=max(busy.noise, settings.busy_noise_pct / 100 * busy.before))


def _predicted_us(before: Side, configuration: Configuration) -> Range | None:
    count, model = len(before.kernels), configuration.model
    if count < 2 or any(kernel.family is OpFamily.COMMUNICATION for kernel in before.kernels):
        return None
    graph = Linker(configuration.clues).chain(before.kernels)
    site = measure_site(
        graph, tuple(range(count)), configuration.settings, configuration.peaks, declared=True
    )
    ceiling = price(site).ceilings_us.get(model.name)
    return None if ceiling is None else model.range_of(ceiling)
