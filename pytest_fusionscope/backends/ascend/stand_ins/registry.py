"""Makes a function an operator of torch's, so that a dispatch mode sees each call as one operator.

    @stand_in("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
    def npu_swiglu(x: Tensor, dim: int) -> Tensor: ...

    @derivative("npu_swiglu", keeps=())
    def _swiglu(call: Call, grad: Tensor) -> Gradients:
        return {"self": torch.ops.npu.npu_swiglu_backward(grad, call["self"], call["dim"])}

The function is given every argument, with the schema's defaults filled in: by position before the schema's
`*`, and by name after it. It runs with autograd and autocast off, and may write to its arguments.
It also runs on meta and fake tensors, so it must ask `has_values` before it reads a value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)

Gradients = dict[str, Tensor | None]
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass
class StandIn:
    namespace: str
    name: str
    schema: str
    function: Callable[..., Any]
    derivative: Callable[..., Gradients] | None = None
    # The positions of the results that a gradient flows back from.
    differentiable: tuple[int, ...] = ()
    # The positions of the results that the derivative reads, or None for all.
    kept: tuple[int, ...] | None = None
    # How often it has run, by which a benchmark knows that it would time one.
    calls: int = 0

    @property
    def operator(self) -> Any:
        return getattr(getattr(torch.ops, self.namespace), self.name).default


@dataclass
class Call:
    """A forward call, as its derivative sees it. `call[name]` is the argument of that name in the schema."""

    arguments: dict[str, Any]
    results: Sequence[Any]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]


STAND_INS: dict[str, StandIn] = {}
_running: ContextVar[str] = ContextVar("running", default="stand-in")


def stand_in(
    schema: str, *, namespace: str = "npu", random: bool = False
) -> Callable[[_Function], _Function]:
    """Define the operator with the vendor's `schema`. Say `random` if it can draw random numbers."""

    def define(function: _Function) -> _Function:
        name = schema.partition("(")[0]
        entry = STAND_INS[name] = StandIn(namespace, name, schema, function)
        library = _library(namespace)
        library.define(schema, tags=[torch.Tag.nondeterministic_seeded] if random else [])
        library.impl(name, partial(_compute, entry), "CompositeExplicitAutograd")
        library.impl(name, partial(_track, entry), "Autograd")
        return function

    return define


def derivative(
    name: str, *, results: tuple[int, ...] = (0,), keeps: tuple[int, ...] | None = None
) -> Callable[[_Function], _Function]:
    """Give the stand-in `name` a derivative.

    The function takes the `Call`, then the gradient of each of `results` (None for one that was not used).
    It returns gradients by argument name, and an argument that it leaves out gets none.
    `keeps` lists the results that it reads, if not all. As on a device, a model may overwrite the others.
    """

    def attach(function: _Function) -> _Function:
        entry = STAND_INS[name]
        entry.derivative, entry.differentiable, entry.kept = function, results, keeps
        return function

    return attach


def require(condition: object, message: str) -> None:
    """Refuse what the vendor's operator refuses."""
    if not condition:
        raise RuntimeError(f"{_running.get()}: {message}")


def require_dtype(dtypes: Sequence[torch.dtype], **tensors: Tensor | None) -> None:
    """Refuse any of `tensors` that is given and has none of `dtypes`."""
    allowed = " or ".join(str(dtype).removeprefix("torch.") for dtype in dict.fromkeys(dtypes))
    for name, tensor in tensors.items():
        if tensor is not None:
            require(tensor.dtype in dtypes, f"{name} must be {allowed}, not {tensor.dtype}")


