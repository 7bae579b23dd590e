"""The experts' MatMuls: as a loop, with the way back to the tokens, and with their gradients' sum."""

from torch.nn import functional as F

from calling import HALF, WIDE, case, constant, near_miss, npu, tensor, torch, weight

COUNTS = [7, 12, 0, 9, 20]
TOKENS, K, IN, OUT = 16, 3, 32, 256


@case(
    "npu_grouped_matmul",
    "loop over experts",
    each={
        "": {},
        "with biases": {"has_bias": True},
        "with biases in bf16": {"has_bias": True, "dtype": HALF},
        "with biases in fp16": {"has_bias": True, "dtype": torch.float16},
        "weights as [in, out]": {"is_linear": False, "unless": "drop the .t()"},
    },
)
def expert_loop(dtype=WIDE, has_bias=False, is_linear=True, arrange=list):
    x = tensor(sum(COUNTS), IN, dtype=dtype)
    weights = [weight(*((OUT, IN) if is_linear else (IN, OUT)), dtype=dtype) for _ in COUNTS]
    biases = [weight(OUT, dtype=dtype, size=3) if has_bias else None for _ in COUNTS]

    def step():
        turns = zip(arrange(x.exp().split(COUNTS)), weights, biases, strict=True)
        return torch.cat(
            [F.linear(rows, w, b) if is_linear else rows @ w for rows, w, b in turns if len(rows)]
        )

    return step


near_miss(
    "npu_grouped_matmul",
    each={
        "out of order": {"arrange": reversed, "pattern": "one run after the other"},
        "tensors of their own": {
            "arrange": lambda parts: [each.tanh() for each in parts],
            "pattern": "one run",
        },
        "training": {"trains": True, "pattern": "no derivative"},
    },
)(expert_loop)


@case(
    "npu_grouped_matmul_finalize_routing",
    "experts+routing",
    each={
        "running sums": {"says": "group_list_type=0"},
        "counts": {"list_type": 1, "says": "output_bs=tokens"},
        "first choices first": {"mode": 0},
        "with shared experts": {"skips": 1, "unless": "skip1", "says": "shared_input=skip1"},
        "with two addends in fp16": {"skips": 2, "dtype": torch.float16, "unless": "skip1"},
        "by unpermute": {"mode": None},
        "some experts on other ranks": {"held": 3},
    },
)
def experts_and_routing(list_type=0, mode=2, skips=0, dtype=HALF, held=5, quantised=True, out=OUT, bias=None):
    torch_npu, experts = npu(), torch.rand(TOKENS, 5).topk(K).indices.int()
    rows, places, groups, _ = torch_npu.npu_moe_init_routing_v2(
        constant(TOKENS, IN, dtype=dtype),
        experts,
        expert_num=5,
        active_expert_range=[0, held],
        expert_tokens_num_flag=True,
        expert_tokens_num_type=list_type,
    )
    places = places.view(TOKENS, K).t().flatten() if mode == 0 else places
    rows, w, scales = rows.nan_to_num(), constant(held, IN, out, dtype=dtype), {}
    if quantised:
        w = torch.randint(-127, 128, w.shape, dtype=torch.int8)
        scale = constant(held, out, dtype=HALF if dtype == HALF else WIDE, size=0.01)
        scales = {"scale": [scale], "output_dtype": dtype}
    probs = constant(TOKENS, K, dtype=dtype)
    addends = [constant(TOKENS, out, dtype=dtype, size=5) if number < skips else None for number in range(2)]
    bias = constant(held, out, dtype=dtype) if bias else None

    def step():
        x, x_scale = torch_npu.npu_dynamic_quant(rows) if quantised else (rows, None)
        options = scales | {"per_token_scale": [x_scale]} if quantised else {}
        [y] = torch_npu.npu_grouped_matmul(
            [x], [w], group_list=groups, split_item=2, group_type=0, group_list_type=list_type, **options
        )
        if mode is None:
            return torch_npu.npu_moe_token_unpermute(y, places, probs)
        return torch_npu.npu_moe_finalize_routing(y, *addends, bias, probs, places, experts, mode)

    return step


near_miss(
    "npu_grouped_matmul_finalize_routing",
    each={
        "in bf16": {"quantised": False, "pattern": "not int8"},
        "narrow": {"out": 128, "pattern": "from 256 up"},
        "with a bias": {"bias": True, "pattern": "the model's bias"},
    },
)(experts_and_routing)


@case(
    "npu_grouped_matmul_add_",
    "experts+accumulate",
    trains=True,
    each={
        "running sums": {},
        "counts": {"list_type": 1, "says": "cumsum"},
        "on the 950": {"chip": "950"},
        "into a new tensor": {"in_place": False, "says": "clone"},
    },
)
def gradient_of_the_experts(list_type=0, in_place=True, buffer=WIDE):
    """As MindSpeed has it: a Function whose backward adds the weight's gradient into main_grad."""
    torch_npu, counts = npu(), torch.tensor(COUNTS)
    groups = {"group_list": counts if list_type else counts.cumsum(0), "group_list_type": list_type}
    w, main_grad = constant(len(COUNTS), IN, OUT, dtype=HALF), constant(len(COUNTS), IN, OUT, dtype=buffer)

    class Experts(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch_npu.npu_grouped_matmul([x], [w], split_item=2, group_type=0, **groups)[0]

        @staticmethod
        def backward(ctx, grad):
            [x] = ctx.saved_tensors
            [grad_x] = torch_npu.npu_grouped_matmul([grad], [w.mT], split_item=2, group_type=0, **groups)
            [product] = torch_npu.npu_grouped_matmul([x.t()], [grad], split_item=2, group_type=2, **groups)
            (main_grad.add_(product) if in_place else main_grad + product).cumsum(0)
            return grad_x

    x = tensor(sum(COUNTS), IN, dtype=HALF)
    return lambda: Experts.apply(x)


near_miss("npu_grouped_matmul_add_", "fp32 buffer", trains=True, each={"into bf16": {"buffer": HALF}})(
    gradient_of_the_experts
)


@case("npu_grouped_matmul_add_", "experts+accumulate", trains=True, says="group_list.to(torch.int64)")
def gradient_by_torchs_grouped_mm():
    x, grad = constant(sum(COUNTS), IN, dtype=HALF), constant(sum(COUNTS), OUT, dtype=HALF)
    main_grad, offsets = constant(len(COUNTS), IN, OUT), torch.tensor(COUNTS).cumsum(0).int()
    return lambda: main_grad.add_(torch._grouped_mm(x.t(), grad, offsets))
