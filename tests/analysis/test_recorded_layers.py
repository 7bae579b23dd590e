"""Layers that launch the same kernels may differ in their code. One does not speak for the others."""

import pytest

from programs import SCALAR, t, written
from recorded import analysed, half, record, titled, torch
from support import made, workings_of

pytestmark = pytest.mark.usefixtures("in_tmp_path")
X = (64, 256)


class Layer(torch.nn.Module):
    def __init__(self, body, setting):
        super().__init__()
        self.body, self.setting, self.weight = body, setting, half(256, 256)

    def forward(self, x):
        return self.body(x @ self.weight, self.setting)


def layers_worked_out(body, settings, write, **options):
    """A layer for each setting. `write` launches what follows its MatMul."""
    model = torch.nn.Sequential(*(Layer(body, setting) for setting in settings))
    x = half(*X)
    record(lambda: model(x))
    kernels = written(lambda k: write(k, k.linear(t(*X), 256))).kernels * len(settings)
    return workings_of(made([kernels] * 3), dataflow="fusion_dataflow.json", min_step_pct=0, **options)


def layered(body, settings, write, **options):
    return layers_worked_out(body, settings, write, **options).analysis


@pytest.mark.parametrize(
    ("factors", "is_removed"),
    [([1] * 4, True), ([1, 2, 3, 4], False), ([1, 1, 1, 2], False), ([2] + [1] * 39, False)],
)
def test_a_scaling_is_removed_only_if_it_is_by_one_in_every_layer(factors, is_removed):
    analysis = layered(
        lambda x, by: (x.exp() * by).sin(), factors, lambda k, x: k("Sin", k("Mul", k("Exp", x), SCALAR))
    )
    assert (analysis.aligned_pct, bool(titled(analysis, "scaling by 1"))) == (100, is_removed)


@pytest.mark.parametrize(("forms", "is_settled"), [(["tanh"] * 4, True), (["tanh", "none"] * 2, False)])
def test_the_gelu_form_is_settled_only_if_the_layers_agree(forms, is_settled):
    def body(x, form):
        return torch.nn.functional.gelu(x, approximate=form)

    [item] = titled(layered(body, forms, lambda k, x: k("Gelu", x), chip="950"), "Call")
    assert ("fused_op_type=gelu_form" not in item.snippet) == is_settled
    assert item.module == "Sequential.*"


@pytest.mark.parametrize(("chained", "evidence"), [([True] * 4, "recorded"), ([True, False] * 2, "shape")])
def test_a_link_is_recorded_only_if_every_layer_has_it(chained, evidence):
    def body(x, is_chained):
        sine = x.exp().sin()
        return (sine if is_chained else x).neg().tanh()

    workings = layers_worked_out(body, chained, lambda k, x: k("Tanh", k("Neg", k("Sin", k("Exp", x)))))
    [graph] = [block.view.graph for block in workings.blocks]
    [negation] = [at for at, kernel in enumerate(graph.kernels) if kernel.op == "Neg"]
    assert [str(link.evidence) for link in graph.inputs[negation]] == [evidence]


def rare(x):
    return x.exp().float().half().sin()


def common(x):
    return x.neg().float().half().tanh()


def test_an_item_is_placed_where_most_of_its_sites_are():
    def write(k):
        for first, last in [("Exp", "Sin"), ("Neg", "Tanh"), ("Neg", "Tanh")]:
            k(last, k("Cast", k("Cast", k(first, t(*X)), dtype="FLOAT"), dtype="FLOAT16"))

    analysis = analysed(lambda: common(common(rare(half(*X)))), write)
    [item] = titled(analysis, "there and back")
    assert item.line == common.__code__.co_firstlineno + 1
    assert [text.split()[0] for text in item.function.split("; also ")] == ["common", "rare"]
