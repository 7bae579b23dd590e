"""Python loops in a capture: the same few operators over and over, whatever their shapes."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pytest_fusionscope.analysis.foreach import FOREACH, from_kernels, from_recording
from pytest_fusionscope.analysis.proposals import Edit, Outline, Proposal, removal
from pytest_fusionscope.analysis.stalls import SYNCS
from pytest_fusionscope.base.vocabulary import Evidence, ItemKind
from pytest_fusionscope.benefit.estimates import Estimate, batched
from pytest_fusionscope.capture.families import in_families
from pytest_fusionscope.capture.kernels import median_kernels
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.repeats import find_runs
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.catalogue.motifs.step_ends import sum_of_norms
from pytest_fusionscope.catalogue.operators import CUBE_FAMILIES, HARD_ANCHORS, stem
from pytest_fusionscope.catalogue.recorded import Recorded
from pytest_fusionscope.catalogue.snippets import Draft, MisfitError
from pytest_fusionscope.dataflow.recording.explaining import Explainer

_LONGEST_BODY = 24
_LEAST_TURNS = 4
_MOSTLY_A_LAUNCH_US = 20.0
SUM_OF_NORMS = Edit(
    ItemKind.CALL,
    "Replace the loop over gradient norms with torch._foreach_norm",
    "ForeachNorm",
    "torch._foreach_norm",
)
SYNC = removal("Take the host sync out of the loop")


def loop_proposals(capture: Capture, explainer: Explainer | None) -> Iterator[Proposal]:
    if capture.backend.is_the_host:  # there a _foreach call loops over its tensors too
        return
    stems = [stem(op) for op in capture.op.values]
    if SYNCS.isdisjoint(stems) and not capture.trains:
        return
    rows = capture.critical.rows
    # A loop's body holds only these, so the rest of the capture need not be searched.
    small = (
        capture.op.where(name in FOREACH for name in stems)
        if SYNCS.isdisjoint(stems)
        else ~capture.communication
    )
    kept = np.flatnonzero(small[rows])
    codes = capture.op.codes[rows[kept]]
    breaks = np.flatnonzero((np.diff(kept) > 1) | (np.diff(capture.steps.numbers[rows[kept]]) != 0)) + 1
    tokens = np.insert(codes, breaks, len(stems) + np.arange(len(breaks)))
    positions = np.insert(rows[kept], breaks, -1)
    # One loop of the code runs in every step, and all those runs make one proposal.
    loops: dict[tuple[bytes, ...], list[Integers]] = defaultdict(list)
    shapes = capture.table.text("input_shapes").codes
    # Each step's run is cut at the same places, which are slow to find.
    cuts: dict[tuple[bytes, bytes], Integers] = {}
    for run in find_runs(tokens, _LONGEST_BODY):
        if run.coverage >= _LEAST_TURNS * run.period:
            own = positions[run.start : run.end]
            alike = capture.op.codes[own].tobytes(), shapes[own].tobytes()
            if alike not in cuts:
                cuts[alike] = np.searchsorted(own, _turns(capture, own, run.period))
            turns = own[cuts[alike]]
            loops[capture.op.codes[turns[0]].tobytes(), shapes[turns].tobytes()].append(turns)
    for runs in loops.values():
        body = [stems[code] for code in capture.op.codes[runs[0][0]].tolist()]
        try:
            if not SYNCS.isdisjoint(body):
                yield from _sync(capture, runs, body, explainer)
            else:
                yield from _over_tensors(capture, runs, body, explainer)
        except MisfitError:
            continue


def _turns(capture: Capture, rows: Integers, period: int) -> Integers:
    """A row for each turn. The kernels before a loop may look like the end of a turn, so its start is sought.

    A turn over a list starts at a tensor, and keeps to that tensor's shape.
    """
    cuts = [rows[at : len(rows) - (len(rows) - at) % period].reshape(-1, period) for at in range(period)]
    if period == 1 or any(stem(capture.op[row]) in SYNCS for row in rows[:period].tolist()):
        return cuts[0]
    shapes = {row: _largest_input(capture, row) for row in rows.tolist()}

    def cost(turns: Integers) -> tuple[int, bool]:
        mixed = sum(len({shapes[row] for row in turn} - {()}) > 1 for turn in turns.tolist())
        # Each turn that is left out counts too, lest a cut win by having fewer.
        return mixed - len(turns), not shapes[turns[0, 0]]

    return min(cuts, key=cost)


def _largest_input(capture: Capture, row: int) -> tuple[int, ...]:
    """Its shape, which is empty for a number."""
    shapes = (tensor.shape or () for tensor in capture.tensors(row)[0] or ())
    return max((shape for shape in shapes if math.prod(shape) > 1), key=math.prod, default=())


def _recorded_turns(capture: Capture, run: Integers, explainer: Explainer | None) -> list[list[Recorded]]:
    """The operators of each turn. Empty unless a recording explains the whole loop."""
    if explainer is None or explainer.recording.schema < 2:
        return []
    said = explainer.explain(median_kernels(capture, run.reshape(1, -1)), cyclic=False)
    if len(said) < run.size:
        return []
    operators, period = explainer.recording.operators, run.shape[1]
    turns = [range(start, start + period) for start in range(0, run.size, period)]
    indices = [dict.fromkeys(said[position].facts.index for position in turn) for turn in turns]
    is_regular = len({len(turn) for turn in indices}) == 1
    return [[Recorded.at(operators, index) for index in turn] for turn in indices] if is_regular else []


def _draft(turns: list[list[Recorded]]) -> Draft:
    return Draft(each.index for turn in turns for each in turn)


def _outline(capture: Capture, turn: Integers, conditions: list[str], evidence: Evidence) -> Outline:
    """It reads what its first kernel reads, and gives what its last one gives."""
    tensors = capture.tensors(int(turn[0]))[0] or ()
    inputs = tuple((0, slot) for slot, tensor in enumerate(tensors) if tensor.shape)
    return Outline(tuple(dict.fromkeys(conditions)), (evidence,), inputs, ((len(turn) - 1, 0),))


def _ops(capture: Capture, turns: Integers) -> tuple[str, ...]:
    return tuple(capture.op[row] for row in turns[0].tolist())


def _sync(
    capture: Capture, runs: list[Integers], body: list[str], explainer: Explainer | None
) -> Iterator[Proposal]:
    """Only a loop that does little else: beside a Cube, the sync is the lesser part of each turn."""
    turns = np.concatenate(runs)
    shapes = capture.table.text("input_shapes").codes[turns[:, [name in SYNCS for name in body]]]
    has_cube = in_families(capture.family.take(turns[0]), *CUBE_FAMILIES, *HARD_ANCHORS).any()
    # Tests of different sizes cannot be stacked.
    if has_cube or shapes.shape[1] > 1 or (shapes != shapes[0]).any():
        return
    syncs = [
        [each for each in turn if "nonzero" in each.name or "masked" in each.name]
        for turn in _recorded_turns(capture, runs[0], explainer)
    ]
    s = _draft(syncs)
    if calls := [each for turn in syncs for each in turn]:
        s.take("tests", tuple(each.inputs[-1] for each in calls))
        s.take("values", tuple(each.inputs[0] for each in calls))
        s.give("found", tuple(filter(None, (each.result() for each in calls))))
    s.condition("no turn may need the answer of the one before")
    s.condition("the figure needs every turn's test to come from one call, as (table > 0).T does for columns")
    found = "masks.nonzero()[:, 1:]" if "nonzero" in body else "torch.stack(list(values))[masks]"
    code = (
        "# tests has the tensor that each turn tests. found[i] is what turn i found.\n"
        "masks = tests if torch.is_tensor(tests) else torch.stack(tests)\n"
        "counts = masks.reshape(len(masks), -1).count_nonzero(dim=1).tolist()\n"
        f"found = {found}.split(counts)"
    )
    # Work on a large tensor is still to be done, in one call for the whole loop.
    gone = tuple(np.flatnonzero(np.median(capture.duration_us[turns], axis=0) < _MOSTLY_A_LAUNCH_US).tolist())
    yield replace(_proposal(capture, SYNC, s, code, turns, None), gone=gone, keeps_one=True)


def _proposal(
    capture: Capture, edit: Edit, s: Draft, code: str, turns: Integers, estimate: Estimate | None
) -> Proposal:
    everything, snippet = tuple(range(turns.shape[1])), s.finished(code)
    evidence = Evidence.RECORDED if snippet.replaces else Evidence.ORDER
    outline = partial(_outline, capture, turns[0], s.conditions, evidence)
    return Proposal(edit, snippet, _ops(capture, turns), turns, estimate, everything, everything, outline)


def _over_tensors(
    capture: Capture, runs: list[Integers], body: list[str], explainer: Explainer | None
) -> Iterator[Proposal]:
    """Turns on tensors of different shapes cannot be a chain, so they walk a list."""
    turns, shapes = np.concatenate(runs), capture.table.text("input_shapes").codes[runs[0]]
    if not (capture.trains and all(name in FOREACH for name in body) and (shapes != shapes[0]).any()):
        return
    recorded = _recorded_turns(capture, runs[0], explainer)
    # Autograd's own kernels are no loop of the user's.
    if any(each.operator.backward for turn in recorded for each in turn):
        return
    s = _draft(recorded)
    s.needs_release(capture.backend.foreach_since)
    if not recorded:
        s.condition("confirm that each turn works on tensors of its own, all of one dtype")
    if [FOREACH[name].name for name in body] == ["norm", "pow", "add"]:
        edit, code = SUM_OF_NORMS, sum_of_norms(recorded, s)
    else:
        inputs = [capture.tensors(row)[0] for row in turns[0].tolist()]
        code = (
            from_recording(recorded, s) if recorded else from_kernels(list(zip(body, inputs, strict=True)), s)
        )
        calls = list(dict.fromkeys(re.findall(r"torch\._foreach_\w+", code)))
        title = (
            f"Replace the loop over parameters with {calls[0] if len(calls) == 1 else 'torch._foreach calls'}"
        )
        edit = Edit(ItemKind.CALL, title, call=", ".join(calls))
        code = "# torch.optim does this with foreach=True.\n" * (len(calls) > 2) + code
    estimates = [batched(capture.duration_us[run].ravel().tolist(), len(body)) for run in runs]
    low, likely, high = (np.sum([each[:3] for each in estimates], axis=0) / len(turns)).tolist()
    yield _proposal(capture, edit, s, code, turns, Estimate(low, likely, high, estimates[0].by))
