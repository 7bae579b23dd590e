"""Work in a block that can be cached, folded or deleted, with no new kernel."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.cacheable import tables_and_masks
from pytest_fusionscope.analysis.offers import Offer, offer_at, removal
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.operators import is_backward
from pytest_fusionscope.dataflow.graph import Graph, Link, Members

_EMPTY_CAT = "cat"


_ZEROS = removal("Stop adding a tensor of zeros", "y = x  # not torch.zeros_like(x) + x")
_ZEROS_OF_A_CAT = removal(
    "Stop adding zeros in the backward pass of an empty slice",
    "if rotary_dim == x.shape[-1]:  # slice only when something is left over\n    return rotate(x)",
    _EMPTY_CAT,
)
_CAT = removal(
    "Skip the cat that has only one part",
    "y = torch.cat((rotated, rest), dim=-1) if rest.numel() else rotated",
    _EMPTY_CAT,
)
_IN_PLACE = removal(
    "Update in place, with no copy back",
    "x.mul_(scale)  # not x.copy_(x * scale); for a list, torch._foreach_mul_(xs, scale)",
)
_LAYOUT = removal(
    "Keep the tensor in one layout, and drop the conversion there and back",
    "y = act(x)  # on x as it is; for convolutions, try torch.npu.config.allow_internal_format = True",
)
_CASTS = removal("Drop the Cast there and back", "y = x  # not x.to(other).to(x.dtype)")
_AGAIN = removal("Convert the tensor once, and reuse the result", "x32 = x.float()  # once, for both readers")
_ATTENTION_LAYOUT = removal(
    "Give attention the layout that its tensors already have",
    "# q, k and v stay [batch, sequence, heads, dim], and so does the result\n"
    'y = torch_npu.npu_fusion_attention(q, k, v, heads, input_layout="BSND")[0]',
)
_FOLD = removal(
    "Fold BatchNorm into the convolution's weights",
    "conv = torch.nn.utils.fuse_conv_bn_eval(conv.eval(), batch_norm.eval())",
)
_FOLD_TRANSPOSED = removal(
    "Fold BatchNorm into the transposed convolution's weights",
    "conv = torch.nn.utils.fuse_conv_bn_eval(conv.eval(), batch_norm.eval(), transpose=True)",
)
_BY_ONE = removal("Skip the scaling by 1", "y = x if scale == 1 else x * scale")
_PLUS_ZERO = removal("Skip the addition of 0", "y = x + offset if offset else x")
_NEUTRAL = {"mul": 1, "div": 1, "pow": 1, "add": 0, "sub": 0}
_SAME_TENSOR = "confirm that {}: a capture has no tensor ids"


def removals(view: BlockView) -> Iterator[Offer]:
    """Where two share a kernel, the earlier one wins."""
    for find in (
        _folds,
        tables_and_masks,
        _identities,
        _zeros,
        _copies,
        _round_trips,
        _repeated_conversions,
        _attention_layouts,
    ):
        yield from find(view)


def _unless_proven(graph: Graph, site: Members, what: str) -> list[str]:
    """Only the model's code proves a link. Any other must be confirmed before a kernel goes."""
    links = graph.links_within(site)
    proven = links and all(link.proven for link in links)
    return [] if proven else [_SAME_TENSOR.format(what)]


def _if_shared(graph: Graph, site: Members) -> list[str]:
    """With the kernels gone, the result is the input itself. Only a recording shows a write to either."""
    is_changed = any(graph.facts[member].changed_later for member in site if member in graph.facts)
    return [
        "x or the result is changed in place afterwards: take x.clone() if both are still read"
    ] * is_changed


def _feeding(graph: Graph, position: int) -> list[Link]:
    return [link for link in graph.inputs[position] if link.usable and link.producer >= 0]


def _read_elsewhere(graph: Graph, position: int, site: Members) -> bool:
    return bool(graph.needed_outside(position, site))


