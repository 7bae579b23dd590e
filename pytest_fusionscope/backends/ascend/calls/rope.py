"""The call for RoPE, on a whole head or on its first part."""

from __future__ import annotations

from dataclasses import replace

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.backends.ascend.calls.rope_call import head_size, write_partial_rope, write_rope
from pytest_fusionscope.catalogue.motifs.rope import ROPE, ROPE_BACKWARD
from pytest_fusionscope.catalogue.operands import (
    Need,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.structure import (
    ANY,
    either,
    op,
    part_of,
)

_SMALL_HEAD = Need(
    lambda m: head_size(m) < 896, "the head size must be even and under 896", "the head size is 896 or more"
)
_ROPE = ReadyMade(
    "RotaryPositionEmbedding",
    ROPE,
    (_SMALL_HEAD, floating("result")),
    "torch_npu.npu_rotary_mul",
    chips("950 A3 A2 310P 910A"),
    backward=True,
    write=write_rope,
    follows_views=True,
    follows_rows=True,
    since=release("6.0.0"),
)

# A RoPE on the first part of each head, with the kernels that cut that part out and join the rest to it.
_TURNED_PART = op("@rope", either(part_of(ANY).named("cut"), ANY)).named("rope")
PARTIAL_ROPE = replace(
    _ROPE,
    motif=Motif(
        "RoPE",
        (op("concat", _TURNED_PART, part_of(ANY).named("rest")).named("join"),),
        lambda m: (
            m.has("rope", "rotarypositionembedding")
            and m.has("rope", "rejoined")
            and m.width("result") == m.width("rope") + m.width("rest")
        ),
        distinctive=True,
        still_runs=("cut", "rest", "join"),
    ),
    needs=(),
    write=write_partial_rope,
    follows_views=False,
)

ENTRIES = (_ROPE, replace(_ROPE, motif=ROPE_BACKWARD, needs=(_SMALL_HEAD,)))
