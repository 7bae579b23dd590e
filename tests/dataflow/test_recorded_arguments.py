"""Schema 2: enough to call each operator again, and still no weights and no user data."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.dataflow.recording.file import read_recording
from pytest_fusionscope.dataflow.recording.launches import Recording

from programs import SCALAR, t, written
from recorded import half, record, torch, worked_out
from support import made, workings_of

nn = torch.nn
pytestmark = pytest.mark.usefixtures("in_tmp_path")
FILE = Path("fusion_dataflow.json")
X = (64, 256)


def operators(step):
    record(step)
    return read_recording(FILE).operators


def values(step):
    return [view.value for operator in operators(step) for view in operator.inputs if view.value is not None]


@pytest.fixture(params=["real", "fake"])
def tensors(request):
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode() if request.param == "fake" else nullcontext()


def test_each_input_names_its_argument_and_a_list_keeps_its_empty_slots():
    x, rows = torch.ones(4, 6, requires_grad=True), torch.tensor([0, 1])
    [index] = operators(lambda: x[:, rows])
    assert [(view.argument, view.item, view.needs_gradient) for view in index.inputs] == [
        ("self", None, True),
        ("indices", 1, False),
    ]
    assert (index.lengths, Recording("step", read_recording(FILE)).schema) == ({"indices": 2}, 2)


def test_a_bias_with_no_weight_is_known_to_be_the_bias():
    x, bias = torch.ones(2, 4), torch.ones(4)
    [norm] = operators(lambda: nn.functional.layer_norm(x, [4], None, bias))
    assert [view.argument for view in norm.inputs] == ["input", "bias"]
    assert (norm.arguments, norm.lost) == ({"normalized_shape": [4], "eps": 1e-5}, ())


def test_lists_of_floats_and_of_bools_keep_their_type():
    @torch.library.custom_op("made_up::with_lists", mutates_args=[])
    def with_lists(
        x: torch.Tensor, by: list[float], on: list[bool], rest: list[torch.Tensor]
    ) -> torch.Tensor:
        return x.clone()

    x = torch.ones(4)
    [call] = operators(lambda: with_lists(x, [1.0, float("-inf")], [True, False], []))
    assert repr(call.arguments) == "{'by': [1.0, '-inf'], 'on': [True, False]}"
    assert call.lengths == {"rest": 0}


def test_dtypes_and_formats_are_named_and_what_cannot_be_kept_is_said_to_be_lost():
    x, generator = torch.ones(1, 2, 3, 4), torch.Generator()

    def step():
        x.to("cpu", torch.bfloat16, memory_format=torch.channels_last)
        torch.rand(4, generator=generator)
        x * 1j

    cast, drawn, turned = operators(step)
    assert cast.constants.items() >= {("dtype", "bfloat16"), ("memory_format", "channels_last")}
    assert [cast.lost, drawn.lost, turned.lost] == [(), (), ("other",)]
    assert "cpu" not in FILE.read_text()


@pytest.mark.parametrize(
    ("make", "value"),
    [
        (lambda x: torch.tensor(2.5), 2.5),
        (lambda x: torch.tensor([2.5]), 2.5),
        (lambda x: torch.tensor(0), 0),
        (lambda x: torch.tensor(False), False),
        (lambda x: torch.tensor(float("-inf")), "-inf"),
        (lambda x: torch.scalar_tensor(3.0), 3.0),
        (lambda x: torch.full([], 0.125), 0.125),
        (lambda x: x.new_full([], 0.25), 0.25),
        (lambda x: torch.tensor(64.0).sqrt(), 8.0),
        (lambda x: torch.tensor(2.0).mul_(3), 6.0),
        # bfloat16 has 8 bits of precision, so 257 rounds to its even neighbour.
        (lambda x: torch.tensor(257.0).bfloat16(), 256.0),
        (lambda x: x.sum(), None),
        (lambda x: torch.tensor(2.0).add_(x[0]), None),
        (lambda x: torch.rand([]), None),
        (lambda x: torch.empty([]), None),
        (lambda x: torch.tensor([2.5] * 4), None),
        (lambda x: torch.tensor([[31337]]), None),
        (lambda x: nn.Parameter(torch.tensor(2.5)), None),
    ],
)
def test_a_one_element_tensor_keeps_its_value_only_if_the_code_made_it_from_numbers(tensors, make, value):
    with tensors:
        x = torch.ones(4)
        product = operators(lambda: x * make(x))[-1]
    assert repr(product.inputs[1].value) == repr(value)


class Scaled(nn.Module):
    def __init__(self, scale, then=lambda module: None):
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale))
        self.then = then

    def forward(self, x):
        y = x * self.scale.sqrt()
        self.then(self)
        return y


@pytest.mark.parametrize(
    ("then", "kept"),
    [
        (lambda module: None, [16.0, 4.0]),
        (lambda module: module.scale.add_(1), []),
        (lambda module: module.scale.mul_(1), []),
        (lambda module: setattr(module, "scale", module.scale + 1), []),
    ],
)
def test_a_buffer_is_a_constant_unless_the_step_changes_it(tensors, then, kept):
    with tensors:
        model, x = Scaled(16.0, then), torch.ones(4)
        assert values(lambda: model(x)) == kept


def test_statistics_that_an_operator_updates_unannounced_are_no_constants():
    model, x = nn.BatchNorm1d(1), torch.rand(8, 1)
    assert values(lambda: model(x)) == []


def test_no_weight_and_no_input_is_stored_however_small(tensors):
    with tensors:
        weight, x = nn.Parameter(torch.tensor(70001.0)), torch.tensor(70002.0)
        token, table = torch.tensor([[70003]]), torch.ones(80000, 2)

        def step():
            (x * weight.detach()).exp() + x.half()
            nn.functional.embedding(token, table) * torch.tensor(x.item())
            x * torch.from_numpy(np.array(70004.0))

        assert values(step) == []
    assert "7000" not in FILE.read_text()


def test_a_number_that_was_read_out_of_a_weight_is_lost_and_not_stored():
    weight, x = nn.Parameter(torch.tensor(70001.5)), torch.ones(4)
    first, second = operators(lambda: x * weight.item() * 0.5)
    assert (first.arguments, first.lost, second.arguments) == ({}, ("other",), {"other": 0.5})


@pytest.mark.parametrize(
    ("ids", "bounds"),
    [
        ([5, 999], (0, 511)),
        ([0, 1023], (0, 1023)),
        ([1, 1], (0, 1)),
        ([-100, 6], (0, 3)),
        ([-100, -100], (0, 0)),
        ([999], (0, 0)),
        ([1.0, 999.0], None),
    ],
)
def test_integers_from_outside_have_a_coarse_range_of_valid_indices(ids, bounds):
    x = torch.tensor(ids)
    first, second = operators(lambda: x.add_(5000) * 2)
    assert (first.inputs[0].bounds, second.inputs[0].bounds) == (bounds, None)


def test_integers_that_hold_no_data_have_no_range():
    x = torch.zeros(4, dtype=torch.int64, device="meta")
    assert operators(lambda: x + 1)[0].inputs[0].bounds is None


@pytest.mark.parametrize(
    ("in_input", "in_operator", "said"),
    [
        ({"argument": ""}, {}, "no argument"),
        ({"argument": "self"}, {}, "an argument twice"),
        ({}, {"arguments": {"other": 1}}, "an argument twice"),
        ({"item": 2}, {"lengths": {"other": 2}}, "beyond the end"),
        ({"item": -1}, {}, ">= 0"),
        ({"value": "open('x')"}, {}, "no number"),
        ({"shape": [4], "strides": [1]}, {}, "several elements"),
        ({"shape": [4]}, {}, "strides do not fit"),
        ({"bounds": [3, 0]}, {}, "bounds"),
        ({}, {"constants": {"dtype": "float32; exit()"}}, "no name of torch's"),
    ],
)
def test_a_file_whose_arguments_make_no_sense_is_refused(in_input, in_operator, said):
    x = torch.ones(4)
    recording = record(lambda: x * torch.tensor(2.0))
    recording["operators"][0]["inputs"][1] |= in_input
    recording["operators"][0] |= in_operator
    FILE.write_text(json.dumps(recording))
    with pytest.raises(FusionscopeError, match=said):
        read_recording(FILE)


def test_a_file_that_the_first_release_wrote_still_opens(outside_data):
    recording = Recording("alexnet", read_recording(outside_data("released") / "alexnet.dataflow.json"))
    # AlexNet has five convolutions.
    assert (recording.schema, [each.token.kind for each in recording.launches].count("conv")) == (1, 5)


def facts_by_op(workings):
    [graph] = [block.view.graph for block in workings.blocks]
    return {graph.kernels[position].op: facts for position, facts in graph.facts.items()}


def test_a_kernels_slots_lead_to_its_operators_tensors_through_helpers():
    x, weight, bias = half(256, 64), half(256, 128), half(128)

    def write(k):
        made = k("Neg", k("Exp", t(256, 64)))
        turned = k("Transpose", made, to=X, name="aclnnAddmm_TransposeAiCore_Transpose")
        name = "aclnnAddmm_MatMulCommon_MatMulV2"
        k("Sin", k("MatMulV2", turned, t(256, 128), t(128), to=(64, 128), name=name))

    facts = facts_by_op(worked_out(lambda: torch.addmm(bias, x.exp().neg().t(), weight).sin(), write))
    product = facts["MatMulV2"]
    operator = product.recording.operators[product.index]
    arguments = {slot: operator.inputs[place].argument for slot, place in product.taken.items()}
    assert (product.index, arguments, product.given) == (2, {0: "mat1", 1: "mat2", 2: "self"}, {0: 0})
    assert (facts["Transpose"].index, facts["Transpose"].taken) == (2, {})


@pytest.mark.parametrize(
    ("scales", "arguments", "varying"), [((2.0, 2.0), {"other": 2.0}, set()), ((2.0, 3.0), {}, {"other"})]
)
def test_a_scalar_tensor_is_an_argument_unless_the_layers_differ_in_it(scales, arguments, varying):
    def step():
        x = half(*X)
        for scale in scales:
            x = ((x @ half(256, 256)).exp() * torch.tensor(scale)).sin()

    def write(k):
        k("Sin", k("Mul", k("Exp", k.linear(t(*X), 256)), SCALAR))

    record(step)
    facts = facts_by_op(workings_of(made([written(write).kernels * 4] * 3), dataflow=FILE))["Mul"]
    assert (facts.arguments, facts.varying) == (arguments, varying)