def _identities(view: BlockView) -> Iterator[Offer]:
    """Only a recording has the scalar. Inside a recognised operator, the kernel goes with the call."""
    graph = view.graph
    for position, facts in graph.facts.items():
        is_identity = facts.operator in _NEUTRAL and facts.scalar == _NEUTRAL[facts.operator]
        # Autograd raises to the power of 1 of its own accord.
        if (
            not is_identity
            or facts.constant
            or position in view.held
            or (facts.backward and facts.operator == "pow")
        ):
            continue
        inputs, outputs = graph.kernels[position].inputs, graph.kernels[position].outputs
        if (
            inputs
            and outputs
            and inputs[0].dtype == outputs[0].dtype
            and "rounding_mode" not in facts.arguments
        ):
            condition = (
                "the number must be the same in every layer and at every step, "
                "and nothing may change the result in place"
            )
            change = _BY_ONE if facts.scalar else _PLUS_ZERO
            yield offer_at(view, change, (position,), None, [condition], follows=facts.backward)


def _folds(view: BlockView) -> Iterator[Offer]:
    # While training, BatchNorm's statistics change at every step, so there is nothing to fold.
    for found in () if view.capture.trains else view.patterns.found:
        site = tuple(member for member in found.members if "batchnorm" in view.patterns.node(member).words)
        if found.motif.action == "fold" and site:
            conditions = [
                "the model must be in eval mode, and nothing else may read the convolution's result"
            ]
            convolution = view.graph.kernels[found.members[0]].op
            is_transposed = "Transpose" in convolution or is_backward(convolution)
            yield offer_at(view, _FOLD_TRANSPOSED if is_transposed else _FOLD, site, None, conditions)


def _is_lone_cat(kernel: Kernel) -> bool:
    return "tensormove" in kernel.words and kernel.name.startswith("aclnnCat_")


def _zeros(view: BlockView) -> Iterator[Offer]:
    graph = view.graph
    for position, kernel in enumerate(graph.kernels):
        for link in (
            _feeding(graph, position) if "add" in kernel.words and kernel.inputs and kernel.outputs else ()
        ):
            site = (link.producer, position)
            same_size = {(t.dtype, t.elements) for t in (*(kernel.inputs or ())[:2], *(kernel.outputs or ()))}
            if (
                "zeroslike" in graph.kernels[link.producer].words
                and not (position in graph.facts and "axpy" in graph.facts[position].words)
                and len(same_size) == 1
                and not _read_elsewhere(graph, link.producer, site)
            ):
                conditions = _unless_proven(
                    graph, site, "the Add reads these zeros, and that nothing writes into them first"
                ) + _if_shared(graph, site[1:])
                yield offer_at(
                    view,
                    _ZEROS_OF_A_CAT
                    if view.capture.has_lone_cat and link.producer == position - 1
                    else _ZEROS,
                    site,
                    None,
                    conditions,
                )


def _copies(view: BlockView) -> Iterator[Offer]:
    graph = view.graph
    for position, kernel in enumerate(graph.kernels):
        if _is_lone_cat(kernel):
            condition = (
                "confirm that the other parts are always empty, and that nothing changes the result in place"
            )
            yield offer_at(view, _CAT, (position,), None, [condition])
        elif "tensormove" in kernel.words and not kernel.name.startswith(("aclnnClone", "aclnnContiguous")):
            for link in _feeding(graph, position):
                source, site = graph.kernels[link.producer], (link.producer, position)
                overwrites = source.inputs and source.outputs and source.inputs[0] == source.outputs[0]
                if (
                    source.words & {"mul", "add", "sub", "div"}
                    and overwrites
                    and link.producer == position - 1
                ):
                    goes_back = _copies_back(graph, link)
                    condition = _SAME_TENSOR.format("the copy goes back to the tensor that was read")
                    if goes_back is not False:
                        conditions = [] if goes_back else [condition]
                        yield offer_at(view, _IN_PLACE, site, None, conditions, gone=(position,))


def _copies_back(graph: Graph, link: Link) -> bool | None:
    """None unless a recording shows both kernels."""
    source, copy = graph.facts.get(link.producer), graph.facts.get(link.consumer)
    if not (source and copy and source.operands and copy.operands):
        return None
    read, target = source.operands[0], copy.operands[0]
    is_same = (read.storage, read.offset, read.shape) == (target.storage, target.offset, target.shape)
    return copy.operator == "copy" and is_same and not graph.needed_outside(link.producer, link[:2])


