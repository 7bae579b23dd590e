"""PyTorch's own calls are run in place of the same code as Ascend's, from real traces of this CPU."""

from importlib import import_module
from importlib.resources import files

import pytest

from calling import CASES, NEAR_MISSES, step_of  # isort: skip

import torch
from torch.nn import functional

from pytest_fusionscope.backends.pytorch.backend import PyTorch
from pytest_fusionscope.catalogue.ready_made import ReadyMade

from observing import observe
from pasting import faults

MODULES = [
    import_module(f"cases_{name}").__name__
    for name in ("activations", "attention", "matmuls", "norms", "removals")
]
CPU, GPU = PyTorch("cpu"), PyTorch("cuda")
ENTRIES = [
    entry
    for backend in (CPU, GPU)
    for entry in (*backend.decomposed, *backend.composed)
    if isinstance(entry, ReadyMade) and not entry.motif.is_backward
]
PATTERNS = {entry.motif.name for entry in ENTRIES}
OURS = {
    name: case
    for name, case in CASES.items()
    if case.pattern in PATTERNS and case.build.func.__module__ in MODULES
}
# By the start of a case's name.
NO_CALL = (
    "gelu quick",
    "with_sinks",
    "gradient_acc",
    "matmul_add a scaled",
)
NOT_FUSED_ON_A_CPU = (
    "attention narrower values",
    "matmul_add",
    "weight_as_in",
    "packed_proj",
    "sum_of_norms",
)


def sites(analysis, pattern=None):
    operators = (found for block in analysis.blocks for found in block.operators)
    fitting = (found for found in operators if found.fits and pattern in (None, found.pattern))
    return [site.snippet for found in fitting if not found.is_backward for site in found.site_snippets]


@pytest.fixture(autouse=True)
def without_compiling():
    """Compiling takes many seconds for each case, so only the benchmark does it."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("name", OURS)
def test_the_snippet_gives_the_results_of_the_code(name, tmp_path):
    case = OURS[name]
    step = step_of(case)
    step()
    observed = observe(step, tmp_path, traced=True)
    for backend in (CPU, GPU):
        snippets = sites(observed.analysis(backend=backend), case.pattern)
        assert bool(snippets) != name.startswith(NO_CALL + NOT_FUSED_ON_A_CPU if backend is CPU else NO_CALL)
        for snippet in snippets:
            assert faults(snippet, observed) == [], snippet.text
            assert "npu" not in snippet.text.replace("input", "")
        guessed = sites(observed.analysis(backend=backend, recorded=False), case.pattern)
        if snippets and guessed and not case.unless:
            assert faults(guessed[0], observed, bound_like=snippets[0], variables=case.variables) == [], (
                guessed[0].text
            )


@pytest.mark.parametrize(
    "name", [name for name, case in NEAR_MISSES.items() if case.build.func.__module__ in MODULES]
)
def test_whatever_is_offered_for_a_near_miss_of_ascends_is_right(name, tmp_path):
    step = step_of(NEAR_MISSES[name])
    step()
    observed = observe(step, tmp_path, traced=True)
    for backend in (CPU, GPU):
        for snippet in sites(observed.analysis(backend=backend)):
            assert faults(snippet, observed) == [], snippet.text


@pytest.mark.parametrize("gated_by_itself", [True, False])
def test_silu_is_a_call_only_where_a_tensor_gates_itself(gated_by_itself, tmp_path):
    x, other = torch.randn(8, 64), torch.randn(8, 64)
    observed = observe(
        lambda: (x * torch.sigmoid(x if gated_by_itself else other)).cumsum(0), tmp_path, traced=True
    )
    snippets = sites(observed.analysis(backend=CPU), "SiLU")
    assert [faults(each, observed) for each in snippets] == [[]] * gated_by_itself


def test_every_call_is_run():
    run = {case.pattern for name, case in OURS.items() if not name.startswith(NO_CALL)}
    assert run | {"SiLU"} == PATTERNS


def computing(run):
    with torch.profiler.profile() as profiler:
        run()
    return {event.name for event in profiler.events()}


def test_what_is_called_fused_on_a_cpu_is_and_what_is_not_is_not():
    x = torch.randn(2, 2, 8, 8, requires_grad=True)
    x.grad = torch.ones_like(x)
    parts = {"aten::mul", "aten::mul_", "aten::bmm"}

    def attention(v=x, **keywords):
        return computing(lambda: functional.scaled_dot_product_attention(x, x, v, **keywords))

    assert parts.isdisjoint(attention(attn_mask=torch.zeros(2, 1, 8, 8).expand(2, 2, 8, 8)))
    assert parts.isdisjoint(
        computing(lambda: functional.layer_norm(functional.gelu(x, approximate="tanh"), [8]))
    )
    assert parts.isdisjoint(computing(torch.optim.AdamW([x], fused=True).step))
    assert parts & attention(dropout_p=0.1)
    assert parts & attention(x[..., :4])
    assert parts & computing(lambda: functional.rms_norm(x, [8]))
    assert parts & computing(lambda: torch._foreach_mul([x, x], 2))


def test_torch_has_a_gpu_kernel_for_rms_norm():
    declared = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    assert "CUDA: _fused_rms_norm_cuda" in declared


@pytest.mark.parametrize(("factor", "is_rounded"), [(0.707, True), (0.70711, False)])
def test_a_rounded_constant_is_a_condition(factor, is_rounded, tmp_path):
    x = torch.randn(8, 64)
    observed = observe(lambda: (x * 0.5 * (1 + torch.erf(x * factor))).cumsum(0), tmp_path, traced=True)
    [item] = (each for each in observed.analysis().plan if "gelu" in each.title)
    assert ("constants are rounded" in " ".join(item.conditions)) == is_rounded


@pytest.mark.parametrize("call", ["layer_norm", "rms_norm", "gelu", "silu", "addmm", "linear"])
def test_what_is_said_to_have_a_second_derivative_has(call):
    named = {each.call.rsplit(".", 1)[-1] for each in ENTRIES if each.second_derivative}
    assert (call in named, len(named)) == (True, 6)
    x = torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
    others = {"layer_norm": [[3]], "rms_norm": [[3]], "addmm": [x, x], "linear": [x]}.get(call, [])
    assert torch.autograd.gradgradcheck(getattr(functional, call, torch.addmm), [x, *others])
