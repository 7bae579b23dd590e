"""The stand-ins for norms, activations, RoPE and logits, against hand arithmetic and torch's functions."""

import math

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional
close = torch.testing.assert_close
ones = torch.ones


def half(*shape):
    return torch.randn(shape).bfloat16()


@pytest.mark.parametrize("normed", [(8,), (3, 8)])
def test_rms_norm(npu, same_in_training, normed):
    same_in_training(
        lambda x, gamma: npu.npu_rms_norm(x, gamma, 0.1)[0],
        lambda x, gamma: F.rms_norm(x, normed, gamma, 0.1),
        (2, 3, 8),
        normed,
    )


def test_rms_norms_by_hand(npu):
    x, gamma = torch.tensor([[1.0, 7.0]]), torch.tensor([1.0, 2.0])  # the root mean square is 5
    y, rstd = torch.tensor([[0.2, 2.8]]), torch.tensor([[0.2]])
    close(npu.npu_rms_norm(x, gamma), (y, rstd))
    close(npu.npu_gemma_rms_norm(x, gamma - 1), (y, rstd))
    close(npu.npu_add_rms_norm(x - 3, torch.full_like(x, 3), gamma), (y, rstd, x))
    halves = (x - 3).half(), torch.full_like(x, 3).half(), gamma.half()
    close(npu.npu_add_rms_norm_cast(*halves), (y, y.half(), rstd, x.half()))


def test_a_norm_computes_in_fp32(npu):
    x = torch.full((1, 4), 1000.0).half()  # its square overflows fp16
    close(npu.npu_rms_norm(x, ones(4))[0], ones(1, 4).half())


def test_add_layer_norm_has_a_gradient_through_the_norm_and_the_sum(npu, same_in_training):
    shapes = (3, 8), (3, 8), (8,), (8,)

    def plain(a, b, gamma, beta):
        return F.layer_norm(a + b, (8,), gamma, beta, 0.1)

    same_in_training(lambda *inputs: npu.npu_add_layer_norm(*inputs, 0.1)[0], plain, *shapes)
    same_in_training(
        lambda *inputs: torch.stack(npu.npu_add_layer_norm(*inputs, 0.1, True)[::3]),
        lambda a, b, *affine: torch.stack([plain(a, b, *affine), a + b]),
        *shapes,
    )


def test_add_layer_norm_gives_no_sum_unless_asked(npu):
    y, mean, rstd, total = npu.npu_add_layer_norm(
        torch.tensor([[0.0, 4.0]]), ones(1, 2).half(), ones(2), ones(2)
    )
    close((y, mean, rstd), (torch.tensor([[0.0, 2.0]]), torch.tensor([[3.0]]), torch.tensor([[0.5]])))
    assert total.isnan().all()


def test_deep_norm(npu, same_in_training):
    same_in_training(
        lambda x, gx, beta, gamma: npu.npu_deep_norm(x, gx, beta, gamma)[2],
        lambda x, gx, beta, gamma: F.layer_norm(0.3 * x + gx, (8,), gamma, beta, 1e-6),
        *[(3, 8), (3, 8), (8,), (8,)],
    )


def test_group_norms(npu, same_in_training):
    def plain(x, weight, bias):
        normed = F.group_norm(x, 3, weight, bias, 0.1)
        return normed * torch.sigmoid(2 * normed)

    shapes = (2, 6, 3, 5), (6,), (6,)
    same_in_training(lambda x, *affine: npu.npu_group_norm_swish(x, 3, *affine, 0.1, 2.0)[0], plain, *shapes)
    x, weight, bias = map(torch.randn, shapes)
    close(npu.npu_group_norm_silu(x, weight, bias, 3)[0], F.silu(F.group_norm(x, 3, weight, bias)))
    y, mean, _ = npu.npu_group_norm_silu(x, None, None, 2)
    close((y, mean), (F.silu(F.group_norm(x, 2)), x.reshape(2, 2, -1).mean(-1)))


