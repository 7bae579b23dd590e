"""What `record_dataflow` writes, and what it leaves alone."""

import gc
import json
import sys
import weakref
from pathlib import Path

import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.api import record_dataflow

from recorded import record, torch

nn = torch.nn
pytestmark = pytest.mark.usefixtures("in_tmp_path")


def edges(recording):
    """Each operator's short name, and the operators that wrote its inputs."""
    return [
        (each["name"].split(".")[1], [w for view in each["inputs"] for w, _ in view.get("writers", ())])
        for each in recording["operators"]
    ]


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        return self.up(x).sigmoid() * x


GATE_LINE = Gate.forward.__code__.co_firstlineno + 1


def test_writers_are_followed_through_views_and_writes_in_place():
    x = torch.ones(4, 6)

    def step():
        y = x.exp()
        y.view(24).mul_(2)
        y.t().sin() + x.t()

    recording = record(step)
    assert recording["schema"] == 2
    assert edges(recording) == [("exp", []), ("mul_", [0]), ("sin", [1]), ("add", [2])]
    [read] = recording["operators"][2]["inputs"]
    assert (read["shape"], read["strides"], read["dtype"]) == ([6, 4], [1, 6], "float32")
    assert recording["operators"][1]["arguments"] == {"other": 2}


@pytest.mark.parametrize(
    ("written", "read", "writers"),
    [
        ((slice(None), slice(0, 3)), (slice(None), slice(3, 6)), [0]),
        ((slice(None), slice(0, 4)), (slice(None), slice(3, 6)), [1, 0]),
        ((slice(None), slice(0, 6, 2)), (slice(None), slice(1, 6, 2)), [0]),
        (slice(0, 2), slice(2, 4), [0]),
        (slice(0, 2), slice(0, 2), [1]),
    ],
)
def test_a_write_into_a_part_is_read_only_where_it_overlaps(written, read, writers):
    x = torch.ones(4, 6)

    def step():
        y = x.exp()
        y[written].neg_()
        y[read].sin()

    assert edges(record(step))[-1] == ("sin", writers)


def test_a_freed_tensors_address_is_not_taken_for_its_successor():
    x = torch.ones(1024)

    def step():
        for _ in range(20):
            x.exp()
            torch.from_numpy(x.numpy()).sin()

    assert {tuple(writers) for _, writers in edges(record(step))} == {()}


def place_of(recording, operator):
    place = recording["places"][operator["place"]]
    function, file, line = place["frames"][-1]
    return place.get("module"), function.split(".")[-1], file, line


@pytest.mark.parametrize("wrap", ["plain", "reentrant", "checkpoint", "autocast"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_backward_operator_has_the_place_of_its_forward_call(wrap, device):
    from torch.utils.checkpoint import checkpoint

    model = nn.Sequential(Gate(), nn.Tanh()).to(device)
    x = torch.ones(2, 4, requires_grad=True, device=device)

    def step():
        with torch.autocast("cpu", enabled=wrap == "autocast"):
            is_kept = wrap in ("plain", "autocast")
            y = model(x) if is_kept else checkpoint(model, x, use_reentrant=wrap == "reentrant")
        y.float().sum().backward()

    recording = record(step)
    named = {each["name"].split(".")[1]: each for each in recording["operators"]}
    assert (named["sigmoid"].get("backward"), named["sigmoid_backward"]["backward"]) == (None, True)
    for name in ("sigmoid", "sigmoid_backward"):
        module, function, file, line = place_of(recording, named[name])
        assert (module, function, Path(file).name, line) == (
            "Sequential.0",
            "forward",
            "test_recording.py",
            GATE_LINE,
        )
    assert recording["places"][named["tanh_backward"]["place"]]["module"] == "Sequential.1"
    files = {file for place in recording["places"] for _, file, _ in place.get("frames", ())}
    assert not [file for file in files if Path(file).is_absolute() or "pytest" in file]


def test_fake_tensors_and_inference_mode_give_the_same_operators():
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        model, x = Gate(), torch.ones(2, 4)
        fake = record(lambda: model(x))
    model, x = Gate(), torch.ones(2, 4)
    with torch.inference_mode():
        real = record(lambda: model(x))
    assert edges(fake) == edges(real) == [("mm", []), ("sigmoid", [0]), ("mul", [1])]
    assert [view["source"] for view in fake["operators"][0]["inputs"]] == ["input", "parameter"]


def test_results_and_random_numbers_are_unchanged_and_no_value_is_stored():
    model = nn.Sequential(Gate(), nn.Dropout(), nn.LayerNorm(4))
    results = []

    def step(x):
        torch.manual_seed(0)
        model.zero_grad()
        y = model(x)
        y.square().sum().backward()
        results.append([y.tolist(), *(each.grad.tolist() for each in model.parameters())])

    x = torch.full((8, 4), 12345.0) * torch.arange(4)
    step(x)
    assert "12345" not in json.dumps(record(lambda: step(x)))
    assert results[0] == results[1]


def lazy_layer():
    return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())(torch.rand(8, 4))


def einsum_under_autocast():
    with torch.inference_mode(), torch.autocast("cpu"):
        return torch.einsum("ij,jk->ik", torch.rand(4, 4), torch.rand(4, 4))


@pytest.mark.parametrize(
    "step",
    [lazy_layer, einsum_under_autocast, lambda: torch.linalg.pinv(torch.rand(4, 3, dtype=torch.complex64))],
)
def test_recording_changes_neither_values_nor_dtype(step):
    results = []

    def seeded():
        torch.manual_seed(0)
        results.append(step())

    seeded()
    record(seeded)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs torch 2.6")
@pytest.mark.filterwarnings("ignore:.*global hooks")
def test_a_compiled_module_is_recorded_as_it_is_written():
    model, x = torch.compile(Gate(), backend="eager", fullgraph=True), torch.ones(2, 4)
    assert edges(record(lambda: model(x))) == [("mm", []), ("sigmoid", [0]), ("mul", [1])]


def test_no_tensor_or_module_is_kept_alive_while_recording():
    with record_dataflow():
        model = Gate()
        y = model(torch.ones(2, 4)).detach()
        references = [weakref.ref(each) for each in (y, y.untyped_storage(), model)]
        del y, model
        gc.collect()
        assert [reference() for reference in references] == [None] * 3


def test_a_custom_operator_is_recorded_with_what_it_writes_in_place():
    @torch.library.custom_op("made_up::scale_into", mutates_args=["out"])
    def scale_into(x: torch.Tensor, out: torch.Tensor, by: float) -> None:
        out.copy_(x * by)

    x = torch.ones(4)

    def step():
        out, by_triton = torch.empty(4), torch.empty(4)
        scale_into(x.exp(), out, 0.5)
        out + by_triton

    recording = record(step)
    assert edges(recording) == [("exp", []), ("scale_into", [0]), ("add", [1])]
    assert recording["operators"][2]["inputs"][1]["source"] == "unseen"


def test_a_step_that_raises_or_runs_nothing_leaves_the_earlier_file_and_no_hook():
    earlier = Path("fusion_dataflow.json")
    earlier.write_text("earlier")
    with pytest.raises(ZeroDivisionError):
        record(lambda: Gate()(torch.ones(2, 4)) * (1 / 0))
    with pytest.raises(FusionscopeError, match="no torch operator ran"):
        record(lambda: None)
    assert [(each.name, each.read_text()) for each in Path().iterdir()] == [(earlier.name, "earlier")]
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_without_torch_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "pytest_fusionscope.dataflow.recording.mode", raising=False)
    with pytest.raises(FusionscopeError, match="pip install torch"), record_dataflow():
        pass
