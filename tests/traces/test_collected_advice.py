"""What is said of steps that `collect` profiled and recorded on this CPU."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from pytest_fusionscope.api import analyze, collect, load  # noqa: E402


def collected(step, folder, *, trains=False):
    with torch.set_grad_enabled(trains):
        collect(step, folder, steps=3, warmup=1)
    return analyze(folder).captures[0]


def doubts(capture):
    return [finding.message for finding in capture.findings if finding.code.startswith("dataflow")]


@pytest.mark.parametrize("has_arguments", [True, False])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_fold_without_a_recording_gives_the_models_values(tmp_path, kind, has_arguments):
    model, x = nn.Sequential(kind(8, 8, 3, stride=2), nn.BatchNorm2d(8)).eval(), torch.randn(2, 8, 16, 16)
    model[1].running_var.uniform_(0.2, 4)
    collected(lambda: model(x), tmp_path)
    (tmp_path / "fusion_dataflow.json").unlink()
    if has_arguments:
        assert load(tmp_path)[0].tensors(0)[1][0].shape == model(x).shape
    else:  # as before torch 2.1
        trace = tmp_path / "step.pt.trace.json"
        trace.write_text(trace.read_text("utf-8").replace("Concrete Inputs", "Unread"), "utf-8")
    [item] = (each for each in analyze(tmp_path).captures[0].plan if each.title.startswith("Fold"))
    names = {"torch": torch, "conv": model[0], "batch_norm": model[1], "x": x}
    exec(item.snippet, names)
    torch.testing.assert_close(names["y"], model(x))


def test_autograds_seed_is_not_a_result_to_keep(tmp_path):
    layer, x = nn.Linear(64, 64), torch.randn(64, 64)
    capture = collected(lambda: (layer(x) * torch.ones(64).cumsum(0)).sum().backward(), tmp_path, trains=True)
    assert [item.members for item in capture.plan if item.title.startswith("Keep")] == [
        ("OnesLike", "Cumsum")
    ]


def test_a_recomputed_forward_pass_counts_as_backward(tmp_path):
    layers, x = [nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(2)], torch.randn(64, 64)
    optimiser = torch.optim.AdamW(nn.ModuleList(layers).parameters())

    def step():
        hidden = x
        for layer in layers:
            hidden = checkpoint(layer, hidden, use_reentrant=False)
        hidden.sum().backward()
        optimiser.step()
        optimiser.zero_grad()

    phases = {phase.label: phase.compute_us for phase in collected(step, tmp_path, trains=True).step.phases}
    # A step's first two Linears and GELUs are its forward pass, with the sum and the seed that follow them.
    frame = load(tmp_path)[0].frame
    forward = frame.groupby("step").head(6)
    assert list(forward["op"][:6]) == ["MatMul", "Gelu", "MatMul", "Gelu", "ReduceSum", "OnesLike"]
    assert (frame["name"] == "aten::addmm").sum() == 3 * 4
    assert phases["forward"] == pytest.approx(forward["duration_us"].sum() / 3, rel=1e-3)
    assert list(phases) == ["forward", "backward", "optimiser"]


def without_aten(graph, inputs):
    """A backend of torch.compile that leaves no operator in the trace, as Inductor does, but is quick."""
    return lambda *tensors: (torch.empty(64, 64),)


@pytest.mark.parametrize("backend", [without_aten, "eager"])
def test_the_code_round_a_compiled_call_is_aligned(tmp_path, backend):
    layer, x = nn.Linear(64, 64), torch.randn(64, 64)
    norm = torch.compile(lambda h: h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5), backend=backend)
    capture = collected(lambda: layer(norm(layer(x).relu())).tanh(), tmp_path)
    assert doubts(capture) == []
    frame = load(tmp_path)[0].frame
    assert capture.aligned_pct == pytest.approx(100 * (frame["op"] != "CompiledRegion").mean(), abs=0.01)


def test_a_step_that_is_all_compiled_says_so(tmp_path):
    x, step = torch.randn(64, 64), torch.compile(lambda h: h.sin().cos().exp(), backend=without_aten)
    [message] = doubts(collected(lambda: step(x), tmp_path))
    assert "Collect the step uncompiled" in message


def joins_under_autocast():
    layer, x = nn.Linear(64, 64), torch.randn(64, 64)

    def step():
        # A trace does not give a list's dtype, and the neighbours of these suggest the wrong one.
        with torch.autocast("cpu"):
            narrow = layer(x)
        first = torch.cat([narrow.float().sin(), narrow.float().cos()]).exp()
        x.neg()
        second = torch.cat([narrow, narrow])
        x.abs()
        return first, second, torch.cat([narrow, narrow]), x.tan(), x.tanh(), x.relu()

    return step


def fused_encoder_layer():
    layer, x = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True).eval(), torch.randn(2, 16, 64)
    return lambda: layer(x)


def fourier():
    x = torch.randn(64, 64)
    return lambda: torch.fft.ifft(torch.fft.fft(x) * 1j).abs()


def gradients_of_slices():
    x = torch.randn(64, 64, requires_grad=True)

    @torch.enable_grad()
    def step():
        h = x.sin()
        torch.autograd.grad((h[:, :32].exp() * h[:, 32:]).sum(), x)

    return step


def made_from_nothing():
    x = torch.randn(8, 8)
    return lambda: torch.max((x.sin() + torch.eye(8)).exp() * torch.rand(8), torch.linspace(0, 1, 8)).tanh()


@pytest.mark.parametrize(
    "build", [joins_under_autocast, fused_encoder_layer, fourier, gradients_of_slices, made_from_nothing]
)
def test_its_own_recording_fits(tmp_path, build):
    capture = collected(build(), tmp_path)
    assert (doubts(capture), capture.aligned_pct) == ([], 100)


def test_under_vmap_the_cause_is_named(tmp_path):
    w, x = torch.randn(64, 64), torch.randn(4, 64)
    [message] = doubts(
        collected(lambda: torch.vmap(lambda row: functional.gelu(row).exp().sin() * w)(x), tmp_path)
    )
    assert "torch.vmap" in message
    assert "Record the model" not in message


def test_the_reports_of_a_trace_have_no_words_of_ascends(tmp_path):
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(2))), torch.randn(256, 256)
    collected(lambda: model(x).exp().sin().cos().tanh().exp().softmax(-1), tmp_path / "run")
    analyze(tmp_path / "run").write(tmp_path / "reports")
    [page] = (tmp_path / "reports").rglob("*.html")
    assert [word for word in ("Cube", "Pipes") if word in page.read_text("utf-8")] == []


@pytest.mark.parametrize(("learns", "results"), [(True, [(4, 8), (8,), (8,)]), (False, [(4, 8)])])
def test_a_norms_backward_pass_gives_the_gradients_that_are_wanted(learns, results, tmp_path):
    norm, x = nn.LayerNorm(8).requires_grad_(learns), torch.randn(4, 8, requires_grad=True)
    [capture] = load(collect(lambda: norm(x).exp().sum().backward(), tmp_path / "run", steps=1))
    row = next(row for row in range(capture.rows) if capture.op[row] == "LayerNormGrad")
    assert [each.shape for each in capture.tensors(row)[1]] == results


def test_the_larger_of_two_tensors_is_no_reduction(tmp_path):
    x, floor = torch.randn(4, 8), torch.tensor(0.5)
    [capture] = load(collect(lambda: (torch.max(x, floor), x.min(x), x.max(1)), tmp_path / "run", steps=1))
    found = [(capture.op[row], capture.tensors(row)[1][0].shape) for row in range(capture.rows)]
    assert found == [("Maximum", (4, 8)), ("Minimum", (4, 8)), ("ReduceMax", (4,))]