def erf_gelu(x):
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2


def tanh_gelu(x):
    return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        (lambda npu, x: npu.npu_gelu(x), erf_gelu),
        (lambda npu, x: npu.npu_gelu(x, approximate="tanh"), tanh_gelu),
        (lambda npu, x: npu.npu_fast_gelu(x), lambda x: x / (1 + torch.exp(-1.702 * x))),
        (lambda npu, x: npu.npu_geglu(x)[0], lambda x: x[:, :4] * tanh_gelu(x[:, 4:])),
        (lambda npu, x: npu.npu_geglu(x, 0, 0, True)[0], lambda x: erf_gelu(x[:3]) * x[3:]),
        (lambda npu, x: npu.npu_swiglu(x), lambda x: F.silu(x[:, :4]) * x[:, 4:]),
        (lambda npu, x: npu.npu_swiglu(x, 0), lambda x: F.silu(x[:3]) * x[3:]),
    ],
)
def test_activations(npu, same_in_training, fused, plain):
    same_in_training(lambda x: fused(npu, x), plain, (6, 8))


def test_gelu_mul_activates_the_left_half(npu):
    x = torch.randn(3, 8)
    close(npu.npu_gelu_mul(x), erf_gelu(x[:, :4]) * x[:, 4:])
    close(npu.npu_gelu_mul(x, approximate="tanh"), tanh_gelu(x[:, :4]) * x[:, 4:])


def test_clipped_swiglu(npu):
    x = torch.tensor([[9.0, -9.0, -9.0, 1.0]] * 2)
    options = {"alpha": 0.0, "limit": 2.0}  # the sigmoid is then a half
    assert npu.npu_clipped_swiglu(x, **options)[0].tolist() == [2 * 0.5 * -1, -9 * 0.5 * 2]
    assert npu.npu_clipped_swiglu(x, interleaved=False, bias=0, **options)[0].tolist() == [-2, -4.5]
    y = npu.npu_clipped_swiglu(x, group_index=torch.tensor([1, 0]))
    assert y[0, 0].item() == pytest.approx(7 / (1 + math.exp(-1.702 * 7)) * -6)
    assert y[1].isnan().all()


def turned(real, imaginary, angles):
    result = torch.complex(real, imaginary) * torch.polar(torch.ones_like(angles), angles)
    return result.real, result.imag


def turned_in_halves(x, angles):
    return torch.cat(turned(*x.float().chunk(2, -1), angles), -1)


def tables(angles):
    doubled = torch.cat([angles, angles], -1)
    return doubled.cos(), doubled.sin()


def test_rotary_mul_is_a_complex_product(npu, same_in_training):
    shapes = (2, 3, 5, 8), (1, 1, 5, 4)
    same_in_training(lambda x, angles: npu.npu_rotary_mul(x, *tables(angles)), turned_in_halves, *shapes)

    def interleaved(x, angles):
        doubled = angles.repeat_interleave(2, -1)
        return npu.npu_rotary_mul(x, doubled.cos(), doubled.sin(), "interleave")

    same_in_training(
        interleaved,
        lambda x, angles: torch.stack(turned(x[..., ::2], x[..., 1::2], angles), -1).flatten(-2),
        *shapes,
    )


def test_rotary_mul_takes_its_rotation_as_a_matrix_but_not_in_training(npu):
    x, table = torch.tensor([[[1.0, 2.0]]], requires_grad=True), ones(1, 1, 2)
    y = npu.npu_rotary_mul(x, table, table, rotate=torch.tensor([[0.0, 10.0], [0.0, 0.0]]))
    assert y.tolist() == [[[1, 12]]]
    with pytest.raises(RuntimeError, match="npu_rotary_mul: a call with `rotate` has no derivative"):
        y.sum().backward()


