"""Real traces of this CPU, against what torch itself says of the same step."""

import json

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from pytest_fusionscope.api import analyze, load, review  # noqa: E402
from pytest_fusionscope.backends.pytorch.aten import COMPOSITES, NO_WORK  # noqa: E402
from pytest_fusionscope.base.tensors import capture_name  # noqa: E402
from pytest_fusionscope.dataflow.recording.mode import _is_composite  # noqa: E402

import small_models  # noqa: E402
from made_up_traces import MadeUpTrace  # noqa: E402
from observing import observe  # noqa: E402


def many_operators():
    x, half, whole = torch.randn(2, 3, 4), torch.randn(2, 3, 4).bfloat16(), torch.arange(6).view(2, 3)
    image, rows = torch.randn(1, 2, 9, 9), torch.tensor([1, 0])
    return [
        *(x * half, half * 2.5, whole * 2, whole * 0.5, whole / 2, 1 - half, whole > 1, (whole > 1) * 2),
        *(whole.sqrt(), half.pow(2), whole.pow(0.5), half.float(), whole.to(torch.int32), x.mT.contiguous()),
        *(x.sum(), x.sum(1), x.mean((0, 2), keepdim=True), half.sum(-1, dtype=torch.float32), (x > 0).sum(0)),
        *(x.max(), x.max(1), x.amax(-1, True), x.argmax(-1), x.var(-1, keepdim=True), x.norm(dim=1), x.all()),
        *(torch.cat([half.neg(), half], 1), torch.stack([x.neg(), x], -1), x.repeat(2, 1, 1, 2), x.cumsum(1)),
        *(
            torch.where(x > 0, half, half),
            torch.where(x > 0, half, 0.0),
            x.masked_fill(x > 0, 1),
            x.topk(2, 1),
        ),
        *(torch.zeros(2, 5), torch.full((3,), 2.0), half.new_ones(4), torch.ones_like(x, dtype=torch.int8)),
        *(
            torch.arange(2, 9, 3),
            torch.arange(0, 1, 0.3),
            torch.full((3,), 2),
            functional.pad(x, (1, 2, 0, 3)),
        ),
        *(
            x.index_select(1, rows),
            x.gather(0, torch.zeros(1, 3, 4).long()),
            functional.embedding(rows, x[0]),
        ),
        *(x @ x.mT, functional.linear(x, x[0], x[0, :, 0]), functional.max_pool2d(image, 3, 2, 1)),
        functional.conv2d(image, torch.randn(5, 2, 3, 3), stride=2, padding=(1, 0), dilation=2),
        functional.scaled_dot_product_attention(image, image, image),
    ]


