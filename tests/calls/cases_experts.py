"""Routers, and the tokens' way to the experts and back."""

from calling import HALF, WIDE, case, constant, near_miss, tensor, torch

TOKENS, EXPERTS, K, HIDDEN = 24, 16, 3, 64


@case(
    "npu_moe_gating_top_k_softmax",
    "softmax router",
    each={
        "": {},
        "from bf16": {"dtype": HALF, "asks": "often tie"},
        "back to bf16": {"dtype": HALF, "result": HALF},
        "with a batch axis": {"tokens": (2, 12)},
    },
)
def softmax_router(dtype=WIDE, result=WIDE, tokens=(TOKENS,), axis=-1, k=K, experts=EXPERTS, **options):
    logits = tensor(*tokens, experts, dtype=dtype)

    def step():
        weights, chosen = logits.softmax(axis, dtype=WIDE).topk(k, **options)
        return weights.to(result), chosen

    return step


near_miss(
    "npu_moe_gating_top_k_softmax",
    each={
        "over the tokens": {"axis": 0, "pattern": "softmax is not over the last axis"},
        "for each expert": {"dim": 0, "k": TOKENS, "pattern": "top-k is not over the last axis"},
        "the smallest": {"largest": False, "pattern": "smallest"},
        "too many": {"k": 1025, "experts": 2048, "pattern": "over 1,024"},
        "training": {"trains": True, "pattern": "no derivative"},
    },
)(softmax_router)


def best_groups(merits, best, fill, groups=4, interleaved=False):
    grouped = merits.view(TOKENS, groups, -1)
    of_groups = grouped.topk(best, dim=-1)[0].sum(dim=-1) if best > 1 else grouped.amax(dim=-1)
    chosen = torch.topk(of_groups, k=2, dim=-1, sorted=False)[1]
    marks = torch.zeros_like(of_groups).scatter_(1, chosen, 1)
    size = EXPERTS // groups
    mask = (
        marks.unsqueeze(1).expand(-1, size, -1) if interleaved else marks.unsqueeze(-1).expand(-1, -1, size)
    )
    return merits.masked_fill(~mask.reshape(TOKENS, EXPERTS).bool(), fill)


@case(
    "npu_moe_gating_top_k",
    "sigmoid router",
    each={
        "": {"says": "routed_scaling_factor=2.5, eps=0.25"},
        "training": {"trains": True, "says": "out_flag=True"},
        "the release of its derivative": {"trains": True, "says": "release 26.1.0"},
        "no eps and no factor": {"eps": 0, "factor": 1},
        "no bias": {"has_bias": False},
        "the top-k's own values": {"has_bias": False, "gathers": False},
        "from bf16": {"dtype": HALF},
        "groups by their best two": {"best": 2, "says": "group_select_mode=1"},
        "groups by their best": {"best": 1, "says": "group_select_mode=0"},
        "groups in training": {"best": 2, "trains": True},
        "groups masked with 0": {"best": 2, "fill": 0.0},
    },
)
def sigmoid_router(
    eps=0.25, factor=2.5, has_bias=True, gathers=True, dtype=WIDE, best=0, fill=-torch.inf, also=None, **mask
):
    logits, bias = tensor(TOKENS, EXPERTS, dtype=dtype), constant(EXPERTS, size=0.2).abs()

    def step():
        scores = logits.float().sigmoid()
        merits = scores + bias if has_bias else scores
        merits = best_groups(merits, best, fill, **mask) if best else merits
        values, chosen = torch.topk(merits, k=K, dim=-1, sorted=False)
        weights = scores.gather(1, chosen) if gathers else values
        total = weights.sum(dim=-1, keepdim=True)
        weights = weights / (total + eps if eps else total)
        weights = weights * factor if factor != 1 else weights
        return weights, chosen, *([{"scores": scores, "values": values}[also].cumsum(0)] if also else [])

    return step


near_miss(
    "npu_moe_gating_top_k",
    each={
        "a balancing loss": {"also": "scores", "trains": True, "pattern": "does not return"},
        "the biased scores": {"also": "values", "pattern": "top-k's own values"},
        "groups by their best three": {"best": 3, "pattern": "best two"},
        "groups of two": {"best": 1, "groups": 8, "pattern": "over 2 experts"},
        "a mask across the groups": {"best": 2, "interleaved": True, "pattern": "does not spread"},
    },
)(sigmoid_router)


