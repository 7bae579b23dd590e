"""Tasks from a recording: their references are the model's code, and their tests tell right from wrong."""

import ast
import inspect
import json
import re
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from calling import CASES, step_of, torch  # isort: skip

from pytest_fusionscope.api import collect, write_tasks
from pytest_fusionscope.api.tasks import task_checks
from pytest_fusionscope.dataflow.recording.allocations import Allocations
from pytest_fusionscope.dataflow.recording.file import read_recording
from pytest_fusionscope.dataflow.recording.schemas import from_schema_1
from pytest_fusionscope.tasks import Band, Integers, Positive
from pytest_fusionscope.tasks.code import UnwritableError
from pytest_fusionscope.tasks.program import Program

from observing import observe
from task_coverage import check, to_schema_1
from task_loading import as_kernelbench_does

sys.path.insert(0, str(Path(__file__).parents[1] / "calls"))
for name in ("attention", "experts", "matmuls", "norms", "quantised", "removals", "rope", "serving_rope"):
    __import__(f"cases_{name}")

CHECKS = task_checks(None, lambda text: None, pytest.skip)


def gated(x, scale):
    left, right = x.chunk(2, dim=-1)
    return (left.tanh() * right + 0.25).exp() * scale


def tasks_of(folder, function, *inputs, edit=None, schema_1=False, trains=False, **options):
    """Of a step that runs the function on each list of inputs, between kernels that belong to no item."""
    numbers = torch.arange(7)

    def step():
        for each in inputs:
            numbers.cumsum(0).cumprod(0)
            result = function(*each)
            numbers.cumprod(0).cumsum(0)
            loss = result.flatten().cumsum(0)
            if trains:
                loss.relu().backward(torch.ones_like(loss))

    observed = observe(step, folder / "run", **options)
    if schema_1:
        to_schema_1(observed.recording)
    if edit:
        data = json.loads(observed.recording.read_text())
        edit(data)
        observed.recording.write_text(json.dumps(data))
    return write_tasks(
        observed.capture, folder / "tasks", dataflow=str(observed.recording), min_step_pct=0
    ).tasks


def one_with(tasks, word):
    return next(each for each in tasks if word in each.title)


