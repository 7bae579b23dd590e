"""What a comparison of one step's values does not show about the calls for experts and for sampling."""

import json
from functools import partial

import pytest

from calling import CASES, NEAR_MISSES, Case, constant, npu, step_of, torch, weight  # isort: skip

import cases_experts
import cases_experts_matmuls
import cases_sampler

from pytest_fusionscope.api import analyze

from observing import observe
from pasting import faults

OWN = {
    name: case
    for name, case in (*NEAR_MISSES.items(), *CASES.items())
    if case.build.func.__module__
    in (each.__name__ for each in (cases_experts, cases_experts_matmuls, cases_sampler))
}


def item_for(call, items):
    [item] = [each for each in items if each.call == f"torch_npu.{call}"]
    return item


def run(code, **names):
    names |= {"torch": torch, "torch_npu": npu()}
    exec(code, names)
    return names


def test_unpermute_is_given_the_inverse_of_the_models_order(outside_data):
    [capture] = analyze(outside_data("cases/calls/deepseek-v3-prefill")).captures
    snippet = item_for("npu_moe_token_unpermute", capture.plan).snippet
    assert "places is the inverse" in snippet
    assert "places = order.argsort()" in snippet

    x, weights = constant(12, 8, dtype=torch.bfloat16), torch.rand(12, 3)
    order = torch.rand(12, 6).topk(3).indices.flatten().argsort()
    y = run(snippet, rows=x[order // 3], weights=weights, places=order.argsort())["y"]
    torch.testing.assert_close(y, (x * weights.sum(1, keepdim=True)).to(x.dtype))


def test_the_router_and_the_way_to_the_experts_are_found_in_deepseek(outside_data):
    [capture] = analyze(outside_data("cases/calls/deepseek-v3-prefill"), min_step_pct=0).captures
    router = item_for("npu_moe_gating_top_k", capture.plan).snippet
    assert all(words in router for words in ("bias=bias", "k_group=4", "group_count=8", "factor=scaling"))
    assert "row_idx_type=1" in item_for("npu_moe_init_routing_v2", capture.plan).snippet


@pytest.mark.parametrize("name", ["to_experts both permutations", "to_experts in training"])
def test_the_order_is_that_of_the_calls_own_rows(name, tmp_path):
    """The model's sort may order a tie otherwise, so no result of it may be used beside the call's."""
    case = CASES[name]
    item = item_for(case.offered, observe(step_of(case), tmp_path).items(chip="A2"))
    assert "drop the model's own sort" in " ".join(item.conditions)
    x, experts = constant(24, 8), torch.randint(2, (24, 3))
    names = run(item.snippet, x=x, experts=experts)
    assert torch.equal(names["rows"], x[names["order"] // 3])
    assert (experts.flatten()[names["order"]].diff() >= 0).all()


@pytest.mark.parametrize("is_multinomial", [False, True])
def test_the_draw_has_the_models_distribution(is_multinomial, tmp_path):
    torch.manual_seed(0)
    row, p, draws = constant(1, 12), 0.8, 20_000
    build = partial(cases_sampler.draw, is_multinomial, p, logits=row.repeat(6, 1))
    item = item_for("npu_top_k_top_p_sample", observe(step_of(Case(build, "")), tmp_path).items(chip="A2"))

    logits = row.repeat(draws, 1)
    noise, each_p = torch.empty_like(logits).exponential_(), torch.full((draws,), p)
    tokens = run(item.snippet, logits=logits, p=each_p, noise=noise)["tokens"]
    shares = tokens.flatten().bincount(minlength=12) / draws
    wanted = cases_sampler.as_in_transformers(row, p).softmax(-1)[0]
    assert 2 < wanted.count_nonzero() < 12
    assert torch.equal(shares > 0, wanted > 0)
    assert (shares - wanted).abs().max() < 0.015


@pytest.mark.parametrize("experts", [8, 64])
def test_a_long_loop_is_one_call(experts, tmp_path):
    def build():
        counts = torch.randint(2, 40, (experts,)).tolist()
        x, weights = constant(sum(counts), 32), [weight(48, 32) for _ in counts]
        linear = torch.nn.functional.linear
        return lambda: torch.cat(list(map(linear, x.exp().split(counts), weights)))

    observed = observe(step_of(Case(build, "")), tmp_path)
    [site] = item_for("npu_grouped_matmul", observed.items(chip="A2")).site_snippets
    assert len(site.snippet.takes["weights"]) == experts
    assert faults(site.snippet, observed) == []


def test_a_model_may_overwrite_the_results_in_training():
    torch_npu, logits, x = npu(), constant(6, 8).requires_grad_(), constant(6, 4).requires_grad_()
    weights, experts, _ = torch_npu.npu_moe_gating_top_k(logits, 2, norm_type=1, out_flag=True)
    rows, places = torch_npu.npu_moe_token_permute(x, experts)
    torch_npu.npu_moe_token_unpermute(rows.mul_(2), places, weights.mul_(3)).mul_(5).sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 30))


@pytest.mark.parametrize("name", [name for name in OWN if name in CASES])
def test_a_recording_that_names_no_tensors_still_gives_the_call(name, tmp_path):
    case = OWN[name]
    observed = observe(step_of(case), tmp_path)
    recording = json.loads(observed.recording.read_text()) | {"schema": 1}
    for operator in recording["operators"]:
        for view in operator["inputs"]:
            for key in ("argument", "item", "value"):
                view.pop(key, None)
        operator.pop("lengths", None)
    observed.recording.write_text(json.dumps(recording))
    calls = [item.call or "" for item in observed.items(chip=case.chip)]
    assert f"torch_npu.{case.offered}" in calls or case.needs_recording
