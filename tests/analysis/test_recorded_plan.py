"""What a recording adds to the plan: places, scalars, axes, saved tensors and constants."""

import math

import pytest

from programs import SCALAR, t
from recorded import analysed, half, titled, torch
from spellings import rms_norm

pytestmark = pytest.mark.usefixtures("in_tmp_path")
X, HEADS = (64, 256), (2, 8, 32, 64)


class Norm(torch.nn.Module):
    def __init__(self, power=2, axis=-1):
        super().__init__()
        self.weight, self.power, self.axis = torch.nn.Parameter(half(256)), power, axis

    def forward(self, x):
        inverse = torch.rsqrt(x.pow(self.power).mean(self.axis, keepdim=True) + 1e-6)
        return self.weight * (x * inverse)


def test_an_item_names_its_module_function_file_and_line():
    model, x = torch.nn.Sequential(Norm()), half(*X)
    [item] = analysed(lambda: model(x), lambda k: rms_norm(k, t(*X))).plan
    assert (item.operator, item.evidence, item.conditions) == ("RmsNorm", ("recorded",), ())
    assert (item.module, item.line) == ("Sequential.0", Norm.forward.__code__.co_firstlineno + 1)
    assert item.file.endswith("test_recorded_plan.py")
    assert "forward (" in item.function


def test_another_exponent_is_not_rms_norm():
    model, x = Norm(power=4), half(*X)
    [item] = analysed(lambda: model(x), lambda k: rms_norm(k, t(*X))).plan
    assert item.kind == "build"
    assert "RmsNorm, but its exponents or constants are not RMSNorm's" in item.conditions


@pytest.mark.parametrize(
    ("inverse", "kernels", "fits"),
    [
        (lambda s: (s.sum(-1, True) / 256 + 1e-6).rsqrt(), ("ReduceSum", "RealDiv", "Add", "Rsqrt"), True),
        (lambda s: (s.sum(-1, True) / 64 + 1e-6).rsqrt(), ("ReduceSum", "RealDiv", "Add", "Rsqrt"), False),
        (lambda s: (s.mean(-1, True) + 1e-6).pow(-0.5), ("ReduceMean", "Add", "Pow"), True),
        (lambda s: (s.mean(-1, True) + 1e-6).pow(-0.25), ("ReduceMean", "Add", "Pow"), False),
    ],
)
def test_the_constants_settle_an_rms_norm(inverse, kernels, fits):
    x = half(*X)

    def write(k):
        y = t(*X)
        statistic = k.reduce(kernels[0], k("Mul", y, y))
        for op in kernels[1:]:
            statistic = k(op, statistic, *[SCALAR] * (op != "Rsqrt"))
        k("Mul", y, statistic)

    items = analysed(lambda: x * inverse(x * x), write).plan
    assert ["RmsNorm" in (item.operator or "") for item in items] == [fits]


@pytest.mark.parametrize(("divisor", "fits"), [(256, True), (255, False)])
def test_a_variance_over_n_minus_one_is_not_layer_norm(divisor, fits):
    x = half(*X)

    def step():
        centred = x - x.mean(-1, True)
        centred / (centred.pow(2).sum(-1, True) / divisor + 1e-5).sqrt()

    def write(k):
        y = t(*X)
        centred = k("Sub", y, k.reduce("ReduceMean", y))
        variance = k("RealDiv", k.reduce("ReduceSum", k("Pow", centred, SCALAR)), SCALAR)
        k("RealDiv", centred, k("Sqrt", k("Add", variance, SCALAR)))

    assert ("LayerNormV3" in [item.operator for item in analysed(step, write).plan]) == fits


@pytest.mark.parametrize(("factor", "operator"), [(1.702, "FastGelu"), (2.0, None)])
def test_the_factor_settles_a_quick_gelu(factor, operator):
    x = half(*X)

    def write(k):
        y = k("Exp", t(*X))
        k("Mul", y, k("Sigmoid", k("Mul", y, SCALAR)))

    def step():
        y = x.exp()
        y * torch.sigmoid(factor * y)

    named = [(item.operator, item.conditions) for item in titled(analysed(step, write, chip="A2"), "Call")]
    assert named == [(operator, ())] * bool(operator)


@pytest.mark.parametrize(("divisor", "fits"), [(math.sqrt(2), True), (2.0, False)])
def test_the_constants_settle_an_erf_gelu(divisor, fits):
    x = half(*X)

    def write(k):
        y = t(*X)
        k("Mul", k("Mul", y, SCALAR), k("Add", k("Erf", k("RealDiv", y, SCALAR)), SCALAR))

    analysis = analysed(lambda: x * 0.5 * (1 + torch.erf(x / divisor)), write)
    assert bool(titled(analysis, "for the GELU")) == fits


