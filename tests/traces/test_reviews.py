"""Reviews of real traces of this CPU. Only what does not depend on their times is asserted."""

import pytest

torch = pytest.importorskip("torch")

from pytest_fusionscope.api import collect, review  # noqa: E402

from support import guard_says  # noqa: E402


@pytest.fixture(scope="module")
def tensors():
    return [torch.randn(16, 32) for _ in range(3)]


def collected(folder, step, *, recorded=True):
    collect(lambda: step().flip(0).cumsum(0).softmax(0).sum(0).exp(), folder, steps=3)
    if not recorded:
        (folder / "fusion_dataflow.json").unlink()
    return folder


@pytest.mark.parametrize(("recorded", "work"), [(True, "unequal"), (False, "unverified")])
def test_a_recording_shows_that_a_second_tensor_of_one_size_is_lost(tmp_path, tensors, recorded, work):
    a, b, c = tensors
    before = collected(tmp_path / "before", lambda: a * b + c, recorded=recorded)
    [found] = review(before, collected(tmp_path / "after", lambda: torch.lerp(a, b, 0.5))).reviews
    assert found.work == work


@pytest.mark.parametrize(("recorded", "work"), [(True, "equal"), (False, "unverified")])
def test_a_recording_shows_that_one_tensor_was_read_twice(tmp_path, tensors, recorded, work):
    a, b, _ = tensors
    before = collected(tmp_path / "before", lambda: (a - b) * 0.5 + b, recorded=recorded)
    [found] = review(before, collected(tmp_path / "after", lambda: torch.lerp(b, a, 0.5))).reviews
    assert found.work == work


def test_a_rerun_is_no_change(tmp_path, tensors):
    arms = [collected(tmp_path / name, lambda: tensors[0].exp() * tensors[1]) for name in ("one", "two")]
    assert (review(*arms).reviews, guard_says(*arms, time=False)) == ((), "")


def test_grouped_heads_need_not_be_repeated_for_fused_attention(tmp_path):
    q, (k, v) = torch.randn(1, 4, 16, 8), torch.randn(2, 1, 2, 16, 8)

    def written_out():
        keys, values = (each[:, :, None].expand(1, 2, 2, 16, 8).reshape(1, 4, 16, 8) for each in (k, v))
        return (q @ keys.transpose(-1, -2) / 8**0.5).softmax(-1) @ values

    def fused():
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    [found] = review(
        collected(tmp_path / "before", written_out), collected(tmp_path / "after", fused)
    ).reviews
    assert found.work != "unequal"


@pytest.mark.parametrize(("heads_after", "is_unequal"), [(4, False), (2, True)])
def test_packed_projections_and_fused_attention_together(tmp_path, heads_after, is_unequal):
    x, weights = torch.randn(2, 16, 32), torch.randn(4, 32, 32)
    packed = torch.randn(32, 3 * 8 * heads_after)

    def heads(tensor):
        return tensor.view(2, 16, -1, 8).transpose(1, 2)

    def written_out():
        q, k, v = (heads(x @ weight) for weight in weights[:3])
        mixed = (q @ k.transpose(-1, -2) / 8**0.5).softmax(-1) @ v
        return mixed.transpose(1, 2).reshape(2, 16, 32) @ weights[3]

    def fused():
        mixed = torch.nn.functional.scaled_dot_product_attention(*map(heads, (x @ packed).chunk(3, -1)))
        return mixed.transpose(1, 2).reshape(2, 16, -1) @ weights[3][: 8 * heads_after]

    before = collected(tmp_path / "before", written_out, recorded=False)
    reviews = review(before, collected(tmp_path / "after", fused)).reviews
    assert any(each.work == "unequal" for each in reviews) == is_unequal
