"""The unfused references.

Each takes `store`, which rounds a result as an unfused kernel does when it writes one. For a tolerance
the inputs are float64 and `store` does nothing; for bits they are float32 and it rounds to the dtype.

Judge a GELU in ULPs, and not by the tensor's peak. Over [-8, 8] the tanh form is within 4.7e-4 of the exact
one and the sigmoid form within 2.0e-2, but on the fp16 cases they are 913 and 6,012 ULP away. The tanh
formula itself is off by 3 ULP when computed in fp32, and by 3,823 in fp16.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_fusionscope.contracts.reduction_tree import LEAF, Split, half, tree_sum

Array = NDArray[Any]
Store = Callable[[Array], Array]
EPS = 1e-5
GELU_FORMS = ("erf", "tanh", "sigmoid")


def fold_batch_norm(
    weight: Any, bias: Any, gamma: Any, beta: Any, mean: Any, var: Any, eps: float = EPS
) -> tuple[Any, Any]:
    """Fold BatchNorm into a convolution whose output channels are `weight`'s first axis.

    Takes NumPy arrays or torch tensors; keep them fp32 or wider. `bias` may be None. An activation
    after the norm, LeakyReLU and PReLU included, stays an activation.
    """
    scale = gamma / (var + eps) ** 0.5
    return weight * scale.reshape(-1, *[1] * (weight.ndim - 1)), (
        (0 if bias is None else bias) - mean
    ) * scale + beta


def _conv2d(x: Array, weight: Array) -> Array:
    """NCHW, stride 1, no padding."""
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2:], axis=(2, 3))
    return np.asarray(np.einsum("nchwij,ocij->nohw", windows, weight))


def _sigmoid(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    return np.asarray(np.where(x >= 0, 1, decay) / (1 + decay))


def conv_bn_relu(
    store: Store, x: Array, weight: Array, *channels: Array, eps: float = EPS, negative_slope: Any = 0.0
) -> Array:
    bias, gamma, beta, mean, var = (each[:, None, None] for each in channels)
    normed = store((store(_conv2d(x, weight) + bias) - mean) / np.sqrt(var + eps) * gamma + beta)
    slope = np.asarray(negative_slope, x.dtype).reshape(-1, 1, 1)
    return np.asarray(np.maximum(normed, 0) + slope * np.minimum(normed, 0))


def conv_add_relu(store: Store, x: Array, weight: Array, residual: Array) -> Array:
    return np.asarray(np.maximum(store(_conv2d(x, weight)) + residual, 0))


def matmul_add(store: Store, a: Array, b: Array, bias: Array) -> Array:
    return np.asarray(store(a @ b) + bias)


def matmul_softmax(store: Store, a: Array, b: Array) -> Array:
    logits = store(a @ b)
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def gelu(store: Store, x: Array, *, form: str = "erf") -> Array:
    """Written through erfc and the sigmoid, which do not cancel for negative x as 1+erf and 1+tanh do."""
    if form == "erf":
        return np.asarray(0.5 * x * np.vectorize(math.erfc, otypes=[x.dtype])(-x / math.sqrt(2)))
    if form == "tanh":
        return np.asarray(x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    if form == "sigmoid":
        return np.asarray(x * _sigmoid(1.702 * x))
    raise ValueError(f"form must be one of {', '.join(GELU_FORMS)}, not {form!r}")


def matmul_gelu(store: Store, a: Array, b: Array, *, form: str = "erf") -> Array:
    return gelu(store, store(a @ b), form=form)


def layer_norm(store: Store, x: Array, gamma: Array, beta: Array, *, eps: float = EPS) -> Array:
    centred = x - x.mean(axis=-1, keepdims=True)
    return np.asarray(
        centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + eps) * gamma + beta
    )


def rms_norm(store: Store, x: Array, gamma: Array, *, eps: float = EPS) -> Array:
    return np.asarray(store(x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)) * gamma)


def add_rms_norm(
    store: Store, x: Array, residual: Array, gamma: Array, *, eps: float = EPS
) -> tuple[Array, Array]:
    total = store(x + residual)
    return rms_norm(store, total, gamma, eps=eps), total


def swiglu(store: Store, x: Array, weight: Array | None = None) -> Array:
    gate, up = np.split(x, 2, axis=-1)
    y = store(gate * _sigmoid(gate)) * up
    return np.asarray(y if weight is None else store(y) * weight)


def swiglu_grad(
    store: Store,
    grad_y: Array,
    x: Array,
    weight: Array | None = None,
    y_origin: Array | None = None,
    *,
    leaf: int = LEAF,
    split: Split = half,
) -> Array | tuple[Array, Array]:
    gate, up = np.split(x, 2, axis=-1)
    sigmoid, grad = _sigmoid(gate), grad_y if weight is None else grad_y * weight
    grad_x = np.concatenate(
        (grad * up * (sigmoid * (1 + gate * (1 - sigmoid))), grad * (gate * sigmoid)), axis=-1
    )
    if y_origin is None:
        return grad_x
    return grad_x, row_sum(store, grad_y * y_origin, leaf=leaf, split=split)[..., None]


def row_sum(store: Store, x: Array, *, leaf: int = LEAF, split: Split = half) -> Array:
    return np.asarray(x.sum(axis=-1)) if x.dtype == np.float64 else tree_sum(x, leaf=leaf, split=split)
