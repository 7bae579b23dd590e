"""The replay, the check that rests on it, and the snippets that it cannot compare value for value."""

import functools
import json
from dataclasses import replace

import pytest

from calling import CASES, Case, npu, step_of, tensor, torch  # isort: skip

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.catalogue.recorded import Recorded
from pytest_fusionscope.dataflow.recording.replay import Replay

import cases_attention
import cases_norms  # noqa: F401, as it registers its cases
from observing import Observed, observe
from pasting import faults


def only_snippet(observed, words, **settings):
    [item] = [item for item in observed.items(chip="A2", **settings) if words in item.title]
    return item.site_snippets[0].snippet


def test_a_replay_gives_the_tensors_of_the_step(tmp_path):
    x, index, results = torch.randn(4, 6), torch.tensor([2, 0]), []

    def step():
        y = x.t()[1:5].exp().to(torch.float16)
        y[:, index] = float("-inf")
        results.append(y.add_(1, alpha=2).softmax(-1, dtype=torch.float32))

    observed = observe(step, tmp_path)
    everything = range(len(observed.operators))
    replay = Replay(observed.operators, everything, observed.memory.__getitem__)
    assert {writer for _, writer in replay.inputs} == {-1}
    assert torch.equal(replay.value(Recorded.at(observed.operators, everything[-1]).result()), results[0])


@pytest.mark.parametrize(
    "name", ["aten.from_file.default", "prims.exp.default", "os.system.x", "aten.exp.nope"]
)
def test_a_recording_can_name_nothing_but_a_tensor_operator(tmp_path, name):
    x = torch.randn(3)
    operators = observe(lambda: x.exp(), tmp_path).operators
    operators[0].name = name
    with pytest.raises(FusionscopeError, match="no tensor operator"):
        Replay(operators, [0])


@pytest.mark.parametrize("has_values", [True, False], ids=["on the step's tensors", "on random ones"])
@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("", "", ""),
        ("weight", "1.001 * weight", "y is off by"),
        ("y, residual =", "y, _ =", "residual is off by"),
        ("weight", "weight.detach()", "a gradient is off by"),
        ("AddRmsNorm.apply", "torch_npu.npu_add_rms", "it raises"),
    ],
)
def test_the_check_finds_a_spoilt_snippet(tmp_path, old, new, fault, has_values):
    observed = observe(step_of(CASES["add_rms_norm llama training"]), tmp_path)
    snippet = only_snippet(observed, "Add+norm")
    observed = observed if has_values else Observed(observed.capture, observed.recording)
    found = faults(replace(snippet, code=snippet.code.replace(old, new)), observed)
    assert found[0].startswith(fault) if fault else found == []


def test_the_check_finds_a_default_epsilon(tmp_path):
    observed = observe(step_of(CASES["rms_norm llama"]), tmp_path)
    snippet = only_snippet(observed, "RMSNorm")
    assert faults(replace(snippet, code=snippet.code.replace(", epsilon=3e-05", "")), observed)


def test_dropout_keeps_its_rate(tmp_path):
    def build():
        q, k, v = cases_attention.operands()
        return lambda: torch.nn.functional.dropout((q @ k.mT * 0.1).softmax(-1), 0.25) @ v

    snippet = only_snippet(observe(step_of(Case(build, "", trains=True)), tmp_path), "the attention")
    # Each of 64 keys has the weight 1/64, and is its own value. A weight that is kept is divided by 0.75.
    names = {
        "q": torch.zeros(4, 4, 64, 64),
        "k": torch.zeros(4, 4, 64, 64),
        "v": torch.eye(64).repeat(4, 4, 1, 1),
    }
    exec(snippet.code, {"torch": torch, "torch_npu": npu()}, names)
    assert (names["y"] == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert names["y"].max().item() == pytest.approx(1 / 64 / 0.75)


class Biased(torch.nn.Module):
    """Its biases all have one size, and differ by layer and by kind."""

    def __init__(self):
        super().__init__()
        self.tables, self.calls = torch.nn.Parameter(torch.randn(2, 24, 64)), 0

    def compute(self, kind):
        self.calls += 1
        return self.tables[kind].tanh().cumsum(0)

    def forward(self, x, bias=lambda self, *arguments: self.compute(*arguments)):
        return (x + bias(self, 0)).softmax(-1) * bias(self, 1)


def test_kept_results_of_one_size_stay_apart(tmp_path):
    layers, x = [Biased() for _ in range(3)], tensor(24, 64)

    def model(x, **options):
        return functools.reduce(lambda y, layer: layer(y, **options), layers, x)

    snippet = only_snippet(observe(step_of(Case(lambda: lambda: model(x), "")), tmp_path), "Keep the results")

    def pasted(self, *arguments):
        exec(snippet.code, names := {"self": self, "arguments": arguments})
        return names["y"]

    with torch.no_grad():
        wanted = [model(x), model(-x)]
        for layer in layers:
            exec(snippet.setup, {"self": layer, "functools": functools})
            layer.calls = 0
        assert all(map(torch.equal, [model(x, bias=pasted), model(-x, bias=pasted)], wanted))
    assert [layer.calls for layer in layers] == [2, 2, 2]


@pytest.mark.parametrize("value", ["1e-6)\nimport os  # ", [1, 2]])
def test_a_recorded_number_that_is_none_becomes_a_variable(tmp_path, value):
    observed = observe(step_of(CASES["add_rms_norm kernel"]), tmp_path)
    recording = json.loads(observed.recording.read_text())
    [norm] = [each for each in recording["operators"] if "rms_norm" in each["name"]]
    norm["arguments"]["epsilon"] = value
    observed.recording.write_text(json.dumps(recording))
    assert only_snippet(observed, "Add+norm").code.endswith("weight, eps)")