@pytest.mark.parametrize(("form", "argument"), [("none", "gelu_erf"), ("tanh", "gelu_tanh")])
def test_the_argument_settles_which_gelu_follows_a_matmul(form, argument):
    x, weight = half(*X), half(256, 256)
    [item] = analysed(
        lambda: torch.nn.functional.gelu(x @ weight, approximate=form),
        lambda k: k("Gelu", k.linear(t(*X), 256)),
        chip="950",
    ).plan
    assert f'"{argument}"' in item.snippet
    assert not [text for text in item.conditions if " or " in text]


def rope_kernels(k):
    x, table = t(*HEADS), t(1, 1, 32, 64)
    straight = k("Mul", x, table)
    negated = k("Neg", k.half(x))
    k("Add", straight, k("Mul", k("ConcatD", negated, k.half(x), to=HEADS), table))


def rope_items(turn, write=rope_kernels):
    x, cos, sin = half(*HEADS), half(1, 1, 32, 64), half(1, 1, 32, 64)
    return titled(analysed(lambda: x * cos + turn(x) * sin, write), "RoPE")


def neighbour_kernels(k):
    x, table = t(*HEADS), t(1, 1, 32, 64)
    straight = k("Mul", x, table)
    joined = k("Pack", k("Neg", k.half(x)), k.half(x), to=(2, 8, 32, 32, 2))
    k("Add", straight, k("Mul", joined.view(*HEADS), table))


@pytest.mark.parametrize(
    ("turn", "write", "said"),
    [
        (lambda x: torch.cat((-x[..., 32:], x[..., :32]), -1), rope_kernels, 'cos, sin, rotary_mode="half"'),
        (lambda x: torch.cat((x[..., 32:], -x[..., :32]), -1), rope_kernels, 'cos, -sin, rotary_mode="half"'),
        (
            lambda x: torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2),
            neighbour_kernels,
            'cos, sin, rotary_mode="interleave"',
        ),
    ],
)
def test_strides_settle_the_rope_layout(turn, write, said):
    [item] = rope_items(turn, write)
    assert said in item.snippet
    assert not [text for text in item.conditions if "if the code" in text]


@pytest.mark.parametrize(
    "turn",
    [
        lambda x: torch.cat((-x[..., :32], x[..., 32:]), -1),  # a reflection
        lambda x: torch.cat((x[..., :32], -x[..., 32:]), -1),
        lambda x: torch.cat((-x[..., 1::2], x[..., ::2]), -1),  # x[0] meets x[1], but x[1] meets x[3]
    ],
)
def test_halves_joined_in_another_order_are_not_rope(turn):
    assert [item.call for item in rope_items(turn) if item.call] == []


@pytest.mark.parametrize(("gated", "operators"), [(True, ["SwiGlu"]), (False, [None])])
def test_two_inputs_of_one_shape_are_told_apart(gated, operators):
    gate, up, mask = half(*X), half(*X), half(*X)

    def write(k):
        k("Mul", k("Mul", k("Sigmoid", t(*X)), t(*X)), t(*X))

    analysis = analysed(lambda: gate.sigmoid() * (gate if gated else mask) * up, write)
    assert [item.operator for item in analysis.plan] == operators


@pytest.mark.parametrize(("factor", "saved"), [(1.0, [(10, 10)]), (1.5, [])])
def test_a_mul_by_one_is_removed(factor, saved):
    x = half(*X)
    analysis = analysed(
        lambda: (x.exp() * factor).sin(), lambda k: k("Sin", k("Mul", k("Exp", t(*X)), SCALAR))
    )
    assert [item.saved_us for item in titled(analysis, "scaling by 1")] == saved


def test_a_proven_removal_needs_no_confirming():
    x = half(*X)

    def write(k):
        k("Sin", k("Cast", k("Cast", k("Exp", t(*X)), dtype="FLOAT"), dtype="FLOAT16"))

    [guessed] = titled(analysed(None, write), "there and back")
    [proven] = titled(analysed(lambda: x.exp().float().half().sin(), write), "there and back")
    assert ("confirm" in guessed.conditions[0], proven.conditions) == (True, ())
    assert "nothing else reads the first's result" in guessed.conditions[0]
    wide = half(*X).float()
    assert not titled(analysed(lambda: (x.exp().float(), wide.half().sin()), write), "there and back")


