"""`--selftest`: run theory and the probe on inputs whose answers were worked out by hand."""

from __future__ import annotations

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pytest_fusionscope.backends.ascend.backend import ASCEND
from pytest_fusionscope.base.peaks import Peaks
from pytest_fusionscope.base.progress import silent
from pytest_fusionscope.benefit.probe import probe, simulated_device
from pytest_fusionscope.benefit.theory import capture_theory
from pytest_fusionscope.catalogue.extensions import Catalogue

_CAPTURE = """\
Name,Type,Accelerator Core,Start Time(us),Duration(us),\
Input Shapes,Input Data Types,Output Shapes,Output Data Types
Add,Add,AI_VECTOR_CORE,1.5,50,"1000,1000;1000,1000",FLOAT16;FLOAT16,"1000,1000",FLOAT16
MatMul,MatMul,AI_CORE,60.5,50,"1000,500;500,2000",FLOAT16;FLOAT16,"1000,2000",FLOAT16
"""


class Check(NamedTuple):
    name: str
    found: float
    expected: float

    @property
    def holds(self) -> bool:
        return math.isclose(self.found, self.expected, rel_tol=1e-6)


def theory_checks() -> list[Check]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel_details.csv")
        path.write_text(_CAPTURE)
        [capture] = ASCEND.read(ASCEND.source_of(path, ()), Catalogue(), silent)
    theory = capture_theory(capture, Peaks(bw_gbps=1000, tflops=100))
    return [
        Check("an Add of 6 MB at 1,000 GB/s, in us", float(theory.memory_us[0]), 6),
        Check("a MatMul of 7 MB at 1,000 GB/s, in us", float(theory.memory_us[1]), 7),
        Check("a MatMul of 2 GFLOP at 100 TFLOP/s, in us", float(theory.compute_us[1]), 20),
    ]


def probe_checks() -> list[Check]:
    device = simulated_device(bw_gbps=100, tflops=2)
    peaks = probe(device)
    blind = probe(replace(device, clock=lambda: 0.0))
    return [
        Check("the bandwidth of a simulated device, in GB/s", peaks["bw_gbps"], 100),
        Check("its matrix peak, in TFLOP/s", peaks["tflops_bf16"], 2),
        Check("doubts about a sound clock", len(peaks["doubts"]), 0),
        Check("plausible results from a clock that sees no work", int(blind["plausible"]), 0),
    ]
