"""Results to compute once and keep: tables, masks, and whatever a recording shows to be constant."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.proofs import SAME_TENSOR
from pytest_fusionscope.analysis.proposals import Proposal, draft_at, removal, removal_at
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.families import in_families
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.table import Integers
from pytest_fusionscope.catalogue.operators import CUBE_FAMILIES, is_backward
from pytest_fusionscope.catalogue.snippets import Draft, bracketed, converted
from pytest_fusionscope.dataflow.graph import Graph, Members, connected_parts
from pytest_fusionscope.dataflow.likeness import data_inputs
from pytest_fusionscope.scope.operands import made_at, read_at, recorded_at

TABLE = removal("Compute the Cos and Sin tables once, not in every layer")
_MASK = removal("Build the mask once, and keep it")
_KEEP = removal("Keep the results that depend on no input")
_SAME_ANGLES = (
    "the angles must be the same in every layer, as positions are. Layers with other angles, such as a "
    "sliding window's, need tables of their own, even of the same size"
)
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
# Of the two tables, one may be finished while the other's kernels run between.
_REACH = 4
# A layer has self-attention, and may have cross-attention.
_MOST_ATTENTIONS_IN_A_LAYER = 2


def tables(view: BlockView) -> Iterator[Proposal | None]:
    graph = view.graph
    waves = (at for at, kernel in enumerate(graph.kernels) if not kernel.words.isdisjoint(_WAVES))
    chains = [_table(graph, at) for at in waves if _takes_angles(graph, at)]
    sines = _holding(graph, chains, {"sin"})
    for cosine in _holding(graph, chains, {"cos"}):
        # The two are launched one after the other, on angles of one shape.
        sine = next((s for s in sines if s[0] - cosine[-1] <= 1 and cosine[0] - s[-1] <= 1), None)
        site = tuple(sorted({*cosine, *(sine or ())}))
        if not sine or any(graph.facts[m].varying for m in site if m in graph.facts):
            continue
        repeats = {graph.facts[m].repeats_itself if m in graph.facts else None for m in (cosine[0], sine[0])}
        if False in repeats:
            continue
        s = draft_at(view, site)
        lines = [_table_line(graph, name, chain, s) for name, chain in (("cos", cosine), ("sin", sine))]
        if repeats != {True}:
            s.condition(_SAME_ANGLES)
        code = "\n".join(("# Before the layers, which all take these:", *lines))
        yield removal_at(view, TABLE, site, s, code, keeps_one=True)


def _table(graph: Graph, wave: int) -> Members:
    """A Cos or a Sin, with the Casts and the scalings that follow it and that nothing else reads between."""
    chain = [wave]
    while True:
        readers = [link for link in graph.outputs[chain[-1]] if link.usable and link.consumer < len(graph)]
        if (
            not readers
            or (len(readers) > 1 and readers[1].proven)
            or readers[0].consumer - chain[-1] > _REACH
        ):
            return tuple(chain)
        reader = graph.kernels[readers[0].consumer]
        tensors = sum((tensor.elements or 0) > 1 for _, tensor in data_inputs(reader))
        seen = read_at(graph, readers[0].consumer, readers[0].input_slot)
        is_helper = any(link.within_call for link in graph.outputs[readers[0].consumer])
        if (
            reader.words.isdisjoint({"cast", "mul"})
            or tensors > 1
            or is_helper
            or (seen and not seen.is_as_written)
        ):
            return tuple(chain)
        chain.append(readers[0].consumer)


def _table_line(graph: Graph, name: str, chain: Members, s: Draft) -> str:
    angles = read_at(graph, chain[0], 0)
    # The Sin most often reads the angles of the Cos, which are bound by then.
    is_other = angles and name == "sin" and not s.holds("angles", angles)
    code = f"{s.take('sin_angles' if is_other else 'angles', angles)}.{name}()"
    for member in chain[1:]:
        kernel, recorded = graph.kernels[member], recorded_at(graph, member)
        if "mul" not in kernel.words and kernel.inputs and kernel.outputs:
            code = converted(code, kernel.inputs[0].dtype, kernel.outputs[0].dtype)
        elif "mul" not in kernel.words:
            code = f"{bracketed(code)}.to({s.number('dtype', None, 'the dtype that the tables are cast to')})"
        elif recorded and len(recorded.inputs) > 1 and recorded.argument("other") is None:
            code += f" * {s.take('factor', min(recorded.inputs, key=lambda each: each.view.elements or 0))}"
        else:
            meaning = "the number by which the code multiplies both tables, such as YaRN's attention factor"
            code += f" * {s.number('factor', recorded and recorded.argument('other'), meaning)}"
    s.give(name, made_at(graph, chain[-1]))
    return f"{name} = {code}"


def masks(view: BlockView) -> Iterator[Proposal | None]:
    graph = view.graph
    # A triangle of zeros is no mask.
    fills = [
        at for at, k in enumerate(graph.kernels) if k.family is OpFamily.FILL and "zeroslike" not in k.words
    ]
    for part in _holding(graph, _chains(graph, fills, _MASK_WORDS), {"triu", "tril"}):
        constant = {graph.facts[m].constant if m in graph.facts else None for m in part}
        if False not in constant:
            s = draft_at(view, part)
            if None in constant:
                s.condition(SAME_TENSOR.format("these kernels read no activation"))
            yield removal_at(view, _MASK, part, s, _kept(graph, part, s))


def _kept(graph: Graph, site: Members, s: Draft) -> str:
    """The model's own lines compute the result, so it is right whatever they do."""
    read_later = [made_at(graph, member) for member in site if graph.needed_outside(member, site)]
    if all(read_later):
        s.give("y", tuple(filter(None, read_later)))
    s.condition(
        "compute must take every Python value that its lines use, such as a length, a position or a layer's "
        "type. Two results of one size may still differ, so each place needs a method of its own"
    )
    s.condition("nothing may change y in place")
    s.once(
        "# Move the lines that launch these kernels into a method, compute. Each module gets its own cache.\n"
        "self.compute = functools.lru_cache(maxsize=8)(self.compute)"
    )
    return "y = self.compute(*arguments)"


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
    follows = capture.steps.numbers[starts[1:]] == capture.steps.numbers[starts[:-1]]
    forward = capture.op.where(not is_backward(op) for op in capture.op.values)
    attentions, cubes = (
        np.diff(np.searchsorted(np.flatnonzero(in_families(capture.family, *families) & forward), starts))[
            follows
        ]
        for families in ((OpFamily.ATTENTION, OpFamily.SOFTMAX), (OpFamily.ATTENTION, *CUBE_FAMILIES))
    )
    apart = attentions[cubes > 0]
    return bool(len(apart)) and np.median(apart) <= _MOST_ATTENTIONS_IN_A_LAYER


def recorded_constants(view: BlockView, lost: set[int]) -> Iterator[Proposal]:
    graph = view.graph
    constant: set[int] = set()
    for position in sorted(graph.facts.keys() - lost - view.held):
        # A kernel that the recording lacks may bring live data in.
        is_explained = all(link.proven or not link.firm for link in graph.inputs[position])
        constant |= {position} if graph.facts[position].constant and is_explained else set()
    for part in connected_parts(sorted(constant), graph.links_within(constant)):
        if not any(graph.needed_outside(member, part) for member in part):
            continue
        sources = {each.source for member in part for each in graph.facts[member].operands}
        s = draft_at(view, part)
        if "parameter" in sources:
            s.condition("call self.compute.cache_clear() when the weights change")
        if "buffer" in sources:
            s.condition("call self.compute.cache_clear() if code outside the recorded step changes a buffer")
        s.condition("it saves nothing where a length or a position is new at each step, as in a decode")
        if proposal := removal_at(view, _KEEP, part, s, _kept(graph, part, s)):
            yield proposal