@pytest.mark.parametrize(("changes", "kernel"), [(False, "Abs"), (True, "Neg")])
def test_a_conversion_that_is_changed_in_place_is_not_reused(changes, kernel):
    x = half(*X)

    def step():
        y = x.exp()
        first, second = y.float(), y.float()
        (second.neg_() if changes else second.abs()) * first

    def write(k):
        y = k("Exp", t(*X))
        first, second = (k("Cast", y, dtype="FLOAT") for _ in range(2))
        k("Mul", k(kernel, second), first)

    removed = [item.members for item in analysed(step, write).plan if item.kind == "remove"]
    assert removed == [("Cast",)] * (not changes)


@pytest.mark.parametrize(("alpha", "changes", "said"), [(1, False, [0]), (1, True, [1]), (2, False, [])])
def test_adding_to_zeros_is_removed_only_if_it_gives_the_other_operand(alpha, changes, said):
    x = half(*X)

    def step():
        y = x.exp()
        total = torch.zeros_like(x).add(y, alpha=alpha)
        (total.neg_() if changes else total.neg()) * y

    def write(k):
        y = k("Exp", t(*X))
        k("Mul", k("Neg", k("Add", k("ZerosLike", t(*X)), y)), y)

    removed = [item for item in analysed(step, write).plan if item.kind == "remove"]
    items = [item for item in removed if "Add" in item.members]
    assert [sum("x.clone()" in text for text in item.conditions) for item in items] == said


class Table(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("angles", half(*X))
        self.weight = torch.nn.Parameter(half(*X))

    def forward(self, x, source):
        if source == "updated":
            self.angles.add_(1)
        tensors = {"input": x, "weight": self.weight, "random": torch.rand_like(x)}
        y = tensors.get(source.removesuffix(" in training"), self.angles).exp().neg().tanh() * x
        if source == "replaced":
            self.angles = y
        return y


@pytest.mark.parametrize(
    ("source", "kept"),
    [("buffer", 1), ("weight", 1)]
    + [(source, 0) for source in ("weight in training", "input", "random", "updated", "replaced")],
)
def test_a_result_that_depends_on_no_input_is_kept(source, kept):
    model, x = Table(), half(*X)

    def step():
        y = model(x, source)
        if "training" in source:
            y.sum().backward()

    analysis = analysed(step, lambda k: k("Mul", k("Tanh", k("Neg", k("Exp", t(*X)))), t(*X)))
    items = titled(analysis, "depend on no input")
    assert [(item.kind, item.members, item.saved_us) for item in items] == [
        ("remove", ("Exp", "Neg", "Tanh"), (30, 30))
    ] * kept


def test_an_intermediate_that_the_backward_pass_reads_keeps_its_store():
    x = half(*X, requires_grad=True)

    def priced(trains):
        def step():
            y = x.exp().neg().neg().neg()  # the gradient of exp reads its result
            if trains:
                y.sum().backward()

        [item] = analysed(step, lambda k: k("Neg", k("Neg", k("Neg", k("Exp", t(*X))))), model="L0").plan
        return item

    inference, training = priced(False), priced(True)
    assert (len(inference.outputs), len(training.outputs)) == (1, 2)
    # Three loads of 4 us and three stores of 2 us go, or one store fewer.
    assert (inference.saved_us[1], training.saved_us[1]) == pytest.approx((18, 16))
    assert "the backward pass reads the result of Exp, so the price keeps its store" in training.conditions


def quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)


def test_a_decomposed_backward_pass_goes_with_its_forward_function():
    leaf = half(*X, requires_grad=True)

    def write(k):
        x = k("Exp", t(*X))
        gate = k("Sigmoid", k("Mul", x, SCALAR))
        k("Sin", k("Mul", x, gate))  # rows 0 to 4
        incoming = k("Mul", t(*X), k("Cos", t(*X)))  # 5 and 6, the gradient of sin
        to_gate, to_x = k("Mul", incoming, x), k("Mul", incoming, gate)
        summed = k("Add", to_x, k("Mul", k("SigmoidGrad", to_gate, gate), SCALAR))  # 7 to 11
        k("Mul", summed, x)  # the gradient of exp

    incoming = half(*X)

    def step():
        y = quick_gelu(leaf.exp())
        y.sin().backward(incoming)

    [item] = titled(analysed(step, write, chip="A2"), "npu_fast_gelu")
    assert item.row_matrix[:2].tolist() == [[1, 2, 3, -1, -1], [7, 8, 9, 10, 11]]
