"""RMSNorm fused with the quantiser after it."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.number_formats import (
    BYTE_WIDE,
    dtype_of,
    plus,
    quantise_blocks,
    quantise_rows,
    saturate,
    times,
    unwritten,
)
from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    HALVES,
    require,
    require_dtype,
    stand_in,
)


def normalise(x: Tensor, gamma: Tensor, epsilon: float, beta: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """RMSNorm in fp32 over gamma's dimensions, and the reciprocal of the root mean square."""
    require(
        gamma.dim() > 0 and x.shape[-gamma.dim() :] == gamma.shape,
        "gamma must have the shape of the input's last dimensions",
    )
    require(beta is None or beta.shape == gamma.shape, "beta must have the shape of gamma")
    x = x.float()
    rstd = torch.rsqrt(x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return plus(x * rstd * gamma.float(), beta), rstd


def _add(x1: Tensor, x2: Tensor) -> Tensor:
    require_dtype((x1.dtype,), x2=x2)
    require(x1.shape == x2.shape, "x1 and x2 must have one shape")
    return x1.float() + x2.float()


@stand_in(
    "npu_rms_norm_quant(Tensor x, Tensor gamma, Tensor beta, Tensor scale, Tensor offset, "
    "float epsilon=1e-06, *, int? dst_dtype=None) -> Tensor"
)
def npu_rms_norm_quant(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: Tensor,
    offset: Tensor,
    epsilon: float,
    *,
    dst_dtype: int | None,
) -> Tensor:
    """Multiplies by `scale`, where `npu_add_rms_norm_quant` divides by default."""
    require_dtype(FLOATS, x=x)
    require_dtype((x.dtype,), gamma=gamma, beta=beta)
    # Only the 950 takes an fp32 scale, or an offset that is not int8.
    require_dtype((x.dtype, torch.float32), scale=scale)
    require_dtype((torch.int8 if scale.dtype in HALVES else torch.int32, scale.dtype), offset=offset)
    require(1 <= x.dim() <= 8, "x must have 1 to 8 dimensions")
    rows = (x.shape[-1:], (1, x.shape[-1]))
    require(gamma.shape in rows and beta.shape in rows, "gamma and beta must each be one row of x's width")
    require(scale.shape == offset.shape == (1,), "scale and offset must have shape [1]")
    normed, _ = normalise(x, gamma.flatten(), epsilon, beta.flatten())
    return saturate(plus(times(normed, scale), offset), dtype_of(dst_dtype, BYTE_WIDE))


@stand_in(
    "npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1, Tensor? zero_points1, "
    "Tensor? beta=None, Tensor? scales2=None, Tensor? zero_points2=None, *, int axis=-1, "
    "float epsilon=1e-06, bool div_mode=True, int? dst_type=None) -> (Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None,
    scales2: Tensor | None,
    zero_points2: Tensor | None,
    *,
    axis: int,
    epsilon: float,
    div_mode: bool,
    dst_type: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    require(axis == -1, "axis must be -1")
    require(1 <= x1.dim() <= 8, "x1 must have 1 to 8 dimensions")
    # A2 and A3 take less: fp16 with fp32 scales and int32 zero points, or bf16 throughout.
    require_dtype(FLOATS, x1=x1)
    require_dtype((x1.dtype,), gamma=gamma, beta=beta)
    require_dtype((x1.dtype, torch.float32), scales1=scales1)
    require_dtype((scales1.dtype,), scales2=scales2)
    require_dtype((torch.int32, scales1.dtype), zero_points1=zero_points1, zero_points2=zero_points2)
    for table in (scales1, zero_points1, scales2, zero_points2):
        require(
            table is None or table.shape == gamma.shape, "scales and zero points must have the shape of gamma"
        )
    dtype = dtype_of(dst_type, BYTE_WIDE)
    total = _add(x1, x2)
    normed, _ = normalise(total, gamma, epsilon, beta)

    def quantise(scales: Tensor | None, zero_points: Tensor | None) -> Tensor:
        if scales is None:
            return unwritten(x1, x1.shape, dtype)
        scaled = normed / scales.float() if div_mode else normed * scales.float()
        return saturate(plus(scaled, zero_points), dtype)

    return quantise(scales1, zero_points1), quantise(scales2, zero_points2), total.to(x1.dtype)


@stand_in(
    "npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *, Tensor? smooth_scale1=None, "
    "Tensor? smooth_scale2=None, Tensor? beta=None, float epsilon=1e-6, bool[2]? output_mask=None, "
    "int? y_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    smooth_scale1: Tensor | None,
    smooth_scale2: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
    output_mask: list[bool] | None,
    y_dtype: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    require_dtype(HALVES, x1=x1)
    require_dtype(
        (x1.dtype,), gamma=gamma, beta=beta, smooth_scale1=smooth_scale1, smooth_scale2=smooth_scale2
    )
    require(2 <= x1.dim() <= 8, "x1 must have 2 to 8 dimensions")
    require(gamma.dim() == 1, "gamma must be a vector")
    mask = output_mask or [True, smooth_scale1 is not None and smooth_scale2 is not None]
    require(any(mask), "output_mask must ask for a result")
    dtype = dtype_of(y_dtype, BYTE_WIDE)
    total = _add(x1, x2)
    normed, _ = normalise(total, gamma, epsilon, beta)

    def quantise(wanted: bool, smooth: Tensor | None) -> tuple[Tensor, Tensor]:
        if not wanted:
            require(smooth is None, "a smoothing scale is given for a result that is not computed")
            return x1.new_empty(0, dtype=dtype), normed.new_empty(0)
        require(
            smooth is None or smooth.shape == gamma.shape, "a smoothing scale must have the shape of gamma"
        )
        return quantise_rows(times(normed, smooth), dtype)

    y1, scale1 = quantise(mask[0], smooth_scale1)
    y2, scale2 = quantise(mask[1], smooth_scale2)
    return y1, y2, total.to(x1.dtype), scale1, scale2


def _check_mx(x: Tensor, gamma: Tensor, beta: Tensor | None) -> None:
    require_dtype(HALVES, x=x)
    require_dtype((x.dtype, torch.float32), gamma=gamma, beta=beta)
    require(1 <= x.dim() <= 7, "the input must have 1 to 7 dimensions")
    require(gamma.dim() == 1, "gamma must be a vector")


@stand_in(
    "npu_rms_norm_dynamic_mx_quant(Tensor x, Tensor gamma, *, Tensor? beta=None, float epsilon=1e-06, "
    'int scale_alg=0, str round_mode="rint", int dst_type=296) -> (Tensor, Tensor, Tensor)'
)
def npu_rms_norm_dynamic_mx_quant(
    x: Tensor,
    gamma: Tensor,
    *,
    beta: Tensor | None,
    epsilon: float,
    scale_alg: int,
    round_mode: str,
    dst_type: int,
) -> tuple[Tensor, Tensor, Tensor]:
    _check_mx(x, gamma, beta)
    normed, rstd = normalise(x, gamma, epsilon, beta)
    y, exponents = quantise_blocks(normed, dst_type, round_mode, scale_alg)
    # The device returns rstd only in training, though its shape function always does.
    return y, exponents, rstd if x.requires_grad else rstd.new_empty(0)


@stand_in(
    "npu_add_rms_norm_dynamic_mx_quant(Tensor x1, Tensor x2, Tensor gamma, *, Tensor? beta=None, "
    'float epsilon=1e-06, int scale_alg=0, str round_mode="rint", int dst_type=296) -> (Tensor, Tensor, '
    "Tensor, Tensor)"
)
def npu_add_rms_norm_dynamic_mx_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    beta: Tensor | None,
    epsilon: float,
    scale_alg: int,
    round_mode: str,
    dst_type: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _check_mx(x1, gamma, beta)
    require(x1.requires_grad == x2.requires_grad, "x1 and x2 must both require a gradient, or neither")
    total = _add(x1, x2)
    normed, rstd = normalise(total, gamma, epsilon, beta)
    y, exponents = quantise_blocks(normed, dst_type, round_mode, scale_alg)
    return y, total.to(x1.dtype), exponents, rstd if x1.requires_grad else rstd.new_empty(0)
