"""Work that is cached, folded or deleted, and loops."""

from torch.nn import functional as F

from calling import HALF, case, constant, near_miss, tensor, torch, weight

X = (24, 64)


def layers(count, layer):
    """Each has a MatMul and a softmax, as a transformer's does."""
    x, matrices = tensor(*X), [weight(64, 64, size=0.1) for _ in range(count)]

    def step():
        y = x
        for number, matrix in enumerate(matrices):
            y = layer(F.linear(y, matrix), number).softmax(-1)
        return y

    return step


@case(
    "Compute the Cos and Sin",
    each={
        "": {"table": lambda wave: wave},
        "scaled and cast": {"table": lambda wave: (wave * 1.25).to(HALF), "says": "* 1.25"},
        "cast and scaled": {"table": lambda wave: wave.to(HALF) * 0.5},
    },
)
def tables(table):
    angles = constant(24, 32)
    return layers(3, lambda y, _: y + torch.cat([table(angles.cos()), table(angles.sin())], -1))


@near_miss("Compute the Cos and Sin")
def two_tables_of_one_size():
    angles = constant(24, 32), constant(24, 32)
    return layers(
        4, lambda y, number: y + torch.cat([angles[number % 2].cos(), angles[number % 2].sin()], -1)
    )


@case("Build the mask once")
def mask():
    return layers(3, lambda y, _: y.masked_fill(torch.ones(*X, dtype=torch.bool).triu(2), -9))


@case("Keep the results", needs_recording=True)
def a_bias_for_each_layer():
    tables = [weight(*X) for _ in range(3)]
    return layers(3, lambda y, number: y + tables[number].tanh().cumsum(0))


@case(
    "Skip the scaling by 1",
    needs_recording=True,
    each={
        "times": {"code": lambda x: x * 1.0},
        "over": {"code": lambda x: x / 1.0, "says": "x / number", "trains": True},
        "inverse": {"code": lambda x: 1 / x, "says": "write t.reciprocal()"},
        "plus": {"code": lambda x: x + 0, "offered": "Skip the addition of 0"},
    },
)
def identity(code):
    x = tensor(*X)
    return lambda: code(x.exp()).sin()


near_miss("Skip the scaling by 1", each={"of a slice in place": {"code": lambda x: x[..., :8].mul_(1.0)}})(
    identity
)


@case("Stop adding a tensor of zeros", each={"first": {"order": 1}, "second": {"order": -1}})
def zeros(order):
    x = tensor(*X)
    return lambda: torch.add(*(x.exp(), torch.zeros_like(x))[::order])


@case("Skip the cat", each={"": {}, "training": {"trains": True}})
def cat_of_one_part():
    x = tensor(*X)
    return lambda: torch.cat((x[:, :64].exp(), x[:, 64:]), dim=-1)


@case(
    "Update in place",
    each={
        "times a number": {"update": lambda x, y: x * 0.3},
        "less a tensor": {"update": lambda x, y: x - y},
        "with alpha": {"update": lambda x, y: torch.add(x, y, alpha=2)},
    },
)
def copy_back(update):
    x, y = constant(*X), constant(*X)
    return lambda: x.copy_(update(x, y))


@case("Keep the tensor in one layout")
def transposed_there_and_back():
    x = tensor(4, 6, 8)
    return lambda: x.exp().permute(1, 2, 0).contiguous().permute(2, 0, 1).contiguous()


@near_miss("Keep the tensor in one layout")
def transposed_twice_another_way():
    x = tensor(6, 6, 6)
    return lambda: x.exp().permute(1, 2, 0).contiguous().permute(1, 2, 0).contiguous()


@case("Drop the Cast", each={"": {}, "training": {"trains": True}})
def cast_there_and_back():
    x = tensor(*X, dtype=HALF)
    return lambda: x.exp().float().to(HALF).sin()


@near_miss("Drop the Cast", each={"int": {"dtype": torch.int32}, "fp8": {"dtype": torch.float8_e4m3fn}})
def rounding_by_a_cast(dtype):
    x = tensor(*X)
    return lambda: x.exp().to(dtype).float().sin()


@case("Convert the tensor once", needs_recording=True)
def cast_twice():
    x = tensor(*X, dtype=HALF)

    def step():
        y = x.exp()
        return y.float().cumsum(0), y.float().cumsum(1)

    return step


def batch_norm():
    norm = torch.nn.BatchNorm2d(8, eps=0.3).eval()
    for each in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        each.data = constant(8).abs()
    return norm


def frozen(norm):
    mean, variance, gain, bias = (
        each.detach().reshape(1, -1, 1, 1)
        for each in (norm.running_mean, norm.running_var, norm.weight, norm.bias)
    )

    def forward(x):
        scale = gain * (variance + norm.eps).rsqrt()
        return x * scale + (bias - mean * scale)

    return forward


@case(
    "Fold BatchNorm into the conv",
    each={
        "": {},
        "written out": {"spelt": frozen},
        "transposed": {"kind": torch.nn.ConvTranspose2d, "offered": "Fold BatchNorm into the transposed"},
    },
)
def conv_batch_norm(kind=torch.nn.Conv2d, spelt=lambda norm: norm):
    x, conv, norm = tensor(2, 4, 9, 9), kind(4, 8, 3, stride=2), spelt(batch_norm())
    return lambda: norm(conv(x)).relu()


