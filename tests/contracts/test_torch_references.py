"""What is special to a reference in torch: its casts, its weights, its constants and its gradients."""

import numpy as np
import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.contracts import assert_close, large_case
from pytest_fusionscope.contracts.operands import Case
from pytest_fusionscope.contracts.oracles import CallableOracle

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("one_thread")

from reported_kernels import normal  # noqa: E402
from tolerance import OPERATORS, draw, failure, scaled  # noqa: E402


def test_float64_is_kept_through_casts_buffers_and_weights():
    weight = torch.ones(1, dtype=torch.bfloat16)

    def reference(x):
        total = torch.zeros(1)
        total += x.float().to(torch.bfloat16) * weight
        return (total + 2**-40).half()

    case = Case.of("", [torch.ones(1, dtype=torch.float16)])
    oracle = CallableOracle(reference, case)
    assert (oracle.own(case).results[0].item(), oracle.exact(case).results[0].item()) == (1, 1 + 2**-40)


def test_a_reference_that_refuses_float64_is_said_to():
    def reference(x):
        assert x.dtype != torch.float64
        return x.exp()

    assert "its float32 results were taken as exact" in str(
        assert_close(torch.exp, reference, inputs=normal((4, 8)))
    )
    with pytest.raises(AssertionError):
        assert_close(lambda x: x.exp() * 1.03, reference, inputs=normal((4, 8)))


def test_a_module_is_a_reference():
    module = torch.nn.LayerNorm(32, dtype=torch.bfloat16)
    report = assert_close(
        lambda x: torch.layer_norm(x.float(), (32,)).to(x.dtype), module, inputs=normal((8, 32), grad=True)
    )
    assert not report.notes and module.weight.dtype == torch.bfloat16 and module.weight.grad is None


def test_a_numpy_reference_for_a_torch_kernel():
    inputs = [np.linspace(-2, 2, 64, dtype=np.float32).reshape(4, 16)]
    assert_close(torch.tanh, lambda x: np.tanh(x).astype(x.dtype), inputs=inputs, device="cpu")
    with pytest.raises(FusionscopeError, match="cannot put a tensor on device 'nowhere'"):
        assert_close(torch.tanh, np.tanh, inputs=inputs, device="nowhere")


def test_the_given_layout_is_kept():
    x, seen = normal((4, 48))[0][:, 16:32], []
    assert_close(
        lambda x: seen.append((x.stride(), x.storage_offset())) or -x, torch.neg, inputs=[x], hazards=False
    )
    assert seen == [((48, 1), 16)]


def test_a_gradient_that_is_right_only_for_ones():
    def kernel(x):
        return x.softmax(-1).detach() + 0 * x

    assert_close(kernel, lambda x: x.softmax(-1), inputs=normal((4, 16)))
    with torch.no_grad(), pytest.raises(AssertionError, match=r"gradient of input 0.*all zero"):
        assert_close(kernel, lambda x: x.softmax(-1), inputs=normal((4, 16), grad=True))


def test_unchecked_gradients_are_said():
    inputs = normal((4, 16), grad=True)
    assert "gradients were not checked" in str(assert_close(torch.neg, lambda x: -x.detach(), inputs=inputs))
    assert "gradients were not checked" in str(
        assert_close(torch.nn.GELU(), "GELU", inputs=inputs, device="cpu")
    )


def test_dropout_is_explained():
    with pytest.raises(FusionscopeError, match="random"):
        assert_close(torch.nn.Dropout(0.1), torch.nn.Dropout(0.1), inputs=normal((16, 64)))


def swapped(x, cut=None):
    cut = cut or x.shape[-1] // 2
    return torch.cat((x[..., cut:], x[..., :cut]), -1)


def test_a_size_that_the_reference_fixes_is_not_held_against_the_kernel():
    inputs = normal((4, 64))
    report = assert_close(swapped, lambda x: swapped(x, 32), inputs=inputs)
    assert report.skipped["long rows"] == "the reference has constants that hold only for 64"
    assert assert_close(lambda x: x.mean(-1), lambda x: x.sum(-1) / 64, inputs=inputs).skipped
    with pytest.raises(AssertionError, match="one size only"):
        assert_close(lambda x: swapped(x, 32), swapped, inputs=inputs)


