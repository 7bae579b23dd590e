"""Where a step stands still or crawls. No fusion mends these, and they are often larger than the plan."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pytest_fusionscope.analysis.items import Stall
from pytest_fusionscope.analysis.waits import Wait
from pytest_fusionscope.base.vocabulary import OpFamily, StallKind
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Floats, Integers
from pytest_fusionscope.capture.timeline import Cover
from pytest_fusionscope.catalogue.operators import stem

# A longer gap is a dataloader, a compile or other work on the host, which no fusion removes.
LONGEST_LAUNCH_US = 1000.0
# Their result's size is data, so the host must wait for it before it can go on.
SYNCS = frozenset({"nonzero", "maskedselect"})
# A gap is long from this many times the usual one, though never under what one eager launch may take.
_LONG_GAP_FACTOR, _SHORTEST_GAP_US = 10, 50.0
# Of the step outside its waits. A smaller gap or wait is lost in what moves from run to run.
_LEAST_SHARE = 0.01
_MOST_OF_A_KIND, _MOST_ROWS = 3, 1000
# Outside a model's layers there is its head, and at most one more product.
_PRODUCTS_OUTSIDE_LAYERS = 2

_COMPARE_RANKS = "Analyse all ranks together to see which."
_WAITS = {
    Wait.BY_NATURE: (
        "waits for a peer",
        "Between pipeline stages this is the bubble: balance the stages, or run more micro-batches.",
    ),
    Wait.STANDS_OUT: ("takes far longer than its like", f"A peer was late. {_COMPARE_RANKS}"),
    Wait.TOO_LONG: (
        "takes far longer than its size needs",
        f"It waits for a late peer, as when loads differ. {_COMPARE_RANKS}",
    ),
    Wait.OPENS_THE_STEP: (
        "opens the step slowly",
        "A peer began late, as after loading data or starting its profiler. See later steps and other ranks.",
    ),
}


def stalls_of(capture: Capture, signs: Integers, own_period_us: float) -> tuple[Stall, ...]:
    """The largest of each kind, by their time."""
    least_us = _LEAST_SHARE * own_period_us
    kinds = (
        [stall for stall in _waits(capture, signs) if stall.time_us >= least_us],
        list(_gaps(capture, own_period_us)),
        list(_fallbacks(capture)),
    )
    return tuple(_by_time([stall for kind in kinds for stall in _by_time(kind)[:_MOST_OF_A_KIND]]))


def mostly_in_a_graph(capture: Capture, rows: Integers) -> bool:
    return bool(capture.backend.in_graph(capture)[rows].mean() > 0.5)


def _by_time(stalls: list[Stall]) -> list[Stall]:
    return sorted(stalls, key=lambda stall: -stall.time_us)


def _stall(
    capture: Capture, kind: StallKind, positions: Integers, total_us: float, what: str, advice: str
) -> Stall:
    cited = capture.recorded_sites(positions[:, None])[:_MOST_ROWS, 0]
    rows = tuple(capture.table.row[cited].tolist())
    return Stall(kind, round(total_us / len(capture.steps), 3), len(positions), rows, what, advice)


def _time(time_us: float) -> str:
    return f"{time_us / 1000:,.0f} ms" if time_us >= 10_000 else f"{time_us:,.0f} us"


def _waits(capture: Capture, signs: Integers) -> Iterator[Stall]:
    waits = np.flatnonzero((signs != Wait.NONE) & capture.warm & ~capture.repeated)
    if not len(waits):
        return
    start, end, op = capture.table.start_ns, capture.end_ns, capture.op
    works = (signs == Wait.NONE) & capture.warm & ~capture.repeated
    working = Cover(start[works], end[works])
    for code, sign in np.unique(np.column_stack((op.codes[waits], signs[waits])), axis=0).tolist():
        rows = waits[(op.codes[waits] == code) & (signs[waits] == sign)]
        # Only what nothing else covers, and each instant once.
        reach = np.maximum.accumulate(end[rows])
        begin = np.minimum(np.maximum(start[rows], np.append(start[rows[0]], reach[:-1])), reach)
        total_us = float((reach - begin - working.overlap_ns(begin, reach)).sum()) / 1000
        symptom, advice = _WAITS[Wait(sign)]
        what = f"{op.values[code]} {symptom}: {_time(np.median(capture.duration_us[rows]))} a launch"
        if len(others := capture.duration_us[works & (op.codes == code)]):
            what += f", against {_time(np.median(others))} for the others"
        yield _stall(capture, StallKind.WAIT, rows, total_us, what, advice)


def _fallbacks(capture: Capture) -> Iterator[Stall]:
    fallback = capture.backend.fallback(capture)
    if fallback is None:
        return
    launches = np.flatnonzero(fallback.rows & capture.warm & ~capture.communication)
    for code in np.unique(capture.op.codes[launches]).tolist():
        rows = launches[capture.op.codes[launches] == code]
        inputs = capture.tensors(int(rows[0]))[0]
        dtype = f" of {inputs[0].dtype.lower()}" if inputs and inputs[0].dtype else ""
        what = f"{capture.op.values[code]}{dtype} runs on {fallback.unit}"
        if total_us := float(capture.exposed_us[rows].sum()):
            yield _stall(capture, StallKind.CPU_FALLBACK, rows, total_us, what, fallback.advice)


def _long_gaps(capture: Capture) -> tuple[Integers, Floats]:
    """The kernels before which nothing at all ran for long, and for how long."""
    gaps_ns = np.maximum.accumulate(capture.end_ns[:-1])
    np.subtract(capture.table.start_ns[1:], gaps_ns, out=gaps_ns)
    # Between two steps that did not run in turn lie steps that were not recorded.
    step, in_turn = capture.steps.numbers, np.append(capture.steps.consecutive, False)
    counts = capture.warm[1:] & capture.warm[:-1] & ((step[1:] == step[:-1]) | in_turn[step[:-1]])
    gaps_ns[~counts] = 0
    if not len(idle_ns := gaps_ns[gaps_ns > 0]):
        return idle_ns, np.zeros(0)
    usual_us = np.quantile(idle_ns, 0.5, method="lower", overwrite_input=True) / 1000
    long_us = np.clip(_LONG_GAP_FACTOR * usual_us, _SHORTEST_GAP_US, LONGEST_LAUNCH_US)
    before = np.flatnonzero(gaps_ns > 1000 * long_us)
    return before + 1, gaps_ns[before] / 1000


def _gaps(capture: Capture, own_period_us: float) -> Iterator[Stall]:
    """A place is the pair of operators round a gap. All gaps between steps are at one place."""
    after, gaps_us = _long_gaps(capture)
    op, step = capture.operators, capture.steps.numbers
    pairs = op.codes[after - 1].astype(np.int64) * len(op.values) + op.codes[after]
    # A slow launch and a pause of the host have other causes, even at one place.
    places = np.where(step[after] == step[after - 1], 2 * pairs + (gaps_us > LONGEST_LAUNCH_US), -1)
    place = np.unique(places, return_inverse=True)[1]
    for index in np.argsort(-np.bincount(place, gaps_us), kind="stable")[:_MOST_OF_A_KIND].tolist():
        rows, lengths_us = after[place == index], gaps_us[place == index]
        total_us, where = float(lengths_us.sum()), f"between {op[rows[0] - 1]} and {op[rows[0]]}"
        if step[rows[0]] != step[rows[0] - 1]:
            total_us, where = total_us + _unrecorded_pauses_us(capture, lengths_us), "between steps"
        share = total_us / len(capture.steps) / (own_period_us or 1)
        if share >= _LEAST_SHARE:
            what = f"nothing runs {where}, for {'up to ' if len(rows) > 1 else ''}{_time(lengths_us.max())}"
            longest = capture.recorded_sites(rows[[lengths_us.argmax()], None])[:, 0]
            if lengths_us.max() > _LONG_GAP_FACTOR * lengths_us[0] and len(longest):
                what += f" before row {capture.table.row[longest[0]]}"
            advice = _gap_advice(capture, rows, float(lengths_us.max()), share)
            yield _stall(capture, StallKind.IDLE, rows, total_us, what, advice)


def _unrecorded_pauses_us(capture: Capture, long_us: Floats) -> float:
    """As in the step's account, a step whose predecessor was not recorded gets the median pause."""
    recorded = int(capture.steps.consecutive.sum())
    usual_us = np.median(np.append(long_us, np.zeros(max(recorded - len(long_us), 0))))
    return float(usual_us) * (len(capture.steps) - recorded)


