"""Where a recorded step departs from one plain pass of autograd."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from pytest_fusionscope.base.recorded_operators import Operator
from pytest_fusionscope.dataflow.recording.file import Place


class _FirstRun(NamedTuple):
    operator: Operator
    place: Place
    # How many nodes autograd had made by then, its own Function's among them.
    nodes: int


class Gradients:
    def __init__(self) -> None:
        # The numbers of autograd's nodes for views of a hooked tensor.
        self._hooked_views: set[int] = set()
        self._differentiated_twice: set[int] = set()
        # What ran in a Function's forward, by its call. A checkpoint runs it again, and then with gradients.
        self._first_runs: dict[object, list[_FirstRun]] = defaultdict(list)

    def is_hooked(self, tensor: torch.Tensor, *, is_written: bool = False) -> bool:
        """Whether its gradient does not go straight to the operator that wrote it."""
        if not (torch.is_grad_enabled() and tensor.requires_grad):
            return False
        if (node := tensor.grad_fn) is None:  # a result that was made a leaf again
            return is_written
        is_own = bool(tensor._backward_hooks) or isinstance(node, BackwardCFunction)
        return is_own or node._sequence_nr() in self._hooked_views

    def note_view(self, inputs: Iterable[torch.Tensor], nodes: range) -> None:
        if any(map(self.is_hooked, inputs)):
            self._hooked_views.update(nodes)

    def note(self, operator: Operator, place: Place) -> None:
        if operator.backward:
            if torch.is_grad_enabled():  # as under create_graph=True
                self._differentiated_twice.add(operator.place)
            return
        # Only a Function's forward and inference mode switch off both ways of differentiation.
        is_in_a_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if operator.learns and not torch.is_grad_enabled():
            operator.untracked = "function" if is_in_a_function else "no_grad"
        if (node := torch._C._current_autograd_node()) is not None:
            self._note_second_run(operator, place, node._sequence_nr())
        elif is_in_a_function:
            first = _FirstRun(operator, place, torch.autograd._get_sequence_nr())
            self._first_runs[_call(operator)].append(first)

    def _note_second_run(self, again: Operator, place: Place, node: int) -> None:
        """Both are one line of the model, so an edit of the first changes the gradient of the second."""
        waiting = self._first_runs.get(_call(again), [])
        for at, (first, first_place, nodes) in enumerate(waiting):
            if nodes > node and place.frames[-1:] in ((), first_place.frames[-1:]):
                del waiting[at]
                first.untracked = again.untracked
                for view, now in zip(first.inputs, again.inputs, strict=True):
                    view.needs_gradient, view.hooked = now.needs_gradient, now.hooked
                return

    def settle(self, operators: Sequence[Operator]) -> None:
        trains = any(operator.backward for operator in operators)
        for operator in operators:
            operator.untracked = operator.untracked if trains else None
            operator.twice = operator.place in self._differentiated_twice and not operator.backward


def _call(operator: Operator) -> object:
    return operator.name, *(view.shape for view in operator.inputs)
