"""Casts and changes of layout that are undone, or made twice."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.proofs import SAME_TENSOR, feeding, note_if_shared, note_unless_proven
from pytest_fusionscope.analysis.proposals import Proposal, draft_at, removal, removal_at
from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.catalogue.motifs.removals import ROUND_TRIP
from pytest_fusionscope.catalogue.operands import FLOATS
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.catalogue.snippets import MisfitError
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.scope.operands import made_at, read_at

_LAYOUT = removal("Keep the tensor in one layout, and drop the conversion there and back")
_CASTS = removal("Drop the Cast there and back")
_AGAIN = removal("Convert the tensor once, and reuse the result")
_UNDONE = (
    "the second conversion undoes the first, on the same tensor, "
    "and that nothing else reads the first's result"
)


def layout_round_trips(view: BlockView) -> Iterator[Proposal | None]:
    graph = view.graph
    for motif, site in chain.from_iterable(view.patterns.removals.values()):
        is_firm = all(link.firm for link in graph.links_within(site))
        if motif is not ROUND_TRIP or not is_firm or any(graph.needed_outside(m, site) for m in site[:-1]):
            continue
        gone = tuple(member for member in site if graph.kernels[member].family is OpFamily.LAYOUT)
        is_format = all("transdata" in graph.kernels[member].words for member in gone)
        if offer := _one_format(view, site, gone) if is_format else _no_transposes(view, site):
            yield offer


def _one_format(view: BlockView, site: Members, gone: Members) -> Proposal | None:
    """The framework launches these on its own, so only its switch removes them."""
    s = draft_at(view, ())
    note_unless_proven(s, view.graph, site, _UNDONE)
    s.condition("the switch changes the format of every tensor, and no value: measure the whole step")
    try:
        view.capture.backend.keep_one_format(view.graph.kernels[site[0]], s)
    except MisfitError:
        return None
    return removal_at(view, _LAYOUT, site, s, "", gone)


def _no_transposes(view: BlockView, site: Members) -> Proposal | None:
    graph, s = view.graph, draft_at(view, site)
    first, second, y = read_at(graph, site[0], 0), read_at(graph, site[-1], 0), made_at(graph, site[-1])
    if first and second and y:
        if _is_detached(graph, site) or not (x := _restored(first, second)):
            return None
        s.take("x", x)
        s.give("y", y)
        note_if_shared(s, graph, site)
    else:  # equal shapes do not prove that a permutation is restored
        s.condition(SAME_TENSOR.format(_UNDONE))
    return removal_at(view, _LAYOUT, site, s, "y = x  # with neither Transpose")


def _restored(first: RecordedTensor, second: RecordedTensor) -> RecordedTensor | None:
    """What `second`, a permuted view of a copy of `first`, is as a view of the memory of `first`."""
    copy = second.maker.result() if second.maker and second.maker.is_copy else None
    if not copy or copy.shape != first.shape or len(second.shape) != len(first.shape):
        return None
    original = dict(zip(zip(copy.shape, copy.view.strides, strict=True), first.view.strides, strict=True))
    axes = list(zip(second.shape, second.view.strides, strict=True))
    if not all(axis in original for axis in axes):
        return None
    restored = first.viewed(second.shape, [original[axis] for axis in axes])
    return restored if restored.view.is_contiguous else None


def cast_round_trips(view: BlockView) -> Iterator[Proposal | None]:
    graph = view.graph
    for position, kernel in enumerate(graph.kernels):
        for link in feeding(graph, position) if "cast" in kernel.words and kernel.outputs else ():
            first, site = graph.kernels[link.producer], link[:2]
            if not (
                "cast" in first.words and link.firm and first.inputs and first.outputs and kernel.outputs
            ):
                continue
            before, between = first.inputs[0], first.outputs[0]
            is_back = before.dtype == kernel.outputs[0].dtype and not graph.needed_outside(site[0], site)
            if not is_back or not (
                _holds_exactly(between, before) or {before.dtype, between.dtype} <= FLOATS
            ):
                continue
            read = read_at(graph, position, 0)
            if (
                _is_inside_a_call(graph, site)
                or _is_detached(graph, site)
                or (read and not read.is_as_written)
            ):
                continue
            s = draft_at(view, site)
            s.take("x", read_at(graph, site[0], 0))
            s.give("y", made_at(graph, position))
            note_unless_proven(s, graph, site, _UNDONE)
            if not _holds_exactly(between, before):
                s.condition("the first Cast rounds, so the values change without it")
            note_if_shared(s, graph, site)
            yield removal_at(view, _CASTS, site, s, "y = x  # not x.to(other).to(x.dtype)")


def _holds_exactly(wide: Tensor, narrow: Tensor) -> bool:
    """A Cast to integers or to eight bits is a quantiser, whose rounding is meant."""
    if narrow.dtype == "BOOL":
        return True
    return (wide.bytes or 0) > (narrow.bytes or 0) and ("INT" in wide.dtype) == ("INT" in narrow.dtype)


def _is_detached(graph: Graph, site: Members) -> bool:
    reads = (read_at(graph, member, 0) for member in site)
    return len({each.view.needs_gradient for each in reads if each}) > 1


def _is_inside_a_call(graph: Graph, site: Members) -> bool:
    """A recording shows that a call makes the conversion itself, where the model cannot drop it."""
    return any(member in graph.facts and graph.facts[member].is_helper for member in site)


def repeated_conversions(view: BlockView) -> Iterator[Proposal | None]:
    graph, earlier = view.graph, dict[object, int]()
    for position, kernel in enumerate(graph.kernels):
        facts = graph.facts.get(position)
        if kernel.words.isdisjoint({"cast", "transdata"}) or (facts and facts.changed_later):
            continue
        for link in feeding(graph, position):
            # A helper's conversion is made inside its call, where nobody can reuse it.
            if any(each.within_call for each in (*graph.outputs[position], link)):
                continue
            tensor = graph.tensor_read(position, link.input_slot) or (link.producer, link.output_slot)
            views = facts.operands[-1:] if facts else ()
            conversion = (
                tensor,
                *((each.offset, each.strides, each.needs_gradient) for each in views),
                kernel.op,
                kernel.outputs,
            )
            first = earlier.setdefault(conversion, position)
            if first == position or not link.firm or (facts and not view.held.isdisjoint((first, position))):
                continue
            s = draft_at(view, (first, position))
            s.take("converted", made_at(graph, first))
            s.give("y", made_at(graph, position))
            if not link.proven:
                same = "both conversions read one tensor, and nothing changes it or them in place"
                s.condition(SAME_TENSOR.format(same))
            code = "y = converted  # the result of the earlier conversion, kept in a variable"
            yield removal_at(view, _AGAIN, (position,), s, code)
