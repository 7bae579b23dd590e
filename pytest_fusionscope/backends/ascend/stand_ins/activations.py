"""GELU, and the gated activations that take both halves in one tensor."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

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

_GELU_FORMS = ("none", "tanh")  # npu_geglu names them by position


def _check(x: Tensor, fewest_axes: int = 0) -> None:
    require_dtype(FLOATS, input=x)
    require(fewest_axes <= x.dim() <= 8, f"the input must have {fewest_axes} to 8 axes, not {x.dim()}")


def _halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    require(-x.dim() <= dim < x.dim(), f"the input has no axis {dim}")
    require(x.shape[dim] % 2 == 0, f"axis {dim} must be even to be halved, not {x.shape[dim]}")
    left, right = x.tensor_split(2, dim)
    return left, right


def _gelu(x: Tensor, form: str) -> Tensor:
    require(form in _GELU_FORMS, f"approximate must be 'none' or 'tanh', not {form!r}")
    return functional.gelu(x, approximate=form)


@stand_in("npu_gelu(Tensor self, *, str approximate='none') -> Tensor")
def npu_gelu(x: Tensor, *, approximate: str) -> Tensor:
    _check(x)
    return _gelu(x.float(), approximate).to(x.dtype)


@stand_in("npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor")
def npu_gelu_backward(grad: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    return pull_back(lambda x: _gelu(x, approximate), [x], grad)[0]


@derivative("npu_gelu", keeps=())
def _gelu_gradients(call: Call, grad: Tensor) -> Gradients:
    return {"self": torch.ops.npu.npu_gelu_backward(grad, call["self"], approximate=call["approximate"])}


def _fast_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


@stand_in("npu_fast_gelu(Tensor self) -> Tensor")
def npu_fast_gelu(x: Tensor) -> Tensor:
    _check(x)
    return _fast_gelu(x.float()).to(x.dtype)


@stand_in("npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor")
def npu_fast_gelu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return pull_back(_fast_gelu, [x], grad)[0]


@derivative("npu_fast_gelu", keeps=())
def _fast_gelu_gradients(call: Call, grad: Tensor) -> Gradients:
    return {"self": torch.ops.npu.npu_fast_gelu_backward(grad, call["self"])}


@stand_in("npu_gelu_mul(Tensor input, *, str approximate='none') -> Tensor")
def npu_gelu_mul(x: Tensor, *, approximate: str) -> Tensor:
    _check(x, fewest_axes=2)
    require(x.shape[-1] <= 1024, f"the last axis must be at most 1024, not {x.shape[-1]}")
    require(x.shape[:-1].numel() <= 200_000, "the input must have at most 200,000 rows")
    gate, value = _halves(x.float(), -1)
    return (_gelu(gate, approximate) * value).to(x.dtype)


def _geglu(x: Tensor, dim: int, approximate: int, activate_left: bool) -> tuple[Tensor, Tensor]:
    require(approximate in (0, 1), f"approximate must be 0 (erf) or 1 (tanh), not {approximate}")
    left, right = _halves(x, dim)
    gate, value = (left, right) if activate_left else (right, left)
    activated = _gelu(gate, _GELU_FORMS[approximate])
    return activated * value, activated


@stand_in(
    "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) -> (Tensor, Tensor)"
)
def npu_geglu(x: Tensor, dim: int, approximate: int, activate_left: bool) -> tuple[Tensor, Tensor]:
    _check(x, fewest_axes=1)
    y, activated = _geglu(x.float(), dim, approximate, activate_left)
    return y.to(x.dtype), activated.to(x.dtype)


@stand_in(
    "npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, int approximate=1, "
    "bool activate_left=False) -> Tensor"
)
def npu_geglu_grad(
    grad: Tensor, x: Tensor, activated: Tensor, dim: int, approximate: int, activate_left: bool
) -> Tensor:
    """`activated` only spares the device some work, and is computed again here."""
    return pull_back(lambda x: _geglu(x, dim, approximate, activate_left)[0], [x], grad)[0]


@derivative("npu_geglu", keeps=(1,))
def _geglu_gradients(call: Call, grad: Tensor) -> Gradients:
    options = call["dim"], call["approximate"], call["activate_left"]
    return {"self": torch.ops.npu.npu_geglu_grad(grad, call["self"], call.results[1], *options)}


def _swiglu(x: Tensor, dim: int) -> Tensor:
    gate, value = _halves(x, dim)
    return gate * torch.sigmoid(gate) * value


@stand_in("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
def npu_swiglu(x: Tensor, dim: int) -> Tensor:
    _check(x, fewest_axes=1)
    require(x.numel() > 0, "the input must not be empty")
    return _swiglu(x.float(), dim).to(x.dtype)


@stand_in("npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor")
def npu_swiglu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    return pull_back(lambda x: _swiglu(x, dim), [x], grad)[0]


@derivative("npu_swiglu", keeps=())
def _swiglu_gradients(call: Call, grad: Tensor) -> Gradients:
    return {"self": torch.ops.npu.npu_swiglu_backward(grad, call["self"], call["dim"])}


@stand_in(
    "npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, "
    "float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor"
)
def npu_clipped_swiglu(
    x: Tensor,
    *,
    group_index: Tensor | None,
    dim: int,
    alpha: float,
    limit: float,
    bias: float,
    interleaved: bool,
) -> Tensor:
    _check(x, fewest_axes=2)
    shape = _halves(x, dim)[0].shape
    # The axes from `dim` on count as one, so interleaved neighbours are neighbours in memory.
    rows = x.float().reshape(x.shape[:dim].numel(), x.shape[dim:].numel())
    gate, value = (rows[:, 0::2], rows[:, 1::2]) if interleaved else _halves(rows, 1)
    gate = gate.clamp(max=limit)
    y = gate * torch.sigmoid(alpha * gate) * (value.clamp(-limit, limit) + bias)
    if group_index is not None:
        require_dtype((torch.int64,), group_index=group_index)
        require(group_index.dim() == 1, "group_index must be a vector of counts")
        unwritten = torch.arange(len(y), device=x.device) >= group_index.sum()
        y = y.masked_fill(unwritten[:, None], torch.nan)
    return y.reshape(shape).to(x.dtype)