def _round_trips(view: BlockView) -> Iterator[Offer]:
    graph = view.graph
    undone = "the second conversion undoes the first, on the same tensor"
    for motif, site in view.patterns.removals.values():
        gone = tuple(member for member in site if graph.kernels[member].family is OpFamily.LAYOUT)
        is_firm = all(link.firm for link in graph.links_within(site))
        if (
            motif.action == "delete"
            and is_firm
            and not any(_read_elsewhere(graph, m, site) for m in site[:-1])
        ):
            # Equal shapes prove that a format is restored, but not that a permutation is.
            is_format = all("transdata" in graph.kernels[member].words for member in gone)
            conditions = _unless_proven(graph, site, undone) if is_format else [_SAME_TENSOR.format(undone)]
            yield offer_at(view, _LAYOUT, site, None, conditions, gone=gone)
    for position, kernel in enumerate(graph.kernels):
        for link in _feeding(graph, position) if "cast" in kernel.words and kernel.outputs else ():
            first, site = graph.kernels[link.producer], (link.producer, position)
            is_back = (
                "cast" in first.words
                and first.inputs
                and kernel.outputs
                and first.inputs[0].dtype == kernel.outputs[0].dtype
            )
            if (
                is_back
                and link.firm
                and first.inputs
                and first.outputs
                and not _read_elsewhere(graph, link.producer, site)
            ):
                before, between = first.inputs[0], first.outputs[0]
                rounds = (between.bytes or 0) <= (before.bytes or 0) or ("INT" in between.dtype) != (
                    "INT" in before.dtype
                )
                conditions = ["the first Cast rounds, so the values change without it"] * rounds
                conditions += _if_shared(graph, site)
                yield offer_at(view, _CASTS, site, None, [*_unless_proven(graph, site, undone), *conditions])


def _repeated_conversions(view: BlockView) -> Iterator[Offer]:
    graph, seen = view.graph, set[object]()
    for position, kernel in enumerate(graph.kernels):
        for link in _feeding(graph, position) if kernel.words & {"cast", "transdata"} else ():
            tensor = graph.tensor_read(position, link.input_slot) or (link.producer, link.output_slot)
            views = facts.operands[-1:] if (facts := graph.facts.get(position)) else ()
            conversion = tensor, *((each.offset, each.strides) for each in views), kernel.op, kernel.outputs
            # A helper's conversion is made inside its call, where nobody can reuse it.
            is_helper = any(each.within_call for each in (*graph.outputs[position], link))
            if facts and facts.changed_later:
                continue
            if link.firm and conversion in seen and not is_helper and not (facts and position in view.held):
                condition = _SAME_TENSOR.format(
                    "both conversions read one tensor, and nothing changes it or them in place"
                )
                yield offer_at(view, _AGAIN, (position,), None, [] if link.proven else [condition])
            seen.add(conversion)


def _attention_layouts(view: BlockView) -> Iterator[Offer]:
    graph = view.graph
    for position, kernel in enumerate(graph.kernels):
        if kernel.family is OpFamily.ATTENTION and not is_backward(kernel.op):
            ends = (end for link in (*graph.inputs[position], *graph.outputs[position]) for end in link[:2])
            for end in sorted(
                {end for end in ends if 0 <= end < len(graph) and _swaps_heads(graph.kernels[end])}
            ):
                pair = tuple(sorted((end, position)))
                only_swap = "these Transposes only swap the heads with the sequence, for attention alone"
                if end < position and end in graph.facts and _read_elsewhere(graph, end, pair):
                    continue
                conditions = [
                    *_unless_proven(graph, pair, only_swap),
                    f"{kernel.op} must take that layout, and may run at another speed in it",
                ]
                yield offer_at(view, _ATTENTION_LAYOUT, (end,), None, conditions)


def _swaps_heads(kernel: Kernel) -> bool:
    """It moves an axis other than the last."""
    if "transpose" not in kernel.words or not (kernel.inputs and kernel.outputs):
        return False
    old, new = kernel.inputs[0].shape or (), kernel.outputs[0].shape or ()
    return len(old) == len(new) > 2 and old[-1] == new[-1]
