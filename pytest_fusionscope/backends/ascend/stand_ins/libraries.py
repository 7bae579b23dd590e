"""Fused calls from the vendor's other libraries, MindIE SD and MindSpeed."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    HALVES,
    require,
    require_dtype,
    stand_in,
)


@stand_in(
    "adaln(Tensor x, Tensor scale, Tensor shift, Tensor? weight=None, Tensor? bias=None, "
    "float? epsilon=1e-5) -> Tensor",
    namespace="mindiesd",
)
def adaln(
    x: Tensor, scale: Tensor, shift: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float | None
) -> Tensor:
    require_dtype(FLOATS, x=x)
    require_dtype((x.dtype,), scale=scale, shift=shift)
    require_dtype((x.dtype, torch.float32), weight=weight, bias=bias)
    _check_modulation(x, scale, shift)
    weight, bias = (None if vector is None else vector.float() for vector in (weight, bias))
    normed = functional.layer_norm(
        x.float(), x.shape[-1:], weight, bias, 1e-5 if epsilon is None else epsilon
    )
    return (normed * (1 + _by_token(scale).float()) + _by_token(shift).float()).to(x.dtype)


def layernorm_scale_shift(
    layernorm: torch.nn.LayerNorm, x: Tensor, scale: Tensor, shift: Tensor, fused: bool = True
) -> Tensor:
    """layernorm(x) * (1 + scale) + shift, for x of [batch, tokens, width]."""
    name = "layernorm_scale_shift"
    if not isinstance(layernorm, torch.nn.LayerNorm):
        raise RuntimeError(f"{name}: layernorm must be a torch.nn.LayerNorm, not {type(layernorm).__name__}")
    if fused:
        return torch.ops.mindiesd.adaln(x, scale, shift, layernorm.weight, layernorm.bias, layernorm.eps)
    _check_modulation(x, scale, shift)
    return layernorm(x) * (1 + _by_token(scale)) + _by_token(shift)


def _check_modulation(x: Tensor, scale: Tensor, shift: Tensor) -> None:
    require(x.dim() == 3, f"x must be [batch, tokens, width], not {list(x.shape)}")
    batch, tokens, width = x.shape
    shapes = [[batch, width], [batch, 1, width], [batch, tokens, width]]
    for name, tensor in (("scale", scale), ("shift", shift)):
        require(list(tensor.shape) in shapes, f"{name} must be one of {shapes}, not {list(tensor.shape)}")


def _by_token(modulation: Tensor) -> Tensor:
    return modulation[:, None] if modulation.dim() == 2 else modulation


# MindSpeed calls its kernel without torch's dispatcher, so this schema is ours.
@stand_in(
    "npu_matmul_add_fp32(Tensor total_input, Tensor grad_output, Tensor(a!) grad) -> ()",
    namespace="mindspeed",
)
def _matmul_add(total_input: Tensor, grad_output: Tensor, grad: Tensor) -> None:
    require_dtype(HALVES, total_input=total_input)
    require_dtype((total_input.dtype,), grad_output=grad_output)
    require_dtype((torch.float32,), grad=grad)
    require(total_input.dim() == grad_output.dim() == 2, "total_input and grad_output must be matrices")
    require(len(total_input) == len(grad_output), "total_input and grad_output must have as many rows")
    shape = [grad_output.shape[1], total_input.shape[1]]
    require(list(grad.shape) == shape, f"grad must be {shape}, not {list(grad.shape)}")
    grad.add_(grad_output.float().T @ total_input.float())


def npu_matmul_add_fp32(total_input: Tensor, grad_output: Tensor, grad: Tensor) -> None:
    """Add a linear layer's weight gradient to `grad`, without rounding it first."""
    if total_input.numel() and grad_output.numel():
        torch.ops.mindspeed.npu_matmul_add_fp32(total_input, grad_output, grad)
