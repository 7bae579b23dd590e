"""Sorting the tokens by expert.

A choice is one token's use of one expert, numbered token by token. `order` lists the choices by expert, and
`places` is its inverse: the row that each choice gets.
"""

from __future__ import annotations

from pytest_fusionscope.backends.ascend.calls.indices import (
    INDICES,
    VALUES,
    inverted,
    is_read_outside,
    is_result,
    row_index,
)
from pytest_fusionscope.backends.ascend.calls.releases import release
from pytest_fusionscope.catalogue.motifs.tracing import call_of
from pytest_fusionscope.catalogue.operands import Need, Operands, caveat, floating, no_bf16_on_310p
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.snippets import Draft, called
from pytest_fusionscope.catalogue.structure import Value, op

MOST_CHOICES = 512
_MOST_EXPERTS = 10240
_ROUTERS = ("topk", "npu_moe_gating_top_k", "npu_moe_gating_top_k_softmax")
_ORDER = op("sort", Value("experts")).named("order")
_TOKENS = op("floordiv floordivide truncatediv div", _ORDER).named("tokens")
_SHAPES = "# x is [tokens, hidden], and experts is [tokens, k]. rows is x[order // k]."


def _k(m: Operands) -> int:
    return m.size("result") // m.size("x")


def _expert_count(m: Operands) -> int | None:
    """Known if a recording shows the router that chose them."""
    seen = m["experts"].seen
    router = seen and seen.before_copies().maker
    if router and router.name in _ROUTERS and router.inputs and router.inputs[0].shape:
        return router.inputs[0].shape[-1]
    return None


def _check(m: Operands, s: Draft) -> None:
    sort, division, gather = (call_of(m[name]) for name in ("order", "tokens", "result"))
    if any(m[name].argument("descending") for name in ("order", "inverse")):
        s.refuse("a sort is descending")
    if sort and len(sort.inputs[0].shape) != 1:
        s.refuse("the choices are not sorted as one list")
    if sort and "int" not in sort.inputs[0].before_copies().view.dtype:
        s.refuse("the sort's keys are not the numbers of experts")
    if not sort and "INT" not in (m["experts"].dtype or "INT"):
        s.condition("the sort's keys must be the numbers of the experts, though they are held as floats")
    if gather and not row_index(gather):
        s.refuse("it does not gather whole rows")
    for reader in (division, call_of(m["inverse"])):
        if sort and reader and not is_result(reader.inputs[0], sort, INDICES):
            s.refuse("the rows do not follow the sort's order")
    divisor = m["tokens"].argument("other")
    if divisor is None or not m["x"].shape or not m["result"].shape:
        s.condition("the sort must be ascending, and its order divided by k")
    elif divisor != _k(m):
        s.refuse("the order is not divided by the number of experts for each token")
    inverse = m.recorded("inverse")
    if inverse and is_read_outside(m, inverse, VALUES):
        s.refuse("the model reads the second sort's values, which the call does not return")


def _is_read(m: Operands, name: str, slot: int) -> bool:
    """Without a recording it may be."""
    recorded = m.recorded(name)
    return recorded is None or is_read_outside(m, recorded, slot)


def _bind(m: Operands, s: Draft) -> None:
    _check(m, s)
    x, experts = m["x"].seen, m["experts"].seen
    if x and x.shape and experts:
        s.take("experts", experts.reshaped(x.shape[0], -1))
    s.give("rows", m["result"], m["x"].dtype)


def _needs_the_order(m: Operands) -> bool:
    return _is_read(m, "order", INDICES) or _is_read(m, "order", VALUES) or _is_read(m, "tokens", 0)


