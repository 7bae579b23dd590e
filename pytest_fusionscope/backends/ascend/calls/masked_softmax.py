"""A scaled and masked softmax that is not part of a whole attention."""

from __future__ import annotations

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.attention import RUNNING_MAX
from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
    over_last_axis,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft
from pytest_fusionscope.catalogue.structure import (
    Value,
    among,
    op,
    scale,
)


def _in_whole_tiles(m: Operands) -> bool:
    shape = m.shape("result")
    return len(shape) == 4 and all(32 <= size <= 4096 and size % 32 == 0 for size in shape[-2:])


def _masked_softmax(m: Operands, s: Draft) -> str:
    select = m["select"]
    mask = s.take("mask", next((read for read in select.reads if read.dtype == "BOOL"), None))
    filling = select.argument("value", "other", "self")
    if filling is not None and filling > -1e4:
        s.refuse("masked logits are given a value that still has weight")
    if not select.recorded:
        s.condition("mask must be True where a position is hidden, and the code must give those no weight")
    elif (kept := select.operand("self")) and select.recorded.name == "where" and kept.view.elements != 1:
        mask = f"~{mask}"
    scale = s.number("scale", m["scale"].factor, "the number by which the code multiplies the scores")
    s.give("y", m["result"], m["x"].dtype)
    return f"y = torch_npu.npu_scaled_masked_softmax(x, {mask}, {scale})"


_MASKED = among("select", scale(Value("x")).named("scale")).named("select")
MASKED_SOFTMAX = ReadyMade(
    "ScaledMaskedSoftmaxV2",
    Motif("scale+mask+Softmax", (op("softmax", _MASKED),), hazards=(RUNNING_MAX,)),
    (
        Need(
            _in_whole_tiles,
            "x must be 4-D, with its last two axes multiples of 32, up to 4,096",
            "x is not 4-D with its last two axes multiples of 32, up to 4,096",
        ),
        over_last_axis("result", "the softmax"),
    ),
    "torch_npu.npu_scaled_masked_softmax",
    chips("950 A3 A2 310P 910A"),
    backward=True,
    write=_masked_softmax,
    since=release("6.0.0"),
)
ENTRIES = (MASKED_SOFTMAX,)