@near_miss("Fold BatchNorm")
def a_convolution_that_is_read_again():
    x, conv, norm = tensor(2, 4, 9, 9), torch.nn.Conv2d(4, 8, 3), batch_norm()
    return lambda: (norm(y := conv(x)), y)


@case(
    "Take the host sync",
    each={
        "nonzero": {"find": lambda column: (column > 0).nonzero()},
        "masked_select": {"find": lambda column: column.masked_select(column > 0)},
    },
)
def sync_in_a_loop(find):
    table = constant(6, 9)
    return lambda: tuple(find(column) for column in table)[:1]


SIZES = (8, 24, 16, 40, 32)


def clip(w, gradient, state, factor):
    gradient.mul_(factor)


def momentum(w, gradient, state, factor):
    state.mul_(0.9).add_(gradient)
    w.add_(state, alpha=-0.1)


def adagrad(w, gradient, state, factor):
    state.addcmul_(gradient, gradient, value=0.5)
    w.addcdiv_(gradient, state.sqrt().add_(0.01), value=-0.1)


def lists(**names):
    return lambda bound: {name: bound.get(other, other) for name, other in names.items()}


@case(
    "_foreach_mul_",
    trains=True,
    each={
        "scaling": {"turn": lambda w, gradient, state, factor: gradient.mul_(0.3)},
        "by a tensor": {"turn": clip, "variables": lambda names: {"number": names["number"].item()}},
        "momentum": {
            "turn": momentum,
            "variables": lists(
                tensors_1="tensors",
                number_1=0.9,
                tensors_2="tensors",
                others_2="tensors_2",
                alpha_2=1,
                tensors_3="tensors_3",
                others_3="tensors",
                alpha_3=-0.1,
            ),
        },
        "adagrad": {"turn": adagrad, "offered": "_foreach_addcdiv_", "unless": "drop the _"},
        "an average": {
            "turn": lambda w, gradient, state, factor: state.lerp_(w, 0.1),
            "offered": "_foreach_lerp_",
            "variables": lists(others="tensors_2", number="weight"),
        },
        "zeroing": {"turn": lambda w, gradient, state, factor: gradient.zero_(), "offered": "_foreach_zero_"},
        "norms": {
            "turn": lambda w, gradient, state, factor: gradient.norm(1),
            "offered": "_foreach_norm",
            "variables": lists(order="ord"),
        },
    },
)
def loop_over_parameters(turn):
    tensors = [(constant(size), constant(size), constant(size).abs()) for size in SIZES]
    factor = constant(1).sum()
    return lambda: [turn(*each, factor) for each in tensors] and ()


@case("_foreach_copy_", trains=True, variables=lists(sources="tensors_2"))
def master_weights_to_the_model():
    pairs = [(constant(size, dtype=HALF), constant(size)) for size in SIZES]
    return lambda: [narrow.copy_(wide) for narrow, wide in pairs] and ()


@case(
    "_foreach_norm",
    "sum of norms",
    trains=True,
    each={"a loop": {"sizes": SIZES}, "one": {"sizes": SIZES[:1]}},
)
def sum_of_norms(sizes):
    gradients = [constant(size) for size in sizes]

    def step():
        total = 0.0
        for each in gradients:
            total += each.norm(3) ** 3
        return total

    return step


@near_miss("Convert the tensor once", trains=True)
def one_cast_of_a_detached_tensor():
    x = tensor(*X)

    def step():
        y = x.exp()
        return y.to(HALF).cumsum(0), y.detach().to(HALF).cumsum(1)

    return step


@near_miss(
    "Fold BatchNorm",
    each={
        "a standardised weight": {
            "code": lambda x, conv, norm: norm(F.conv2d(x, conv.weight - conv.weight.mean()))
        },
        "called elsewhere too": {
            "code": lambda x, conv, norm: (norm(conv(x)), F.conv2d(x.exp(), conv.weight))
        },
        "called again on one line": {"code": lambda x, conv, norm: (norm(conv(x)), conv(x.exp()))},
    },
)
def a_weight_that_is_not_the_convolutions_own(code):
    x, conv, norm = tensor(2, 4, 9, 9), torch.nn.Conv2d(4, 8, 3), batch_norm()
    return lambda: code(x, conv, norm)


@near_miss("Fold BatchNorm")
def one_convolution_before_two_norms():
    x, conv, norms = tensor(2, 4, 9, 9), torch.nn.Conv2d(4, 8, 3), (batch_norm(), batch_norm())
    return lambda: tuple(norm(conv(x)) for norm in norms)


@case("Fold BatchNorm into the conv")
def a_convolution_and_its_norm_run_twice():
    images, conv, norm = (tensor(2, 4, 9, 9), tensor(2, 4, 7, 7)), torch.nn.Conv2d(4, 8, 3), batch_norm()
    return lambda: tuple(norm(conv(x)) for x in images)


@near_miss("_foreach_add", trains=True)
def a_loop_that_writes_into_out():
    tensors = [(constant(size), constant(size), constant(size)) for size in SIZES]
    return lambda: [torch.add(w, gradient, out=total) for w, gradient, total in tensors] and ()


@near_miss("Keep the results")
def gradients_that_are_zeroed():
    gradients = [constant(size) for size in SIZES]
    return lambda: tuple(each.zero_() for each in gradients)
