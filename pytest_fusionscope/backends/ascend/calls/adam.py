"""The fused optimiser for AdamW's update."""

from __future__ import annotations

from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.adam import ADAM_W, write_adam_w
from pytest_fusionscope.catalogue.operands import (
    Operands,
    floating,
)
from pytest_fusionscope.catalogue.ready_made import ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft


def _write(m: Operands, s: Draft) -> str:
    code = write_adam_w(m, s)
    s.condition(
        "with a GradScaler, unscale the gradients and skip bad steps yourself: torch_npu ignores both"
    )
    return code


ENTRIES = (
    ReadyMade(
        "ApplyAdamW",
        ADAM_W,
        (floating("x"),),
        "torch.optim.AdamW",
        chips("950 A3 A2 310P 910A"),
        backward=None,
        write=_write,
        takes_alpha=True,
        since=release("6.0.0"),
        title="Fuse the optimiser's step with torch.optim.AdamW(fused=True)",
    ),
)