def _gap_advice(capture: Capture, rows: Integers, longest_us: float, share: float) -> str:
    step, steps, previous = capture.steps.numbers, len(capture.steps), capture.op[rows[0] - 1]
    is_between_steps, struck = step[rows[0]] != step[rows[0] - 1], len(np.unique(step[rows]))
    if 2 * struck < steps - is_between_steps:
        return (
            f"It is in {struck:,} of the {steps:,} steps, as a compile or a checkpoint is. "
            "Warm up for longer, or see what the host did."
        )
    if is_between_steps:
        return "The host loads data, logs or reads a result. Overlap that with the step, or do it less often."
    if stem(previous) in SYNCS:
        return f"The host waits for the size of {previous}'s result. Use a mask of fixed size."
    if capture.backend.is_the_host:
        return "Python runs here, outside any operator. A Python profiler will show which lines."
    if share > 0.5 and steps > 1 and longest_us > LONGEST_LAUNCH_US and _shows_no_layers(capture):
        return "No layer's kernels appear, so a replayed graph may have gone unseen. Profile an eager step."
    if mostly_in_a_graph(capture, rows):
        return "It lies inside a graph, which waits for the host or an event here. See the host's timeline."
    if longest_us <= LONGEST_LAUNCH_US:
        if mostly_in_a_graph(capture, capture.critical.rows):
            return "The host is slow to launch the second, which is outside the graph. Launch less here."
        return "The host is slow to launch the second. Launch less in this part, or run it as a graph."
    return "The host is busy or waits, as in a compile, .item() or a copy. See its timeline before that row."


def _shows_no_layers(capture: Capture) -> bool:
    products = capture.warm & capture.in_families(OpFamily.MATMUL, OpFamily.CONV)
    return not capture.in_families(
        OpFamily.ATTENTION
    ).any() and products.sum() <= _PRODUCTS_OUTSIDE_LAYERS * len(capture.steps)
