"""Attention that is written out, and the Transposes round an attention kernel."""

import math

from torch.nn import functional as F

from calling import HALF, WIDE, case, constant, near_miss, npu, tensor, torch, weight

BATCH, HEADS, QUERIES, KEYS, SIZE = 2, 4, 32, 96, 48
SCALE, INFERENCE, TRAINING = 0.11, "npu_fused_infer_attention_score", "npu_fusion_attention"


def operands(dtype=WIDE, queries=QUERIES, value_size=SIZE):
    sizes = ((queries, SIZE), (KEYS, SIZE), (KEYS, value_size))
    return [tensor(BATCH, HEADS, *each, dtype=dtype, size=1.5) for each in sizes]


def hidden(*shape):
    """Every query sees the first key."""
    return (torch.rand(*shape) < 0.4).index_fill(-1, torch.tensor(0), False)


def added(mask, dtype):
    return torch.zeros(mask.shape, dtype=dtype).masked_fill(mask, torch.finfo(dtype).min)


class Terms:
    def __init__(self, dtype, queries):
        self.dtype, self.mask = dtype, hidden(BATCH, 1, queries, KEYS)
        self.padding, self.by_head = hidden(BATCH, 1, 1, KEYS), hidden(BATCH, HEADS, 1, KEYS)
        self.keep = ~self.mask
        self.bias, self.flat = (
            constant(1, HEADS, queries, KEYS, dtype=dtype),
            constant(queries, KEYS, dtype=dtype),
        )


LOGITS = {
    "scaled": lambda s, t: s * SCALE,
    "divided": lambda s, t: s / math.sqrt(SIZE),
    "mask": lambda s, t: s * SCALE + added(t.mask, t.dtype),
    "padding": lambda s, t: s * SCALE + added(t.padding, t.dtype),
    "filled": lambda s, t: (s * SCALE).masked_fill(t.mask, -math.inf),
    "filled by head": lambda s, t: (s * SCALE).masked_fill(t.by_head, -math.inf),
    "where": lambda s, t: torch.where(t.keep, s * SCALE, -1e9),
    "bias": lambda s, t: s * SCALE + t.bias,
    "flat bias": lambda s, t: s * SCALE + t.flat,
    "bias and mask": lambda s, t: (s * SCALE + t.bias).masked_fill(t.mask, -math.inf),
    "bias, then scale": lambda s, t: (s + t.bias) * SCALE,
    "clamped": lambda s, t: (s * SCALE + added(t.mask, t.dtype)).clamp(min=torch.finfo(t.dtype).min),
}


def by_hand(logits):
    exp = (logits - logits.amax(-1, keepdim=True)).exp()
    return exp / exp.sum(-1, keepdim=True)


def in_fp32(logits):
    return logits.softmax(-1, dtype=WIDE).to(logits.dtype)


@case(
    TRAINING,
    "attention",
    each={
        **{f"{name} in training": {"logits": name, "trains": True} for name in LOGITS if name != "flat bias"},
        **{
            f"{name} in bf16": {"logits": name, "dtype": HALF, "offered": INFERENCE}
            for name in ("scaled", "mask", "padding", "filled", "where")
        },
        "a decode": {"logits": "padding", "dtype": HALF, "queries": 1, "offered": INFERENCE},
        "a mask for each head": {"logits": "filled by head", "dtype": HALF},
        "a bias in bf16": {"logits": "bias", "dtype": HALF, "says": "bias / scale"},
        "a bias for all heads": {"logits": "flat bias", "unless": "must hold only 0"},
        "narrower values": {"logits": "mask", "dtype": HALF, "value_size": 32},
        "softmax by hand": {"logits": "mask", "softmax": by_hand},
        "in fp32": {"logits": "scaled", "offered": "scaled_dot_product_attention"},
        "on an A3": {"logits": "mask", "chip": "A3", "trains": True},
    },
)
def attention(logits, dtype=WIDE, softmax=in_fp32, **sizes):
    (q, k, v), terms = operands(dtype, **sizes), Terms(dtype, sizes.get("queries", QUERIES))
    return lambda: softmax(LOGITS[logits](q @ k.mT, terms)) @ v


@case(TRAINING, "attention", each={"alibi": {"beta": 1.0}, "doubled": {"beta": 2.0}})
def with_baddbmm(beta):
    q, k, v = (each.flatten(0, 1) for each in operands())
    alibi, mask = constant(BATCH * HEADS, 1, KEYS), hidden(BATCH, 1, QUERIES, KEYS)

    def step():
        scores = alibi.baddbmm(q, k.mT, beta=beta, alpha=SCALE).unflatten(0, (BATCH, HEADS))
        return (scores + added(mask, WIDE)).softmax(-1).flatten(0, 1).bmm(v)

    return step


@case(
    TRAINING,
    "attention",
    says="sink=",
    each={"": {}, "in bf16": {"dtype": HALF}, "training": {"trains": True, "needs_recording": True}},
)
def with_sinks(dtype=WIDE):
    (q, k, v), terms, sinks = operands(dtype), Terms(dtype, QUERIES), weight(HEADS, dtype=dtype, size=3)

    def step():
        column = sinks.reshape(1, -1, 1, 1).expand(BATCH, -1, QUERIES, -1)
        logits = torch.cat([LOGITS["mask"](q @ k.mT, terms), column], dim=-1)
        return (logits - logits.max(dim=-1, keepdim=True).values).softmax(-1)[..., :-1] @ v

    return step


