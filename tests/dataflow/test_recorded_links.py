"""A recording against a capture. Each capture is written out by hand, from the same few lines of torch."""

import json
from pathlib import Path

import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.api import analyze, review

from made_up import write_capture
from programs import SCALAR, WALL, t, written
from recorded import analysed, half, record, torch, worked_out
from support import plan

pytestmark = pytest.mark.usefixtures("in_tmp_path")
X = (64, 256)


def links(workings):
    [graph] = [block.view.graph for block in workings.blocks]
    return {
        (graph.kernels[link.producer].op, graph.kernels[link.consumer].op, str(link.evidence))
        for inputs in graph.inputs
        for link in inputs
    }


def two_branches(shape=X):
    a, b = half(*shape), half(*shape)
    return lambda: (a.exp().sin(), b.neg().tanh())


def four_kernels(k):
    for op in ("Exp", "Sin", "Neg", "Tanh"):
        k(op, t(*X))


def test_a_recorded_link_overrules_a_guessed_one():
    assert ("Sin", "Neg", "shape") in links(worked_out(None, four_kernels))
    workings = worked_out(two_branches(), four_kernels)
    analysis = workings.analysis
    assert links(workings) == {("Exp", "Sin", "recorded"), ("Neg", "Tanh", "recorded")}
    assert analysis.aligned_pct == 80  # all but the wall
    assert ("code-overrules", "Sin+Neg") in {(each.code, each.chain) for each in analysis.refusals}


def test_another_batch_size_warns_and_changes_nothing():
    workings = worked_out(two_branches((32, 256)), four_kernels)
    analysis = workings.analysis
    [finding] = [each for each in analysis.findings if each.code == "dataflow-mismatch"]
    assert "step.json matches 0% of the kernels" in finding.message
    assert "same batch size" in finding.message
    assert (analysis.aligned_pct, links(workings)) == (0, links(worked_out(None, four_kernels)))


def test_a_model_with_the_same_activations_and_other_weights_does_not_fit():
    x = half(*X)

    def step(inner):
        return lambda: half(64, inner).mm(half(inner, 256)) + x.exp().sin().neg().tanh()

    def write(k):
        k.linear(t(64, 128), 256)
        four_kernels(k)

    assert analysed(step(512), write).aligned_pct == 0


def test_a_kernel_that_the_recording_lacks_is_not_linked_round():
    x = half(*X)

    def write(k):
        k("Abs", k("Tanh", k("my_triton_kernel", k("Neg", k("Sin", k("Exp", t(*X)))))))

    found = links(worked_out(lambda: x.exp().sin().neg().tanh().abs(), write))
    assert {
        ("Sin", "Neg", "recorded"),
        ("my_triton_kernel", "Tanh", "shape"),
        ("Tanh", "Abs", "recorded"),
    } < found
    assert not [link for link in found if link[:2] == ("Neg", "Tanh")]


@pytest.mark.parametrize(("more", "warns"), [((), False), (("cos",), False), (("cos", "erf"), True)])
def test_a_recording_with_calls_that_the_capture_lacks_is_of_other_code(more, warns):
    def step():
        y = half(*X).exp().sin().neg()
        for name in more:
            y = getattr(y, name)()
        y.tanh().abs().sqrt()

    def write(k):
        for op in ("Exp", "Sin", "Neg", "Tanh", "Abs", "Sqrt"):
            k(op, t(*X))

    messages = [each.message for each in analysed(step, write).findings if each.code == "dataflow-differs"]
    assert ["lacks 2 of its calls, such as cos in " in message for message in messages] == [True] * warns


def test_helpers_go_with_their_call():
    a, b = half(256, 64), half(*X)

    def write(k):
        made, other = k("Exp", t(256, 64)), k("Sin", t(*X))
        turned = k("Transpose", made, to=X, name="aclnnMul_TransposeAiCore_Transpose")
        k("Neg", k("Mul", turned, other, name="aclnnMul_MulAiCore_Mul"))

    chain = [("Exp", "Transpose"), ("Transpose", "Mul"), ("Sin", "Mul"), ("Mul", "Neg")]
    assert links(worked_out(lambda: -(a.exp().t() * b.sin()), write)) == {
        (*pair, "recorded") for pair in chain
    }


def test_a_run_that_fits_two_functions_with_other_dataflow_is_not_believed():
    a, b = half(*X), half(*X)

    def chained():
        return a.exp().sin().neg().tanh()

    def step():
        chained()
        a.exp().sin(), b.neg().tanh()

    found = links(worked_out(step, four_kernels))
    assert {("Exp", "Sin", "recorded"), ("Sin", "Neg", "shape"), ("Neg", "Tanh", "recorded")} == found


class Layer(torch.nn.Module):
    def forward(self, x, weight):
        return (x @ weight).exp().sin().neg() + x


