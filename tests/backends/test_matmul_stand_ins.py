"""The values of the fused, quantised, grouped and communicating MatMuls."""

import os
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("pytest_fusionscope.backends.ascend.stand_ins")

from samples_serving import BF16, FP16, FP32, finalize_routing, int8, int64, real, scales  # noqa: E402

F = torch.nn.functional
npu = torch.ops.npu
assert_close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def by_row(x, weights, experts):
    return torch.einsum("mk,mkn->mn", x.float(), weights[experts].float())


@pytest.mark.parametrize(
    ("mode", "finish"),
    [
        ("relu", lambda y, x3: y.relu()),
        ("add", torch.add),
        ("mul", torch.mul),
        ("gelu_erf", lambda y, x3: F.gelu(y)),
        ("gelu_tanh", lambda y, x3: F.gelu(y, approximate="tanh")),
    ],
)
def test_fused_matmul(mode, finish):
    x, weight = real(3, 8, dtype=FP16), real(8, 4, dtype=FP16)
    x3 = real(3, 4, dtype=FP16) if mode in ("add", "mul") else None
    expected = finish(x.float() @ weight.float(), x3).half()
    assert_close(npu.npu_fused_matmul(x, weight, x3=x3, fused_op_type=mode), expected)


def test_transpose_batchmatmul():
    x, weight = real(3, 2, 16, dtype=FP32), real(2, 16, 32, dtype=FP32)
    expected = torch.einsum("mbk,bkn->mbn", x, weight)
    assert_close(npu.npu_transpose_batchmatmul(x, weight, perm_x1=[1, 0, 2]), expected)
    assert_close(npu.npu_transpose_batchmatmul(x.transpose(0, 1), weight.mT, perm_x2=[0, 2, 1]), expected)


def test_a_gated_ffn_activates_the_right_half():
    x, up, gate, down = real(3, 8).half(), real(8, 4).half(), real(8, 4).half(), real(4, 8).half()
    expected = (x.float() @ up.float() * F.silu(x.float() @ gate.float())) @ down.float()
    assert_close(npu.npu_ffn(x, torch.cat([up, gate], 1), down, "swiglu", inner_precise=1), expected.half())


@pytest.mark.parametrize("tokens", [{"expert_tokens": [1, 2]}, {"expert_tokens_index": [1, 3]}])
def test_ffn_with_experts(tokens):
    x, first, second, bias = real(3, 8), real(2, 8, 4), real(2, 4, 8), real(2, 4, dtype=FP32)
    hidden = F.gelu(by_row(x, first, [0, 1, 1]) + bias[[0, 1, 1]], approximate="tanh")
    expected = by_row(hidden, second, [0, 1, 1]).to(BF16)
    assert_close(npu.npu_ffn(x, first, second, "gelu", bias1=bias, **tokens), expected)


def test_ffn_in_int8():
    x, first, second, scale1, scale2 = int8(3, 8), int8(8, 4), int8(4, 8), scales(4), scales(8)
    hidden = ((x.float() @ first.float() * scale1).relu() * 0.5 + 1).round().clamp(max=127)
    y = npu.npu_ffn(
        x,
        first,
        second,
        "relu",
        scale=torch.tensor([0.5]),
        offset=torch.ones(1),
        deq_scale1=scale1,
        deq_scale2=scale2,
    )
    assert_close(y, (hidden @ second.float() * scale2).half())


def test_quant_matmul_adds_an_integer_bias_before_the_scales_and_a_float_one_after():
    x, weight, scale, token_scale, bias = int8(3, 8), int8(8, 4), scales(4), scales(3), int8(4)
    sums, factor = x.int() @ weight.int(), scale * token_scale[:, None]
    options = {"pertoken_scale": token_scale, "output_dtype": BF16}
    assert_close(
        npu.npu_quant_matmul(x, weight, scale, bias=bias.int(), **options), ((sums + bias) * factor).to(BF16)
    )
    assert_close(
        npu.npu_quant_matmul(x, weight, scale, bias=bias.to(BF16), **options), (sums * factor + bias).to(BF16)
    )
    assert_close(npu.npu_quant_matmul(x, weight, scale, output_dtype=torch.int32), sums)
    assert_close(npu.npu_quant_matmul(x, weight, scale), (sums * scale).round().clamp(-128, 127).char())
    assert_close(npu.npu_quant_matmul_gelu(x, weight, token_scale, scale), F.gelu(sums * factor).half())


def test_weight_quant_batchmatmul_adds_each_groups_offset():
    x, weight, scale, offset, bias = real(3, 40), int8(40, 4), real(2, 4), real(2, 4), scales(4)
    group = [0] * 32 + [1] * 8
    expected = x.float() @ ((weight.float() + offset[group]) * scale[group]) + bias
    y = npu.npu_weight_quant_batchmatmul(x, weight, scale, offset, bias=bias, antiquant_group_size=32)
    assert_close(y, expected.to(BF16))