@case(
    INFERENCE,
    "attention",
    each={
        "": {"says": "inner_precise=2"},
        "in fp32": {"dtype": WIDE, "offered": "scaled_dot_product_attention"},
    },
)
def torchs_own_fallback(dtype=HALF):
    """One query sees no key at all."""
    (q, k, v), keep = operands(dtype), ~hidden(BATCH, 1, QUERIES, KEYS)
    keep[0, 0, 3] = False

    def step():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, keep, scale=SCALE)

    return step


@near_miss(
    TRAINING,
    each={
        "a learnt bias": {"code": lambda s, w: (s + w).softmax(-1), "trains": True, "pattern": "learnt"},
        "over the queries": {"code": lambda s, w: s.softmax(-2), "pattern": "last axis"},
        "a real clamp": {"code": lambda s, w: s.clamp(-5, 5).softmax(-1), "pattern": "clamped"},
        "a mask that fills in 0": {
            "code": lambda s, w: s.masked_fill(w > 0, 0).softmax(-1),
            "pattern": "has weight",
        },
    },
)
def not_attention(code):
    (q, k, v), w = operands(), weight(HEADS, QUERIES, KEYS)
    return lambda: code(q @ k.mT * SCALE, w) @ v


@near_miss(TRAINING, "does not return")
def probabilities_that_are_returned():
    q, k, v = operands()
    return lambda: ((weights := (q @ k.mT * SCALE).softmax(-1)) @ v, weights)


@case(
    "npu_scaled_masked_softmax",
    "scale+mask+Softmax",
    each={"": {}, "training": {"trains": True}, "where": {"logits": "where", "unless": "True where"}},
)
def masked_softmax(logits="filled"):
    scores, terms = tensor(BATCH, HEADS, QUERIES, KEYS, size=9), Terms(WIDE, QUERIES)
    return lambda: LOGITS[logits](scores, terms).softmax(-1)


def as_the_conditions_say(names):
    if "mask" in names:
        return {
            "mask": ~names["mask"] if names["mask"].dtype == torch.bool else names["mask"] != 0,
            "dropout": 0,
        }
    return {"mask": None, "dropout": 0}


def causal(names):
    return {"mask": torch.ones(QUERIES, KEYS, dtype=torch.bool).triu(1), "dropout": 0}


@case(
    "Give attention the layout",
    variables=as_the_conditions_say,
    each={
        "": {"says": "scale=0.14433756"},
        "scaled": {"options": lambda t: {"scale": SCALE}},
        "masked": {"options": lambda t: {"attn_mask": t.keep}},
        "a mask that is added": {"options": lambda t: {"attn_mask": added(t.padding, t.dtype)}},
        "causal": {"options": lambda t: {"is_causal": True}, "variables": causal},
        "a bias": {"options": lambda t: {"attn_mask": t.bias}, "unless": "any other bias"},
        "in fp32": {"options": lambda t: {"attn_mask": t.keep, "scale": SCALE}, "dtype": WIDE},
        "training": {
            "options": lambda t: {"is_causal": True},
            "dtype": WIDE,
            "trains": True,
            "variables": causal,
        },
        "the result alone": {"transposes": False, "says": "BNSD_BSND"},
    },
)
def layout(options=lambda t: {}, dtype=HALF, transposes=True):
    tensors, terms = operands(dtype), Terms(dtype, QUERIES)
    if transposes:
        tensors = [
            each.detach().transpose(1, 2).contiguous().requires_grad_(each.requires_grad) for each in tensors
        ]
    matrix = weight(8, HEADS * SIZE, dtype=dtype)

    def step():
        q, k, v = (each.transpose(1, 2) if transposes else each for each in tensors)
        y = F.scaled_dot_product_attention(q, k, v, **options(terms))
        return F.linear(y.transpose(1, 2).reshape(BATCH, QUERIES, -1), matrix)

    return step


@case("Give attention the layout", says="next_tockens=5", unless="keep any further argument")
def layout_of_the_vendors_call():
    q, k, v = (each.transpose(1, 2).contiguous() for each in operands(HALF))
    mask = torch.ones(QUERIES, KEYS, dtype=torch.bool).triu(6)

    def step():
        by_head = (each.transpose(1, 2).contiguous() for each in (q, k, v))
        y = npu().npu_fusion_attention(*by_head, HEADS, "BNSD", atten_mask=mask, scale=SCALE, next_tockens=5)[
            0
        ]
        return y.transpose(1, 2).contiguous()

    return step


@case(TRAINING, "attention", says="pse=pse", unless="left padding")
def a_small_mask_under_left_padding():
    """A row that is masked throughout keeps the softmax of its scores."""
    (q, k, v), mask = operands(), hidden(BATCH, 1, QUERIES, KEYS)
    mask[0, 0, :3] = True
    return lambda: (q @ k.mT * 0.125 + mask.float() * -1e4).softmax(-1) @ v


@near_miss(TRAINING, "detaches", trains=True)
def detached_probabilities():
    q, k, v = operands()
    return lambda: (q @ k.mT * SCALE).softmax(-1).detach() @ v


@near_miss("Give attention the layout")
def keys_and_values_from_a_cache():
    q, k, v = operands()
    q = q.transpose(1, 2).contiguous()
    return lambda: F.scaled_dot_product_attention(q.transpose(1, 2), k, v).transpose(1, 2).contiguous()


@case(
    INFERENCE,
    each={
        "int8": {"stored": torch.int8},
        "fp8": {"stored": torch.float8_e4m3fn},
        "fp16": {"stored": torch.float16},
    },
    says="v.to(torch.bfloat16)",
)
def values_from_a_cache(stored):
    q, k, v = operands(HALF)
    cache = v.to(stored)
    return lambda: (q @ k.transpose(-1, -2) * SCALE).softmax(-1) @ cache.to(HALF)
