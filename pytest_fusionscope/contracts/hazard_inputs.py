"""Seeded inputs for each pattern: an ordinary case, then cases aimed at how its fused kernels go wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pytest_fusionscope.contracts import references
from pytest_fusionscope.contracts.references import Array

Cases = Iterator[tuple[str, tuple[Array, ...]]]
# Only a length that is not a power of two tells equal chunks from true subtrees.
LONG_ROW = 300_007


@dataclass(frozen=True)
class Draw:
    rng: np.random.Generator
    dtype: Any
    # Whether SwiGLU and its gradient take the per-row weight.
    weight: bool

    def normal(self, *shape: int, scale: float = 1.0, mean: float = 0.0, dtype: Any = None) -> Array:
        return np.asarray(
            (mean + scale * self.rng.standard_normal(shape)).astype(np.float32).astype(dtype or self.dtype)
        )

    def coarse(self, *shape: int, scale: float = 1.0) -> Array:
        """Multiples of 1/8, whose products sum exactly in fp32, so that only the epilogue can err."""
        return np.asarray(
            (np.round(8 * self.normal(*shape, scale=scale, dtype=np.float32)) / 8).astype(self.dtype)
        )


def _conv_bn_relu(draw: Draw) -> Cases:
    for name, variance in (("ordinary", 1.0), ("tiny variance", 1e-8)):
        gamma, beta, mean = (draw.normal(8, scale=0.2, mean=centre, dtype=np.float32) for centre in (1, 0, 0))
        var = (variance * draw.rng.uniform(0.5, 2, 8)).astype(np.float32)
        yield (
            name,
            (
                draw.normal(2, 4, 9, 9),
                draw.normal(8, 4, 3, 3, scale=0.2),
                draw.normal(8),
                gamma,
                beta,
                mean,
                var,
            ),
        )


def _conv_add_relu(draw: Draw) -> Cases:
    x, weight = draw.normal(2, 4, 9, 9), draw.normal(8, 4, 3, 3, scale=0.2)
    yield "ordinary", (x, weight, draw.normal(2, 8, 7, 7))
    other = np.float16 if draw.dtype == np.float32 else np.float32
    yield "branches of different dtype", (x, weight, draw.normal(2, 8, 7, 7, dtype=other))
    if other is np.float32:
        yield "a branch beyond fp16", (x, weight, draw.normal(2, 8, 7, 7, scale=1e5, dtype=other))


def _matmul_add(draw: Draw) -> Cases:
    yield "ordinary", (draw.normal(17, 48), draw.normal(48, 33), draw.normal(33))
    yield (
        "long reduction",
        (draw.normal(4, 4096, mean=1), draw.normal(4096, 8, scale=0.1, mean=0.5), draw.normal(8)),
    )


def _matmul_softmax(draw: Draw) -> Cases:
    yield "ordinary", (draw.coarse(17, 16, scale=0.5), draw.coarse(16, 33, scale=0.5))
    for name, sign in (("large logits", 1), ("large negative logits", -1)):
        a, b = (np.round(draw.normal(*shape, dtype=np.float32)) for shape in ((17, 16), (16, 33)))
        # Whole logits near 200 are exact in every dtype, and past where exp overflows even in fp32.
        a[:, 0], b[0] = 20 * sign, 10
        yield name, (a.astype(draw.dtype), b.astype(draw.dtype))


def _negative_tail(draw: Draw) -> Array:
    return np.linspace(-6, -1, 512, dtype=np.float32).reshape(32, 16).astype(draw.dtype)


def _gelu(draw: Draw) -> Cases:
    yield "ordinary", (draw.normal(17, 33, scale=2),)
    yield "negative tail", (_negative_tail(draw),)
    yield "large values", (draw.normal(4, 33, scale=100),)


def _matmul_gelu(draw: Draw) -> Cases:
    yield "ordinary", (draw.coarse(17, 16, scale=0.5), draw.coarse(16, 33, scale=0.5))
    identity = np.eye(16, dtype=np.float32).astype(draw.dtype)
    yield "negative tail", (_negative_tail(draw), identity)
    yield "large values", (draw.normal(4, 16, scale=100), identity)


def _rows_to_norm(draw: Draw) -> Iterator[tuple[str, Array]]:
    yield "ordinary", draw.normal(9, 768)
    # The spread must survive rounding to the dtype.
    yield (
        "large mean",
        draw.normal(9, 768, mean=2000, scale=8.0 if draw.dtype == ml_dtypes.bfloat16 else 1.0),
    )
    yield "tiny values", draw.normal(9, 768, scale=1e-3)


def _layer_norm(draw: Draw) -> Cases:
    return (
        (name, (x, draw.normal(768, mean=1, scale=0.2), draw.normal(768, scale=0.2)))
        for name, x in _rows_to_norm(draw)
    )


def _rms_norm(draw: Draw) -> Cases:
    return ((name, (x, draw.normal(768, mean=1, scale=0.2))) for name, x in _rows_to_norm(draw))


def _add_rms_norm(draw: Draw) -> Cases:
    for (name, x), (_, residual) in zip(_rows_to_norm(draw), _rows_to_norm(draw), strict=True):
        yield name, (x, residual, draw.normal(768, mean=1, scale=0.2))


def _swiglu(draw: Draw) -> Cases:
    for name, rows, width, scale in (("ordinary", 7, 96, 1), ("H = 1", 5, 1, 1), ("large gates", 7, 96, 30)):
        x = np.concatenate((draw.normal(rows, width, scale=scale), draw.normal(rows, width)), axis=1)
        yield name, (x, draw.normal(rows, 1, dtype=np.float32)) if draw.weight else (x,)


def _swiglu_grad(draw: Draw) -> Cases:
    long_rows = (
        [("long rows", (draw.normal(4, 2 * LONG_ROW), draw.normal(4, 1, dtype=np.float32)))]
        if draw.weight
        else []
    )
    for name, (x, *weight) in (*_swiglu(draw), *long_rows):
        grad_y = draw.normal(len(x), x.shape[1] // 2)
        # Drawn apart from x: a kernel that recomputes y_origin, where it should read it, then shows.
        yield name, (grad_y, x, *weight, draw.normal(*grad_y.shape)) if weight else (grad_y, x)


def _row_sum(draw: Draw) -> Cases:
    for name, rows, width in (
        ("H = 1", 3, 1),
        ("ordinary", 8, 1000),
        ("H = 262144", 4, 2**18),
        ("long rows", 8, LONG_ROW),
    ):
        yield name, (draw.normal(rows, width),)


@dataclass(frozen=True)
class NumericPattern:
    reference: Callable[..., Any]
    cases: Callable[[Draw], Cases]
    # Outputs that are fp32 whatever the inputs are.
    fp32_outputs: tuple[int, ...] = ()
    # Whether the output takes the widest input dtype, as an Add's does.
    promotes: bool = False
    # Whether the last axis is a row that a kernel loops over. An image's is not.
    has_rows: bool = True


PATTERNS = {
    "Conv+BN+ReLU": NumericPattern(references.conv_bn_relu, _conv_bn_relu, has_rows=False),
    "Conv+Add+ReLU": NumericPattern(references.conv_add_relu, _conv_add_relu, promotes=True, has_rows=False),
    "MatMul+Add": NumericPattern(references.matmul_add, _matmul_add),
    "MatMul+Softmax": NumericPattern(references.matmul_softmax, _matmul_softmax),
    "MatMul+GELU": NumericPattern(references.matmul_gelu, _matmul_gelu),
    "GELU": NumericPattern(references.gelu, _gelu),
    "LayerNorm": NumericPattern(references.layer_norm, _layer_norm),
    "RMSNorm": NumericPattern(references.rms_norm, _rms_norm),
    "Add+RmsNorm": NumericPattern(references.add_rms_norm, _add_rms_norm),
    "SwiGLU": NumericPattern(references.swiglu, _swiglu),
    "SwiGLUGrad": NumericPattern(references.swiglu_grad, _swiglu_grad, fp32_outputs=(1,)),
    "RowSum": NumericPattern(references.row_sum, _row_sum, fp32_outputs=(0,)),
}
