"""PyTorch as a backend. It registers as any extension does."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from pytest_fusionscope.backends.pytorch import calls
from pytest_fusionscope.backends.pytorch.loading import COMPILED, HELPER, load_trace
from pytest_fusionscope.backends.pytorch.stacks import origin_of
from pytest_fusionscope.base.origins import Origin
from pytest_fusionscope.base.progress import Progress
from pytest_fusionscope.capture.backend import Backend, Launch
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.sources import Source, as_unicode
from pytest_fusionscope.catalogue.extension_types import CaptureReader
from pytest_fusionscope.catalogue.extensions import Catalogue

_TRACE = re.compile(r"\.pt\.trace\.json(\.gz)?$", re.IGNORECASE)
_INDUCTOR = re.compile(r"triton_(poi|red|per|tem|for)_")
_JSON = re.compile(r"\.json(\.gz)?$", re.IGNORECASE)


class PyTorch(Backend):
    """There is one for each kind of device, since what is fused on one may not be on another."""

    runs_as_recorded = True
    own_kernel = "torch.compile of these lines, or your own kernel"

    def __init__(self, device: str) -> None:
        self.name, self.is_the_host = device, device == "cpu"
        self.decomposed, self.composed = calls.entries(on_a_gpu=device != "cpu")

    def sources_in(self, folder: Path, files: list[Path], readers: Sequence[CaptureReader]) -> list[Source]:
        traces = [file for file in files if _TRACE.search(file.name) and not _is_claimed(file, readers)]
        # A trace that lies beside its own gzip is read once.
        traces = [file for file in traces if not (file.suffix == ".gz" and file.with_suffix("") in traces)]
        sources = []
        for file in traces:
            is_alone = sum(other.parent == file.parent for other in traces) == 1
            named = file.parent if is_alone else file.with_name(_TRACE.sub("", file.name) or file.name)
            name = folder.name if named == folder else named.relative_to(folder).as_posix()
            sources.append(Source(self, as_unicode(name), file.parent, (file,)))
        return sources

    def why_no_source(self, folder: Path, files: list[Path]) -> str:
        return "a trace of torch.profiler must end in .pt.trace.json or .pt.trace.json.gz, or be named itself"

    def source_of(self, file: Path, readers: Sequence[CaptureReader]) -> Source | None:
        if not _JSON.search(file.name) or _is_claimed(file, readers):
            return None
        name = _JSON.sub("", _TRACE.sub("", file.name)) or file.name
        return Source(self, as_unicode(name), file.parent, (file,))

    def read(self, source: Source, catalogue: Catalogue, progress: Progress) -> list[Capture]:
        return load_trace(source, catalogue, progress, _BY_DEVICE.__getitem__)

    def launch(self, name: str, op: str) -> Launch:
        is_compiled = op == COMPILED or bool(_INDUCTOR.match(name))
        call = op if op.startswith("Inplace") else ""
        return Launch(call, is_inserted=op.endswith(HELPER), is_compiled=is_compiled)

    def origins(self, capture: Capture, rows: Iterable[int], progress: Progress) -> dict[int, Origin]:
        stacks = capture.table.text("stack")
        origins = {row: origin_of(stacks[row]) for row in rows if stacks[row]}
        return {row: origin for row, origin in origins.items() if origin.frames or origin.module}


def _is_claimed(file: Path, readers: Sequence[CaptureReader]) -> bool:
    return any(fnmatchcase(file.name, reader.glob) for reader in readers)


_BY_DEVICE = {device: PyTorch(device) for device in ("cpu", "cuda", "rocm")}


def fusionscope_backends() -> list[Backend]:
    """Any of them finds and reads every trace."""
    return [_BY_DEVICE["cpu"]]
