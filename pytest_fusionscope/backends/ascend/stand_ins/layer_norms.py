"""The norms that subtract a mean: LayerNorm after a residual Add, and GroupNorm before SiLU."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    Call,
    Gradients,
    derivative,
    pull_back,
    require,
    require_dtype,
    stand_in,
)
from pytest_fusionscope.backends.ascend.stand_ins.rms_norms import normed_axes

_MOST_CHANNELS_IN_A_TRAINED_GROUP = 4000


def _standardise(x: Tensor, axes: tuple[int, ...], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standardised values, the mean and the reciprocal of the standard deviation."""
    mean = x.mean(axes, keepdim=True)
    rstd = ((x - mean).square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return (x - mean) * rstd, mean, rstd


def _before_standardising(grad: Tensor, normed: Tensor, rstd: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The gradient of `_standardise`'s input, from that of its first result."""
    return (grad - grad.mean(axes, keepdim=True) - normed * (grad * normed).mean(axes, keepdim=True)) * rstd


def _layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    require(beta.shape == gamma.shape, "beta must have gamma's shape")
    require_dtype((gamma.dtype,), beta=beta)
    normed, mean, rstd = _standardise(x, normed_axes(x, gamma), epsilon)
    return normed * gamma.float() + beta.float(), mean, rstd


def _layer_norm_backward(
    dy: Tensor, x: Tensor, gamma: Tensor, mean: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    normed = (x - mean) * rstd
    dx = _before_standardising(dy * gamma.float(), normed, rstd, normed_axes(x, gamma))
    return dx, (dy * normed).sum_to_size(gamma.shape), dy.sum_to_size(gamma.shape).clone()


@stand_in(
    "npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, float epsilon=1e-05, "
    "bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, additional_output: bool
) -> tuple[Tensor, ...]:
    require_dtype(FLOATS, x1=x1, x2=x2)
    require(x1.dtype == x2.dtype or torch.float32 in (x1.dtype, x2.dtype), "fp16 and bf16 cannot be mixed")
    dtype = torch.promote_types(x1.dtype, x2.dtype)
    require_dtype((dtype, torch.float32), gamma=gamma)
    require(x1.shape == x2.shape, f"x1 and x2 must have one shape, not {list(x1.shape)} and {list(x2.shape)}")
    # With more axes, torch_npu gives the mean a shape that the kernel refuses.
    require(gamma.dim() == 1, "gamma must be a vector")
    total = x1.float() + x2.float()
    y, mean, rstd = _layer_norm(total, gamma, beta, epsilon)
    if not additional_output:  # the device leaves this result unwritten
        total = torch.full_like(total, torch.nan)
    return y.to(dtype), mean, rstd, total.to(dtype)


@stand_in(
    "npu_add_layer_norm_backward(Tensor? dy_opt, Tensor x1, Tensor x2, Tensor rstd, Tensor mean, "
    "Tensor gamma, Tensor? dsum_opt) -> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_add_layer_norm_backward(
    dy: Tensor | None, x1: Tensor, x2: Tensor, rstd: Tensor, mean: Tensor, gamma: Tensor, dsum: Tensor | None
) -> tuple[Tensor, ...]:
    total = x1.float() + x2.float()
    dy = torch.zeros_like(total) if dy is None else dy.float()
    dx, dgamma, dbeta = _layer_norm_backward(dy, total, gamma, mean, rstd)
    if dsum is not None:
        dx = dx + dsum.float()
    return dx.to(x1.dtype), dx.to(x1.dtype, copy=True), dgamma, dbeta


@derivative("npu_add_layer_norm", results=(0, 3), keeps=(1, 2))
def _add_layer_norm_gradients(call: Call, dy: Tensor | None, dsum: Tensor | None) -> Gradients:
    _, mean, rstd, _ = call.results
    grads = torch.ops.npu.npu_add_layer_norm_backward(
        dy, call["x1"], call["x2"], rstd, mean, call["gamma"], dsum
    )
    return dict(zip(("x1", "x2", "gamma", "beta"), grads, strict=True))


@stand_in(
    "npu_deep_norm(Tensor x, Tensor gx, Tensor beta, Tensor gamma, float alpha=0.3, float epsilon=1e-06) "
    "-> (Tensor, Tensor, Tensor)"
)
def npu_deep_norm(
    x: Tensor, gx: Tensor, beta: Tensor, gamma: Tensor, alpha: float, epsilon: float
) -> tuple[Tensor, ...]:
    require_dtype(FLOATS, x=x)
    require_dtype((x.dtype,), gx=gx, gamma=gamma)
    require(x.shape == gx.shape, f"x and gx must have one shape, not {list(x.shape)} and {list(gx.shape)}")
    require(x.dim() > gamma.dim(), "x must have more axes than gamma")
    y, mean, rstd = _layer_norm(alpha * x.float() + gx.float(), gamma, beta, epsilon)
    return mean, rstd, y.to(x.dtype)


@stand_in(
    "npu_deep_norm_backward(Tensor dy, Tensor x, Tensor gx, Tensor gamma, Tensor mean, Tensor rstd, "
    "float alpha=0.3) -> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_deep_norm_backward(
    dy: Tensor, x: Tensor, gx: Tensor, gamma: Tensor, mean: Tensor, rstd: Tensor, alpha: float
) -> tuple[Tensor, ...]:
    dsum, dgamma, dbeta = _layer_norm_backward(dy.float(), alpha * x.float() + gx.float(), gamma, mean, rstd)
    return (alpha * dsum).to(x.dtype), dsum.to(gx.dtype), dbeta, dgamma


@derivative("npu_deep_norm", results=(2,), keeps=(0, 1))
def _deep_norm_gradients(call: Call, grad: Tensor) -> Gradients:
    mean, rstd, _ = call.results
    grads = torch.ops.npu.npu_deep_norm_backward(
        grad, call["x"], call["gx"], call["gamma"], mean, rstd, call["alpha"]
    )
    return dict(zip(("x", "gx", "beta", "gamma"), grads, strict=True))


def _affine_swish(normed: Tensor, weight: Tensor | None, bias: Tensor | None, slope: float) -> Tensor:
    """`normed` is [batch, channels, positions]."""
    if weight is not None:
        normed = normed * weight.float()[:, None]
    if bias is not None:
        normed = normed + bias.float()[:, None]
    return normed * torch.sigmoid(slope * normed)


def _group_norm_swish(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, epsilon: float, slope: float
) -> tuple[Tensor, ...]:
    require_dtype(FLOATS, input=x)
    require(2 <= x.dim() <= 8 and x.numel() > 0, "the input must have 2 to 8 axes, and not be empty")
    batch, channels = x.shape[:2]
    require(groups > 0 and channels % groups == 0, f"{channels} channels do not make {groups} equal groups")
    for vector in (weight, bias):
        require(vector is None or vector.shape == (channels,), "weight and bias need one value a channel")
    normed, mean, rstd = _standardise(x.float().reshape(batch, groups, -1), (-1,), epsilon)
    y = _affine_swish(normed.reshape(batch, channels, -1), weight, bias, slope)
    return y.reshape(x.shape).to(x.dtype), mean[..., 0].to(x.dtype), rstd[..., 0].to(x.dtype)


@stand_in(
    "npu_group_norm_silu(Tensor input, Tensor? weight, Tensor? bias, int group, float eps=0.00001) "
    "-> (Tensor, Tensor, Tensor)"
)
def npu_group_norm_silu(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, epsilon: float
) -> tuple[Tensor, ...]:
    require_dtype((x.dtype, torch.float32), weight=weight, bias=bias)
    if weight is not None:
        require_dtype((weight.dtype,), bias=bias)
    require(epsilon > 0, "eps must be above 0")
    return _group_norm_swish(x, groups, weight, bias, epsilon, 1.0)


@stand_in(
    "npu_group_norm_swish(Tensor input, int num_groups, Tensor weight, Tensor bias, float? eps=1e-5, "
    "float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)"
)
def npu_group_norm_swish(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, epsilon: float | None, slope: float | None
) -> tuple[Tensor, ...]:
    require_dtype((x.dtype,), weight=weight, bias=bias)
    epsilon, slope = 1e-5 if epsilon is None else epsilon, 1.0 if slope is None else slope
    return _group_norm_swish(x, groups, weight, bias, epsilon, slope)


@stand_in(
    "npu_group_norm_swish_grad(Tensor grad, Tensor input, int num_groups, Tensor weight, Tensor bias, "
    "Tensor mean, Tensor rstd, bool[3] grad_input_mask, float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)"
)
def npu_group_norm_swish_grad(
    grad: Tensor,
    x: Tensor,
    groups: int,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    rstd: Tensor,
    wanted: list[bool],
    slope: float | None,
) -> tuple[Tensor, ...]:
    """It gives all three gradients, since a caller may not read those that are not `wanted`."""
    batch, channels = x.shape[:2]
    require(
        channels // groups <= _MOST_CHANNELS_IN_A_TRAINED_GROUP,
        f"in training a group has at most {_MOST_CHANNELS_IN_A_TRAINED_GROUP} channels",
    )
    rstd = rstd.float()[..., None]
    normed = (x.float().reshape(batch, groups, -1) - mean.float()[..., None]) * rstd
    dnormed, dweight, dbias = pull_back(
        lambda normed, weight, bias: _affine_swish(normed, weight, bias, 1.0 if slope is None else slope),
        [normed.reshape(batch, channels, -1), weight, bias],
        grad.reshape(batch, channels, -1),
    )
    dx = _before_standardising(dnormed.reshape(normed.shape), normed, rstd, (-1,))
    return dx.reshape(x.shape).to(x.dtype), dweight, dbias


@derivative("npu_group_norm_swish", keeps=(1, 2))
def _group_norm_swish_gradients(call: Call, grad: Tensor) -> Gradients:
    _, mean, rstd = call.results
    x, weight, bias = call["input"], call["weight"], call["bias"]
    wanted = [x.requires_grad, weight.requires_grad, bias.requires_grad]
    grads = torch.ops.npu.npu_group_norm_swish_grad(
        grad, x, call["num_groups"], weight, bias, mean, rstd, wanted, call["swish_scale"]
    )
    return dict(zip(("input", "weight", "bias"), grads, strict=True))
