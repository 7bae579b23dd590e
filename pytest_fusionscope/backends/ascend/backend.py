"""Ascend as a backend. It registers as any extension does."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_fusionscope.backends.ascend.calls import COMPOSED, DECOMPOSED
from pytest_fusionscope.backends.ascend.calls.attention_layouts import attention_in_place
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.backends.ascend.chips import detect_chips
from pytest_fusionscope.backends.ascend.counters import counters_at
from pytest_fusionscope.backends.ascend.files import columns, discovery
from pytest_fusionscope.backends.ascend.files.saved_rows import csv_rows
from pytest_fusionscope.backends.ascend.files.stacks import read_origins
from pytest_fusionscope.backends.ascend.kernel_names import launch_of
from pytest_fusionscope.backends.ascend.loading import is_database, load_source
from pytest_fusionscope.base.origins import Origin
from pytest_fusionscope.base.progress import Progress
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.capture.backend import Backend, Fallback, Launch
from pytest_fusionscope.capture.counters import Counters
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.sources import Source
from pytest_fusionscope.capture.table import Integers, Mask, rows_as_text
from pytest_fusionscope.catalogue.extension_types import CaptureReader
from pytest_fusionscope.catalogue.extensions import Catalogue
from pytest_fusionscope.catalogue.recorded import Recorded
from pytest_fusionscope.catalogue.snippets import Draft

_PLAIN_FORMATS = ("ND", "NCHW", "NHWC", "NCL", "NCDHW")
# A Model ID of 4294967295 says that there is no graph, and a spreadsheet may write it as 4.29E+09.
_GRAPH_ID = re.compile(r"\d{1,9}([.,]0+)?")


class Ascend(Backend):
    name = "ascend"
    has_counters = True
    own_kernel = "your Triton or Ascend C kernel"
    decomposed, composed = DECOMPOSED, COMPOSED
    foreach_since = release("6.0.0")
    libraries = ("torch_npu", "mindiesd", "mindspeed")

    def sources_in(self, folder: Path, files: list[Path], readers: Sequence[CaptureReader]) -> list[Source]:
        return discovery.runs_in(self, folder, files, readers)

    def why_no_source(self, folder: Path, files: list[Path]) -> str:
        return discovery.why_none(folder, files)

    def source_of(self, file: Path, readers: Sequence[CaptureReader]) -> Source:
        """Users rename their exports, so any file is tried."""
        return discovery.named_file(self, file, readers)

    def whole_export(self, source: Source) -> Source:
        return discovery.with_every_slice(source)

    def read(self, source: Source, catalogue: Catalogue, progress: Progress) -> list[Capture]:
        return load_source(source, catalogue, progress)

    def saved_rows(self, source: Source, captures: Sequence[Capture]) -> Iterator[list[str]]:
        if source.reader or is_database(source.files[0]):
            return rows_as_text([capture.table for capture in captures], columns.title)
        return csv_rows(source.files)

    def launch(self, name: str, op: str) -> Launch:
        return launch_of(name, op)

    def counters(self, capture: Capture, rows: Integers) -> Counters:
        return counters_at(capture.table, capture.impossible, rows)

    def in_graph(self, capture: Capture) -> Mask:
        graph = capture.table.text("graph")
        return graph.where(bool(_GRAPH_ID.fullmatch(value)) for value in graph.values)

    def fallback(self, capture: Capture) -> Fallback:
        core = capture.table.text("core")
        return Fallback(
            core.where(value.upper() == "AI_CPU" for value in core.values),
            "the AI CPU",
            "The AI cores may lack a kernel for that dtype. Try another, or keep it out of the step.",
        )

    def chips(self, capture: Capture) -> tuple[Chip, ...]:
        return detect_chips(capture)

    def origins(self, capture: Capture, rows: Iterable[int], progress: Progress) -> dict[int, Origin]:
        return read_origins(capture, rows, progress)

    def attention_in_place(
        self, kernel: Kernel, recorded: Recorded | None, s: Draft, *, trains: bool, only_the_result: bool
    ) -> str:
        return attention_in_place(kernel, recorded, s, trains=trains, only_the_result=only_the_result)

    def keep_one_format(self, conversion: Kernel, s: Draft) -> None:
        is_private = not conversion.inputs or conversion.inputs[0].layout not in _PLAIN_FORMATS
        s.once(f"torch_npu.npu.config.allow_internal_format = {is_private}  # before the model is built")


ASCEND = Ascend()


def fusionscope_backends() -> list[Backend]:
    return [ASCEND]
