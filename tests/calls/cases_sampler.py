"""Top-k and top-p, as vLLM and transformers write them."""

from calling import case, constant, near_miss, torch

BATCH, VOCABULARY = 6, 200


def as_in_vllm(logits, k, p, kept=1, fill=-torch.inf, below=torch.lt, descending=False, is_filtered=True):
    logits_sort, logits_idx = logits.sort(dim=-1, descending=descending)
    if k is not None:
        top_k_mask = logits_sort.size(1) - k.to(torch.long)
        top_k_mask = logits_sort.gather(1, top_k_mask.unsqueeze(dim=1))
        logits_sort.masked_fill_(below(logits_sort, top_k_mask), fill)
    if p is not None:
        probs_sum = logits_sort.softmax(dim=-1).cumsum(dim=-1)
        top_p_mask = probs_sum <= 1 - p.unsqueeze(dim=1)
        top_p_mask[:, -1 if kept == 1 else slice(-kept, None)] = False
        logits_sort.masked_fill_(top_p_mask, fill)
    return logits_sort.scatter(dim=-1, index=logits_idx, src=logits_sort if is_filtered else logits)


def as_in_transformers(scores, p, kept=1):
    sorted_logits, sorted_indices = torch.sort(scores, descending=False)
    to_remove = sorted_logits.softmax(dim=-1).cumsum(dim=-1) <= 1 - p
    to_remove[..., -kept:] = 0
    return scores.masked_fill(to_remove.scatter(1, sorted_indices, to_remove), -torch.inf)


@case(
    "npu_top_k_top_p",
    "sampler",
    each={
        "": {"says": "top_p, top_k)"},
        "top-p alone": {"has_k": False, "says": "release 7.2.0"},
        "top-k alone": {"has_p": False, "says": "None, top_k)"},
    },
)
def vllm_filter(has_k=True, has_p=True, **options):
    logits = constant(BATCH, VOCABULARY, size=2)
    k = torch.randint(3, 30, (BATCH,), dtype=torch.int32) if has_k else None
    p = torch.linspace(0, 0.95, BATCH) if has_p else None
    return lambda: as_in_vllm(logits / 0.7, k, p, **options)


near_miss(
    "npu_top_k_top_p",
    each={
        "descending": {"descending": True, "pattern": "descending"},
        "a finite fill": {"fill": -20.0, "pattern": "minus infinity"},
        "without the k-th": {"below": torch.le, "pattern": "below the k-th"},
        "other logits put back": {"is_filtered": False, "has_k": False},
        "at least three tokens": {"kept": 3, "pattern": "more than the likeliest"},
    },
)(vllm_filter)

_ONE_P = {"variables": lambda names: {"p": torch.full((BATCH,), names["p"])}}


@case("npu_top_k_top_p", "sampler", says="0.8", **_ONE_P)
def transformers_filter(kept=1):
    logits = constant(BATCH, VOCABULARY, size=2)
    return lambda: as_in_transformers(logits / 0.7, 0.8, kept)


near_miss("npu_top_k_top_p", "more than the likeliest", each={"of a beam search": {"kept": 2}})(
    transformers_filter
)


@case(
    "npu_top_k_top_p_sample",
    "sampler and draw",
    each={"as in vLLM": {"needs_recording": True}, "as in transformers": {"is_multinomial": True, **_ONE_P}},
)
def draw(is_multinomial=False, p=0.01, k=None, noise=torch.Tensor.exponential_, logits=None):
    """So small a p leaves one token. test_experts_and_sampler.py compares draws that have a choice."""
    logits = constant(BATCH, VOCABULARY, size=2) if logits is None else logits
    each_p, each_k = torch.full((len(logits),), p), k and torch.full((len(logits),), k)

    def step():
        if is_multinomial:
            return torch.multinomial(as_in_transformers(logits / 0.7, p).softmax(dim=-1), num_samples=1)
        probs = as_in_vllm(logits / 0.7, each_k, each_p).softmax(dim=-1, dtype=torch.float32)
        return probs.div_(noise(torch.empty_like(probs))).argmax(dim=-1).view(-1)

    return step


near_miss(
    "npu_top_k_top_p_sample",
    each={
        "after top-k": {"k": 5, "pattern": "tie with the k-th"},
        "uniform noise": {"noise": torch.Tensor.uniform_, "pattern": "exponential noise"},
    },
)(draw)
