"""How a GPU's events become kernels, on made-up traces."""

from types import SimpleNamespace

import pytest

from pytest_fusionscope import Family
from pytest_fusionscope.api import analyze, load

from made_up_traces import MadeUpTrace

X = [64, 256]


@pytest.fixture
def trace():
    return MadeUpTrace()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "step.pt.trace.json"


def rows(trace, path, *columns):
    [capture] = load(trace.write(path))
    return [tuple(row) for row in capture.frame[list(columns)].itertuples(index=False)]


def rms_norm(trace):
    trace.operator("aten::pow", [X, "2"], ("pow", 10))
    trace.operator("aten::mean", [X, "[-1]", "True", ""], ("mean", 10))
    trace.operator("aten::add", [[64, 1], [], "1"], ("add", 2))
    trace.operator("aten::rsqrt", [[64, 1]], ("rsqrt", 2))
    trace.operator("aten::mul", [X, [64, 1]], ("mul", 10))
    trace.operator("aten::mul", [[256], X], ("mul", 10))


def test_a_kernel_is_named_by_the_outermost_operator_that_computes(trace, path):
    def relu():
        trace.operator("aten::clamp_min", [X, "0"], ("elementwise", 3))

    trace.span(
        "aten::linear", lambda: trace.operator("aten::addmm", [[8], X, [256, 8], "1", "1"], ("gemm", 9))
    )
    trace.span("aten::relu", relu, **{"Input Dims": [X], "Input type": ["float"]})
    assert rows(trace, path, "name", "op", "input_shapes", "output_shapes") == [
        ("gemm", "MatMul", "64,256;256,8;8", "64,8"),
        ("elementwise", "Relu", "64,256", "64,256"),
    ]


def test_of_one_calls_kernels_the_longest_on_average_stands_for_it(trace, path):
    for reduce_us in (1, 1, 12):
        trace.operator("aten::mm", [X, [256, 8]], ("gemm", 10), ("split_k", reduce_us))
    assert rows(trace, path, "op", "family") == [("MatMul", "matmul"), ("MatMulHelper", "other")] * 3


def test_a_kernel_of_the_driver_with_no_operator_keeps_its_name_and_is_unknown(trace, path):
    trace.launch(("rms_norm_kernel", 5), through="cuda_driver")
    trace.launch(("void at::(anonymous namespace)::softmax<float, 4>(int)", 5))
    assert rows(trace, path, "op", "family") == [("rms_norm_kernel", "unknown"), ("at::softmax", "unknown")]


def test_an_extension_gives_such_a_kernel_its_family(trace, path):
    trace.launch(("my_act", 5))
    mine = SimpleNamespace(fusionscope_operator_families=lambda: [Family("activation", ["my_act"])])
    assert list(load(trace.write(path), extensions=[mine])[0].frame["family"]) == ["activation"]


def test_no_unit_crosses_an_unknown_kernel(trace, path):
    trace.operator("aten::exp", [X], ("exp", 10))
    trace.launch(("triton_poi_fused_0", 10))
    trace.operator("aten::neg", [X], ("neg", 10))
    [capture] = analyze(trace.write(path)).captures
    assert (capture.plan, capture.units) == ((), [])


def test_a_graphs_kernels_belong_to_the_step_that_replayed_it_and_to_no_operator(trace, path):
    def replay():
        trace.span("my::forward", lambda: trace.launch(("first", 500), ("second", 500)))

    for number in (3, 4):  # the device runs step 3's second kernel long after the host has begun step 4
        trace.step(number, replay)
    assert rows(trace, path, "op", "step") == [("first", 3), ("second", 3), ("first", 4), ("second", 4)]


def test_kernels_that_were_launched_before_the_trace_began_count_in_no_step(trace, path):
    trace.event("kernel", "earlier", 900, 50, pid=0, tid=7, args={"correlation": 999})
    trace.step(1, lambda: trace.operator("aten::exp", [X], ("exp", 10)))
    [capture] = analyze(trace.write(path)).captures
    assert (capture.rows, capture.compute_us, capture.step.compute_us) == (2, 60, 10)
    assert capture.unknown_operators == ()


def test_a_collective_is_communication_and_a_copy_from_the_host_is_no_cast(trace, path):
    trace.operator("aten::_to_copy", [X, "5"], ("Memcpy HtoD (Pageable -> Device)", 4), category="gpu_memcpy")
    trace.launch(("ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevComm*)", 30), stream=20)
    assert rows(trace, path, "op", "communication") == [("MemcpyHtoD", False), ("AllReduce", True)]


def test_a_list_takes_its_dtype_from_what_made_its_parts(trace, path):
    trace.operator("aten::neg", [X], ("neg", 1), dtype="c10::BFloat16")
    trace.operator("aten::cat", [(X, X), "-1"], ("cat", 1))
    assert rows(trace, path, "output_shapes", "output_dtypes")[1] == ("64,512", "BF16")


@pytest.mark.parametrize(("alpha", "op"), [("1", "InplaceAdd"), ("-0.1", "InplaceAxpy")])
def test_an_add_that_scales_is_no_plain_add(trace, path, alpha, op):
    trace.operator("aten::add_", [X, X, alpha], ("add", 1))
    assert rows(trace, path, "op") == [(op,)]


def test_each_device_is_a_capture(trace, path):
    for device in (0, 1):
        trace.operator("aten::exp", [X], ("exp", 10 + device), device=device)
    captures = load(trace.write(path).parent)
    assert [(capture.id, capture.compute_us) for capture in captures] == [
        ("run/device_0", 10),
        ("run/device_1", 11),
    ]


@pytest.mark.parametrize(("runtime", "backend"), [("cuda", "cuda"), ("hip", "rocm")])
def test_a_trace_is_qualified_and_priced_from_durations(path, runtime, backend):
    trace = MadeUpTrace(runtime)
    for number in range(3):
        trace.step(number, lambda: rms_norm(trace))
    [capture] = analyze(trace.write(path)).to_json()["captures"]
    assert (capture["backend"], capture["qualified"], capture["model"]) == (backend, True, "durations")
    [item] = capture["plan"]
    assert item["call"] == "torch.nn.functional.rms_norm"
    assert item["likely_us"] == pytest.approx(0.95 * (44 - 10))


def test_the_ranks_of_a_job_are_compared(command, tmp_path):
    for rank in range(3):
        trace = MadeUpTrace()
        trace.step(1, lambda trace=trace: rms_norm(trace))
        trace.write(tmp_path / "job" / f"host_{rank}.1.pt.trace.json")
    result = command("analyze", "job", "--json")
    assert [capture["id"] for capture in result.json["captures"]] == ["host_0.1", "host_1.1", "host_2.1"]
    assert "the captures agree on every unit" in command("analyze", "job").out


def test_stacks_say_where_to_edit(trace, path):
    def in_torch():
        trace.span("torch/nn/modules/module.py(9): _call_impl", forward, "python_function")

    def forward():
        trace.span("my/model.py(12): forward", lambda: rms_norm(trace), "python_function")

    trace.span("nn.Module: MyNorm_0", in_torch, "python_function")
    [item] = analyze(trace.write(path)).captures[0].plan
    assert item.function == "forward (my/model.py:12) via MyNorm"


def test_the_fixtures_take_a_trace(pytester, trace):
    trace.step(1, lambda: rms_norm(trace))
    trace.write(pytester.path / "run" / "step.pt.trace.json")
    pytester.makepyfile("def test_it(fusion_scope): assert fusion_scope.plan[0].operator == 'RmsNorm'")
    assert pytester.runpytest("--fusion-profile=run").ret == 0
