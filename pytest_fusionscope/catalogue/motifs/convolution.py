"""A convolution with its BatchNorm, residual and ReLU."""

from __future__ import annotations

from functools import partial

from pytest_fusionscope.catalogue.ready_made import LAYOUTS, Motif
from pytest_fusionscope.catalogue.structure import (
    ANY,
    add,
    op,
)

_BRANCH_DTYPES = "the two branches may bring mixed dtypes into the Add"
_FOLD = "fold BatchNorm into the convolution's weights; at inference that removes it with no new kernel"
_CONV = op("@conv").named("conv")
_NORMED = op("batchnorm", _CONV).named("norm")
_relu = partial(op, "any_relu")
_fused = partial(Motif, through=LAYOUTS)
_folded = partial(Motif, through=LAYOUTS, action="fold", advice=_FOLD)

ENTRIES = (
    _folded("Conv+Add+ReLU", (_relu(add(_NORMED, ANY)),), hazards=(_BRANCH_DTYPES,)),
    _folded(
        "Conv+BN+ReLU", (_relu(_NORMED),), hazards=("a tiny variance makes the folded weights overflow fp16",)
    ),
    _folded("Conv+BN", (_NORMED,)),
    _fused("Conv+Add+ReLU", (_relu(add(_CONV, ANY)),), hazards=(_BRANCH_DTYPES,)),
    _fused("Conv+ReLU", (_relu(_CONV),)),
)