@pytest.mark.parametrize(
    "groups",
    [
        {"group_list": int64(1, 1, 3), "group_type": 0},
        {"group_list": int64(1, 0, 2), "group_type": 0, "group_list_type": 1},
        {"group_list": [1, 1, 3]},
    ],
)
def test_grouped_matmul_by_rows(groups):
    x, weights, bias = real(3, 8), real(3, 8, 4), scales(3, 4) * 100
    expected = [(by_row(x, weights, [0, 2, 2]) + bias[[0, 2, 2]]).to(BF16)]
    assert_close(npu.npu_grouped_matmul([x], [weights], bias=[bias], split_item=2, **groups), expected)
    assert_close(
        npu.npu_grouped_matmul([x], list(weights), bias=list(bias), split_item=3, **groups), expected
    )


def test_grouped_matmul_in_int8_and_with_swiglu():
    x, weights, scale, token_scale, ends = int8(3, 8), int8(2, 8, 4), scales(2, 4), scales(3), int64(1, 3)
    exact = by_row(x, weights, [0, 1, 1]) * scale[[0, 1, 1]] * token_scale[:, None]
    (y,) = npu.npu_grouped_matmul(
        [x],
        [weights],
        scale=[scale],
        per_token_scale=[token_scale],
        group_list=ends,
        split_item=2,
        group_type=0,
        output_dtype=FP16,
    )
    assert_close(y, exact.half())
    y, y_scale = npu.npu_grouped_matmul_swiglu_quant_v2(x, [weights], [scale], token_scale, ends)
    gated = F.silu(exact[:, :2]) * exact[:, 2:]
    assert_close(y_scale, gated.abs().amax(1) / 127)
    assert_close(y.float(), gated / y_scale[:, None], atol=0.501, rtol=0)


def test_grouping_the_inner_axis_gives_the_weights_gradient():
    x, grad, weights, ends = real(3, 8), real(3, 4), torch.zeros(2, 8, 4, requires_grad=True), int64(1, 3)
    by_row(x, weights, [0, 1, 1]).backward(grad.float())
    (y,) = npu.npu_grouped_matmul([x.T], [grad], group_list=ends, split_item=2, group_type=2)
    assert_close(y, weights.grad.to(BF16))
    total = torch.ones(16, 4)
    copy = npu.npu_grouped_matmul_add(total, x, grad, ends)
    assert_close((total, copy), (weights.grad.flatten(0, 1) + 1,) * 2)
    assert copy.data_ptr() != total.data_ptr()


def test_grouped_matmul_finalize_routing_reads_counts_and_sums_each_tokens_rows():
    shared = real(1, 256)
    args, options = finalize_routing(
        output_bs=2, shared_input=shared, shared_input_weight=0.5, shared_input_offset=1
    )
    experts = [0, 1, 1, 1]
    rows = (
        by_row(*args[:2], experts)
        * options["scale"][experts]
        * (options["pertoken_scale"] * options["logit"])[:, None]
    )
    expected = torch.stack([rows[0] + rows[3], rows[1] + rows[2] + shared[0] / 2])
    assert_close(npu.npu_grouped_matmul_finalize_routing(*args, **options), expected)


def test_without_a_process_group_the_other_ranks_hold_the_same_tensors():
    x, weight = real(4, 256), real(256, 3)
    y = (x.float() @ weight.float()).to(BF16)
    assert_close(npu.npu_mm_all_reduce_base(x, weight, "group"), y)
    assert_close(npu.npu_mm_reduce_scatter_base(x, weight, "group", 2), 2 * y[:2])
    assert_close(npu.npu_all_gather_base_mm(x, weight, "group", 2), (y.repeat(2, 1), x.repeat(2, 1)))


RANK = """
import sys, torch
from pytest_fusionscope.api import install_stand_ins

install_stand_ins()
import torch_npu

rank = int(sys.argv[1])
store = torch.distributed.FileStore(sys.argv[2], 2)
torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
torch.manual_seed(0)
xs, weights, bias = torch.randn(2, 4, 256).half(), torch.randn(2, 256, 3).half(), torch.randn(3).half()
x, weight, total, rows = xs[rank], weights[rank], (xs.float() @ weights.float()).sum(0), xs.flatten(0, 1)
same = torch.testing.assert_close
same(torch_npu.npu_mm_all_reduce_base(x, weight, "tp", bias=bias), (total + 2 * bias).half())
same(torch_npu.npu_mm_reduce_scatter_base(x, weight, "tp", 2), total.chunk(2)[rank].half())
same(torch_npu.npu_all_gather_base_mm(x, weight, "tp", 2), ((rows.float() @ weight.float()).half(), rows))
torch.distributed.destroy_process_group()
"""


def test_two_ranks_communicate_and_each_adds_the_bias(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", RANK, rank, tmp_path / "store"], env=environment)
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