@case(
    "npu_moe_init_routing_v2",
    "tokens to experts",
    each={
        "as in transformers": {"reads": ("order", "sorted")},
        "only the inverse": {"reads": ("inverse",), "says": "row_idx_type=0"},
        "both permutations": {"reads": ("order", "inverse", "tokens")},
        "sorted as floats": {"reads": ("order", "sorted"), "key": WIDE},
        "from an unseen router": {
            "offered": "npu_moe_token_permute",
            "routes": False,
            "needs_recording": True,
        },
        "in training": {"offered": "npu_moe_token_permute", "trains": True, "reads": ("order", "sorted")},
        "the inverse in training": {
            "offered": "npu_moe_token_permute",
            "trains": True,
            "reads": ("inverse",),
        },
    },
)
def to_experts(reads=("order",), key=torch.int64, divisor=K, routes=True, **options):
    x, logits = tensor(TOKENS, HIDDEN, dtype=HALF), constant(TOKENS, EXPERTS)
    given = logits.topk(K).indices

    def step():
        chosen = logits.topk(K).indices if routes else given
        by_expert, order = torch.sort(chosen.reshape(-1).to(key), **options)
        tokens = order // divisor
        rows = x[tokens]
        made = {"order": order, "sorted": by_expert, "tokens": tokens}
        return rows, *(made[name] if name in made else order.argsort() for name in reads)

    return step


near_miss(
    "npu_moe_init_routing_v2",
    each={
        "descending": {"descending": True, "pattern": "descending"},
        "another divisor": {"divisor": K + 1, "pattern": "not divided by"},
    },
)(to_experts)


@near_miss("npu_moe_token_permute", "not the numbers of experts")
def sorted_by_scores():
    x, scores = tensor(TOKENS, HIDDEN, dtype=HALF), constant(TOKENS, K)
    return lambda: x[scores.flatten().argsort() // K]


@near_miss("npu_moe_token_permute", trains=True)
def bias_of_each_row():
    """As in GPT-OSS. It gathers by the sorted experts, and not by their order."""
    biases, logits = tensor(8, HIDDEN), constant(TOKENS, 8)
    return lambda: biases[logits.topk(K).indices.flatten().sort().values]


@case(
    "npu_moe_token_unpermute",
    "tokens from experts",
    each={
        "with fp32 weights": {"says": "unpermute(rows, places"},
        "a sum that stays in fp32": {"result": WIDE, "says": "rows.float()"},
        # So short a step has the backward pass's Cast of the rows close by, and the shapes fit both.
        "fp32 weights in training": {"trains": True, "needs_recording": True},
        "by index_select": {"trains": True, "way": "select", "dtype": WIDE},
        "by index_copy": {"trains": True, "way": "copy", "weights": HALF, "says": "places[order] ="},
        "by assignment": {"way": "assign"},
        "as many tokens as choices": {"tokens": K},
        "in one dtype": {"offered": "npu_moe_finalize_routing", "weights": HALF, "says": "drop_pad_mode=2"},
        "with shared experts": {
            "offered": "npu_moe_finalize_routing",
            "pattern": "tokens from experts+Add",
            "weights": HALF,
            "adds": True,
            "says": "rows, skip,",
        },
    },
)
def from_experts(dtype=HALF, weights=WIDE, result=None, way="index", tokens=TOKENS, adds=False, axis=1):
    rows, probs = tensor(tokens * K, HIDDEN, dtype=dtype), tensor(tokens, K, dtype=weights)
    order, shared = torch.randperm(tokens * K), tensor(2, tokens // 2, HIDDEN, dtype=dtype)
    inverse = order.argsort()

    def assigned():
        unsorted = torch.empty_like(rows)
        unsorted[order] = rows
        return unsorted

    ways = {
        "index": lambda: rows[inverse],
        "select": lambda: rows.index_select(0, inverse),
        "copy": lambda: torch.empty_like(rows).index_copy_(0, order, rows),
        "assign": assigned,
    }

    def step():
        weighted = ways[way]().view(tokens, K, HIDDEN) * probs.unsqueeze(-1)
        y = weighted.sum(dim=axis).to(result or dtype)
        return y.view(shared.shape) + shared if adds else y

    return step


near_miss(
    "npu_moe_token_unpermute",
    "not summed as",
    each={"over the tokens": {"axis": 0}, "over as many tokens": {"axis": 0, "tokens": K}},
)(from_experts)
