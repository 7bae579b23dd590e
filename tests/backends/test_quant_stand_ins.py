"""The values of the quantisers, alone and behind a norm or an activation."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("pytest_fusionscope.backends.ascend.stand_ins")

from samples_serving import BF16, FP8, FP16, int8, int32, int64, real, scales  # noqa: E402

F = torch.nn.functional
npu = torch.ops.npu
assert_close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def row(*values, dtype=BF16):
    return torch.tensor([values], dtype=dtype)


def assert_rounds(quantised, exact):
    assert_close(quantised.float(), exact.clamp(-128, 127), atol=0.501, rtol=0)


def assert_dynamic(quantised, scale, exact):
    assert_close(scale, exact.abs().amax(-1) / 127)
    assert_rounds(quantised, exact / scale[..., None])


def rms_norm(x, gamma, epsilon):
    return x.float() / (x.float().pow(2).mean(-1, keepdim=True) + epsilon).sqrt() * gamma.float()


def test_quantize_divides_or_multiplies_rounds_to_even_and_saturates():
    x, two = row(1, 3, 5, -400), torch.tensor([2.0], dtype=BF16)
    assert npu.npu_quantize(x, two, None, torch.qint8).tolist() == [[0, 2, 2, -128]]
    assert npu.npu_quantize(x, two, int32(10), torch.quint8).tolist() == [[10, 12, 12, 0]]
    assert npu.npu_quantize(x, two, two, torch.qint8, -1, False).tolist() == [[4, 8, 12, -128]]


def test_the_default_axis_is_1_when_dividing_and_the_last_when_multiplying():
    x, factors = torch.full((1, 2, 2), 8.0), torch.tensor([1.0, 2.0])
    assert npu.npu_quantize(x, factors, None, torch.int8).tolist() == [[[8, 8], [4, 4]]]
    assert npu.npu_quantize(x, factors, None, torch.int8, div_mode=False).tolist() == [[[8, 16], [8, 16]]]


def test_dynamic_quant_smooths_each_group():
    x, smooth = real(3, 8), real(2, 8)
    result = npu.npu_dynamic_quant(x, smooth_scales=smooth, group_index=int32(1, 3))
    assert_dynamic(*result, x.float() * smooth[[0, 1, 1]].float())


def test_dynamic_quant_keeps_a_row_of_zeros():
    y, scale = npu.npu_dynamic_quant(row(0, 0))
    assert (y.tolist(), scale.tolist()) == ([[0, 0]], [0])


def test_anti_quant_adds_its_offset_and_gives_float16():
    y = npu.npu_anti_quant(row(1, -3, dtype=torch.int8), torch.tensor([0.5]), offset=torch.tensor([2.0]))
    assert_close(y, row(1.5, -0.5, dtype=FP16))


@pytest.mark.parametrize(("scale_alg", "exponent", "first"), [(0, 127 + 3 - 8, 448), (1, 127 + 4 - 8, 240)])
def test_mx_fp8_shares_a_power_of_two_in_each_block(scale_alg, exponent, first):
    x = row(15, *[1] * 31, *[0] * 32, 0.25)
    y, exponents = npu.npu_dynamic_mx_quant(x, dst_type=FP8, scale_alg=scale_alg)
    assert exponents.tolist() == [[[exponent, 0], [127 - 2 - 8, 0]]]
    assert y.float()[0, [0, 1, 32, 64]].tolist() == [first, 2 ** (127 - exponent), 0, 256]


def test_mx_defaults_to_fp4_with_two_values_in_a_byte():
    y, exponents = npu.npu_dynamic_mx_quant(row(6, -0.5, 2.5, 3.5))
    assert (y.tolist(), exponents.tolist()) == ([[0x97, 0x64]], [[[127, 0]]])


def test_mx_along_another_axis_is_the_transpose():
    x = real(70, 3)
    y, exponents = npu.npu_dynamic_mx_quant(x, axis=0, dst_type=FP8)
    y_of_rows, exponents_of_rows = npu.npu_dynamic_mx_quant(x.T, dst_type=FP8)
    assert_close((y.float(), exponents), (y_of_rows.float().T, exponents_of_rows.transpose(0, 1)))


def test_rms_norm_quant_multiplies():
    x, gamma, beta = real(3, 8), real(8), real(8)
    y = npu.npu_rms_norm_quant(x, gamma, beta, row(20)[0], row(3, dtype=torch.int8)[0], 0.5)
    assert_rounds(y, (rms_norm(x, gamma, 0.5) + beta) * 20 + 3)


@pytest.mark.parametrize(("options", "factor"), [({}, 1 / 8), ({"div_mode": False}, 8)])
def test_add_rms_norm_quant_divides_by_default(options, factor):
    x1, x2, gamma, eights = real(3, 8), real(3, 8), real(8) * 8, torch.full((8,), 8.0, dtype=BF16)
    y1, y2, total = npu.npu_add_rms_norm_quant(
        x1, x2, gamma, eights, eights, None, -eights, epsilon=0.5, **options
    )
    normed = rms_norm(x1.float() + x2, gamma, 0.5)
    assert_rounds(y1, normed * factor + 8)
    assert_rounds(y2, normed * -factor)
    assert_close(total, x1 + x2)


def test_add_rms_norm_dynamic_quant():
    x1, x2, gamma, beta, smooth = real(3, 8), real(3, 8), real(8), real(8), real(8)
    y1, y2, total, scale1, scale2 = npu.npu_add_rms_norm_dynamic_quant(
        x1, x2, gamma, smooth_scale2=smooth, beta=beta, epsilon=0.5, output_mask=[True, True]
    )
    normed = rms_norm(x1.float() + x2, gamma, 0.5) + beta
    assert_dynamic(y1, scale1, normed)
    assert_dynamic(y2, scale2, normed * smooth)
    assert_close(total, x1 + x2)


def assert_mx(y, exponents, exact):
    restored = y.float() * 2.0 ** (exponents.flatten(1).repeat_interleave(32, 1).float() - 127)
    assert_close(restored, exact, rtol=1 / 16, atol=1e-4)


def test_the_mx_fusions():
    x1, x2, gamma, options = real(3, 64), real(3, 64), real(64), {"dst_type": FP8, "scale_alg": 1}
    y, exponents, rstd = npu.npu_rms_norm_dynamic_mx_quant(x1, gamma, epsilon=0.5, **options)
    assert_mx(y, exponents, rms_norm(x1, gamma, 0.5))
    assert rstd.numel() == 0
    y, total, exponents, _ = npu.npu_add_rms_norm_dynamic_mx_quant(x1, x2, gamma, epsilon=0.5, **options)
    assert_mx(y, exponents, rms_norm(x1.float() + x2, gamma, 0.5))
    assert_close(total, x1 + x2)
    assert_mx(*npu.npu_swiglu_mx_quant(torch.cat([x1, x2], 1), **options), x1 * F.silu(x2.float()))


def test_swiglu_quant_activates_the_right_half_and_returns_the_reciprocal_scale():
    left, right = real(3, 8), real(3, 8)
    y, scale = npu.npu_swiglu_quant(torch.cat([left, right], 1), quant_mode=1)
    assert_dynamic(y, 1 / scale, left * F.silu(right.float()))


def test_static_swiglu_quant_multiplies_by_each_groups_scale():
    left, right, factors, offsets = real(3, 8), real(3, 8), torch.tensor([10.0, 30]), torch.tensor([1.0, -2])
    y, _ = npu.npu_swiglu_quant(
        torch.cat([left, right], 1),
        smooth_scales=factors,
        offsets=offsets,
        group_index=int32(2, 1),
        group_list_type=1,
        activate_left=True,
    )
    assert_rounds(y, F.silu(left.float()) * right * factors[[0, 0, 1], None] + offsets[[0, 0, 1], None])


def test_dequant_swiglu_quant_reads_counts_and_leaves_other_rows_unwritten():
    x, weight_scale, token_scale = int8(4, 128).int() * 50, scales(2, 128), scales(4, 1)
    y, scale = npu.npu_dequant_swiglu_quant(
        x,
        weight_scale=weight_scale,
        activation_scale=token_scale,
        group_index=int64(1, 2),
        activate_left=True,
        quant_mode=1,
    )
    left, right = (x[:3] * weight_scale[[0, 1, 1]] * token_scale[:3]).chunk(2, 1)
    assert_dynamic(y[:3], scale[:3], F.silu(left) * right)
    assert scale[3].isnan()


def test_static_dequant_swiglu_quant_divides():
    x, factor = real(3, 16), scales(1, 8)
    y, _ = npu.npu_dequant_swiglu_quant(x, quant_scale=factor, quant_offset=torch.ones(1))
    assert_rounds(y, x[:, :8] * F.silu(x[:, 8:].float()) / factor + 1)


def test_clamped_swiglu_pairs_neighbours():
    x = real(3, 16)
    gate, linear = x[:, ::2].float().clamp(max=1), x[:, 1::2].float().clamp(-1, 1)
    result = npu.npu_dequant_swiglu_quant(x, quant_mode=1, swiglu_mode=1, clamp_limit=1.0)
    assert_dynamic(*result, F.silu(1.702 * gate) / 1.702 * (linear + 1))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_quant(approximate):
    x, factor = real(3, 8), scales(8) * 1000
    exact = F.gelu(x.float(), approximate=approximate) * factor
    assert_dynamic(*npu.npu_gelu_quant(x, input_scale=factor, approximate=approximate), exact)
    y, scale = npu.npu_gelu_quant(
        x, input_scale=factor, input_offset=factor, approximate=approximate, quant_mode="static"
    )
    assert_rounds(y, exact + factor)
    assert scale is None
