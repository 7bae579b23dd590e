"""Results to compute once and keep: tables, masks, and whatever a recording shows to be constant."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.offers import Offer, offer_at, removal
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.families import in_families
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.catalogue.operators import CUBE_FAMILIES, is_backward
from pytest_fusionscope.dataflow.graph import Graph, Members, connected_parts
from pytest_fusionscope.dataflow.likeness import data_inputs

TABLE = removal(
    "Compute the Cos and Sin tables once, not in every layer",
    "cos, sin = freqs.cos().to(dtype), freqs.sin().to(dtype)  # once, before the layers\n"
    "for layer in layers:\n    x = layer(x, cos, sin)",
)
_MASK = removal(
    "Build the mask once, and keep it",
    'self.register_buffer("mask", torch.ones(length, length, dtype=torch.bool).triu(1), persistent=False)',
)
_KEEP = removal(
    "Keep the results that depend on no input",
    "@functools.cache  # one for each size\ndef table(length):\n    return ...  # what these kernels compute",
)
_SAME_ANGLES = "the angles must be the same in every layer, as positions are"
_ONE_STAYS = "the figure counts every site; one site's time stays unless the tables are kept between steps"
# Without a recording, a chain from a fill is followed through these alone. Anything else may read live data.
_MASK_WORDS = frozenset(
    {
        "triu",
        "tril",
        "cast",
        "mul",
        "sub",
        "rsub",
        "logicalnot",
        "maskedfill",
        "select",
        "broadcastto",
        "less",
        "greater",
    }
)
_WAVES = frozenset({"cos", "sin"})
_TABLE_WORDS = frozenset({"cast", "mul", "@layout", "@assemble", "@slice", "repeatinterleave"})
# A layer has self-attention, and may have cross-attention.
_MOST_ATTENTIONS_IN_A_LAYER = 2


def tables_and_masks(view: BlockView) -> Iterator[Offer]:
    graph = view.graph
    trigonometric = (at for at, kernel in enumerate(graph.kernels) if not kernel.words.isdisjoint(_WAVES))
    waves = _chains(graph, [at for at in trigonometric if _takes_angles(graph, at)], _TABLE_WORDS)
    sines = _holding(graph, waves, {"sin"})
    for cosine in _holding(graph, waves, {"cos"}):
        # The two are launched one after the other, on angles of one shape.
        beside = (s for s in sines if s == cosine or (s[0] - cosine[-1] <= 1 and cosine[0] - s[-1] <= 1))
        if sine := next(beside, None):
            site = tuple(sorted({*cosine, *sine}))
            repeats = {graph.facts[m].repeats_itself if m in graph.facts else None for m in site}
            if False not in repeats:
                yield offer_at(view, TABLE, site, None, [*[_SAME_ANGLES] * (repeats != {True}), _ONE_STAYS])
    # A triangle of zeros is no mask.
    fills = [
        at for at, k in enumerate(graph.kernels) if k.family is OpFamily.FILL and "zeroslike" not in k.words
    ]
    for part in _holding(graph, _chains(graph, fills, _MASK_WORDS), {"triu", "tril"}):
        constant = {graph.facts[m].constant if m in graph.facts else None for m in part}
        conditions = ["nothing may write to the mask; keep one for each size"]
        conditions += ["confirm that these kernels read no activation: a capture has no tensor ids"] * (
            None in constant
        )
        if False not in constant:
            yield offer_at(view, _MASK, part, None, conditions)


def _takes_angles(graph: Graph, position: int) -> bool:
    """Angles may be an outer product of positions and frequencies, but are no projection's result."""
    makers = (graph.kernels[link.producer] for link in graph.inputs[position] if link.firm)
    return not any(map(_is_projection, makers))


def _is_projection(kernel: Kernel) -> bool:
    return kernel.is_cube and all(1 not in (each.shape or ())[-2:] for each in (kernel.inputs or ())[:2])


def _chains(graph: Graph, starts: list[int], words: frozenset[str]) -> list[Members]:
    """From these kernels on, through those that read nothing else."""
    inside = set(starts)
    for position in range(min(starts, default=len(graph)), len(graph)):
        kernel = graph.kernels[position]
        if kernel.words.isdisjoint(words):
            continue
        fed = {link.input_slot for link in graph.inputs[position] if link.producer in inside and link.usable}
        wanted = fed and {slot for slot, tensor in data_inputs(kernel) if (tensor.elements or 0) > 1}
        if wanted and fed >= wanted:
            inside.add(position)
    return connected_parts(sorted(inside), (link for link in graph.links_within(inside) if link.usable))


def _holding(graph: Graph, parts: list[Members], words: set[str]) -> list[Members]:
    return [part for part in parts if any(graph.kernels[member].words & words for member in part)]


def is_built_in_each_layer(capture: Capture, starts: Integers) -> bool:
    """Tables a whole model apart are for other positions, and tables with no Cube between are two tables."""
    starts = np.sort(starts)
    follows = capture.step_numbers[starts[1:]] == capture.step_numbers[starts[:-1]]
    forward = capture.op.where(not is_backward(op) for op in capture.op.values)
    attentions, cubes = (
        np.diff(np.searchsorted(np.flatnonzero(in_families(capture.family, *families) & forward), starts))[
            follows
        ]
        for families in ((OpFamily.ATTENTION, OpFamily.SOFTMAX), (OpFamily.ATTENTION, *CUBE_FAMILIES))
    )
    apart = attentions[cubes > 0]
    return bool(len(apart)) and np.median(apart) <= _MOST_ATTENTIONS_IN_A_LAYER


def recorded_constants(view: BlockView, lost: set[int]) -> Iterator[Offer]:
    graph = view.graph
    constant: set[int] = set()
    for position in sorted(graph.facts.keys() - lost - view.held):
        # A kernel that the recording lacks may bring live data in.
        is_explained = all(link.proven or not link.firm for link in graph.inputs[position])
        constant |= {position} if graph.facts[position].constant and is_explained else set()
    for part in connected_parts(sorted(constant), graph.links_within(constant)):
        sources = {each.source for member in part for each in graph.facts[member].operands}
        conditions = [
            "it must be built again when a length, a position or another Python number that goes into it "
            "changes, as at each token of a decode",
            *["it must be built again when the weights change"] * ("parameter" in sources),
            *["it must be built again if code outside the recorded step changes a buffer"]
            * ("buffer" in sources),
        ]
        yield offer_at(view, _KEEP, part, None, conditions)