def test_apply_rotary_pos_emb_overwrites_query_and_key(npu):
    query, key, angles = torch.randn(2, 3, 4, 64), torch.randn(2, 3, 2, 64), torch.randn(2, 3, 1, 32)
    expected = turned_in_halves(query, angles), turned_in_halves(key, angles)
    close(npu.npu_apply_rotary_pos_emb(query, key, *tables(angles)), expected)
    close((query, key), expected)


def test_interleave_rope_reads_pairs_and_gives_halves(npu):
    x, angles = torch.randn(2, 2, 3, 64).half(), torch.randn(2, 1, 3, 32)
    expected = torch.cat(turned(x[..., ::2].float(), x[..., 1::2].float(), angles), -1)
    y = npu.npu_interleave_rope(x, *(table.half() for table in tables(angles)))
    close(y.float(), expected, atol=5e-3, rtol=0)


def test_scaled_masked_softmax(npu, same_in_training):
    hidden = ones(32, 32).triu(1).bool()
    same_in_training(
        lambda x: npu.npu_scaled_masked_softmax(x, hidden, 0.5),
        lambda x: (x / 2).masked_fill(hidden, -math.inf).softmax(-1),
        (1, 2, 32, 32),
    )
    uniform = npu.npu_scaled_masked_softmax(torch.randn(1, 1, 32, 32), ones(32, 32).bool())
    close(uniform, ones(1, 1, 32, 32) / 32)


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "sum", "ignore_index": 2}, {"reduction": "none", "weight": torch.linspace(0.1, 1, 8)}],
)
def test_cross_entropy_loss(npu, same_in_training, options):
    target = torch.tensor([1, options.get("ignore_index", -100), 7])
    same_in_training(
        lambda x: npu.npu_cross_entropy_loss(x, target, **options)[0],
        lambda x: F.cross_entropy(x, target, **options).reshape(-1),
        (3, 8),
    )


@pytest.mark.parametrize(
    "options", [{"label_smoothing": 0.1}, {"ignore_index": 1}, {"weight": torch.linspace(0.1, 1, 8)}]
)
def test_a_mean_loss_takes_options_only_in_inference(npu, options):
    x, target = torch.randn(3, 8, requires_grad=True), torch.tensor([1, 0, 7])
    loss, log_prob, *_ = npu.npu_cross_entropy_loss(x, target, **options)
    close((loss, log_prob), (F.cross_entropy(x, target, **options)[None], x.log_softmax(-1)))
    with pytest.raises(RuntimeError, match="in training"):
        loss.backward()


@pytest.mark.parametrize(
    ("p", "k", "kept"),
    [
        (None, 3, [0, 1, 3]),
        (0.75, None, [0, 1, 3]),
        (0.75, 3, [1, 3]),  # of the three that are left, two hold 7/9
        (0.0, None, [1]),
    ],
)
def test_top_k_top_p(npu, p, k, kept):
    logits = torch.tensor([[0.2, 0.4, 0.1, 0.3]]).log()
    p, k = p if p is None else torch.tensor([p]), k and torch.tensor([k], dtype=torch.int32)
    expected = torch.full_like(logits, -math.inf)
    expected[:, kept] = logits[:, kept]
    close(npu.npu_top_k_top_p(logits, p, k), expected)


@pytest.mark.parametrize("shape", [(2, 8), (2, 1, 8), (2, 3, 8)])
@pytest.mark.parametrize("fused", [True, False])
def test_layernorm_scale_shift(shape, fused):
    from pytest_fusionscope.backends.ascend.stand_ins.libraries import layernorm_scale_shift

    norm, x, scale, shift = torch.nn.LayerNorm(8, 0.1), torch.randn(2, 3, 8), *torch.randn(2, *shape)
    torch.nn.init.normal_(norm.weight)
    expected = norm(x) * (1 + scale.reshape(2, -1, 8)) + shift.reshape(2, -1, 8)
    close(layernorm_scale_shift(norm, x, scale, shift, fused), expected)


