"""RMSNorm, alone and after a residual Add."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    HALVES,
    Call,
    Gradients,
    derivative,
    require,
    require_dtype,
    stand_in,
)


def normed_axes(x: Tensor, gamma: Tensor) -> tuple[int, ...]:
    """Gamma's shape says which axes a norm covers."""
    require(1 <= x.dim() <= 8, f"the input must have 1 to 8 axes, not {x.dim()}")
    require(
        gamma.dim() > 0 and gamma.shape == x.shape[-gamma.dim() :],
        f"gamma's shape {list(gamma.shape)} must be the end of the input's, {list(x.shape)}",
    )
    return tuple(range(-gamma.dim(), 0))


def _rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result and the reciprocal of the root mean square, both in fp32."""
    wide = x.float()
    rstd = (wide.square().mean(normed_axes(x, gamma), keepdim=True) + epsilon).rsqrt()
    return wide * rstd * gamma.float(), rstd


@stand_in("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    require_dtype(FLOATS, self=x)
    require_dtype((x.dtype, torch.float32), gamma=gamma)
    require(x.dim() >= 2, "the input must have 2 to 8 axes")
    y, rstd = _rms_norm(x, gamma, epsilon)
    return y.to(x.dtype), rstd


@stand_in("npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)")
def npu_rms_norm_backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    require_dtype(FLOATS, self=x)
    require_dtype((x.dtype,), dy=dy)
    require_dtype((x.dtype, torch.float32), gamma=gamma)
    require_dtype((torch.float32,), rstd=rstd)
    axes = normed_axes(x, gamma)
    rows = x.shape[: -len(axes)]
    require(dy.shape == x.shape, "dy must have the input's shape")
    require(rstd.numel() == rows.numel(), "rstd must have one value for each row of the input")
    rstd = rstd.reshape(*rows, *[1] * len(axes))
    normed, grad = x.float() * rstd, dy.float() * gamma.float()
    dx = (grad - normed * (grad * normed).mean(axes, keepdim=True)) * rstd
    return dx.to(x.dtype), (dy.float() * normed).sum_to_size(gamma.shape)


@derivative("npu_rms_norm", keeps=(1,))
def _rms_norm_gradients(call: Call, grad: Tensor) -> Gradients:
    dx, dgamma = torch.ops.npu.npu_rms_norm_backward(grad, call["self"], call["gamma"], call.results[1])
    return {"self": dx, "gamma": dgamma}


@stand_in("npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def npu_gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    require_dtype(FLOATS, self=x)
    require_dtype((x.dtype,), gamma=gamma)
    require(x.numel() > 0, "the input must not be empty")
    y, rstd = _rms_norm(x, 1 + gamma.float(), epsilon)
    return y.to(x.dtype), rstd


def _add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    require_dtype((x1.dtype,), x2=x2, gamma=gamma)
    require(x1.shape == x2.shape, f"x1 and x2 must have one shape, not {list(x1.shape)} and {list(x2.shape)}")
    require(x1.numel() > 0, "the inputs must not be empty")
    total = x1 + x2  # the vendor's reference also rounds the sum before the norm
    return (*_rms_norm(total, gamma, epsilon), total)


@stand_in(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    require_dtype(FLOATS, x1=x1)
    y, rstd, total = _add_rms_norm(x1, x2, gamma, epsilon)
    return y.to(x1.dtype), rstd, total


@stand_in(
    "npu_add_rms_norm_cast(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm_cast(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    require_dtype(HALVES, x1=x1)
    y, rstd, total = _add_rms_norm(x1, x2, gamma, epsilon)
    return y, y.to(x1.dtype), rstd, total