def _from_the_order(m: Operands, s: Draft) -> list[str]:
    """What else the model took from its sort."""
    lines = ["order = order.long()"]
    s.give("order", m["order"].output(INDICES))
    if not m.recorded("order"):
        lines.append("# Only if your code reads them:")
    if _is_read(m, "order", VALUES):
        s.give("sorted_experts", m["order"].output(VALUES))
        lines.append("sorted_experts = experts.flatten()[order]")
    if _is_read(m, "tokens", 0):
        s.give("token_ids", m["tokens"].output(0))
        lines.append("token_ids = order // experts.shape[1]")
    return lines


def _places_as_the_model_has_them(m: Operands, s: Draft) -> list[str]:
    if not m.has("inverse"):
        return []
    s.give("places", m["inverse"].output(INDICES))
    return ["places = places.long()  # as argsort gives them. The other MoE calls take them as int32"]


def _init_routing(m: Operands, s: Draft) -> str:
    _bind(m, s)
    count = s.number("expert_count", _expert_count(m), "the number of experts, which every id must be below")
    gives_the_order = _needs_the_order(m) or not m.has("inverse")
    call = called(
        "torch_npu.npu_moe_init_routing_v2",
        "x",
        "experts.int()",
        expert_num=count,
        active_expert_range=f"[0, {count}]",
        expert_tokens_num_flag="True",
        row_idx_type="1" if gives_the_order else "0",
    )
    lines = [_SHAPES, "# ends has the row after each expert's last, as npu_grouped_matmul takes them."]
    if gives_the_order:
        lines.append(f"rows, order, ends, _ = {call}")
        lines += [inverted("places", "order")] if m.has("inverse") else []
        lines += _from_the_order(m, s)
    else:
        lines += ["# places is the inverse of that order.", f"rows, places, ends, _ = {call}"]
    return "\n".join((*lines, *_places_as_the_model_has_them(m, s)))


def _token_permute(m: Operands, s: Draft) -> str:
    _bind(m, s)
    experts = "experts" if m["experts"].dtype in ("INT32", "INT64") else "experts.int()"
    lines = [
        _SHAPES,
        "# places is the inverse of that order, and is what npu_moe_token_unpermute takes.",
        f"rows, places = {called('torch_npu.npu_moe_token_permute', 'x', experts)}",
    ]
    if _needs_the_order(m):
        lines += [inverted("order", "places"), *_from_the_order(m, s)]
    return "\n".join((*lines, *_places_as_the_model_has_them(m, s)))


_MOTIF = Motif(
    "tokens to experts",
    (op("@gather", Value("x"), _TOKENS),),
    lambda m: (
        len(m.shape("result")) == 2
        and m.shape("result") == (m.size("experts"), m.width("x"))
        and m.size("result") >= m.size("x")
        and m.size("result") % m.size("x") == 0
    ),
    perhaps_beside=(op("sort", _ORDER).named("inverse"),),
    returns=("order", "tokens", "inverse"),
)
_NEEDS = (
    floating("x"),
    caveat(
        "drop the model's own sort: the call may order an expert's rows otherwise, so use its results only"
    ),
)

ENTRIES = (
    ReadyMade(
        "MoeInitRoutingV3",
        _MOTIF,
        (
            *_NEEDS,
            no_bf16_on_310p("x"),
            Need(lambda m: (_expert_count(m) or 0) <= _MOST_EXPERTS, "", "there are over 10,240 experts"),
        ),
        "torch_npu.npu_moe_init_routing_v2",
        chips("950 A3 A2 310P"),
        backward=False,
        write=_init_routing,
        # It must be told the number of experts. Where a recording does not show it, the other call is surer.
        variant=lambda m: not m.trains and bool(_expert_count(m) or not call_of(m["order"])),
        since=release("7.0.0"),
    ),
    ReadyMade(
        "MoeTokenPermute",
        _MOTIF,
        (*_NEEDS, Need(lambda m: _k(m) <= MOST_CHOICES, "", "a token has over 512 experts")),
        "torch_npu.npu_moe_token_permute",
        chips("A3 A2"),
        backward=True,
        write=_token_permute,
        since=release("7.1.0"),
    ),
)
