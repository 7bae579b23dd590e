"""Memory that something other than an operator may have written is unknown."""

import ctypes
import json
from pathlib import Path

import numpy as np
import pytest

from pytest_fusionscope.api import record_dataflow

from made_up import cube
from programs import WALL, t, written
from recorded import analysed, record, titled, torch
from support import plan, vec

pytestmark = pytest.mark.usefixtures("in_tmp_path")
X = (64, 256)
HANDS_OUT = {
    "data_ptr": lambda buffer: ctypes.memset(buffer.data_ptr(), 1, 2),
    "a view's data_ptr": lambda buffer: buffer[1:].data_ptr(),
    "its storage's data_ptr": lambda buffer: buffer.untyped_storage().data_ptr(),
    "numpy": lambda buffer: buffer.numpy().fill(1),
    "__array__": np.asarray,
    "DLPack": np.from_dlpack,
}


def ones(*shape):
    return torch.ones(*shape, dtype=torch.float16)


def accumulating(launch):
    x = ones(*X)

    def step():
        y = x.exp().sin().neg()
        total = torch.zeros_like(x)
        launch(total)
        (total + y).tanh().abs().sqrt()

    return step


def kernels_with(*between):
    def write(k):
        y = k("Neg", k("Sin", k("Exp", t(*X))))
        total = k("ZerosLike", t(*X))
        for kernel in between:
            k.kernels.append(kernel)
            k.reads.append(set())
        k("Sqrt", k("Abs", k("Tanh", k("Add", total, y))))

    return write


def removals(analysis):
    return [item.title for item in analysis.plan if item.kind == "remove"]


@pytest.mark.parametrize("how", HANDS_OUT)
def test_a_buffer_whose_memory_was_handed_out_has_no_known_writer(how):
    *_, zeros, add, _, _, _ = record(accumulating(HANDS_OUT[how]))["operators"]
    assert zeros["outputs"][0]["exposed"]
    assert [(view.get("source"), view.get("writers")) for view in add["inputs"]] == [
        ("unseen", None),
        (None, [[2, 0]]),
    ]


@pytest.mark.parametrize(("launch", "offered"), [(HANDS_OUT["data_ptr"], False), (len, True)])
def test_such_zeros_are_not_removed_though_the_capture_shows_no_writer(launch, offered):
    assert bool(removals(analysed(accumulating(launch), kernels_with()))) == offered


def test_a_pointer_that_was_kept_may_write_after_a_later_fill():
    buffer = ones(4)

    def step():
        alias = buffer.numpy()
        buffer.zero_()
        alias += 1
        buffer.exp()

    assert record(step)["operators"][-1]["inputs"][0]["source"] == "unseen"


def test_a_pointer_taken_in_a_backward_pass_is_seen():
    class Accumulates(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            total = torch.zeros(4)
            total.data_ptr()
            return total.exp()

    x = torch.ones(4, requires_grad=True)
    operators = record(lambda: Accumulates.apply(x).sum().backward())["operators"]
    assert [each["inputs"][0].get("source") for each in operators if "exp" in each["name"]] == ["unseen"]


def test_a_modules_buffer_is_no_constant_once_its_memory_is_handed_out():
    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.tensor(4.0))

        def forward(self, x):
            y = x * self.count
            self.count.data_ptr()
            return y

    model, x = Counts(), torch.ones(4)
    [product] = record(lambda: model(x))["operators"]
    assert (product["inputs"][1]["source"], product["inputs"][1].get("value")) == ("unseen", None)


def test_a_pointer_taken_inside_an_operator_is_that_operators_own():
    @torch.library.custom_op("made_up::by_pointer", mutates_args=[])
    def by_pointer(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    def step():
        y = torch.zeros(4)
        by_pointer(y) + y

    add = record(step)["operators"][-1]
    assert [view["writers"] for view in add["inputs"]] == [[[1, 0]], [[0, 0]]]


def test_torchs_methods_are_put_back_after_nested_recordings_and_after_an_error():
    before = [dict(vars(owner)) for owner in (torch.Tensor, torch.UntypedStorage)]
    with pytest.raises(ZeroDivisionError), record_dataflow("outer.json"):
        record(lambda: ones(4).exp())
        _ = 1 / 0
    assert [dict(vars(owner)) for owner in (torch.Tensor, torch.UntypedStorage)] == before


@pytest.mark.parametrize("schema", [1, 2])
@pytest.mark.parametrize(
    ("between", "offered"),
    [
        ((), True),
        ((vec("accumulate_kernel", 10, "64,256", "9"),), False),
        ((vec("accumulate_kernel", 10, "", ""),), False),
        ((vec("accumulate_kernel", 10, "32,256", "32,256"),), False),
        ((vec("ScatterUpdate", 10, "64,256;8;8,256", "64,256"),), False),
        ((cube("MatMulV2", 10, "8,8;8,8", "8,8"),), True),
    ],
)
def test_zeros_are_not_removed_where_a_kernel_that_the_recording_lacks_could_fill_them(
    schema, between, offered
):
    """The recorder sees no pointer here, as with a C++ extension."""
    Path("step.json").write_text(json.dumps(record(accumulating(len)) | {"schema": schema}))
    analysis = plan([*written(kernels_with(*between)).kernels, WALL], dataflow="step.json", min_step_pct=0)
    assert analysis.aligned_pct > 70
    assert bool(removals(analysis)) == offered


@pytest.mark.parametrize(("last", "offered"), [("Abs", True), ("accumulate_kernel", False)])
@pytest.mark.parametrize("is_read", [True, False])
def test_a_fill_is_not_kept_for_the_next_step_if_a_later_kernel_may_write_it(is_read, last, offered):
    x = ones(*X)

    def step():
        y = x.exp().sin().neg()
        floor = torch.full_like(x, 2.0)
        torch.maximum(y, floor if is_read else x).abs()

    def write(k):
        y = k("Neg", k("Sin", k("Exp", t(*X))))
        k("Abs", k("Maximum", y, k("Fill", t(*X))))
        if last != "Abs":
            k(last, t(*X))

    assert bool(titled(analysed(step, write), "Keep")) == (offered and is_read)