def layer_kernels(k):
    k("Add", k("Neg", k("Sin", k("Exp", k.linear(t(*X), 256)))), t(*X))


@pytest.mark.parametrize("layers", [2, 12])
def test_one_recorded_layer_serves_many(layers):
    model, x, weight = torch.nn.ModuleList([Layer()]), half(*X), half(256, 256)
    record(lambda: model[0](x, weight))
    analysis = plan(written(layer_kernels).kernels * layers, dataflow="fusion_dataflow.json")
    assert analysis.aligned_pct == 100
    assert {item.line for item in analysis.plan} == {Layer.forward.__code__.co_firstlineno + 1}


def test_part_of_a_layer_aligns():
    x, weight = half(*X), half(256, 256)
    record(lambda: Layer()(x, weight))
    assert plan(written(layer_kernels).kernels[1:4], dataflow="fusion_dataflow.json").aligned_pct == 100


@pytest.fixture
def run():
    write_capture(Path("run"), [[*written(four_kernels).kernels, WALL]] * 3)
    record(two_branches(), "run/fusion_dataflow.json")
    return Path("run/fusion_dataflow.json")


def outcome(**settings):
    [capture] = analyze("run", **settings).to_json()["captures"]
    return capture["aligned_pct"], [
        each["message"] for each in capture["findings"] if "dataflow" in each["code"]
    ]


def test_a_recording_in_the_runs_folder_is_used_unasked(run, command):
    assert outcome() == (80, [])
    run.rename("elsewhere.json")
    assert outcome() == (None, [])
    printed = command("analyze", "run", "--dataflow", "elsewhere.json", "--json").out
    assert json.loads(printed)["captures"][0]["aligned_pct"] == 80
    Path("pyproject.toml").write_text('[tool.fusionscope]\ndataflow = "elsewhere.json"\n')
    assert outcome() == (80, [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recording_that_an_editor_saved_reads_the_same(run, encoding):
    run.write_text(json.dumps(json.loads(run.read_text()), indent=2), encoding=encoding, newline="\r\n")
    assert outcome() == (80, [])


@pytest.mark.parametrize("settings", [{}, {"dataflow": "run/fusion_dataflow.json"}])
def test_a_later_schema_warns_and_falls_back(run, settings):
    run.write_text('{"schema": 3, "nodes": 7}')
    aligned_pct, [message] = outcome(**settings)
    assert aligned_pct is None
    assert "schema 3 is from a later release, and this one reads up to 2" in message


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:200],
        lambda text: text.replace('"writers":[[2,', '"writers":[[9,'),
        lambda text: "[]",
    ],
)
def test_a_damaged_recording_is_an_error_only_if_it_was_named(run, damage):
    run.write_text(damage(run.read_text()))
    assert "is not a recording" in outcome()[1][0]
    with pytest.raises(FusionscopeError, match="is not a recording"):
        outcome(dataflow=run)


SCHEMA_1 = """{"schema": 1, "places": [{"frames": [["f", "model.py", 3]]}], "operators": [%s]}"""


def test_schema_1_stays_readable(run):
    view = '"dtype": "float16", "shape": [64, 256], "strides": [256, 1]'
    sources = ['"source": "input"', '"writers": [[0, 0]]', '"source": "input"', '"writers": [[2, 0]]']
    operators = [
        f'{{"name": "aten.{name}.default", "place": 0, "inputs": [{{{view}, "storage": {at}, {source}}}], '
        f'"outputs": [{{{view}, "storage": {at + 10}}}]}}'
        for at, (name, source) in enumerate(zip(("exp", "sin", "neg", "tanh"), sources, strict=True))
    ]
    run.write_text(SCHEMA_1 % ", ".join(operators))
    assert outcome() == (80, [])


def test_a_review_prices_with_the_recorded_links_and_warns_of_a_wrong_recording():
    x = half(*X)

    def write(k):
        k("Mul", k("Neg", k("Sin", k("Exp", t(*X)))), SCALAR)

    write_capture(Path("before"), [[*written(write).kernels, WALL]] * 4)
    write_capture(Path("after"), [[*written(lambda k: k("my_kernel", t(*X))).kernels, WALL]] * 4)

    def reviewed(step):
        record(step)
        return review("before", "after", dataflow="fusion_dataflow.json", model="L0").to_json()

    def also_returns_the_sine():
        sine = x.exp().sin()
        return sine.neg() * 2, sine.abs()

    closed, leaking = (reviewed(step) for step in (lambda: x.exp().sin().neg() * 2, also_returns_the_sine))
    # The sine's store of 2 us stays.
    assert closed["reviews"][0]["predicted_us"][1] - leaking["reviews"][0]["predicted_us"][
        1
    ] == pytest.approx(2)
    assert "dataflow-mismatch" in [each["code"] for each in reviewed(lambda: x.cos())["findings"]]
