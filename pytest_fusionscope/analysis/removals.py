"""Work in a block that can be cached, folded or deleted, with no new kernel."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_fusionscope.analysis.attention_layouts import attention_layouts
from pytest_fusionscope.analysis.block_view import BlockView
from pytest_fusionscope.analysis.cacheable import masks, tables
from pytest_fusionscope.analysis.conversions import cast_round_trips, layout_round_trips, repeated_conversions
from pytest_fusionscope.analysis.folds import folds
from pytest_fusionscope.analysis.proofs import SAME_TENSOR, feeding, note_if_shared, note_unless_proven
from pytest_fusionscope.analysis.proposals import Proposal, draft_at, removal, removal_at
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.dataflow.graph import Graph, Link
from pytest_fusionscope.scope.operands import made_at, read_at, recorded_at

_ZEROS = removal("Stop adding a tensor of zeros")
# The backward pass of an empty part adds zeros to the others' gradient, and goes with the same edit.
_CAT = removal("Skip the cat that has only one part")
_IN_PLACE = removal("Update in place, with no copy back")
_BY_ONE, _PLUS_ZERO = removal("Skip the scaling by 1"), removal("Skip the addition of 0")
# For each operator, its sign and the number that changes nothing.
_NEUTRAL = {"mul": ("*", 1), "div": ("/", 1), "pow": ("**", 1), "add": ("+", 0), "sub": ("-", 0)}


def removals(view: BlockView) -> Iterator[Proposal]:
    """Where two share a kernel, the earlier one wins."""
    for find in (
        folds,
        tables,
        masks,
        _identities,
        _zeros,
        _lone_cats,
        _copies_back,
        layout_round_trips,
        cast_round_trips,
        repeated_conversions,
        attention_layouts,
    ):
        yield from filter(None, find(view))


def _identities(view: BlockView) -> Iterator[Proposal | None]:
    """Only a recording has the scalar. Inside a recognised operator, the kernel goes with the call."""
    graph = view.graph
    for position, facts in graph.facts.items():
        sign, neutral = _NEUTRAL.get(facts.operator, ("", None))
        if not sign or facts.scalar != neutral or facts.constant or position in view.held:
            continue
        # Autograd raises to the power of 1 of its own accord.
        if (facts.backward and facts.operator == "pow") or "rounding_mode" in facts.arguments:
            continue
        recorded = recorded_at(graph, position)
        x, y = recorded and recorded.inputs[0], made_at(graph, position)
        if x and y and (x.view.dtype, x.shape) == (y.view.dtype, y.shape):
            s = draft_at(view, (position,))
            s.take("x", x)
            s.give("y", y)
            s.number("number", neutral, "")
            s.condition("the saving needs the number to be the same in every layer and at every step")
            s.condition("nothing may change the result in place")
            code = f"y = x if number == {neutral} else x {sign} number"
            if x.maker and x.maker.name == "reciprocal":
                code = f"# torch runs 1 / t as t.reciprocal() * 1, so write t.reciprocal() for that.\n{code}"
            yield removal_at(view, _BY_ONE if neutral else _PLUS_ZERO, (position,), s, code)


def _zeros(view: BlockView) -> Iterator[Proposal | None]:
    graph = view.graph
    for position, kernel in enumerate(graph.kernels):
        if not ("add" in kernel.words and kernel.inputs and kernel.outputs):
            continue
        is_scaled = position in graph.facts and "axpy" in graph.facts[position].words
        if is_scaled or len({(t.dtype, t.elements) for t in (*kernel.inputs[:2], *kernel.outputs)}) > 1:
            continue
        for link in feeding(graph, position):
            site = (link.producer, position)
            if "zeroslike" in graph.kernels[link.producer].words and not graph.needed_outside(site[0], site):
                yield _adding_zeros(view, link)


def _adding_zeros(view: BlockView, link: Link) -> Proposal | None:
    graph, site = view.graph, link[:2]
    s = draft_at(view, site)
    s.take("x", read_at(graph, link.consumer, 1 - (link.input_slot or 0)))
    s.give("y", made_at(graph, link.consumer))
    facts = graph.facts.get(link.consumer)
    is_backward = facts.backward if facts else view.capture.trains
    if is_backward and view.capture.has_lone_cat and link.producer == link.consumer - 1:
        note_unless_proven(
            s, graph, site, "the backward pass's ZerosLike and Add are the empty part's gradient"
        )
        return removal_at(view, _CAT, site, s, "", follows=True)
    note_unless_proven(s, graph, site, "the Add reads these zeros, and that nothing writes into them first")
    if is_backward and not facts:
        s.condition("if autograd adds them, find the forward line that takes an empty slice, and skip that")
    note_if_shared(s, graph, site[1:])
    return removal_at(view, _ZEROS, site, s, "y = x  # not torch.zeros_like(x) + x")


def _is_lone_cat(kernel: Kernel) -> bool:
    return "tensormove" in kernel.words and kernel.launch.call == "Cat"


def _lone_cats(view: BlockView) -> Iterator[Proposal | None]:
    graph = view.graph
    for position in (at for at, kernel in enumerate(graph.kernels) if _is_lone_cat(kernel)):
        s, cat = draft_at(view, (position,)), recorded_at(graph, position)
        s.take("parts", cat and tuple(cat.inputs))
        s.give("y", made_at(graph, position))
        dim = s.number("dim", cat and cat.argument("dim", default=0), "the axis of the code's own cat")
        s.condition("the saving needs the other parts to be always empty, and nothing may change y in place")
        code = (
            "# parts is what the code joins, such as a RoPE's (rotated, rest).\n"
            "# An empty part that is left out has no backward pass either.\n"
            "filled = [part for part in parts if part.numel()]\n"
            f"y = filled[0] if len(filled) == 1 else torch.cat(parts, dim={dim})"
        )
        yield removal_at(view, _CAT, (position,), s, code)


def _copies_back(view: BlockView) -> Iterator[Proposal | None]:
    graph = view.graph
    for position, kernel in enumerate(graph.kernels):
        is_explicit = kernel.launch.call in ("Clone", "Contiguous", "Cat")
        if "tensormove" not in kernel.words or is_explicit:
            continue
        for link in feeding(graph, position):
            source = graph.kernels[link.producer]
            names = source.words & {"mul", "add", "sub", "div"} or {"add" for _ in source.words & {"axpy"}}
            overwrites = source.inputs and source.outputs and source.inputs[0] == source.outputs[0]
            if (
                names
                and overwrites
                and link.producer == position - 1
                and _goes_back(graph, link) is not False
            ):
                yield _in_place(view, link, min(names))


def _in_place(view: BlockView, link: Link, name: str) -> Proposal | None:
    graph, site = view.graph, link[:2]
    s, update = draft_at(view, site), recorded_at(graph, link.producer)
    other, keywords = "other", ""
    if update and _goes_back(graph, link):
        s.take("x", update.inputs[0])
        s.give("x", made_at(graph, link.consumer))
        number = update.argument("other")
        other = s.take("other", update.inputs[-1]) if number is None else s.number("other", number, "")
        for keyword, default in (("alpha", 1), ("rounding_mode", "")):
            if (value := update.argument(keyword, default=default)) != default:
                keywords += f", {keyword}={s.number(keyword, value, 'that of the code')}"
    else:
        s.condition(SAME_TENSOR.format("x is the first operand, and that the copy goes back to x"))
        if "axpy" in graph.kernels[link.producer].words:
            keywords = f", alpha={s.number('alpha', None, 'the factor of other')}"
    code = f"x.{name}_({other}{keywords})  # not x.copy_(x.{name}({other}{keywords}))"
    return removal_at(view, _IN_PLACE, site, s, code, gone=site[1:])


def _goes_back(graph: Graph, link: Link) -> bool | None:
    """None unless a recording shows both kernels."""
    source, copy = graph.facts.get(link.producer), graph.facts.get(link.consumer)
    if not (source and copy and source.operands and copy.operands):
        return None
    read, target = source.operands[0], copy.operands[0]
    is_same = (read.storage, read.offset, read.shape) == (target.storage, target.offset, target.shape)
    is_plain = source.operator in _NEUTRAL and all(
        each.storage != read.storage for each in source.operands[1:]
    )
    return (
        copy.operator == "copy" and is_same and is_plain and not graph.needed_outside(link.producer, link[:2])
    )
