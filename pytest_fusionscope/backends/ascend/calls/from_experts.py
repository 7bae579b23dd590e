"""Bringing the experts' rows back into the tokens' order, and summing them by their weights.

to_experts.py says what `order` and `places` are. Both calls here take `places`.
"""

from __future__ import annotations

import math
from dataclasses import replace

from pytest_fusionscope.backends.ascend.calls.indices import INDICES, inverted, row_index
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.backends.ascend.calls.to_experts import MOST_CHOICES
from pytest_fusionscope.catalogue.motifs.tracing import call_of
from pytest_fusionscope.catalogue.operands import Need, Operands, UnrecordedError, floating
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.recorded import RecordedTensor
from pytest_fusionscope.catalogue.snippets import Draft, called
from pytest_fusionscope.catalogue.structure import Value, add, either, mul, op

# A scatter's first operand is its target, which has the shape and the dtype of the rows.
_UNSORTED = either(
    op("@gather", Value("x")).named("gather"),
    op("scatterupdate indexcopy indexput", Value("x")).named("scatter"),
)
_SUM = op("reducesum", mul(_UNSORTED, Value("weights"))).named("sum")
# The `drop_pad_mode` in which `places` goes token by token. The default lists all first choices first.
TOKEN_BY_TOKEN = 2


def _is_a_weighted_sum(m: Operands) -> bool:
    moved = "gather" if m.has("gather") else "scatter"
    return (
        m.size("x") == m.size(moved) == m.size("weights") * m.width("x")
        and m.width("sum") == m.width("x") > 1
        and (not m.has("skip") or m.size("skip") == m.size("sum") == m.size("result"))
    )


def _summed_shape(m: Operands) -> tuple[int, ...]:
    total = m.recorded("sum")
    return total.inputs[0].shape if total and total.inputs else m.inputs("sum")[0].shape or ()


def _k(m: Operands) -> int:
    return math.prod(_summed_shape(m)[-2:-1])


def _sums_over_the_choices(m: Operands) -> bool:
    """They are the last axis but one of [tokens, k, hidden]."""
    shape, axes = _summed_shape(m), m["sum"].argument("dim")
    if axes is not None:
        return axes in ([-2], [len(shape) - 2])
    if math.prod(shape) != _k(m) * m.size("sum"):
        return False
    # With as many tokens as choices, the shapes do not show the axis.
    if _k(m) > 1 and _k(m) in shape[:-2]:
        raise UnrecordedError
    return True


def _is_a_permutation(index: RecordedTensor | None) -> bool:
    """The order that a sort gave, or its inverse as `inverse[order] = arange` makes it."""
    source = index and index.before_copies()
    if not (source and (maker := source.maker) and source.is_as_written):
        return False
    if maker.name == "sort":
        return source.view.writers[0][1] == INDICES
    values = maker.tensor("values")
    numbers = values and values.before_copies().maker
    is_counted = bool(numbers and numbers.name == "arange" and numbers.argument("start", default=0) == 0)
    return is_counted and _is_a_permutation(row_index(maker))


def _places(m: Operands, s: Draft) -> list[str]:
    """Binds the rows, the weights and the index. Returns the lines that come before the call."""
    move = call_of(m["gather"]) or call_of(m["scatter"])
    index = row_index(move) if move else None
    if move and (index is None or move.argument("accumulate")):
        s.refuse("it does not move whole rows")
    s.take("rows", m["x"] if m.has("gather") else m["scatter"].operand("source", "values"))
    if weights := m["weights"].seen:
        s.take("weights", weights.reshaped(-1, _k(m)))
    name = "places" if m.has("gather") else "order"
    s.take(name, index and index.reshaped(-1))
    if not _is_a_permutation(index):
        s.condition(f"{name} must name each row once")
    lines = ["# rows is [tokens * k, hidden], sorted by expert, and weights is [tokens, k]."]
    if m.has("gather"):
        return [
            *lines,
            "# places is the inverse of the order that sorted the rows, so rows[places] is in token order.",
            "# If you hold that order, places = order.argsort().",
        ]
    return [
        *lines,
        "# order sorted the rows. The call takes its inverse, which npu_moe_token_permute also gives.",
        inverted("places", "order"),
    ]


def _rows(m: Operands) -> tuple[str, str | None]:
    """As code, and the dtype of the result. A sum that the model keeps in fp32 must not be rounded."""
    if m["result"].dtype == "FLOAT" and m["x"].dtype not in (None, "FLOAT"):
        return "rows.float()", "FLOAT"
    return "rows", m["x"].dtype


def _token_unpermute(m: Operands, s: Draft) -> str:
    lines = _places(m, s)
    rows, dtype = _rows(m)
    s.give("y", m["result"], dtype)
    call = called("torch_npu.npu_moe_token_unpermute", rows, "places.int()", probs="weights")
    return "\n".join((*lines, f"y = {call}"))


def _finalize_routing(m: Operands, s: Draft) -> str:
    lines = _places(m, s)
    skip = "None"
    if m.has("skip"):
        seen = m["skip"].seen
        skip = s.take("skip", seen and seen.reshaped(-1, *seen.shape[-1:]))
        lines.append("# skip is what the sum is added to, as [tokens, hidden].")
    s.give("y", m["result"])
    arguments = "rows", skip, "None", "None", "weights", "places.int()", "None"
    call = called("torch_npu.npu_moe_finalize_routing", *arguments, drop_pad_mode=str(TOKEN_BY_TOKEN))
    return "\n".join((*lines, "# drop_pad_mode=2 reads places token by token.", f"y = {call}"))


def _has_one_dtype(m: Operands) -> bool:
    return len({m.dtype(name) for name in ("x", "weights", "skip", "result") if m.has(name)}) == 1


_MOTIF = Motif(
    "tokens from experts",
    # With fp32 weights the sum is in fp32, and a Cast brings it back to the rows' dtype.
    (op("cast", _SUM).named("cast"), _SUM),
    lambda m: _is_a_weighted_sum(m) and (not m.has("cast") or m.dtype("cast") == m.dtype("x")),
)
_NEEDS = (
    floating("x"),
    Need(
        _sums_over_the_choices,
        "the sum must be over k, of rows that are viewed as [tokens, k, hidden]",
        "the rows are not summed as [tokens, k, hidden]",
    ),
    Need(
        lambda m: m.width("weights") == 1,
        "each row must have one weight",
        "a row has more than one weight",
    ),
)
_FINALIZE_ROUTING = ReadyMade(
    "MoeFinalizeRoutingV2",
    _MOTIF,
    (*_NEEDS, Need(_has_one_dtype, "all must have one dtype", "the rows and the weights differ in dtype")),
    "torch_npu.npu_moe_finalize_routing",
    chips("950 A3 A2"),
    backward=False,
    write=_finalize_routing,
    since=release("6.0.0"),
)

ENTRIES = (
    replace(
        _FINALIZE_ROUTING,
        motif=Motif(
            "tokens from experts+Add",
            (add(_SUM, Value("skip")),),
            # Otherwise the sum alone has a call, and a near miss here would say nothing.
            lambda m: not m.trains and _is_a_weighted_sum(m) and _has_one_dtype(m),
        ),
    ),
    _FINALIZE_ROUTING,
    ReadyMade(
        "MoeTokenUnpermute",
        _MOTIF,
        (*_NEEDS, Need(lambda m: _k(m) <= MOST_CHOICES, "", "a token has over 512 experts")),
        "torch_npu.npu_moe_token_unpermute",
        chips("A3 A2"),
        backward=True,
        write=_token_unpermute,
        since=release("7.1.0"),
    ),
)
