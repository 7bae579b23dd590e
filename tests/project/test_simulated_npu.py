"""The simulated NPU that other tests rest on."""

import csv
import json
from contextlib import nullcontext

import pytest

from pytest_fusionscope.api import analyze, record_dataflow

torch = pytest.importorskip("torch")
simulate = pytest.importorskip("simulated_npu").simulate
F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("in_tmp_path")


def rows_of(folder):
    with (folder / "kernel_details.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def launched(step, **options):
    """The kernels' types, and the links."""
    folder = simulate(step, "capture", **options)
    return " ".join(row["Type"] for row in rows_of(folder)), json.loads((folder / "links.json").read_text())


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_a_step_is_run_once_and_its_kernels_are_repeated(device, mode):
    x, weight, runs = torch.ones(2, 5, 8, device=device), torch.ones(6, 8, device=device), []

    def step():
        with mode():
            runs.append(F.silu(F.linear(x, weight)) * 2)

    assert launched(step, steps=2) == (
        "MatMulV2 Swish Muls MatMulV2 Swish Muls",
        [[0, 1], [1, 2], [3, 4], [4, 5]],
    )
    assert len(runs) == 1
    [capture] = analyze("capture").to_json()["captures"]
    assert capture["qualified"]


X, HEADS, INDEX = torch.ones(4, 6), torch.ones(2, 5, 3, 8), torch.tensor([0, 2])


def _attention():
    heads = HEADS.transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(2, 5, 24).exp()


@pytest.mark.parametrize(
    ("step", "kernels"),
    [
        (lambda: X[:, :3].neg(), "AsStrided Neg"),
        (lambda: X.T.exp().neg().contiguous(), "Transpose Exp Neg"),
        (lambda: X.T @ X, "MatMulV2"),
        (lambda: X * X.half(), "Cast Cast Mul"),
        (lambda: X.expand(2, 4, 6).contiguous(), "BroadcastTo"),
        (lambda: X.clone()[:, :3].add_(1), "TensorMove AsStrided Add ViewCopy"),
        (lambda: torch.cat([X]), "TensorMove"),
        (lambda: F.dropout(X), "DSAGenBitMask DropOutDoMask"),
        (lambda: torch._safe_softmax(X, -1), "SoftmaxV2 Equal ReduceAll ZerosLike SelectV2"),
        (_attention, "Transpose Transpose Transpose FlashAttentionScore Transpose Exp"),
        (lambda: X.index_copy(0, INDEX, X[:2]).norm(), "ScatterUpdate LpNormV2"),
        (lambda: X.sort()[0].cumsum(1).clamp(0, 1).nonzero(), "Sort Cumsum ClipByValueV2 NonZero"),
        (lambda: torch.special.bessel_j0(X), "SpecialBesselJ0"),
    ],
)
def test_kernels(step, kernels):
    assert launched(step)[0] == kernels


def test_a_reader_is_linked_to_the_part_that_it_reads():
    def step():
        both = torch.empty(2, 4, 6)
        both[0], both[1] = X.exp(), X.neg()
        return both[0].abs(), both.sum()

    kernels, links = launched(step)
    assert kernels == "Exp Neg TensorMove TensorMove Abs ReduceSum"
    assert links == [[0, 2], [1, 3], [2, 4], [2, 5], [3, 5]]


def test_an_optimisers_step_count_launches_nothing():
    weight = torch.nn.Parameter(torch.ones(4, 6))
    optimiser = torch.optim.AdamW([weight], foreach=False)
    weight.sum().backward()
    optimiser.step()
    assert launched(optimiser.step)[0] == "Muls Lerp Muls Addcmul Sqrt RealDiv Add Addcdiv"


def test_a_convolution_has_a_kernel_for_each_gradient():
    layer, image = torch.nn.Conv2d(3, 4, 3), torch.ones(2, 3, 8, 8, requires_grad=True)
    gradient = torch.ones(2, 4, 6, 6)
    kernels, _ = launched(lambda: layer(image).backward(gradient))
    assert kernels == "Conv2D Conv2DBackpropInput Conv2DBackpropFilter ReduceSum"


def test_a_collective_lies_between_its_writer_and_its_reader():
    distributed = torch.distributed
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")

    def step():
        whole, part = X.exp(), torch.empty(2, 6)
        distributed.all_reduce(whole)
        distributed.reduce_scatter(part, list(whole.chunk(2)))
        distributed.all_gather(list(whole.chunk(2)), part)
        return whole.neg()

    distributed.init_process_group("fake", rank=0, world_size=2, store=fake.FakeStore())
    try:
        kernels, links = launched(step)
    finally:
        distributed.destroy_process_group()
    assert kernels == "Exp hcom_allReduce_ hcom_reduceScatter_ hcom_allGather_ Neg"
    assert links == [[0, 1], [1, 2], [2, 3], [3, 4]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_nests_with_a_recorder_in_either_order(tmp_path, mode):
    def recorded_inside():
        with record_dataflow("inside.json"):
            _attention()

    with mode():
        alone = launched(_attention)
        assert launched(recorded_inside) == alone
        with record_dataflow("outside.json"):
            assert launched(_attention) == alone
    for name in ("inside.json", "outside.json"):
        recording = (tmp_path / name).read_text()
        assert "aten.exp" in recording
        assert "__torch_dispatch__" not in recording


@pytest.mark.parametrize("name", ["llama", "vit-train-eager"])
def test_a_small_model_is_analysed_with_its_recording(name):
    pytest.importorskip("transformers")
    pytest.importorskip("diffusers")
    from small_models import MODELS

    step = MODELS[name]()
    with record_dataflow("step.json"):
        folder = simulate(step, "capture")
    [capture] = analyze(folder, dataflow="step.json").to_json()["captures"]
    assert any(item["function"] for item in capture["plan"])


def test_a_vendors_operator_is_one_kernel_of_its_type():
    """The namespace is the test's own, so that it does not take the names of the stand-ins."""

    @torch.library.custom_op("made_up::npu_quantize", mutates_args=())
    def quantize(x: torch.Tensor, div_mode: bool = True) -> torch.Tensor:
        return x.round().to(torch.int8)

    @torch.library.custom_op("made_up::npu_scatter_nd_update_", mutates_args=["cache"])
    def update(cache: torch.Tensor, rows: torch.Tensor) -> None:
        cache.copy_(rows)

    def step():
        cache = quantize(X)
        update(cache, quantize(X, div_mode=False))
        return cache.neg()

    assert launched(step) == ("Quantize AscendQuantV2 ScatterNdUpdate Neg", [[0, 2], [1, 2], [2, 3]])