def test_a_fixed_size_does_not_excuse_a_wrong_tail():
    def kernel(x):
        return x[:, : x.shape[1] // 64 * 64].sum(-1) / 64

    with pytest.raises(AssertionError, match="the tail"):
        assert_close(kernel, lambda x: x.sum(-1) / 64, inputs=normal((4, 64)))


def test_float8_results():
    def quantise(factor):
        return lambda x: (x.float() * factor).to(torch.float8_e4m3fn)

    def reference(x):
        return (x.float() / 0.7).to(torch.float8_e4m3fn)

    assert_close(quantise(1 / 0.7), reference, inputs=normal((8, 32)))
    with pytest.raises(AssertionError):
        assert_close(quantise(1.1 / 0.7), reference, inputs=normal((8, 32)))


def test_complex_tables():
    (x,), (angles,) = normal((8, 16), dtype=torch.float32, grad=True), normal((16,), dtype=torch.float32)
    inputs = [x, torch.polar(torch.ones(16), angles)]
    assert_close(lambda x, turn: torch.complex(x * turn.real, x * turn.imag), torch.mul, inputs=inputs)
    with pytest.raises(AssertionError):
        assert_close(lambda x, turn: x * turn.conj(), torch.mul, inputs=inputs)


def test_the_large_case_repeats_labels_but_not_a_weight(monkeypatch):
    monkeypatch.setattr(large_case, "ELEMENTS", 2**12)
    shapes = []

    def pick(x, weight, labels):
        shapes.append((len(x), len(weight), len(labels)))
        return (x * weight).gather(1, labels[:, None])

    assert_close(pick, pick, inputs=[*normal((4, 16), (16,)), torch.arange(4)], large=True, hazards=False)
    # Blocks of 12 rows and 192 elements: 21 fit in 4,096, and two more pass it.
    assert shapes[-1] == (276, 16, 276)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_right_kernels_pass_and_fail_when_scaled(dtype):

    for reference, shapes, kernels in OPERATORS.values():
        inputs = draw(shapes, getattr(torch, dtype), seed=0)
        for kernel in kernels.values():
            assert failure(kernel, reference, inputs) == ""
            assert "output 0" in failure(scaled(kernel, 1.1), reference, inputs)


@pytest.mark.parametrize("gate", [0, 1])
def test_an_overflow_shows_in_either_operand(gate):
    def reference(*both):
        return torch.nn.functional.silu(both[gate]) * both[1 - gate]

    def kernel(*both):
        power = both[gate].float().exp()
        return (both[0].float() * both[1] * power / (1 + power)).to(both[0].dtype)

    with pytest.raises(AssertionError, match=f"input {gate} is large"):
        assert_close(kernel, reference, inputs=normal((8, 256), (8, 256)), hazards=["magnitudes"])


def test_a_variance_in_one_pass_fails_at_a_large_mean():
    def norm(x, variance):
        return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(variance + 1e-5)

    def check(kernel):
        x = torch.randn(8, 256, generator=torch.Generator().manual_seed(0))
        assert_close(kernel, lambda x: torch.layer_norm(x, (256,)), inputs=[x], hazards=["magnitudes"])

    check(lambda x: norm(x, x.var(-1, keepdim=True, correction=0)))
    with pytest.raises(AssertionError, match="has a large mean"):
        check(lambda x: norm(x, (x * x).mean(-1, keepdim=True) - x.mean(-1, keepdim=True) ** 2))


@pytest.mark.parametrize("epsilon", [1e-5, 1e-6])
def test_an_epsilon_shows_behind_a_residual(epsilon):
    def add_norm(eps):
        return lambda x, residual, bias: torch.layer_norm(x + residual + bias, (256,), eps=eps)

    inputs = normal((8, 256), (8, 256), (256,))
    found = failure(add_norm(epsilon), add_norm(1e-5), inputs, ["magnitudes"])
    assert ("every input is small" in found, bool(found)) == (epsilon != 1e-5,) * 2


def test_a_lost_clamp_shows_on_an_input_of_another_shape():
    def reference(x, log_scale):
        return x * log_scale.clamp(-8, 8)

    assert "input 1 is large" in failure(torch.mul, reference, normal((8, 256), (256,)), True)


def test_a_view_that_the_reference_misreads_is_skipped():
    def as_it_lies(x):
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2

    x = normal((8, 256))
    report = assert_close(as_it_lies, as_it_lies, inputs=x, hazards=["views"])
    assert "the reference itself" in report.skipped["input 0 is transposed"]
    assert "input 0 is a slice" in failure(as_it_lies, lambda x: x * 2, x, ["views"])


def test_a_lost_guard_shows_on_a_row_of_zeros_but_another_tie_break_does_not():
    x, normalize = normal((8, 256)), torch.nn.functional.normalize
    assert "all zeros" in failure(lambda x: normalize(x, eps=0), normalize, x, ["magnitudes"])

    def last_of_the_largest(x):
        return x.shape[-1] - 1 - x.flip(-1).argmax(-1)

    x = [torch.linspace(-1, 1, 16).reshape(2, 8)]
    assert failure(last_of_the_largest, lambda x: x.argmax(-1), x, ["magnitudes"]) == ""


def test_long_rows_are_not_tried_on_an_outer_product():
    def outer(x):
        return (x[:, None] * x[:, :, None]).amax(-1)

    report = assert_close(outer, outer, inputs=normal((2, 64)), hazards=["long-rows"])
    assert "would make a tensor" in report.skipped["long rows"]


def test_a_router_may_break_the_ties_of_saturated_scores_in_its_own_way():
    def by_sorting(x):
        scores, experts = x.softmax(-1).sort(descending=True, stable=True)
        return scores[:, :2], experts[:, :2]

    def reference(x):
        return tuple(x.softmax(-1).topk(2))

    x = [torch.randn(128, 8, generator=torch.Generator().manual_seed(0))]
    assert failure(by_sorting, reference, x, ["magnitudes"]) == ""
    assert "output 1" in failure(lambda x: (reference(x)[0], reference(-x)[1]), reference, x, ["magnitudes"])
