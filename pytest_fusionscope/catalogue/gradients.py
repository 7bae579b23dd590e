"""What a recording shows of a site's gradient that the derivative of its operators would not give."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pytest_fusionscope.base.recorded_operators import Operator

CHANGES_THE_GRADIENT = "a hook, an autograd.Function or no_grad changes the gradient between its operators"
HAS_A_WRITTEN_GRADIENT = (
    "an autograd.Function gives the gradient of some of these kernels: "
    "confirm that its backward is their true derivative, or else keep it"
)


def changes_the_gradient(operators: Sequence[Operator], site: Collection[int]) -> bool:
    """A hook on an input or on the result does not count, since the model keeps that line."""
    tracked = {index for index in site if _is_tracked(operators[index])}
    reads = [view for index in tracked for view in operators[index].inputs if view.needs_gradient]
    if any(view.hooked and not tracked.isdisjoint(dict(view.writers)) for view in reads):
        return True
    # As after a write through `.data`, which autograd does not see.
    writers = {
        writer for view in reads if not view.hooked for writer, _ in view.writers[:1] if writer in site
    }
    if not all(view.needs_gradient for writer in writers - tracked for view in operators[writer].inputs[:1]):
        return True
    tensors = {((view.storage, view.writers), view.hooked) for view in reads}
    is_read_both_ways = len(tensors) > len(dict(tensors))
    return is_read_both_ways or (bool(tracked) and any(operators[at].untracked == "no_grad" for at in site))


def has_a_written_gradient(operators: Sequence[Operator], site: Collection[int]) -> bool:
    """A Function round much more, as checkpointing has, or round a custom operator, does not count."""
    inside = (operators[index] for index in site)
    if not any(each.untracked == "function" and each.name.startswith("aten.") for each in inside):
        return False
    later = (view for operator in operators[min(site) :] for view in operator.inputs)
    return any(view.hooked and any(writer in site for writer, _ in view.writers) for view in later)


def gradient_doubt(operators: Sequence[Operator], site: Collection[int]) -> str | None:
    """For a kernel that is yet to be written, which can keep whatever the model does."""
    if changes_the_gradient(operators, site):
        return f"{CHANGES_THE_GRADIENT}: your kernel's backward must do the same"
    return HAS_A_WRITTEN_GRADIENT if has_a_written_gradient(operators, site) else None


def _is_tracked(operator: Operator) -> bool:
    is_forward = not (operator.backward or operator.untracked)
    return is_forward and any(view.needs_gradient for view in operator.inputs)
