"""A call gives the derivative of its mathematics, once. Models that ask for more must not lose it."""

import runpy
from pathlib import Path

import pytest

from calling import Case, step_of, tensor, torch  # isort: skip

from torch.utils.checkpoint import checkpoint

from pytest_fusionscope.api import write_tasks

from observing import observe

pytestmark = pytest.mark.parametrize("traced", [False, True], ids=["npu", "cpu"])


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Root(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.rsqrt())
    backward = staticmethod(lambda ctx, gradient: gradient)


def hooked(x):
    x.register_hook(torch.neg)
    return x


def shifted_unseen(x):
    with torch.no_grad():
        x += 1e-5
    return x


def same(x):
    return x


def norm(x, read=same, shifted=lambda mean: mean + 1e-5, root=torch.rsqrt):
    return x * root(shifted(read(x).pow(2).mean(-1, keepdim=True)))


def analysed(code, folder, traced):
    def build():
        x = tensor(2, 24, 64)
        return lambda: code(x.exp()).sort().values

    observed = observe(step_of(Case(build, "", trains=True)), folder, traced=traced)
    return observed, observed.analysis(**{} if traced else {"chip": "A2"})


def operator(found, pattern):
    return next(each for block in found.blocks for each in block.operators if each.pattern == pattern)


@pytest.mark.parametrize(
    "code",
    [
        lambda x: norm(x, root=lambda mean: hooked(mean.rsqrt())),
        lambda x: norm(x, root=lambda mean: Reversed.apply(mean.rsqrt())),
        lambda x: norm(x, root=lambda mean: Reversed.apply(mean.rsqrt()).view(2, 24, 1)[:]),
        lambda x: norm(x, read=Reversed.apply),
        lambda x: norm(x, shifted=shifted_unseen),
        lambda x: norm(x, root=lambda mean: mean.rsqrt().detach().requires_grad_()),
    ],
    ids=["a hook", "a Function", "a view of one", "one of two reads", "no_grad", "a new leaf"],
)
def test_a_gradient_that_is_changed_inside_gets_no_call(code, tmp_path, traced):
    found = operator(analysed(code, tmp_path, traced)[1], "RMSNorm")
    assert (found.fits, "changes the gradient" in found.nearest_miss) == (False, True)


@pytest.mark.parametrize(
    ("code", "is_doubted"),
    [
        (lambda x: norm(x, root=Root.apply), True),
        (lambda x: norm(hooked(x)), False),
        (lambda x: hooked(norm(Reversed.apply(x))), False),
        (lambda x: checkpoint(lambda h: norm(h).exp(), x, use_reentrant=True), False),
    ],
    ids=["a part", "a hook before", "before and after", "a checkpoint"],
)
def test_a_written_backward_pass_is_a_condition(code, is_doubted, tmp_path, traced):
    found = operator(analysed(code, tmp_path, traced)[1], "RMSNorm")
    assert (found.fits, "autograd.Function" in " ".join(found.conditions)) == (True, is_doubted)


@pytest.mark.parametrize("between", [hooked, same])
def test_a_removal_keeps_a_hook(between, tmp_path, traced):
    _, found = analysed(lambda x: between(x.double()).float(), tmp_path, traced)
    assert any("there and back" in item.title for item in found.plan) == (between is same)


@pytest.mark.parametrize("between", [hooked, same])
def test_a_build_and_its_task_say_what_the_reference_lacks(between, tmp_path, traced):
    observed, _ = analysed(lambda x: between(x.neg()) + 1, tmp_path, traced)
    tasks = write_tasks(observed.capture, tmp_path / "out", dataflow=str(observed.recording), min_step_pct=0)
    text = Path(next(each.file for each in tasks.tasks if "Neg + Add" in each.title)).read_text()
    said = ["changes the gradient" in text, "the model sets this gradient itself" in text]
    assert said == [between is hooked] * 2


@pytest.mark.parametrize("between", [Reversed.apply, torch.Tensor.detach, same])
def test_a_checkpoints_first_run_has_the_gradient_of_its_second(between, tmp_path, traced):
    def layer(x):
        return norm(x, root=lambda mean: between(mean.rsqrt())).cumsum(0)

    class Block(torch.nn.Module):
        def forward(self, x):
            return checkpoint(layer, x, use_reentrant=True)

    _, found = analysed(Block(), tmp_path, traced)
    assert any("RMSNorm" in item.title for item in found.plan) == (between is same)


@pytest.mark.parametrize(
    "code",
    [
        lambda x: x + (x.round() - x).detach(),
        lambda x: x - x.data.neg() / 2,
        lambda x: x.round() - x + 1,
    ],
    ids=["straight through", "an input", "none"],
)
def test_a_reference_detaches_what_the_model_does(code, tmp_path, traced):
    observed, _ = analysed(lambda x: code(x.sort().values), tmp_path, traced)
    tasks = write_tasks(observed.capture, tmp_path / "out", dataflow=str(observed.recording), min_step_pct=0)
    task = runpy.run_path(next(each.file for each in tasks.tasks if "Sub" in each.title))
    [x] = task["get_inputs"]()
    own, models = (torch.autograd.grad(each(x).sum(), x) for each in (task["reference"], code))
    torch.testing.assert_close(own, models)


def gelu(x):
    return x * 0.5 * (1 + torch.erf(x / 2**0.5))


@pytest.mark.parametrize("create_graph", [True, False])
def test_a_gradient_penalty_gets_only_calls_with_a_second_derivative(create_graph, tmp_path, traced):
    def penalised(x):
        y = gelu(norm(x).cumsum(0))
        return y + torch.autograd.grad(y.sum(), x, create_graph=create_graph, retain_graph=True)[0]

    _, found = analysed(penalised, tmp_path, traced)
    misses = operator(found, "RMSNorm").nearest_miss or ""
    assert ("second derivative" in misses, operator(found, "GELU").fits) == (create_graph, True)


@pytest.mark.parametrize("reaches_the_loss", [True, False])
def test_a_build_across_the_loss_says_so(reaches_the_loss, tmp_path, traced):
    x, gradient = torch.randn(64, 64, requires_grad=True), torch.randn(64, 64)

    def step():
        y = (x.neg() + 1).exp()
        (y if reaches_the_loss else y.sort().values).backward(gradient)

    step()
    plan = observe(step, tmp_path, traced=traced).analysis().plan
    [first] = (item for item in plan if item.members[:2] == ("Neg", "Add"))
    assert ("both passes" in " ".join(first.conditions)) == reaches_the_loss
