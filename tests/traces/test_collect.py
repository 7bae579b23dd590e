"""`collect`: for real on this CPU, and against a made-up torch_npu."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.api import analyze, collect

from made_up import write_capture
from support import vec

torch = pytest.importorskip("torch")

X = torch.randn(64, 256)


def step():
    (X.exp() @ X.t()).sin().neg()


def names(folder):
    return sorted(entry.name for entry in folder.iterdir())


def test_one_call_gives_a_capture_with_its_recording_and_its_own_time(tmp_path):
    calls = []
    folder = collect(lambda: calls.append(step()), tmp_path / "profiles" / "before", steps=3)
    [capture] = analyze(folder).captures
    assert (capture.id, capture.backend, capture.qualified) == ("before", "cpu", True)
    assert (capture.rows, capture.step.count, capture.aligned_pct) == (4 * 3, 3, 100)
    assert len(calls) == 2 + 3 + (1 + 3) + 1
    note = json.loads((folder / "fusion_collected.json").read_text())
    assert (note["schema"], capture.step.unprofiled_us) == (1, sorted(note["unprofiled_us"])[1])
    assert "pytest_fusionscope" not in (folder / "fusion_dataflow.json").read_text()


def test_it_replaces_a_capture_only_when_asked(tmp_path):
    collect(step, tmp_path, steps=1)
    with pytest.raises(FusionscopeError, match="holds a capture already"):
        collect(step, tmp_path, steps=2)
    assert analyze(tmp_path).captures[0].step.count == 1
    collect(step, tmp_path, steps=2, overwrite=True)
    assert analyze(tmp_path).captures[0].step.count == 2
    assert names(tmp_path) == ["fusion_collected.json", "fusion_dataflow.json", "step.pt.trace.json"]


def test_it_never_replaces_what_it_did_not_write(tmp_path):
    (tmp_path / "step.pt.trace.json").write_text("mine")
    with pytest.raises(FusionscopeError, match="which collect did not write"):
        collect(step, tmp_path, overwrite=True)
    assert (tmp_path / "step.pt.trace.json").read_text() == "mine"


@pytest.mark.parametrize("good_steps", [0, 3, 5])
def test_a_step_that_fails_leaves_the_earlier_capture(tmp_path, good_steps):
    collect(step, tmp_path, steps=1)
    before, left = {entry: entry.read_bytes() for entry in tmp_path.iterdir()}, iter(range(good_steps))
    with pytest.raises(StopIteration):
        collect(lambda: (step(), next(left)), tmp_path, steps=1, overwrite=True)
    assert {entry: entry.read_bytes() for entry in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"step": X}, "step must be a function"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"folder": ""}, "is not a path"),
        ({"device": "tpu"}, "device must be one of"),
        ({"device": "npu"}, "torch has no device 'npu'"),
        ({"step": lambda: None}, "ran no torch operator"),
    ],
)
def test_bad_arguments(tmp_path, arguments, cause):
    with pytest.raises(FusionscopeError, match=cause):
        collect(**{"step": step, "folder": tmp_path} | arguments)
    assert names(tmp_path) == []


def test_each_rank_has_a_folder(tmp_path, monkeypatch):
    distributed = SimpleNamespace(
        is_available=lambda: True, is_initialized=lambda: True, get_world_size=lambda: 2, get_rank=lambda: 1
    )
    seen = SimpleNamespace(distributed=distributed, profiler=torch.profiler)
    monkeypatch.setattr("pytest_fusionscope.backends.profiling.torch", seen)
    assert collect(step, tmp_path, steps=1) == tmp_path / "rank1"


def made_up_device(log):
    return SimpleNamespace(
        is_available=lambda: True, is_initialized=lambda: True, synchronize=lambda: log.append("sync")
    )


@pytest.mark.parametrize("writes", [True, False])
def test_on_an_npu_it_asks_for_what_qualifies_a_capture(tmp_path, monkeypatch, writes):
    log, given = [], {}

    @contextmanager
    def profile(**keywords):
        given.update(keywords)
        yield SimpleNamespace(step=lambda: log.append("step"))
        if writes:
            write_capture(Path(keywords["on_trace_ready"]) / "step_1_ascend_pt", [[vec("Exp")]] * 2)

    profiler = SimpleNamespace(
        profile=profile,
        schedule=dict,
        _ExperimentalConfig=dict,
        tensorboard_trace_handler=lambda dir_name, worker_name: dir_name,
        ProfilerActivity=SimpleNamespace(CPU="cpu", NPU="npu"),
        ProfilerLevel=SimpleNamespace(Level1="level 1"),
        AiCMetrics=SimpleNamespace(PipeUtilization="pipes"),
    )
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(profiler=profiler))
    monkeypatch.setattr(torch, "npu", made_up_device(log), raising=False)
    if not writes:
        with pytest.raises(FusionscopeError, match="the profiler wrote no kernels"):
            collect(step, tmp_path, steps=2)
        return
    [capture] = analyze(collect(step, tmp_path, steps=2)).captures
    assert given["experimental_config"] == {"profiler_level": "level 1", "aic_metrics": "pipes"}
    assert (given["activities"], given["record_shapes"]) == (["cpu", "npu"], True)
    assert log[-6:] == ["sync", "step"] * 3
    assert capture.backend == "ascend"
    assert capture.aligned_pct is not None
    assert capture.step.unprofiled_us is not None
