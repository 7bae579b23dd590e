"""Where a recorded step departs from one plain pass of autograd."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch.autograd.function import BackwardCFunction

from pytest_fusionscope.base.recorded_operators import Operator


class Gradients:
    def __init__(self) -> None:
        # The numbers of autograd's nodes for views of a hooked tensor.
        self._hooked_views: set[int] = set()
        self._differentiated_twice: set[int] = set()

    def is_hooked(self, tensor: torch.Tensor) -> bool:
        """Whether the model's own code gets its gradient first. A leaf's hooks outlive any fusion."""
        node = tensor.grad_fn if torch.is_grad_enabled() else None
        if node is None:
            return False
        is_own = bool(tensor._backward_hooks) or isinstance(node, BackwardCFunction)
        return is_own or node._sequence_nr() in self._hooked_views

    def note_view(self, inputs: Iterable[torch.Tensor], nodes: range) -> None:
        if any(map(self.is_hooked, inputs)):
            self._hooked_views.update(nodes)

    def note(self, operator: Operator) -> None:
        learns = any(view.needs_gradient and view.source != "overwritten" for view in operator.inputs)
        if operator.backward and torch.is_grad_enabled():  # as under create_graph=True
            self._differentiated_twice.add(operator.place)
        elif learns and not (operator.backward or torch.is_grad_enabled()):
            # Only a Function's forward switches off both modes of differentiation.
            operator.untracked = "no_grad" if torch._C._is_fwd_grad_enabled() else "function"

    def settle(self, operators: Sequence[Operator]) -> None:
        trains = any(operator.backward for operator in operators)
        for operator in operators:
            operator.untracked = operator.untracked if trains else None
            operator.twice = operator.place in self._differentiated_twice and not operator.backward
