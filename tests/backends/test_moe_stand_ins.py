"""The values and gradients of the routers, the sort by expert, and the sampler."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("pytest_fusionscope.backends.ascend.stand_ins")

from samples_serving import FP32, choices, int32, places, real, scales  # noqa: E402

npu = torch.ops.npu
assert_close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_softmax_gating_does_not_renormalise():
    x = torch.tensor([[0.1, 0.6, 0.3], [0.25, 0.25, 0.5]]).log()
    weights, experts, rows = npu.npu_moe_gating_top_k_softmax(x, torch.tensor([True, False]), 2)
    assert_close(weights, torch.tensor([[0.6, 0.3], [0.5, 0.25]]))
    assert (experts.tolist(), rows.tolist()) == ([[3, 3], [2, 0]], [[0, 2], [1, 3]])
    scaled, _, scores = npu.npu_moe_gating_top_k(x, 2, routed_scaling_factor=2.0)
    assert_close(scaled, 2 * weights)
    assert scores.isnan().all()


@pytest.mark.parametrize(("mode", "experts", "weights"), [(0, [0, 2], [0.9, 0.1]), (1, [4, 3], [0.4, 0.6])])
def test_sigmoid_gating_chooses_with_the_bias_and_weighs_without_it(mode, experts, weights):
    x, bias = torch.tensor([[0.9, 0.05, 0.1, 0.6, 0.4, 0.1]]).logit(), torch.tensor([0, 0, 0, 0, 0.3, 0])
    found = npu.npu_moe_gating_top_k(x, 2, bias=bias, group_count=2, group_select_mode=mode, norm_type=1)
    assert_close(found[:2], (torch.tensor([weights]), int32(experts)))


def test_sigmoid_gating_has_a_gradient():
    x, grad = torch.randn(3, 8, requires_grad=True), torch.randn(3, 2)
    weights, _, _ = npu.npu_moe_gating_top_k(x, 2, norm_type=1, out_flag=True, routed_scaling_factor=2.5)
    top = x.sigmoid().topk(2).values
    expected = torch.autograd.grad(top / top.sum(1, keepdim=True) * 2.5, x, grad)
    assert_close(torch.autograd.grad(weights, x, grad), expected)


@pytest.mark.parametrize(
    ("options", "message"), [({"norm_type": 1}, "out_flag=True"), ({"out_flag": True}, "only sigmoid")]
)
def test_gating_has_no_gradient_otherwise(options, message):
    weights, _, _ = npu.npu_moe_gating_top_k(torch.randn(3, 8, requires_grad=True), 2, **options)
    with pytest.raises(RuntimeError, match=message):
        weights.sum().backward()


def test_permute_returns_each_choices_place():
    x = real(3, 8)
    assert_close(npu.npu_moe_token_permute(x, choices()), (x[[0, 2, 1, 2, 0, 1]], places()))


@pytest.mark.parametrize("kept", [6, 4])
def test_permute_then_unpermute_has_the_values_and_gradients_of_a_mixture(kept):
    x, probs = torch.randn(3, 8, requires_grad=True), torch.rand(3, 2, requires_grad=True)
    experts, grad = torch.randn(3, 8), torch.randn(3, 8)
    rows, found = npu.npu_moe_token_permute(x, choices(), kept)
    y = npu.npu_moe_token_unpermute(rows * experts.repeat_interleave(2, 0)[:kept], found, probs)
    expected = torch.einsum("th,tkh,tk->th", x, experts[choices()], probs * (choices() < kept // 2))
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y, (x, probs), grad), torch.autograd.grad(expected, (x, probs), grad))


def test_init_routing():
    x, options = real(3, 8), {"expert_num": 4, "expert_tokens_num_flag": True}
    rows, found, ends, _ = npu.npu_moe_init_routing_v2(x, choices(), **options)
    assert_close((rows, found), (x[[0, 2, 1, 2, 0, 1]], places()))
    assert ends.tolist() == [2, 4, 6, 6]
    rows_in_int8, order, counts, scale = npu.npu_moe_init_routing_v2(
        x, choices(), expert_tokens_num_type=1, quant_mode=1, row_idx_type=1, **options
    )
    assert (order.tolist(), counts.tolist()) == ([1, 4, 2, 5, 0, 3], [2, 2, 2, 0])
    assert_close((rows_in_int8, scale), npu.npu_dynamic_quant(rows))


def test_init_routing_marks_the_choices_of_another_ranks_experts():
    x = real(3, 8)
    rows, found, ends, _ = npu.npu_moe_init_routing_v2(
        x, choices(), expert_num=3, expert_tokens_num_flag=True, active_expert_range=[1, 3]
    )
    assert (found.tolist(), ends.tolist()) == ([2, -1, 0, 3, -1, 1], [2, 4])
    assert_close(rows[:4], x[[1, 2, 0, 1]])


def test_finalize_routing_reads_its_places_by_column_unless_told():
    rows, skip, bias, weights = (
        real(6, 8, dtype=FP32),
        real(3, 8, dtype=FP32),
        torch.randn(3, 8),
        scales(3, 2),
    )
    by_token = places().reshape(3, 2)
    expected = skip + torch.einsum("tkh,tk->th", rows[by_token] + bias[choices()], weights)
    assert_close(
        npu.npu_moe_finalize_routing(rows, skip, None, bias, weights, places(), choices(), 2), expected
    )
    assert_close(
        npu.npu_moe_finalize_routing(rows, skip, None, bias, weights, by_token.T.flatten(), choices()),
        expected,
    )


LOGITS = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()


@pytest.mark.parametrize(
    ("k", "p", "min_p", "kept"),
    [
        (0, 1.0, 0.0, [0, 1, 2, 3]),
        (3, 1.0, 0.0, [1, 2, 3]),
        (0, 0.75, 0.0, [1, 2, 3]),
        (3, 0.75, 0.0, [1, 3]),
        (0, 0.0, 0.0, [1]),
        (0, 1.0, 0.6, [1, 3]),
    ],
)
def test_the_sampler_filters_and_without_noise_is_greedy(k, p, min_p, kept):
    token, logits = npu.npu_top_k_top_p_sample(
        LOGITS, int32(k), torch.tensor([p]), is_need_logits=True, min_ps=torch.tensor([min_p])
    )
    assert (token.tolist(), logits[0].isfinite().nonzero().flatten().tolist()) == ([1], kept)


@pytest.mark.parametrize(("k", "token"), [(3, 2), (0, 2), (2, 1)])
def test_noise_reaches_only_kept_tokens(k, token):
    noise = torch.tensor([[1, 1, 0.01, 1]])
    assert npu.npu_top_k_top_p_sample(LOGITS, int32(k), torch.ones(1), noise)[0].tolist() == [token]


@pytest.mark.parametrize(("k", "token"), [(3, 3), (0, 1)])
def test_noise_goes_by_rank_in_a_row_that_was_sorted(k, token):
    noise = torch.tensor([[1, 0.01, 1, 1]])
    assert npu.npu_top_k_top_p_sample(LOGITS, int32(k), torch.ones(1), noise)[0].tolist() == [token]


def test_multinomial_draws_among_the_kept():
    tokens, _ = npu.npu_top_k_top_p_sample(
        LOGITS.expand(64, 4), int32(2).expand(64), torch.ones(64), post_sample="multiNomial"
    )
    assert set(tokens.tolist()) == {1, 3}