def not_imitated(mode: str) -> NoReturn:
    """Stop at something that the vendor's operator does and the stand-in does not."""
    raise NotImplementedError(f"{_running.get()}: the stand-in does not imitate {mode}")


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def pull_back(formula: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """The gradients of `formula(*inputs)`, computed in fp32, for use inside a backward operator."""
    if not has_values(grad):
        return [tensor.new_empty(tensor.shape) for tensor in inputs]
    with _autograd_on():
        leaves = [tensor.detach().to(torch.float32, copy=True).requires_grad_() for tensor in inputs]
        grads = torch.autograd.grad(formula(*leaves), leaves, grad.detach().float())
    return [found.to(tensor.dtype) for found, tensor in zip(grads, inputs, strict=True)]


@contextmanager
def _autograd_on() -> Iterator[None]:
    """An operator's body runs below autograd, where `enable_grad` alone has no effect."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        torch.inference_mode(False),
        exclude(keys.AutogradFunctionality, False),
        exclude(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


@cache
def _library(namespace: str) -> Any:
    """Kept for good, as torch drops a library's operators with the library."""
    return torch.library.Library(namespace, "FRAGMENT")


def _named(entry: StandIn, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument by name. The dispatcher leaves out those that equal their defaults."""
    return {
        declared.name: args[at] if at < len(args) else kwargs.get(declared.name, declared.default_value)
        for at, declared in enumerate(entry.operator._schema.arguments)
    }


def _compute(entry: StandIn, /, *args: Any, **kwargs: Any) -> Any:
    entry.calls += 1
    named, declared = _named(entry, args, kwargs), entry.operator._schema.arguments
    by_position = [named[argument.name] for argument in declared if not argument.kwarg_only]
    by_name = {argument.name: named[argument.name] for argument in declared if argument.kwarg_only}
    inputs = {id(leaf) for leaf in tree_leaves(named)}

    def as_the_device_returns(result: Any) -> Any:
        is_new = isinstance(result, Tensor) and id(result) not in inputs
        return result.contiguous() if is_new else result

    # Autograd forbids writing to a result that it knows to be a view, so it must not see views here.
    with _naming(entry), torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
        return tree_map(as_the_device_returns, entry.function(*by_position, **by_name))


@contextmanager
def _naming(entry: StandIn) -> Iterator[None]:
    """Let refusals name the operator."""
    token = _running.set(entry.name)
    try:
        yield
    finally:
        _running.reset(token)


def _track(entry: StandIn, /, *args: Any, **kwargs: Any) -> Any:
    """What autograd does with a call."""
    leaves = tree_leaves((args, kwargs))
    if not (torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", False) for leaf in leaves)):
        with torch._C._AutoDispatchBelowAutograd():
            return entry.operator(*args, **kwargs)
    leaves, layout = tree_flatten(_named(entry, args, kwargs))
    tracked = _Tracked(entry, layout)
    results = _Node.apply(tracked, *leaves)
    return tree_unflatten(list(results), tracked.result_layout)


@dataclass
class _Tracked:
    """Autograd takes and returns flat lists. This holds how to nest them again."""

    entry: StandIn
    argument_layout: Any
    result_layout: Any = None


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, tracked: _Tracked, *leaves: Any) -> tuple[Any, ...]:
        entry, named = tracked.entry, tree_unflatten(list(leaves), tracked.argument_layout)
        results, tracked.result_layout = tree_flatten(entry.operator(**named))
        ctx.tracked = tracked
        ctx.set_materialize_grads(False)
        if entry.derivative:
            read = range(len(results)) if entry.kept is None else entry.kept
            kept = [*leaves, *(result if at in read else None for at, result in enumerate(results))]
            ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in kept))
            ctx.constants = [None if isinstance(value, Tensor) else value for value in kept]
            others = [result for at, result in enumerate(results) if at not in entry.differentiable]
            ctx.mark_non_differentiable(*(result for result in others if isinstance(result, Tensor)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        entry, layout = ctx.tracked.entry, ctx.tracked.argument_layout
        if entry.derivative is None:
            raise RuntimeError(
                f"{entry.name} has no derivative, so no gradient flows through it; "
                "call it inside a torch.autograd.Function, or only in inference"
            )
        kept = [
            constant if tensor is None else tensor
            for tensor, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
        ]
        call = Call(tree_unflatten(kept[: layout.num_leaves], layout), kept[layout.num_leaves :])
        wanted = [grads[at] for at in entry.differentiable]
        with _naming(entry):
            found = entry.derivative(call, *wanted) if any(grad is not None for grad in wanted) else {}
        flat = [found.get(name) for name, value in call.arguments.items() for _ in tree_leaves(value)]
        return (None, *flat)
