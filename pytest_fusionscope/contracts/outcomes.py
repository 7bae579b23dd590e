"""One call of a kernel or a reference, forward and backward, and all that it left behind."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import ml_dtypes
import numpy as np

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.contracts.operands import (
    Case,
    Operand,
    Placed,
    dense_strides,
    is_tensor,
    leaves,
    same_bits,
    to_numpy,
)
from pytest_fusionscope.contracts.references import Array

Kernel = Callable[..., Any]


@dataclass
class Outcome:
    results: list[Array | None]
    # The inputs that the call changed, by name, as it left them.
    written: dict[str, Array] = field(default_factory=dict)
    # The inputs beside which it wrote.
    overrun: list[str] = field(default_factory=list)
    # The results that carry a gradient, and those whose incoming gradient the backward changed.
    differentiable: list[int] = field(default_factory=list)
    spoiled: list[int] = field(default_factory=list)
    gradients: dict[str, Array] = field(default_factory=dict)
    # The results themselves, which a later call must leave alone.
    returned: list[Any] = field(default_factory=list)

    def values(self, case: Case, written: Collection[str]) -> dict[str, Array]:
        """Everything to compare, by what a message calls it."""
        inputs = {each.name: each.values for each in case.operands} | self.written
        return {
            **{f"output {n}": each for n, each in enumerate(self.results) if each is not None},
            **{f"input {name} after the call": inputs[name] for name in written},
            **{f"gradient of input {name}": each for name, each in self.gradients.items()},
        }


def results_of(returned: Any) -> list[Any]:
    if isinstance(returned, Mapping):
        returned = [returned[key] for key in sorted(returned)]
    results = [] if returned is None else list(leaves(returned))
    for each in results:
        if not (each is None or is_tensor(each) or isinstance(each, Number | np.generic)):
            raise FusionscopeError(f"a result is a {type(each).__name__}; return tensors, or a tuple of them")
    return results


def call(function: Kernel, case: Case, *, through: Collection[int] | None = None) -> Outcome:
    """Gradients are sent back `through` those results, by default all that carry one."""
    placed = {each.name: Placed(each) for each in case.operands}
    trained = {name: each for name, each in placed.items() if each.operand.requires_grad}
    with np.errstate(all="ignore"), _recording_gradients() if trained else nullcontext():
        returned = results_of(function(*case.filled(lambda each: placed[each.name].tensor)))
        outcome = Outcome([None if each is None else to_numpy(each) for each in returned])
        if trained:
            _backward(outcome, returned, trained, through, strided=case.strided_gradients)
    outcome.returned = [each.detach() if hasattr(each, "detach") else each for each in returned]
    for name, each in placed.items():
        if not same_bits(after := to_numpy(each.tensor), each.operand.values):
            outcome.written[name] = after
        if each.written_outside():
            outcome.overrun.append(name)
    return outcome


def _recording_gradients() -> AbstractContextManager[Any]:
    """A suite may have switched autograd off, which would leave the gradients unchecked."""
    import torch

    context: AbstractContextManager[Any] = torch.enable_grad()
    return context


def _backward(
    outcome: Outcome,
    returned: list[Any],
    trained: dict[str, Placed],
    through: Collection[int] | None,
    *,
    strided: bool,
) -> None:
    import torch

    outcome.differentiable = [n for n, each in enumerate(returned) if getattr(each, "requires_grad", False)]
    incoming = {
        n: Placed(_incoming(n, returned[n], strided=strided))
        for n in outcome.differentiable
        if through is None or n in through
    }
    if not incoming:
        return
    found = torch.autograd.grad(
        [returned[n] for n in incoming],
        [each.tensor for each in trained.values()],
        [each.tensor for each in incoming.values()],
        allow_unused=True,
    )
    for (name, each), gradient in zip(trained.items(), found, strict=True):
        outcome.gradients[name] = (
            np.zeros_like(each.operand.values) if gradient is None else to_numpy(gradient)
        )
    outcome.spoiled = [
        n for n, each in incoming.items() if not same_bits(to_numpy(each.tensor), each.operand.values)
    ]


def _incoming(number: int, result: Any, *, strided: bool) -> Operand:
    """Random, since ones would give a softmax no gradient. Rounded to bf16, so that every dtype holds it."""
    shape = tuple(result.shape)
    drawn = np.random.default_rng([number, len(shape), 1]).standard_normal(shape, np.float32)
    # A lone loss must not be scaled by nearly nothing, nor by one.
    values = (drawn if drawn.size > 1 else np.full(shape, 1.5)).astype(ml_dtypes.bfloat16).astype(np.float32)
    strides = tuple(2 * step for step in dense_strides(shape)) if strided else None
    dtype = to_numpy(result.new_zeros(())).dtype
    return Operand("", values.astype(dtype), str(result.device), strides=strides)