def test_matmul_add_accumulates_a_weights_gradient_in_fp32():
    from pytest_fusionscope.backends.ascend.stand_ins.libraries import npu_matmul_add_fp32

    inputs, grad_output, grad = (
        torch.tensor([[256.0, 2], [1, 0]]).bfloat16(),
        ones(2, 1).bfloat16(),
        ones(1, 2),
    )
    assert npu_matmul_add_fp32(inputs, grad_output, grad) is None
    assert grad.tolist() == [[258, 3]]  # bf16 has no 257


def rope(shape, table, *options):
    return ones(shape), ones(table), ones(table), *options


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("npu_rms_norm", (ones(2, 8), half(8)), "gamma must be float32"),
        ("npu_rms_norm", (ones(2, 8), ones(1, 8)), "must be the end of the input's"),
        ("npu_rms_norm", (ones(2, 8).double(), ones(8)), "not torch.float64"),
        ("npu_gemma_rms_norm", (half(2, 8), ones(8)), "gamma must be bfloat16"),
        ("npu_add_rms_norm", (half(2, 8), half(2, 8), ones(8)), "gamma must be bfloat16"),
        ("npu_add_rms_norm", (ones(2, 8), ones(1, 8), ones(8)), "one shape"),
        ("npu_add_rms_norm_cast", (ones(2, 8), ones(2, 8), ones(8)), "x1 must be float16 or bfloat16"),
        ("npu_add_layer_norm", (ones(2, 8), half(2, 8), half(8), half(8)), "gamma must be float32"),
        ("npu_deep_norm", (ones(2, 8), ones(2, 8), ones(4), ones(8)), "beta must have gamma's shape"),
        ("npu_group_norm_silu", (ones(2, 8), None, None, 3), "equal groups"),
        ("npu_group_norm_swish", (half(2, 8), 2, ones(8), ones(8)), "weight must be bfloat16"),
        ("npu_gelu_mul", (ones(2, 1026),), "at most 1024"),
        ("npu_geglu", (ones(2, 8), -1, 2), "approximate must be 0"),
        ("npu_swiglu", (ones(2, 7),), "must be even"),
        ("npu_clipped_swiglu", (ones(8),), "2 to 8 axes"),
        ("npu_rotary_mul", rope((2, 3, 5, 8), (5, 8)), "do not fit"),
        ("npu_rotary_mul", rope((2, 3, 5, 8), (2, 1, 5, 8), "interleave"), "do not fit"),
        ("npu_rotary_mul", rope((40, 25, 2, 2), (1, 1, 2, 2), "interleave"), "under 1000"),
        ("npu_rotary_mul", rope((1, 1, 1, 896), (1, 1, 1, 896)), "under 896"),
        ("npu_apply_rotary_pos_emb", (ones(1, 3, 2, 32), *rope((1, 3, 2, 32), (1, 3, 1, 32))), "64 or 128"),
        ("npu_apply_rotary_pos_emb", (ones(2, 3, 2, 64), *rope((2, 3, 2, 64), (1, 3, 1, 64))), "cos and sin"),
        ("npu_interleave_rope", rope((1, 2, 3, 64), (1, 1, 3, 64)), "x must be float16 or bfloat16"),
        ("npu_scaled_masked_softmax", (ones(1, 1, 1, 32), ones(32).bool()), "multiples of 32"),
        ("npu_cross_entropy_loss", (ones(1, 4), torch.tensor([4])), "a class or ignore_index"),
        ("npu_top_k_top_p", (ones(1, 2000), None, torch.tensor([1025]).int()), "from 1 to 1024"),
        ("npu_top_k_top_p", (half(1, 8), ones(1)), "p must be bfloat16"),
    ],
)
def test_what_the_vendor_refuses_is_refused(npu, name, args, message):
    with pytest.raises(RuntimeError, match=f"{name}: .*{message}"):
        getattr(npu, name)(*args)
