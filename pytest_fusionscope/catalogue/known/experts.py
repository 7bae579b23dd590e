"""Mixture of experts: the router, moving tokens to the experts and back, and the expert MatMuls."""

from __future__ import annotations

from functools import partial

from pytest_fusionscope.catalogue.operands import (
    FLOATS,
    Need,
    caveat,
    dtype_in,
    floating,
    over_last_axis,
)
from pytest_fusionscope.catalogue.ready_made import Motif, ReadyMade, chips
from pytest_fusionscope.catalogue.structure import (
    Value,
    add,
    among,
    div,
    maybe,
    mul,
    op,
    shift,
)

_X = Value("x")
# A top-k over more than this is a sampler over a vocabulary.
_MOST_EXPERTS = 2048
_SCORES = op("sigmoid", _X).named("scores")
_BIASED = add(_SCORES, Value("bias"))
_CHOSEN = among("@gather", _SCORES, op("topk", _BIASED)).named("chosen")
_ORDER = op("sort", Value("experts")).named("order")

ENTRIES = (
    ReadyMade(
        "MoeGatingTopK",
        Motif(
            "sigmoid router",
            (div(_CHOSEN, maybe(shift, op("reducesum", _CHOSEN))),),
            lambda m: m.width("x") <= _MOST_EXPERTS and m.is_row_vector("bias", "x"),
            distinctive=True,
        ),
        (floating("x"),),
        "torch_npu.npu_moe_gating_top_k",
        chips("A3 A2"),
        backward=True,
        snippet="weights, experts, _ = torch_npu.npu_moe_gating_top_k(logits, k, bias=bias, norm_type=1)",
    ),
    ReadyMade(
        "MoeGatingTopKSoftmax",
        Motif(
            "softmax router",
            (op("topk", op("softmax", _X).named("softmax")),),
            lambda m: m.width("x") <= _MOST_EXPERTS,
        ),
        (
            floating("x"),
            over_last_axis("softmax", "the softmax"),
            Need(
                lambda m: m.size("result") // m.width("result") == m.size("x") // m.width("x"),
                "",
                "the top-k is not over the last axis",
            ),
            caveat("it does not return the whole softmax, which a balancing loss reads", lambda m: m.trains),
        ),
        "torch_npu.npu_moe_gating_top_k_softmax",
        chips("A3 A2"),
        backward=False,
        snippet="weights, experts, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, None, k)",
    ),
    ReadyMade(
        "MoeTokenPermute",
        Motif(
            "tokens to experts",
            (op("@gather", _X, maybe(partial(op, "floordiv"), _ORDER)),),
            lambda m: (
                len(m.shape("result")) == 2
                and m.shape("result") == (m.size("experts"), m.width("x"))
                and m.size("result") > m.size("x")
                and m.size("result") % m.size("x") == 0
            ),
            perhaps_beside=(op("sort", _ORDER),),
            returns=("order",),
        ),
        (floating("x"),),
        "torch_npu.npu_moe_token_permute",
        chips("A3 A2"),
        backward=True,
        snippet="tokens, order = torch_npu.npu_moe_token_permute(x, expert_ids)",
    ),
    ReadyMade(
        "MoeTokenUnpermute",
        Motif(
            "tokens from experts",
            (op("reducesum", mul(op("@gather", _X).named("rows"), Value("weights"))),),
            lambda m: (
                m.size("x") == m.size("rows") == m.size("weights") * m.width("x")
                and m.width("result") == m.width("x") > 1
            ),
        ),
        (floating("x"),),
        "torch_npu.npu_moe_token_unpermute",
        chips("A3 A2"),
        backward=True,
        snippet="y = torch_npu.npu_moe_token_unpermute(tokens, order, probs=weights)",
    ),
    ReadyMade(
        "GroupedMatmulFinalizeRouting",
        Motif("experts+routing", (op("moefinalizerouting", op("groupedmatmul").named("experts")),)),
        (
            caveat(
                "check that it takes unquantised experts", lambda m: m.inputs("experts")[0].dtype in FLOATS
            ),
        ),
        "torch_npu.npu_grouped_matmul_finalize_routing",
        chips("A3 A2"),
        backward=False,
        snippet="y = torch_npu.npu_grouped_matmul_finalize_routing(\n"
        "    x, weight, group_list, scale=scale, pertoken_scale=x_scale, logit=weights, row_index=rows\n)",
    ),
    ReadyMade(
        "GroupedMatmulAdd",
        Motif(
            "experts+accumulate",
            (add(op("groupedmatmul").named("experts"), Value("total")),),
            lambda m: m.trains and m.size("total") == m.size("experts"),
        ),
        (dtype_in("total", frozenset({"FLOAT"}), "added into an fp32 buffer"),),
        "torch_npu.npu_grouped_matmul_add",
        chips("A3 A2"),
        backward=None,
        snippet="main_grad = torch_npu.npu_grouped_matmul_add(main_grad, x, grad_output, group_list)",
    ),
)
