"""Run a step once on the simulated NPU, and keep its capture, its recording and every tensor that it held."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.analysis.pipeline import work_out
from pytest_fusionscope.api import load as load_all
from pytest_fusionscope.api import record_dataflow
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.catalogue.extensions import Catalogue
from pytest_fusionscope.dataflow.recording.file import read_recording
from pytest_fusionscope.dataflow.recording.storages import Storages

sys.path.insert(0, str(Path(__file__).parents[1] / "fixtures"))
from simulated_npu import simulate


@dataclass
class Observed:
    capture: Path
    recording: Path
    # The contents of each allocation after each write. None for a step on fake tensors.
    memory: dict | None = None

    def __post_init__(self):
        self.operators = read_recording(self.recording).operators

    def analysis(self, *, recorded=True, backend=None, **settings):
        """`backend` plans for another device than the one that ran the step."""
        [capture] = load_all(self.capture)
        capture = replace(capture, backend=backend or capture.backend)
        settings = Settings(
            **{"min_step_pct": 0} | settings, dataflow=str(self.recording) if recorded else None
        )
        return work_out(capture, Configuration.of(settings, Catalogue())).analysis

    def items(self, **settings):
        """The calls and the removals."""
        return [item for item in self.analysis(**settings).plan if item.kind != "build"]


def _contents(tensor):
    with _disable_current_modes():
        return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().clone())


class _FirstSight(TorchDispatchMode):
    """It runs under the recorder, which sees a tensor only after its operator may have changed it."""

    def __init__(self):
        super().__init__()
        # By address. Holding the tensors keeps an address from being used again.
        self.seen = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage()._cdata not in self.seen:
                self.seen[tensor.untyped_storage()._cdata] = tensor, _contents(tensor)
        return func(*args, **(kwargs or {}))


def observe(step, folder: Path, *, traced=False) -> Observed:
    """With `traced`, the capture is a real trace of one more step, on this CPU."""
    first_sight, tensors, memory = _FirstSight(), {}, {}
    view_of, write = Storages.view_of, Storages.write

    def viewing(storages, tensor):
        view = view_of(storages, tensor)
        if view.storage not in tensors:
            tensors[view.storage] = tensor
            known = first_sight.seen.get(tensor.untyped_storage()._cdata)
            memory[view.storage, -1] = known[1] if known else _contents(tensor)
        return view

    def writing(storages, view, result):
        memory[view.storage, result[0]] = _contents(tensors[view.storage])
        return write(storages, view, result)

    recording = folder / "step.json"
    folder.mkdir(parents=True, exist_ok=True)
    capture = folder / ("step.pt.trace.json" if traced else "capture")
    if traced:
        with torch.profiler.profile(record_shapes=True) as profiler:
            step()
        profiler.export_chrome_trace(str(capture))
    with patch.multiple(Storages, view_of=viewing, write=writing), first_sight, record_dataflow(recording):
        if traced:
            step()
        else:
            simulate(step, capture)
    return Observed(capture, recording, memory)
