"""Make torch dispatch matmul as torch_npu does: whole, and with one operator for both of its gradients."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _Matmul(torch.autograd.Function):
    """The rule for matmul in op-plugin's derivatives.yaml."""

    @staticmethod
    def forward(ctx, left, right):
        ctx.save_for_backward(left, right)
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.aten.matmul(left, right)

    @staticmethod
    def backward(ctx, grad):
        return torch.ops.aten.matmul_backward(grad, *ctx.saved_tensors, list(ctx.needs_input_grad))


def _product(left, right):
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return left.new_empty(*batch, left.shape[-2], right.shape[-1])


def _gradients(grad, left, right, wanted):
    return tuple(
        tensor.new_empty(tensor.shape) if is_wanted else None
        for tensor, is_wanted in zip((left, right), wanted, strict=True)
    )


class _Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        own = {torch.ops.aten.matmul.default: _product, torch.ops.aten.matmul_backward.default: _gradients}
        return own.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def whole_matmuls():
    """For meta and fake tensors: results have their shapes, and no values."""
    with torch.library._scoped_library("aten", "IMPL") as library, _Kernels():
        for key in ("AutogradMeta", "AutogradCPU"):
            library.impl("matmul", _Matmul.apply, key)
        yield