STEPS = {
    "many operators": lambda: many_operators,
    "llama, training": lambda: small_models.language_training("llama", adamw=True),
    "swin": lambda: small_models.swin(),
    "resnet": lambda: small_models.resnet(),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_kernels_are_the_recorders_operators_and_the_rules_give_their_results(tmp_path, name):
    step = STEPS[name]()
    step()
    observed = observe(step, tmp_path, traced=True)
    [capture] = load(observed.capture)
    # Autograd copies a gradient that something else holds, as this test does while it records.
    recorded = [
        operator for operator in observed.operators if operator.short_name not in ("scalar_tensor", "copy")
    ]
    names = {
        row: name.split()[0].removeprefix("aten::").strip("_")
        for row, name in enumerate(capture.frame["name"])
    }
    rows = [row for row, name in names.items() if name != "copy"]
    assert [names[row] for row in rows] == [operator.short_name for operator in recorded]
    given = [(capture.tensors(row)[1], operator) for row, operator in zip(rows, recorded, strict=True)]
    known = [(results[0], operator) for results, operator in given if results and results[0].dtype]
    wrong = [
        (operator.name, str(result))
        for result, operator in known
        for view in [next(filter(None, operator.outputs))]
        if (result.shape, result.dtype) != (view.shape, capture_name(view.dtype))
    ]
    assert wrong == []
    assert len(known) > 0.9 * len(recorded)


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the list is of torch 2.13")
def test_the_list_of_composites_is_torchs():
    overloads = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten":
            function = getattr(getattr(torch.ops.aten, name), overload or "default")
            has_out = any(argument.is_out for argument in function._schema.arguments)
            if _is_composite(function, "cpu") or not has_out:
                overloads.setdefault(name, []).append(_is_composite(function, "cpu"))
    assert {name for name, are_composite in overloads.items() if all(are_composite)} == COMPOSITES
    assert set(overloads) >= NO_WORK


def test_nested_operators_count_once_and_compiled_code_counts_too(tmp_path):
    trace = MadeUpTrace()
    trace.event("cpu_op", "aten::linear", 0, 100)
    trace.event("cpu_op", "aten::t", 1, 4)
    trace.event("cpu_op", "aten::addmm", 10, 80)
    trace.event("cpu_op", "aten::copy_", 12, 8)
    trace.event("cpu_op", "Torch-Compiled Region: 0/0", 200, 100)
    trace.event("cpu_op", "aten::mm", 230, 50)
    trace.event("user_annotation", "gloo:all_reduce", 400, 70, tid=101)
    frame = load(trace.write(tmp_path / "step.json"))[0].frame
    assert list(zip(frame["op"], frame["duration_us"], frame["communication"], strict=True)) == [
        ("MatMul", 80, False),
        ("CompiledRegion", 30, False),
        ("MatMul", 50, False),
        ("CompiledRegion", 20, False),
        ("AllReduce", 70, True),
    ]


def chain_on_a_cpu(folder, **note):
    trace = MadeUpTrace()
    shapes = {"Input Dims": [[64, 256]], "Input type": ["float"]}
    for place, (name, duration_us) in enumerate((("exp", 40), ("sin", 20), ("neg", 10))):
        trace.event("cpu_op", f"aten::{name}", 100 * place, duration_us, args=shapes)
    trace.write(folder / "step.pt.trace.json")
    note = {"schema": 1, "device": "cpu", "unprofiled_us": [150], "written": ["step.pt.trace.json"]} | note
    (folder / "fusion_collected.json").write_text(json.dumps(note))
    return analyze(folder)


def test_a_cpus_estimate_is_its_passes_over_memory(tmp_path):
    [item] = chain_on_a_cpu(tmp_path, system_share=0).captures[0].plan
    most_us = 20 + 10 + 40 / 2
    assert (*item.saved_us, item.likely_us) == pytest.approx((0.15 * most_us, most_us, 0.8 * (20 + 10)))


def test_the_report_says_what_profiling_may_have_cost(tmp_path):
    """The step spans 210 us, of which 70 compute."""
    assert "may have caused 60.0 us of the 140 us of idle time" in str(
        chain_on_a_cpu(tmp_path, system_share=0)
    )


@pytest.mark.parametrize(("share", "codes"), [(0.14, []), (0.15, ["page-faults"])])
def test_a_step_that_is_much_the_systems_is_doubted(tmp_path, share, codes):
    assert [
        finding.code for finding in chain_on_a_cpu(tmp_path, system_share=share).captures[0].findings
    ] == codes


@pytest.mark.parametrize(("step_us", "codes"), [(56, []), (55, ["slower-when-profiled"])])
def test_kernels_that_outlast_the_unprofiled_step_are_doubted(tmp_path, step_us, codes):
    [capture] = chain_on_a_cpu(tmp_path, system_share=0, unprofiled_us=[step_us]).captures
    assert [finding.code for finding in capture.findings] == codes


@pytest.mark.parametrize(("step_us", "warned"), [(56, False), (55, True)])
def test_a_review_gives_the_times_without_a_profiler_that_slowed_the_kernels(tmp_path, step_us, warned):
    # The kernels take 70 us, which is 1.25 times 56.
    for arm, unprofiled_us in (("before", step_us), ("after", 1500)):
        (tmp_path / arm).mkdir()
        chain_on_a_cpu(tmp_path / arm, system_share=0, unprofiled_us=[unprofiled_us])
    after = tmp_path / "after" / "step.pt.trace.json"
    after.write_text(after.read_text().replace("aten::sin", "aten::cos"))
    text = str(review(tmp_path / "before", tmp_path / "after"))
    assert ("without it a step went from 0.1 to 1.5 ms" in text) == warned
