"""Work in a block that can be cached, folded or deleted, with no new kernel."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.offers import Change, Offer, offer_at
from pytest_fusionscope.base.vocabulary import Evidence, ItemKind, OpFamily
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.catalogue.operators import is_backward
from pytest_fusionscope.dataflow.graph import Graph, Link, Members, connected_parts
from pytest_fusionscope.dataflow.likeness import data_inputs

_EMPTY_CAT = "cat"


def _removal(title: str, snippet: str, edit: str | None = None) -> Change:
    return Change(ItemKind.REMOVE, title, snippet, edit=edit)


TABLE = _removal(
    "Compute the Cos and Sin tables once, not in every layer",
    "cos, sin = freqs.cos().to(dtype), freqs.sin().to(dtype)  # once, before the layers\n"
    "for layer in layers:\n    x = layer(x, cos, sin)",
)
_MASK = _removal(
    "Build the mask once, and keep it",
    'self.register_buffer("mask", torch.ones(length, length, dtype=torch.bool).triu(1), persistent=False)',
)
_ZEROS = _removal("Stop adding a tensor of zeros", "y = x  # not torch.zeros_like(x) + x")
_ZEROS_OF_A_CAT = _removal(
    "Stop adding zeros in the backward pass of an empty slice",
    "if rotary_dim == x.shape[-1]:  # slice only when something is left over\n    return rotate(x)",
    _EMPTY_CAT,
)
_CAT = _removal(
    "Skip the cat that has only one part",
    "y = torch.cat((rotated, rest), dim=-1) if rest.numel() else rotated",
    _EMPTY_CAT,
)
_IN_PLACE = _removal(
    "Update in place, with no copy back",
    "x.mul_(scale)  # not x.copy_(x * scale); for a list, torch._foreach_mul_(xs, scale)",
)
_LAYOUT = _removal(
    "Keep the tensor in one layout, and drop the conversion there and back",
    "y = act(x)  # on x as it is; for convolutions, try torch.npu.config.allow_internal_format = True",
)
_CASTS = _removal("Drop the Cast there and back", "y = x  # not x.to(other).to(x.dtype)")
_AGAIN = _removal(
    "Convert the tensor once, and reuse the result", "x32 = x.float()  # once, for both readers"
)
_ATTENTION_LAYOUT = _removal(
    "Give attention the layout that its tensors already have",
    "# q, k and v stay [batch, sequence, heads, dim], and so does the result\n"
    'y = torch_npu.npu_fusion_attention(q, k, v, heads, input_layout="BSND")[0]',
)
_FOLD = _removal(
    "Fold BatchNorm into the convolution's weights",
    "conv = torch.nn.utils.fuse_conv_bn_eval(conv.eval(), batch_norm.eval())",
)
_SAME_TENSOR = "confirm that {}: a capture has no tensor ids"


def removals(view: BlockView) -> Iterator[Offer]:
    """Where two share a kernel, the earlier one wins."""
    for find in (
        _folds,
        _constants,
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
    proven = links and all(link.firm and link.evidence is Evidence.CODE for link in links)
    return [] if proven else [_SAME_TENSOR.format(what)]


def _feeding(graph: Graph, position: int) -> list[Link]:
    return [link for link in graph.inputs[position] if link.usable and link.producer >= 0]


def _read_elsewhere(graph: Graph, position: int, site: Members) -> bool:
    return any(link.firm and link.consumer not in site for link in graph.outputs[position])


def _folds(view: BlockView) -> Iterator[Offer]:
    # While training, BatchNorm's statistics change at every step, so there is nothing to fold.
    for found in () if view.capture.trains else view.patterns.found:
        site = tuple(member for member in found.members if "batchnorm" in view.patterns.node(member).words)
        if found.motif.action == "fold" and site:
            conditions = [
                "the model must be in eval mode, and nothing else may read the convolution's result"
            ]
            yield offer_at(view, _FOLD, site, None, conditions)


def _constants(view: BlockView) -> Iterator[Offer]:
    """Chains that start from a fill or from angles, and read nothing else."""
    graph, constant = view.graph, set[int]()
    for position, kernel in enumerate(graph.kernels):
        fed = {
            link.input_slot for link in graph.inputs[position] if link.producer in constant and link.usable
        }
        wanted = fed and {slot for slot, tensor in data_inputs(kernel) if (tensor.elements or 0) > 1}
        follows = wanted and fed >= wanted and kernel.is_vector
        if follows or kernel.family is OpFamily.FILL or kernel.words & {"cos", "sin"}:
            constant.add(position)
    links = [link for position in constant for link in _feeding(graph, position)]
    parts = connected_parts(sorted(constant), links)

    def holding(word: str) -> list[Members]:
        return [part for part in parts if any(word in graph.kernels[member].words for member in part)]

    sines = holding("sin")
    for cosine in holding("cos"):
        # The two are launched one after the other, on angles of one shape.
        beside = (s for s in sines if s == cosine or (s[0] - cosine[-1] <= 1 and cosine[0] - s[-1] <= 1))
        if sine := next(beside, None):
            condition = "the angles must be the same in every layer, as positions are"
            yield offer_at(view, TABLE, tuple(sorted({*cosine, *sine})), None, [condition])
    for part in dict.fromkeys(holding("triu") + holding("tril")):
        yield offer_at(view, _MASK, part, None, ["nothing may write to the mask; keep one for each size"])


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
                and len(same_size) == 1
                and not _read_elsewhere(graph, link.producer, site)
            ):
                conditions = _unless_proven(
                    graph, site, "the Add reads these zeros, and that nothing writes into them first"
                )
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
                    condition = _SAME_TENSOR.format("the copy goes back to the tensor that was read")
                    yield offer_at(view, _IN_PLACE, site, None, [condition], gone=(position,))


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
            yield offer_at(view, _LAYOUT, site, None, [_SAME_TENSOR.format(undone)], gone=gone)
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
                rounds = (first.outputs[0].bytes or 0) <= (first.inputs[0].bytes or 0)
                conditions = ["the first Cast rounds, so the values change without it"] * rounds
                yield offer_at(view, _CASTS, site, None, [*_unless_proven(graph, site, undone), *conditions])


def _repeated_conversions(view: BlockView) -> Iterator[Offer]:
    graph, seen = view.graph, set[object]()
    for position, kernel in enumerate(graph.kernels):
        for link in _feeding(graph, position) if kernel.words & {"cast", "transdata"} else ():
            conversion = link.producer, link.output_slot, kernel.op, kernel.outputs
            # A helper's conversion is made inside its call, where nobody can reuse it.
            is_helper = any(each.evidence is Evidence.CALL for each in graph.outputs[position])
            if link.firm and conversion in seen and not is_helper:
                condition = _SAME_TENSOR.format("both conversions read one tensor, unchanged between them")
                yield offer_at(
                    view, _AGAIN, (position,), None, [] if link.evidence is Evidence.CODE else [condition]
                )
            seen.add(conversion)


def _attention_layouts(view: BlockView) -> Iterator[Offer]:
    graph = view.graph
    for position, kernel in enumerate(graph.kernels):
        if kernel.family is OpFamily.ATTENTION and not is_backward(kernel.op):
            ends = (end for link in (*graph.inputs[position], *graph.outputs[position]) for end in link[:2])
            site = tuple(
                sorted({end for end in ends if 0 <= end < len(graph) and _swaps_heads(graph.kernels[end])})
            )
            if site:
                conditions = [
                    _SAME_TENSOR.format(
                        "these Transposes only swap the heads with the sequence, for attention alone"
                    ),
                    f"{kernel.op} must take that layout, and may run at another speed in it",
                ]
                yield offer_at(view, _ATTENTION_LAYOUT, site, None, conditions)


def _swaps_heads(kernel: Kernel) -> bool:
    """It moves an axis other than the last."""
    if "transpose" not in kernel.words or not (kernel.inputs and kernel.outputs):
        return False
    old, new = kernel.inputs[0].shape or (), kernel.outputs[0].shape or ()
    return len(old) == len(new) > 2 and old[-1] == new[-1]
