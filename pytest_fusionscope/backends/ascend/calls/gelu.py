"""The calls for each form of GELU."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.base.vocabulary import Chip
from pytest_fusionscope.catalogue.motifs.gelu import (
    GELU,
    GELU_BACKWARD,
    GELU_NEEDS,
    gelu_call,
    write_torch_gelu,
)
from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
    caveat,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft


def _npu_gelu(m: Operands, s: Draft) -> str:
    return gelu_call("torch_npu.npu_gelu", m, s, approximate='"tanh"' if m.has("tanh") else '"none"')


_NPU_GELU = ReadyMade(
    "Gelu",
    GELU,
    GELU_NEEDS,
    "torch_npu.npu_gelu",
    chips("A2 310P 910A"),
    backward=True,
    write=_npu_gelu,
    variant=lambda m: not m.has("fastgelu"),
    takes_alpha=True,
    since=release("6.0.0"),
)
# On the chips that npu_gelu is not listed for, torch's own call serves.
_TORCH_GELU = replace(
    _NPU_GELU,
    needs=(
        *GELU_NEEDS,
        caveat(
            "set TORCH_NPU_USE_COMPATIBLE_IMPL=1 (torch_npu 2.9.0 or later), or torch_npu drops "
            "`approximate` and computes the tanh form",
            lambda m: not m.has("tanh") and m.chips != (Chip.ASCEND_950,),
        ),
    ),
    call="torch.nn.functional.gelu",
    chips=tuple(Chip),
    second_derivative=True,
    write=write_torch_gelu,
    since=None,
)

ENTRIES = (
    _NPU_GELU,
    _TORCH_GELU,
    *(replace(each, motif=GELU_BACKWARD, needs=(floating("x"),)) for each in (_NPU_GELU, _TORCH_GELU)),
    ReadyMade(
        "FastGelu",
        GELU,
        (
            floating("x"),
            Need(
                lambda m: m.computes(lambda x: x / (1 + math.exp(-1.702 * x))),
                "the factor inside the Sigmoid must be 1.702",
                "the factor inside the Sigmoid is not 1.702",
            ),
        ),
        "torch_npu.npu_fast_gelu",
        chips("A3 A2 310P 910A"),
        backward=True,
        write=partial(gelu_call, "torch_npu.npu_fast_gelu"),
        variant=lambda m: m.has("fastgelu"),
        since=release("6.0.0"),
    ),
)
