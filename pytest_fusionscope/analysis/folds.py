"""A BatchNorm at inference, folded into the weights of the convolution before it."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.proposals import Proposal, removal, removal_at
from pytest_fusionscope.catalogue.operands import Bound, Operands
from pytest_fusionscope.catalogue.operators import is_backward
from pytest_fusionscope.catalogue.snippets import Draft, called

_FOLD = removal("Fold BatchNorm into the convolution's weights")
_FOLD_TRANSPOSED = removal("Fold BatchNorm into the transposed convolution's weights")


def folds(view: BlockView) -> Iterator[Proposal | None]:
    graph = view.graph
    # While training, BatchNorm's statistics change at every step, so there is nothing to fold.
    for found in () if view.capture.trains else view.patterns.found:
        site = tuple(member for member in found.members if "batchnorm" in view.patterns.node(member).words)
        if found.motif.action != "fold" or found.ready_made or not site or not (m := found.operands):
            continue
        conv, norm = m["conv"], m["norm"]
        position = next(member for member in found.members if "@conv" in graph.kernels[member].words)
        name = graph.kernels[position].op
        is_transposed = bool(conv.argument("transposed")) or "Transpose" in name or is_backward(name)
        is_read_again = conv.recorded and graph.needed_outside(position, found.members)
        # torch's own fold mixes up the groups of a transposed convolution.
        is_grouped = is_transposed and (conv.argument("groups") or 1) > 1
        stored = (conv.operand(name) for name in ("weight", "bias"))
        is_not_its_own = any(each and (each.is_shared or not each.is_stored) for each in stored)
        if is_read_again or is_grouped or is_not_its_own or norm.argument("training") or m.rearranges:
            continue
        s = Draft(norm.inner.operators if norm.inner else ())
        if not conv.recorded:
            s.condition("the model must be in eval mode, and nothing else may read the convolution's result")
            s.condition("the convolution must use its stored weight as it is, and be called only here")
        else:
            s.condition("no code outside the recorded step may call the convolution or use its weight")
        # A trace without arguments has one name for both kinds, and knows the result of neither.
        may_be_either = name == "Convolution" and not (conv.recorded or graph.kernels[position].outputs)
        if not conv.recorded and (is_transposed or may_be_either):
            s.condition("a transposed convolution must have one group")
        s.also_replaces(conv.recorded)
        s.also_replaces(norm.recorded)
        s.take("conv", conv.recorded)
        s.take("x", conv.operand("input"))
        s.give("y", norm)
        transpose = "True" if is_transposed else "conv.transposed" if may_be_either else None
        s.once(_from_tensors(norm.inner, s, transpose) if norm.inner else _from_module(norm, s, transpose))
        yield removal_at(view, _FOLD_TRANSPOSED if is_transposed else _FOLD, site, s, "y = conv(x)")


def _from_module(norm: Bound, s: Draft, transpose: str | None) -> str:
    s.take("batch_norm", norm.recorded)
    fold = called("torch.nn.utils.fuse_conv_bn_eval", "conv.eval()", "batch_norm.eval()", transpose=transpose)
    return f"conv = {fold}"


def _from_tensors(norm: Operands, s: Draft, transpose: str | None) -> str:
    """A frozen BatchNorm that is written out is no module that torch knows."""
    s.condition("the code must compute (x - mean) / sqrt(variance + eps) * weight + bias for each channel")
    mean, variance, weight, bias = (
        s.take(name, norm[name]) + ".flatten()" for name in ("mean", "variance", "weight", "bias")
    )
    eps = s.number("eps", norm["padded"].argument("other"), "the number that is added under the root")
    tensors = ("conv.weight", "conv.bias", mean, variance, eps, weight, bias)
    fold = called("torch.nn.utils.fuse_conv_bn_weights", *tensors, transpose=transpose)
    return f"conv.weight, conv.bias = {fold}"
