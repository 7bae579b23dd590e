"""Where a step's time goes. Every instant is compute, communication or idle, so the three add up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pytest_fusionscope.analysis.items import Stall
from pytest_fusionscope.analysis.stalls import LONGEST_LAUNCH_US, mostly_in_a_graph, stalls_of
from pytest_fusionscope.analysis.waits import Wait, stands_out
from pytest_fusionscope.base.collected import collected_beside
from pytest_fusionscope.base.vocabulary import Bound, OpFamily
from pytest_fusionscope.capture.counters import BUSY_PIPE
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers, Labels, Mask
from pytest_fusionscope.capture.timeline import Cover

_WAIT_NS = 20_000
_TOP_KERNELS = 10
# Under this, a kernel's pipes are idle because it is mostly a launch.
_LARGE_US = 20.0
_ROWS_SAMPLED = 2000
WAITING = "waiting for peers"


@dataclass(frozen=True)
class Phase:
    """Microseconds a step."""

    label: str
    period_us: float
    compute_us: float
    communication_us: float
    idle_us: float

    @property
    def bound(self) -> Bound:
        shares = {
            Bound.DEVICE: self.compute_us,
            Bound.COMMUNICATION: self.communication_us,
            Bound.HOST: self.idle_us,
        }
        return max(shares, key=shares.__getitem__)


@dataclass(frozen=True)
class Collective:
    op: str
    row: int
    # Of this one launch, with nothing else running.
    exposed_us: float


@dataclass(frozen=True)
class StepAccount(Phase):
    count: int
    # False where the capture has no step ids, so that what repeats is its steps, or else all of it is one.
    numbered: bool
    # The part of `communication_us` that mostly waits for peers.
    peer_wait_us: float
    phases: tuple[Phase, ...]
    # The median of steps that `collect` ran without the profiler. None for a capture that it did not make.
    unprofiled_us: float | None = None
    # The largest gaps, waits and fallbacks, by their time.
    stalls: tuple[Stall, ...] = ()
    # Most of its kernels are launched by a graph, and not one by one.
    in_graph: bool = False
    # The collective that compute waits for longest, outside `peer_wait_us`.
    longest_collective: Collective | None = None

    @property
    def own_period_us(self) -> float:
        """What this device could shorten."""
        return self.period_us - self.peer_wait_us


@dataclass(frozen=True)
class TopKernel:
    """Per step."""

    op: str
    calls: float
    time_us: float
    compute_pct: float
    # True for a large kernel on which no pipe is busy half the time. None without counters.
    no_pipe_busy: bool | None


def account(capture: Capture, phase: Labels, signs: Integers) -> StepAccount:
    """`phase` labels the kernels of the critical stream, and `signs` has a `Wait` for each row."""
    start, end, rows = capture.table.start_ns, capture.end_ns, capture.critical.rows
    warm, waits = capture.warm, signs != Wait.NONE
    computing = warm & ~capture.communication & ~waits
    # The time since the last kernel ended goes to the phase of the next one.
    last = np.append(np.flatnonzero(np.diff(phase.codes)), len(rows) - 1)
    edges = np.concatenate(
        ([start[warm].min()], np.maximum.accumulate(end[rows])[last[:-1]], [end[warm].max()])
    )
    count = len(capture.steps)
    # One cover at a time, since each is as large as three columns of the capture.
    parts = [
        Cover(start[each], end[each]).overlap_ns(edges[:-1], edges[1:]) for each in (computing, warm & ~waits)
    ]
    anything = Cover(start[warm], end[warm])
    parts.append(anything.overlap_ns(edges[:-1], edges[1:]))
    idle = np.diff(edges) - parts[2]
    pauses = _pauses(capture, anything)
    # No pause is recorded before the first step, or before one whose predecessor is missing.
    usual = int(np.median(pauses.idle_ns[~pauses.skips])) if not pauses.skips.all() else 0
    idle[0] += usual
    resumed = np.searchsorted(edges[1:-1], pauses.end_ns[pauses.skips], "right")
    np.add.at(idle, resumed, usual - pauses.idle_ns[pauses.skips])

    def a_step(time_ns: Integers) -> list[float]:
        return list((np.bincount(phase.codes[last], time_ns, len(phase.values)) / count / 1000).tolist())

    figures = zip(phase.values, a_step(parts[0]), a_step(parts[1] - parts[0]), a_step(idle), strict=True)
    phases = [Phase(label, sum(times), *times) for label, *times in figures if sum(times)]
    if wait_us := float((parts[2] - parts[1]).sum()) / count / 1000:
        phases.append(Phase(WAITING, wait_us, 0.0, wait_us, 0.0))
    totals = [
        sum(getattr(each, name) for each in phases) for name in ("compute_us", "communication_us", "idle_us")
    ]
    collected = collected_beside(capture.files[0])
    return StepAccount(
        "step",
        sum(totals),
        totals[0],
        totals[1],
        totals[2],
        count,
        capture.steps.numbered,
        wait_us,
        tuple(phases),
        float(np.median(collected.unprofiled_us)) if collected and collected.unprofiled_us else None,
        stalls_of(capture, signs, sum(totals) - wait_us),
        mostly_in_a_graph(capture, rows),
        _longest_collective(capture, waits),
    )


def _longest_collective(capture: Capture, waits: Mask) -> Collective | None:
    if not len(rows := np.flatnonzero(capture.warm & capture.communication & ~capture.repeated & ~waits)):
        return None
    start, end, compute = capture.table.start_ns, capture.end_ns, capture.critical.rows
    exposed_ns = (
        end[rows] - start[rows] - Cover(start[compute], end[compute]).overlap_ns(start[rows], end[rows])
    )
    at = rows[exposed_ns.argmax()]
    return Collective(capture.op[at], int(capture.table.row[at]), float(exposed_ns.max()) / 1000)


class _Pauses(NamedTuple):
    """Between each step and the next."""

    end_ns: Integers
    idle_ns: Integers
    # Whether steps that were not recorded, or are left out, ran in it.
    skips: Mask


def _pauses(capture: Capture, busy: Cover) -> _Pauses:
    steps = capture.steps
    begin = capture.end_ns[steps.rows[steps.spans[:-1, 1] - 1]]
    end = capture.table.start_ns[steps.rows[steps.spans[1:, 0]]]
    return _Pauses(end, np.maximum(end - begin - busy.overlap_ns(begin, end), 0), ~steps.consecutive)


def launch_gaps_us(capture: Capture) -> np.ndarray:
    """How long nothing at all ran just before each kernel, as far as a launch could explain that."""
    numbers, idle = capture.steps.numbers, np.zeros(capture.rows)
    first = int(capture.warm.argmax())
    gaps = np.maximum.accumulate(capture.end_ns[first:-1])
    np.subtract(capture.table.start_ns[first + 1 :], gaps, out=gaps)
    same_step = (numbers[first + 1 :] == numbers[first:-1]) & capture.warm[first + 1 :]
    np.divide(gaps, 1000, out=idle[first + 1 :], where=same_step & (gaps > 0))
    del gaps  # as large as a column of the capture
    if (stalls := idle > LONGEST_LAUNCH_US).any():
        launches = idle[(idle > 0) & ~stalls]
        idle[stalls] = np.median(launches, overwrite_input=True) if len(launches) else 0.0
    return idle


def under_awaited_collectives(capture: Capture) -> Mask:
    """Kernels that run wholly within a collective for which compute waits afterwards."""
    start, end, rows = capture.table.start_ns, capture.end_ns, capture.critical.rows
    collectives = np.flatnonzero(capture.communication & ~capture.repeated)
    following = np.searchsorted(start[rows], end[collectives])
    inside = (following > 0) & (following < len(rows))
    collectives, following = collectives[inside], following[inside]
    # Compute has stood still for a while when it ends, and goes on at once.
    waited, resumed = end[collectives] - end[rows[following - 1]], start[rows[following]] - end[collectives]
    awaited = collectives[
        (waited > _WAIT_NS) & (resumed < _WAIT_NS) & (start[collectives] < start[rows[following - 1]])
    ]
    if not len(awaited):
        return np.zeros(capture.rows, bool)
    covered = Cover(start[awaited], end[awaited]).overlap_ns(start, end)
    return np.asarray((covered > 0) & (covered >= end - start) & ~capture.communication)


def top_kernels(capture: Capture, steps: int, waits: Mask) -> list[TopKernel]:
    rows = np.flatnonzero(capture.warm & ~capture.communication & ~waits)
    codes = capture.op.codes[rows]
    calls, times = np.bincount(codes), np.bincount(codes, capture.duration_us[rows])
    found = []
    for code in np.argsort(-times, kind="stable")[:_TOP_KERNELS].tolist():
        if times[code]:
            own = rows[codes == code]
            idle = _no_pipe_busy(capture, own[:: len(own) // _ROWS_SAMPLED + 1])
            figures = calls[code] / steps, times[code] / steps, 100 * times[code] / times.sum()
            found.append(
                TopKernel(
                    capture.op.values[code], float(figures[0]), float(figures[1]), float(figures[2]), idle
                )
            )
    return found


def _no_pipe_busy(capture: Capture, rows: Integers) -> bool | None:
    if capture.family_at(int(rows[0])) is OpFamily.FUSED_COMMUNICATION:  # its pipes are idle while it waits
        return None
    counters = capture.counters(rows[~stands_out(capture, rows)])
    known = np.isfinite(counters.load + counters.vec + counters.mac)
    if not known.any() or not (total_us := counters.duration_us[known].sum()):
        return None
    busiest = max(np.nansum(counters.time_us(pipe)[known]) for pipe in ("mac", "vec", "load", "store"))
    return bool(busiest < BUSY_PIPE * total_us and total_us >= _LARGE_US * known.sum())
