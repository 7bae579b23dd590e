"""What a recording says about the kernels of one capture, and whether it fits that capture at all."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.dataflow.recording.alignment import Aligner
from pytest_fusionscope.dataflow.recording.calls import calls_of
from pytest_fusionscope.dataflow.recording.launches import Recording, any_layer
from pytest_fusionscope.dataflow.recording.reading import Reading, Said, agreed
from pytest_fusionscope.dataflow.recording.results import results_of
from pytest_fusionscope.dataflow.recording.tokens import COPIES
from pytest_fusionscope.dataflow.recording.twins import Twins
from pytest_fusionscope.dataflow.recording.unseen_writes import AlignedBlock, UnseenWrites, unseen_writes

# It must explain this share of the capture, or the capture must hold this share of it.
_LEAST_FIT = 0.5
_SURE_RUN = 16
# More calls than this share, missing between those that fit, are worth a warning.
_DIFFERENT = 0.03
# The device often does without these, or does them inside another call.
_OPTIONAL = COPIES | {"fill", "zeros", "arange"}

_RECORD_AGAIN = "Record the model that was profiled, with the same batch size, lengths and dtypes"
_OF_THE_SAME_STEP = (
    "collect recorded this very step, so its calls or sizes change from one run to the next, or the profiler "
    "shows them otherwise, as it shows one sample's sizes under torch.vmap. Give each run the same batch, "
    "and collect a vmapped function on a plain batch"
)


class Part(NamedTuple):
    """A block of a capture."""

    kernels: Sequence[Kernel]
    cyclic: bool
    repeats: int


class Fit(NamedTuple):
    aligned_pct: float
    findings: tuple[Finding, ...]


class Explainer:
    def __init__(self, recording: Recording, *, trains: bool, is_collected: bool = False) -> None:
        """With `is_collected`, the recording is known to be of the step that was profiled."""
        self._remedy = _OF_THE_SAME_STEP if is_collected else _RECORD_AGAIN
        self.recording, self._trains = recording, trains or recording.trains
        self._aligners: dict[bool, Aligner] = {}
        # `fit` works them out again, once it knows which kernels the recording lacks.
        self._results = results_of(recording, UnseenWrites(), trains=self._trains)
        self._lines_seen: set[int] = set()
        # The launches that a stretch stepped over.
        self._skipped: set[int] = set()

    def explain(self, kernels: Sequence[Kernel], *, cyclic: bool) -> dict[int, Said]:
        """By position. Of a ring, the middle one of three repeats is read, so that it has both neighbours."""
        start = len(kernels) if cyclic else 0
        line = [*kernels] * (3 if cyclic else 1)
        by_name = not _have_sizes(kernels)
        if by_name not in self._aligners:
            self._aligners[by_name] = Aligner(self.recording, by_name=by_name)
        aligner, wanted = self._aligners[by_name], range(start, start + len(kernels))
        twins = Twins(self.recording, aligner.text, self._results.constant)
        best: dict[int, Said] = {}
        for readings in aligner.stretches(line, wanted, cyclic=cyclic):
            for one, following in pairwise(readings[0]):
                self._skipped.update(range(one.launch + 1, following.launch))
            each_said = []
            for calls in (calls_of(line, pairs, self.recording) for pairs in readings):
                self._lines_seen.update(self.recording.lines[call.launch.operator] for call in calls)
                said_here = Reading(self.recording, calls, self._results).said()
                each_said.append(twins.checked(said_here, calls, wanted))
            for position, said in agreed(each_said).items():
                if position not in best or self._is_better(said, best[position]):
                    best[position] = said
        return {
            position - start: _in_its_repeat(said, start) if cyclic else said
            for position, said in best.items()
            if position in wanted
        }

    def _is_better(self, said: Said, so_far: Said) -> bool:
        """Another layer's longer run is no reason to change over, which would split a site between two."""
        recording, one, other = self.recording, said.facts.index, so_far.facts.index
        is_the_same_code = recording.lines[one] == recording.lines[other]
        if is_the_same_code and recording.origin(one).path != recording.origin(other).path:
            return len(said.links) > len(so_far.links)
        return _rank(said) > _rank(so_far)

    def fit(self, parts: Iterable[Part], compute_kernels: int) -> Fit:
        """A recording that does not fit explains nothing, whatever matches by chance."""
        aligned = compiled = cubes = aligned_cubes = 0
        has_sizes, blocks = False, []
        for kernels, cyclic, repeats in parts:
            has_sizes = has_sizes or _have_sizes(kernels)
            explained = self.explain(kernels, cyclic=cyclic)
            operators = {position: said.facts.index for position, said in explained.items()}
            blocks.append(AlignedBlock(kernels, cyclic, operators))
            aligned += repeats * len(explained)
            compiled += repeats * sum(kernel.launch.is_compiled for kernel in kernels)
            cubes += repeats * sum(kernel.is_cube for kernel in kernels)
            aligned_cubes += repeats * sum(kernels[position].is_cube for position in explained)
        recording, share = self.recording, aligned / (compute_kernels or 1)
        if any(unseen := unseen_writes(recording, blocks)):
            self._results = results_of(recording, unseen, trains=self._trains)
        lines = {recording.lines[each.operator]: each.token.kind for each in recording.launches}
        cube_lines = {line for line, kind in lines.items() if kind.startswith(("matmul", "conv"))}
        # Two models may share their norms and RoPE, but seldom the sizes of their weights.
        of_eager = aligned / max(compute_kernels - compiled, 1)
        of_capture = min(of_eager, aligned_cubes / cubes if cubes and cube_lines else 1)
        of_recording = min(
            len(self._lines_seen & each) / len(each) if each else 1 for each in (set(lines), cube_lines)
        )
        if aligned and max(of_capture, of_recording) >= _LEAST_FIT:
            message = (
                f"the capture has no shapes, so {recording.name} was aligned by operator names alone, and "
                "another model's recording might fit too. Collect with shapes to have the sizes checked"
            )
            doubts = self._differences() if has_sizes else [warning("dataflow-by-name", message)]
            return Fit(100 * share, tuple(doubts))
        if compiled and all(map(recording.is_compiled, recording.launched_by)):
            message = (
                f"the whole step runs under torch.compile, whose kernels {recording.name} cannot explain, "
                "so it is not used. Collect the step uncompiled to get a plan for its operators"
            )
            return Fit(0.0, (warning("dataflow-mismatch", message),))
        products = f" and {aligned_cubes} of the {cubes} matrix products" if cubes else ""
        message = (
            f"{recording.name} matches {share:.0%} of the kernels{products}, so it is not used, and links "
            f"are inferred from shapes. {self._remedy}"
        )
        return Fit(0.0, (warning("dataflow-mismatch", message),))

    def _differences(self) -> Iterator[Finding]:
        """Related models of one width share most of their kernels, and so do two versions of one model."""
        recording = self.recording
        skipped = (recording.launches[launch] for launch in sorted(self._skipped, reverse=True))
        missing = {
            recording.lines[each.operator]: each.operator
            for each in skipped
            if each.token.kind not in _OPTIONAL
            and not recording.is_compiled(each.operator)
            and recording.lines[each.operator] not in self._lines_seen
        }
        if len(missing) > max(1, _DIFFERENT * len(self._lines_seen)):
            first = min(missing.values())
            where = "".join(f" in {frame}" for frame in recording.origin(first).frames[-1:])
            yield warning(
                "dataflow-differs",
                f"{recording.name} fits only in part: the capture lacks {len(missing)} of its calls, such as "
                f"{recording.operators[first].short_name}{where}. If the device does not fuse them, the "
                f"recording is of other code, and an item's place and arguments may be wrong. {self._remedy}",
            )


def _have_sizes(kernels: Sequence[Kernel]) -> bool:
    return any(kernel.outputs or kernel.inputs for kernel in kernels)


def _rank(said: Said) -> tuple[int, bool, int]:
    run, in_a_layer = said.strength
    return min(run, _SURE_RUN), in_a_layer, len(said.links)


def _in_its_repeat(said: Said, length: int) -> Said:
    links = [link.shifted(-length) for link in said.links]
    origin = replace(said.origin, path=said.origin.path and any_layer(said.origin.path))
    return replace(said, links=links, origin=origin, shift=length)
