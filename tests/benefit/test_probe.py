"""The probe, on simulated devices and on a stand-in for torch."""

import json
import sys
from dataclasses import replace

import pytest

from pytest_fusionscope.api import hardware
from pytest_fusionscope.backends.torch_device import torch_device
from pytest_fusionscope.benefit.probe import probe, simulated_device

from support import DEMO

# An NPU with no bf16 matmul, which fails only at the next wait. Like torch, it loads torch_npu itself.
TORCH = """
import os
bfloat16, float16, queued = "bfloat16", "float16", []
class Tensor:
    def to(self, device, dtype):
        self.dtype = dtype
        return self
    def __matmul__(self, other):
        queued.append(self.dtype)
def randn(*shape):
    return Tensor()
class npu:
    is_available = lambda: True
    def synchronize(device):
        if queued and queued.pop() == bfloat16:
            raise RuntimeError("call aclnnMatmul failed")
    class Event:
        def __init__(self, enable_timing): pass
        def record(self): pass
        def elapsed_time(self, end): return 250.0
if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD") != "0":
    raise RuntimeError("Failed to load the backend extension: torch_npu")
"""


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    def install(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source)
            monkeypatch.setitem(sys.modules, name, None)  # so that the real one comes back afterwards
            del sys.modules[name]
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_fp16_stands_in_for_bf16_and_events_are_in_milliseconds(stand_ins):
    stand_ins(torch=TORCH, torch_npu="")
    device = torch_device(None)
    assert (device.name, device.matmul_dtype, device.event_seconds(list)) == ("npu", "fp16", 0.25)


def test_a_broken_torch_npu_shows_its_own_error_and_spares_the_cpu(stand_ins, command):
    stand_ins(torch=TORCH, torch_npu="raise ImportError('libhccl.so: cannot open shared object file')")
    result = command("probe", "--out", "p.json")
    assert (result.status, "libhccl.so" in result.err, "visible" in result.err) == (2, True, False)
    assert torch_device("cpu").matmul_dtype == "bf16"


def test_a_broken_torch_is_one_line(stand_ins, command):
    stand_ins(torch="raise RuntimeError('Failed to load') from OSError('libascendcl.so\\nis missing')")
    result = command("probe", "--out", "p.json")
    assert (result.status, result.err.count("\n"), "libascendcl.so" in result.err) == (2, 1, True)


@pytest.mark.parametrize(
    ("torch_npu", "device", "cause"),
    [
        ("raise SystemExit('no CANN')", "npu", "torch_npu does not import: SystemExit: no CANN"),
        ("import torch\ntorch.npu.is_available = lambda: 1 / 0", "npu", "cannot use npu: ZeroDivisionError"),
        ("import torch\ntorch.npu.set_device = int", "npu:x", "cannot use npu:x: ValueError"),
        ("import torch\ndel torch.npu\nraise ModuleNotFoundError(name='torch_npu')", "", "is not installed"),
        ("import torch\ndel torch.npu\nprint('Warning: old driver')", "", "is visible; give --device cpu"),
    ],
)
def test_any_failure_of_the_driver_is_named(stand_ins, command, torch_npu, device, cause):
    stand_ins(torch=TORCH, torch_npu=torch_npu)
    result = command("probe", "--out", "p.json", "--device", device, "--json")
    assert (result.status, cause in result.json["error"]) == (2, True)


@pytest.mark.parametrize("broken", ["record = None", "elapsed_time = lambda *_: float('nan')"])
def test_events_that_do_not_work_are_left_out(stand_ins, broken):
    stand_ins(torch=TORCH, torch_npu=f"import torch\ntorch.npu.Event.{broken}")
    assert torch_device(None).event_seconds is None


def test_the_arithmetic(command):
    peaks = probe(simulated_device(100, 2))
    assert (peaks["bw_gbps"], peaks["tflops_bf16"]) == pytest.approx((100, 2))
    assert (peaks["plausible"], command("probe", "--selftest").status) == (True, 0)


@pytest.mark.parametrize(("share", "plausible"), [(0.9, True), (0.5, False), (2, False)])
def test_device_events_must_agree_with_the_wall_clock(share, plausible):
    device = simulated_device(100, 2)

    def event_seconds(job):
        began = device.clock()
        job()
        return share * (device.clock() - began)

    peaks = probe(replace(device, event_seconds=event_seconds))
    assert (peaks["wall_over_events"]["copy"], peaks["plausible"]) == (pytest.approx(1 / share), plausible)


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("--max-bw-gbps 101 --max-tflops 2.1", 0),
        ("--max-bw-gbps 99", 3),
        ("--max-tflops 1.9", 3),
        ("--max-tflops nan", 2),
    ],
)
def test_plausibility_limits(command, monkeypatch, flags, status):
    monkeypatch.setattr(hardware, "torch_device", lambda name: simulated_device(100, 2))
    assert command("probe", "--out", "p.json", *flags.split()).status == status


def test_a_clock_that_misses_the_work_is_implausible(command, monkeypatch):
    unsynchronised = replace(simulated_device(100, 2), clock=iter(range(10**6)).__next__)
    monkeypatch.setattr(hardware, "torch_device", lambda name: unsynchronised)
    assert command("probe", "--out", "p.json").status == 3
    result = command("theory", DEMO, "--peaks", "p.json")
    assert (result.status, "implausible" in result.err) == (2, True)


def test_the_probe_on_the_cpu(command, tmp_path):
    pytest.importorskip("torch")
    result = command("probe", "--device", "cpu", "--out", "p.json")
    peaks = json.loads((tmp_path / "p.json").read_text())
    assert result.status == (0 if peaks["plausible"] else 3)
    assert min(peaks[key] for key in ("bw_gbps", "tflops_bf16", "fixed_overhead_us", "noise_floor_pct")) > 0
    assert command("probe", "--device", "tpu", "--out", "p.json").status == 2