def gated_task(folder, **options):
    small, large = (
        [torch.randn(rows, width), torch.randn(width // 2)] for rows, width in ((8, 32), (64, 256))
    )
    return one_with(tasks_of(folder, gated, small, large, small, **options), "Tanh")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return gated_task(tmp_path_factory.mktemp("build"))


def test_a_builds_reference_is_the_models_code_at_every_shape(build):
    task = runpy.run_path(build.file)
    assert (build.kind, build.has_reference, build.reason, build.more_files) == ("build", True, None, ())
    shapes = [(case.calls, [each.shape for each in case.inputs.values()]) for case in task["CASES"]]
    assert sorted(shapes) == [(1, [(64, 256), (128,)]), (2, [(8, 32), (16,)])]
    for case in (0, 1):
        inputs = task["get_inputs"](case)
        assert torch.equal(task["reference"](*inputs), gated(*inputs))
        assert torch.equal(inputs[0], task["get_inputs"](case)[0])


def test_a_trace_gives_the_same_reference(tmp_path):
    task = runpy.run_path(gated_task(tmp_path, traced=True).file)
    inputs = task["get_inputs"]()
    assert torch.equal(task["reference"](*inputs), gated(*inputs))


@pytest.mark.parametrize(
    ("body", "outcomes"),
    [
        ("raise NotImplementedError", {"skipped": 4}),
        ("a, b = x.chunk(2, -1); return (a.tanh() * b + 0.25).exp() * other", {"passed": 3, "skipped": 1}),
        ("return 1.1 * reference(x, other)", {"failed": 3, "skipped": 1}),
        # It is right at the model's shapes, and drops what is left after the last four rows.
        (
            "y = reference(x, other); y[len(y) // 4 * 4 :] = 0; return y",
            {"passed": 2, "failed": 1, "skipped": 1},
        ),
    ],
)
def test_the_tests_of_a_build(build, pytester, body, outcomes):
    text = Path(build.file).read_text().replace("raise NotImplementedError", body)
    pytester.runpytest(pytester.makepyfile(text)).assert_outcomes(**outcomes)


def test_kernelbench_can_load_a_task(build):
    solution = "class ModelNew(torch.nn.Module):\n  def forward(self, x, scale):\n    a, b = x.chunk(2, -1)\n"
    problem = Path(build.file).read_text()
    assert as_kernelbench_does(problem, f"{solution}    return (a.tanh() * b + 0.25).exp() * scale")
    assert not as_kernelbench_does(problem, f"{solution}    return (b.tanh() * a + 0.25).exp() * scale")


def test_a_build_in_training_needs_a_gradient(tmp_path):
    inputs = [torch.randn(8, 32, requires_grad=True), torch.randn(16)]
    task = runpy.run_path(one_with(tasks_of(tmp_path, gated, inputs, trains=True), "Tanh + ").file)
    case = task["CASES"][0]
    assert [each.requires_grad for each in task["get_inputs"]()] == [True, False]
    CHECKS.assert_gradients(gated, task["reference"], case)

    def without(x, scale):
        return gated(x, scale).detach() + (x - x.detach())[:, :16]

    CHECKS.assert_values(without, task["reference"], case)
    with pytest.raises(AssertionError, match="gradient of input 0"):
        CHECKS.assert_gradients(without, task["reference"], case)


def test_a_result_that_is_read_later_is_returned(tmp_path):
    def function(x):
        shared = x.tanh() + 1
        return torch.cat([(shared * x).exp().cumsum(0), shared.cumsum(0)])

    task = runpy.run_path(one_with(tasks_of(tmp_path, function, [torch.randn(8, 32)]), "Tanh").file)
    [x] = task["get_inputs"]()
    shared, last = task["reference"](x)
    assert torch.equal(shared, x.tanh() + 1)
    assert torch.equal(last, (shared * x).exp())


def test_a_kernel_that_does_not_align_leaves_its_site_in_one_layer(tmp_path):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            q = super().forward(x).cumsum(0)
            scores = (q @ q.mT / 4).masked_fill(torch.eye(16, dtype=torch.bool), -torch.inf)
            return (scores.softmax(-1) @ x).cumprod(0)

    model, x = torch.nn.Sequential(Layer(16, 16), Layer(16, 16)), torch.randn(2, 4, 16, 16)
    with torch.no_grad():
        recording = collect(lambda: model(x), tmp_path / "run", steps=3) / "fusion_dataflow.json"
    recording.write_text(recording.read_text().replace("aten.eye.", "aten.another."))
    task = one_with(write_tasks(tmp_path / "run", tmp_path / "tasks", min_step_pct=0).tasks, "attention")
    source = inspect.getsource(runpy.run_path(task.file)["reference"])
    assert (source.count("softmax"), source.count("cum"), source.count(" @ ")) == (1, 0, 2)


def test_a_site_that_is_aligned_across_layers_gets_no_program(tmp_path):
    x = torch.randn(8)
    observed = observe(lambda: x.tanh().sin().cos().sin().cos().sin().exp().sum(), tmp_path)
    memory = Allocations(observed.operators)

    def between(*ends):
        return Program(memory, SimpleNamespace(operators=ends, snippet=None, prepared=()))

    assert between(0, 5).site == [0, 1, 2, 3, 4, 5]
    with pytest.raises(UnwritableError, match="far apart"):
        between(0, 6)


def test_a_division_that_rounds_is_in_the_reference(tmp_path):
    def function(x, ids):
        return (x.tanh() * x + torch.div(ids, 3, rounding_mode="floor")).exp()

    inputs = [torch.randn(8, 32), 10 * torch.randn(8, 32)]
    task = runpy.run_path(one_with(tasks_of(tmp_path, function, inputs, traced=True), "Tanh").file)
    assert torch.equal(task["reference"](*inputs), function(*inputs))


def test_a_wrong_step_of_an_optimiser_fails_however_small(tmp_path, pytester):
    parameters = [torch.nn.Parameter(torch.randn(16, 16)) for _ in range(4)]
    for each in parameters:
        each.grad = torch.randn(16, 16)
    optimiser = torch.optim.AdamW(parameters, lr=2e-5, foreach=False)
    optimiser.step()
    observed = observe(optimiser.step, tmp_path / "run", traced=True)
    tasks = write_tasks(observed.capture, tmp_path / "tasks", dataflow=str(observed.recording)).tasks
    text = Path(one_with(tasks, "AdamW").file).read_text()
    assert "worked back" in text
    for name, rate, outcome in (("test_right", "lr", "passed"), ("test_still", "0.0", "failed")):
        file = pytester.makepyfile(**{name: text.replace("lr=lr", f"lr={rate}")})
        pytester.runpytest(file, "--fusion-device=cpu").assert_outcomes(**{outcome: 1}, skipped=1)


def test_a_call_with_another_epsilon_fails(tmp_path, pytester):
    def norm(x, weight, bias):
        centred = x - x.mean(-1, keepdim=True)
        return centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5) * weight + bias

    inputs = [torch.randn(8, 64), torch.randn(64), torch.randn(64)]
    text = Path(one_with(tasks_of(tmp_path, norm, inputs, traced=True), "layer_norm").file).read_text()
    for name, epsilon, outcome in (("test_right", "1e-05", "passed"), ("test_wrong", "1e-06", "failed")):
        file = pytester.makepyfile(**{name: text.replace("bias, 1e-05)", f"bias, {epsilon})")})
        pytester.runpytest(file, "-k", "magnitudes").assert_outcomes(**{outcome: 1})


def test_inputs_keep_their_strides_and_are_valid(tmp_path):
    def function(x, variance, index):
        causal = torch.ones(8, 8, dtype=torch.bool).tril()
        torch.arange(3).cumsum(0)
        return (x.tanh() * variance.rsqrt()).masked_fill(causal, 0.5).exp() + index

    inputs = [torch.randn(8, 8).t(), torch.rand(8), torch.arange(8) % 4]
    task = runpy.run_path(one_with(tasks_of(tmp_path, function, inputs), "Tanh").file)
    x, variance, mask, index = task["CASES"][0].inputs.values()
    assert (x.strides, variance.contents) == ((1, 8), Positive())
    assert (mask.contents, index.contents) == (Band(True, False), Integers(0, 4))


@pytest.mark.parametrize(
    "name",
    [
        "add_rms_norm llama training",
        "attention mask in training",
        "conv_batch_norm",
        "cross_entropy another index",
        "adam_w",
        "packed_projections training",
        "loop_over_parameters momentum",
        "add_norm_dynamic",
        "sigmoid_router",
        "rope_from_a_cache whole tables",
        "rope_from_a_cache whole tables of neighbours",
    ],
)
def test_a_snippet_runs_as_the_candidate(name, tmp_path):
    counts = Counter()
    check(name, observe(step_of(CASES[name]), tmp_path), tmp_path / "tasks", counts, chip=CASES[name].chip)
    assert counts["other items with a whole task"] == counts["other items"] > 0
    assert counts["scaled results that fail"] == counts["scaled results"] > 0
    assert not counts["files that fail as they are"] + counts["references: other values"]
    if find_spec("ruff"):
        rules = ["--isolated", "--no-cache", "--select", "B,C4,E,F,I,UP,W", "--line-length", "110"]
        subprocess.run([sys.executable, "-m", "ruff", "check", *rules, tmp_path / "tasks"], check=True)


@pytest.mark.parametrize("name", ["loop_over_parameters adagrad", "sum_of_norms a loop"])
def test_a_loop_is_written_as_a_loop(name, tmp_path):
    counts = Counter()
    check(name, observe(step_of(CASES[name]), tmp_path), tmp_path / "tasks", counts)
    [file] = (tmp_path / "tasks").glob("test_call_*foreach*.py")
    [reference] = [
        node for node in ast.parse(file.read_text()).body if getattr(node, "name", "") == "reference"
    ]
    assert sum(isinstance(node, ast.For) for node in reference.body) == 1
    assert counts["references: same bits"] == counts["files"]
    assert not counts["files that fail as they are"]


def test_the_copies_that_matmul_makes_are_the_references_alone(tmp_path):
    """PyTorch's attention is not fused on a key that was copied as its transpose, and times as a loss."""

    def attention(q, k, v):
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return (q @ k.transpose(-1, -2) * 0.25).softmax(-1) @ v

    inputs = [torch.randn(2, 24, 4, 16) for _ in range(3)]
    file = one_with(tasks_of(tmp_path, attention, inputs, traced=True), "attention").file
    task = runpy.run_path(file)
    assert {name: each.strides for name, each in task["CASES"][0].inputs.items()} == dict.fromkeys(
        "qkv", (1536, 16, 64, 1)
    )
    assert "contiguous" not in inspect.getsource(task["candidate"])
    CHECKS.assert_values(task["candidate"], task["reference"], task["CASES"][0])


def test_a_host_sync_has_no_task(tmp_path):
    observed = observe(step_of(CASES["sync_in_a_loop nonzero"]), tmp_path)
    tasks = write_tasks(
        observed.capture, tmp_path / "tasks", dataflow=str(observed.recording), min_step_pct=0
    ).tasks
    sync = one_with(tasks, "host sync")
    assert (sync.file, "host sync" in sync.reason) == (None, True)


def test_schema_1_serves_where_it_leaves_no_doubt(tmp_path):
    def casting(x, scale):
        return gated(x.float(), scale).half()

    inputs = [torch.randn(8, 32).half(), torch.randn(16)]
    task = runpy.run_path(one_with(tasks_of(tmp_path, casting, inputs, schema_1=True), "Cast").file)
    assert torch.equal(task["reference"](*inputs), casting(*inputs))


def test_schema_1_binds_a_snippet(tmp_path):
    counts, observed = Counter(), observe(step_of(CASES["packed_projections with biases"]), tmp_path)
    to_schema_1(observed.recording)
    check("packed", observed, tmp_path / "tasks", counts)
    assert counts["other items with a whole task"] == counts["other items"] == 1
    assert counts["references: same bits"] == counts["files"]


@pytest.mark.parametrize(("shape", "axis"), [((5, 7), 1), ((3, 3), None)])
def test_schema_1_has_an_index_where_the_shapes_show_its_axis(tmp_path, shape, axis):
    x, index = torch.randn(shape), torch.tensor([2, 0, 1])
    observed = observe(lambda: x[:, index], tmp_path)
    to_schema_1(observed.recording)
    [operator] = from_schema_1(read_recording(observed.recording).operators)
    assert operator.inputs[1].item == axis


def test_schema_1_is_not_guessed_at(tmp_path):
    """The one bound of this clamp could be either."""

    def clamping(x, bound):
        return x.tanh().clamp(max=bound).exp()

    inputs = [torch.randn(8, 32), torch.randn(32)]
    old, new = (
        one_with(tasks_of(tmp_path / str(n), clamping, inputs, schema_1=n), "Tanh") for n in (True, False)
    )
    assert (old.has_reference, new.has_reference) == (False, True)
    assert "record the step again" in old.reason


def each_named(data, name):
    return [each for each in data["operators"] if each["name"].split(".")[1] == name]


def renamed(name):
    return lambda data: [each.update(name=name) for each in each_named(data, "tanh")]


def with_a_constant(data):
    for each in each_named(data, "tanh"):
        each["constants"] = {"dtype": "save"}


def with_a_dtype(data):
    for each in each_named(data, "tanh"):
        each["inputs"][0]["dtype"] = "load"


@pytest.mark.parametrize(
    "edit",
    [
        renamed("os.tanh.default"),
        renamed("aten.tanh.default(print(1))"),
        renamed("aten.tanh.__class__"),
        renamed("aten.tanh.float"),
        renamed("aten.__tanh__.default"),
        with_a_constant,
        with_a_dtype,
    ],
)
def test_an_edited_recording_gets_no_reference(tmp_path, edit):
    task = gated_task(tmp_path, edit=edit)
    assert not task.has_reference
    assert "tanh(" not in ast.unparse(ast.parse(Path(task.file).read_text()).body[1:])


@pytest.mark.parametrize("text", ['""" + print(1) + """', "\nprint(1)\n", "\\", "');print(1)#", "«n1» ‹0:0›"])
def test_text_in_a_recording_stays_text(tmp_path, text):
    def edit(data):
        for place in data["places"]:
            place.update(module=text, module_class=text, frames=[[text, text, 1]])
        for each in each_named(data, "add"):
            each["arguments"][text] = 1
        for each in each_named(data, "exp"):
            each["arguments"] = {"self_": text}

    def statements(task):
        return ast.unparse(ast.parse(Path(task.file).read_text()).body[1:])

    assert statements(gated_task(tmp_path / "edited", edit=edit)) == statements(
        gated_task(tmp_path / "plain")
    )


@pytest.mark.parametrize("text", ["print(1)", "')+print(1)+('", "«n1»"])
def test_an_argument_that_is_text_is_never_run(tmp_path, capsys, text):
    def edit(data):
        for each in each_named(data, "add"):
            each["arguments"]["other"] = text

    task = gated_task(tmp_path, edit=edit)
    assert (task.has_reference, capsys.readouterr().out) == (False, "")


def test_a_recording_without_torch_is_a_clear_error(tmp_path):
    gated_task(tmp_path)
    shutil.rmtree(tmp_path / "tasks")
    code = (
        "import sys; sys.modules['torch'] = None; from pytest_fusionscope.cli import main; exit(main.main())"
    )
    flags = ["--dataflow", tmp_path / "run/step.json", "--out", tmp_path / "tasks"]
    result = subprocess.run(
        [sys.executable, "-c", code, "tasks", tmp_path / "run/capture", *flags],
        capture_output=True,
        text=True,
    )
    assert re.search("needs torch.*pip install torch", result.stderr)
    assert (result.returncode, (tmp_path / "tasks").exists()) == (2, False)


@pytest.mark.parametrize(
    "hide",
    [
        lambda scores, mask: scores.masked_fill(mask, -torch.inf),
        lambda scores, mask: scores.masked_fill(~mask, -torch.inf),
    ],
    ids=["padding", "tokens"],
)
def test_a_made_up_mask_hides_no_row_beside_a_causal_one(hide, tmp_path):
    def attention(q, k, v, mask):
        future = torch.ones(16, 16, dtype=torch.bool).triu(1)
        return hide((q @ k.mT / 4).masked_fill(future, -torch.inf), mask).softmax(-1) @ v

    inputs = [*torch.randn(3, 8, 2, 16, 16).unbind(), torch.rand(8, 1, 1, 16) < 0.5]
    task = runpy.run_path(one_with(tasks_of(tmp_path, attention, inputs, traced=True), "attention").file)
    assert task["reference"](*task["get_inputs"]()).isfinite().all()
    CHECKS.assert_values(task["candidate"], task["reference"], task["CASES"][0])


def test_made_up_labels_hold_the_number_that_the_code_looks_for(tmp_path):
    inputs = [torch.randn(64), torch.arange(64)]
    tasks = tasks_of(tmp_path, lambda loss, labels: torch.where(labels != -100, loss, 0).exp(), inputs)
    labels = min(runpy.run_path(one_with(tasks, "Exp").file)["get_inputs"](), key=torch.is_floating_point)
    assert (labels == -100).sum() == 64 / 8


def test_a_routers_choices_stay_distinct_though_the_code_compares_them(tmp_path):
    def function(scores):
        experts = scores.topk(2).indices
        torch.arange(3).cumsum(0)
        return (experts == 3).float().exp()

    task = runpy.run_path(one_with(tasks_of(tmp_path, function, [torch.randn(64, 8)]), "Exp").file)
    [experts] = task["get_inputs"]()
    assert (experts[:, 0] != experts[:, 1]).all()
