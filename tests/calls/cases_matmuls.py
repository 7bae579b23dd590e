"""Plain MatMuls with what follows them, and the ends of a training step."""

from torch.nn import functional as F

from calling import HALF, WIDE, case, constant, near_miss, tensor, torch, weight


@case(
    "addmm",
    "MatMul+Add",
    each={
        "a bias": {"code": lambda x, w, b, y: F.linear(x, w) + b},
        "training": {"code": lambda x, w, b, y: F.linear(x, w) + b, "trains": True},
        "a scaled product": {"code": lambda x, w, b, y: y + F.linear(x, w) / 4},
        "alpha on the bias": {
            "code": lambda x, w, b, y: torch.add(F.linear(x, w), b, alpha=3),
            "variables": lambda names: {"alpha": 1},
        },
        "alpha on the product": {
            "code": lambda x, w, b, y: torch.add(b, F.linear(x, w), alpha=3),
            "variables": lambda names: {"beta": 1},
        },
    },
)
def matmul_add(code):
    tensors = tensor(2, 24, 64), weight(96, 64), weight(96), tensor(2, 24, 96)
    return lambda: code(*tensors)


def into_a_slice(x, w, b, y):
    total = y.exp()
    total[..., :48] += F.linear(x, w[:48]) * 0.5
    return total


near_miss(
    "addmm",
    each={
        "truncated first": {"code": lambda x, w, b, y: F.linear(x, w).int().float() + b},
        "quantised first": {"code": lambda x, w, b, y: F.linear(x, w).to(torch.float8_e5m2).float() + b},
        "a bias for each head": {
            "code": lambda x, w, b, y: F.linear(x, w).view(2, 24, 3, 32) + b[:32],
            "pattern": "neither a bias",
        },
        "into an out=": {"code": lambda x, w, b, y: torch.add(F.linear(x, w), b, out=y), "pattern": "out="},
        "into a slice, as LoRA does": {"code": into_a_slice, "pattern": "in place"},
        "into the caller's tensor": {
            "code": lambda x, w, b, y: y.add_(F.linear(x, w) * 0.5),
            "pattern": "in place",
        },
    },
)(matmul_add)


@case("addmm", "MatMul+Add", says="[in, out]", unless="transpose one that is [in, out]")
def weight_as_in_gpt2():
    x, w, b = tensor(48, 64), weight(64, 64), weight(64)
    return lambda: x @ w + b


@case("npu_fused_matmul", "MatMul+GELU", chip="950", each={"erf": {"form": "none"}, "tanh": {"form": "tanh"}})
def matmul_gelu(form):
    x, w = tensor(48, 64, dtype=torch.float16), weight(96, 64, dtype=torch.float16, size=0.2)
    return lambda: F.gelu(F.linear(x, w), approximate=form)


@case("npu_matmul_add_fp32", "MatMul+Add", trains=True)
def gradient_accumulation():
    x, gradient, total = constant(48, 64, dtype=HALF), constant(48, 96, dtype=HALF), constant(96, 64)
    return lambda: total.add_(gradient.t() @ x)


@case(
    "linear",
    "packed MatMuls",
    each={
        "": {},
        "training": {"trains": True},
        "with biases": {"biases": (True, True, True)},
        "keys with no bias": {"biases": (True, False, True)},
    },
)
def packed_projections(biases=(False, False, False)):
    x = tensor(2, 24, 64)
    layers = [
        (weight(rows, 64), weight(rows) if has else None)
        for rows, has in zip((96, 32, 32), biases, strict=True)
    ]

    def step():
        y = x.exp()
        return tuple(F.linear(y, *each) for each in layers)

    return step


@near_miss("linear", "computed in the step")
def weights_that_the_step_makes():
    x, w, other = tensor(48, 64), weight(96, 64), weight(32, 64)

    def step():
        y, first, second = x.exp(), w.tanh(), other.tanh()
        return F.linear(y, first), F.linear(y, second)

    return step


@case(
    "npu_cross_entropy_loss",
    "cross entropy",
    trains=True,
    each={
        "mean": {},
        "sum": {"reduction": "sum", "says": '"sum"'},
        "none": {"reduction": "none"},
        "another index": {"ignore_index": 3, "unless": "default ignore_index"},
        "class weights": {"weighted": True, "unless": "no class weights"},
        "class weights at inference": {"weighted": True, "trains": False, "unless": "no class weights"},
    },
)
def cross_entropy(weighted=False, **options):
    logits, labels = tensor(48, 10), torch.randint(10, (48,))
    labels[:5] = options.get("ignore_index", -100)
    classes = constant(10).abs() if weighted else None
    return lambda: F.cross_entropy(logits, labels, classes, **options)


@near_miss("npu_cross_entropy_loss", "does not return")
def label_smoothing():
    logits, labels = tensor(48, 10), torch.randint(10, (48,))
    return lambda: F.cross_entropy(logits, labels, label_smoothing=0.1)


@case("AdamW", "AdamW", trains=True, each={"": {}, "no decay": {"decay": 0}, "in bf16": {"dtype": HALF}})
def adam_w(decay=0.3, dtype=WIDE):
    w = weight(48, 64, dtype=dtype, size=0.1)
    optimiser = torch.optim.AdamW([w], lr=0.1, betas=(0.8, 0.95), eps=0.01, weight_decay=decay, foreach=False)
    w.grad = constant(48, 64, dtype=dtype)
    optimiser.step()
    w.grad = constant(48, 64, dtype=dtype, size=0.1)
    return lambda: optimiser.step() or ()


@near_miss(
    "linear",
    trains=True,
    each={
        "one is frozen": {
            "code": lambda x, a, b: (F.linear(x, a.requires_grad_(False)), F.linear(x, b)),
            "pattern": "frozen",
        },
        "one reads a detached input": {
            "code": lambda x, a, b: (F.linear(x, a), F.linear(x.detach(), b)),
            "pattern": "detache",
        },
        "one is changed in place": {
            "code": lambda x, a, b: (F.linear(x, a), F.linear(x, b).relu_()),
            "pattern": "in place",
        },
    },
)
def projections_that_must_stay_apart(code):
    x, a, b = tensor(48, 64), weight(96, 64), weight(32, 64)
    return lambda: code(x.exp(), a, b)


@near_miss(
    "AdamW",
    trains=True,
    each={
        "maximize": {"make": lambda w: torch.optim.AdamW([w], maximize=True, foreach=False)},
        "Adam's own decay": {"make": lambda w: torch.optim.Adam([w], weight_decay=0.1, foreach=False)},
    },
    pattern="negated or takes in",
)
def another_optimiser(make):
    w = weight(48, 64)
    w.grad, optimiser = constant(48, 64), make(w)
    optimiser.step()
    return lambda: optimiser.step() or ()


@near_miss(
    "AdamW",
    trains=True,
    each={
        "a plain sum": {"share": 1, "pattern": "running averages"},
        "decay after": {"decay": 0.99, "pattern": "only take a step"},
    },
)
def a_hand_written_update(share=0.1, decay=None):
    w, gradient, first, second = (constant(48, 64).abs() for _ in range(4))

    def step():
        first.mul_(0.9).add_(gradient, alpha=share)
        second.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
        w.addcdiv_(first, (second.sqrt() / 0.5).add_(1e-8), value=-0.1)
        return w.mul_(decay) if decay else ()

    return step
