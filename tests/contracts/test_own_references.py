"""A reference of the user's, in NumPy: the tolerance rule, each hazard, and misuse."""

import itertools
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.contracts import assert_close, large_case, memory


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(3)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def scale(x, weight):
    return (x * weight).astype(x.dtype)


def norm(x, weight, eps=1e-5):
    wide = x.astype(np.result_type(x, np.float32))
    return (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + eps) * weight).astype(x.dtype)


X, W = normal((8, 128), (128,), dtype=np.float16)


def check(kernel, reference=scale, **options):
    return assert_close(kernel, reference, **{"inputs": [X, W]} | options)


def test_it_needs_no_torch():
    code = (
        "import sys; sys.modules['torch'] = None; import numpy as np;"
        "from pytest_fusionscope.contracts import assert_close;"
        "assert_close(lambda x: x + x, lambda x: 2 * x, inputs=[np.ones((4, 8))])"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("dtype", "step"), [(ml_dtypes.bfloat16, 2**-7), (np.float16, 2**-10), (np.float32, 2**-16)]
)
def test_the_allowance_by_hand(dtype, step):
    """On ones, a rounding is half a step. The mean error may be 2 roundings, and the worst 8."""
    ones = [np.ones(256, dtype)]

    def off(steps, count):
        return lambda x: (x + steps * step * (np.arange(256) < count)).astype(dtype)

    for kernel in (off(1, 250), off(4, 1)):
        check(kernel, np.copy, inputs=ones, hazards=False)
    for kernel, kind in ((off(2, 128), "mean"), (off(5, 1), "worst")):
        with pytest.raises(AssertionError, match=f"its {kind}"):
            check(kernel, np.copy, inputs=ones, hazards=False)


def test_the_worst_of_many_elements_may_be_worse():
    """2**16 elements allow 12 roundings, which are 6 steps."""
    options = {"inputs": [np.ones(2**16, np.float16)], "hazards": False}
    step = np.float16(2**-10) * (np.arange(2**16) == 9)
    check(lambda x: x + 6 * step, np.copy, **options)
    with pytest.raises(AssertionError, match=r"all in \[9:10\]"):
        check(lambda x: x + 7 * step, np.copy, **options)


def test_a_poor_reference_widens_the_allowance_but_never_to_a_tenth():
    def poor(x):
        return x if x.dtype == np.float64 else x * (1 + np.float32(0.04) * (-1) ** np.arange(256, dtype="f4"))

    options = {"inputs": [np.ones(256, np.float32)], "hazards": False}
    assert "the reference itself errs by 4.0%" in str(check(lambda x: x * 1.05, poor, **options))
    for kernel in (lambda x: x * 1.1, lambda x: poor(x) * 1.1, lambda x: x / 1.1):
        with pytest.raises(AssertionError, match="from both the reference and float64"):
            check(kernel, poor, **options)


def test_a_sum_that_cancels_may_be_made_in_any_order():
    x = normal(1000)[0]
    x[-1] -= x.sum() - 1e-3
    check(lambda x: np.add.accumulate(x)[-1], np.sum, inputs=[x], hazards=False)
    with pytest.raises(AssertionError):
        check(lambda x: x.sum() * np.float32(1.1), np.sum, inputs=[x], hazards=False)


@pytest.mark.parametrize("fill", [-100, -1e4, -3e38, -np.inf])
def test_a_mask_hides_no_error(fill):
    inputs = [*normal((16, 16)), np.triu(np.full((16, 16), fill, np.float32), 1)]
    check(lambda x, mask: mask + x, np.add, inputs=inputs)
    with pytest.raises(AssertionError, match=r"common factor of 1\.001"):
        check(lambda x, mask: mask + x * 1.001, np.add, inputs=inputs)


def test_an_outlier_hides_no_error():
    (x,) = normal(256, dtype=ml_dtypes.bfloat16)
    x[0] = 3000
    with pytest.raises(AssertionError, match=r"common factor of 1\.1"):
        check(lambda x: np.where(x == 3000, x, 1.1 * x).astype(x.dtype), np.copy, inputs=[x], hazards=False)


def test_a_tie_may_go_either_way():
    def last(x):
        return x.shape[1] - 1 - x[:, ::-1].argmax(1)

    check(last, lambda x: x.argmax(1), inputs=[np.float32([[1, 3, 2, 3]])], hazards=False)
    with pytest.raises(AssertionError, match="got 3, expected 1"):
        check(lambda x: np.array([3]), lambda x: x.argmax(1), inputs=[np.float32([[1, 3, 2, 2.99]])])


def drops_the_tail(x, weight):
    return scale(x, weight * (np.arange(len(weight)) < len(weight) // 64 * 64))


def drops_an_odd_element(x, weight):
    return scale(x, weight * (np.arange(len(weight)) < len(weight) // 2 * 2))


def drops_rows(x, weight):
    return scale(x * (np.arange(len(x)) < len(x) // 4 * 4)[:, None], weight)


def reads_densely(values):
    return np.lib.stride_tricks.as_strided(values, strides=np.empty_like(values, order="C").strides)


def keeps_the_first_weight():
    kept = {}
    return lambda x, weight: scale(x, kept.setdefault(weight.shape, weight))


def reuses_its_result():
    kept = {}

    def kernel(x, weight):
        result = kept.setdefault(x.shape, np.empty_like(x))
        result[...] = scale(x, weight)
        return result

    return kernel


def fails_on_call(number, calls):
    return lambda x, weight: scale(x, weight * (next(calls) != number))


@pytest.mark.parametrize(
    ("family", "kernel", "says"),
    [
        (
            "tails",
            drops_the_tail,
            r"67 in place of 128.* all in \[:, 64:67\], and they are all zero.*\n.*the tail",
        ),
        ("tails", drops_an_odd_element, r"all in \[:, 66:67\]"),
        ("tails", drops_rows, r"7 in place of 8.* all in \[4:7, :\]"),
        (
            "long-rows",
            lambda x, w: scale(x, w * (np.arange(len(w)) < 2**16)),
            "65536:65571.*\n.*than a block",
        ),
        ("views", lambda x, w: scale(reads_densely(x), w), "input 0 is a slice.*\n.*the view"),
        ("views", lambda x, w: scale(x, reads_densely(w)), "input 1 is every other"),
        ("weights", lambda x, w: scale(x, w if w.all() else w + 1), "input 1 is near zero"),
        ("weights", lambda x, w: scale(x, w if w[0] * W[0] >= 0 else -w), "input 1 is negated"),
        ("dtypes", lambda x, w: x * w, r"float32 for input 1.*got float32\[8, 128\], expected float16"),
        ("magnitudes", lambda x, w: scale(x.clip(-30, 30), w), "input 0 is large"),
        ("repeats", keeps_the_first_weight(), "a later call with other values"),
        ("repeats", reuses_its_result(), "changed output 0 of the first call"),
        ("repeats", fails_on_call(5, itertools.count()), "call 4 on the same inputs.*\n.*a race"),
    ],
)
def test_each_hazard_finds_what_the_given_inputs_miss(family, kernel, says):
    check(kernel, hazards=False)
    with pytest.raises(AssertionError, match=says):
        check(kernel, hazards=[family])


def test_another_epsilon_shows_on_small_values():
    with pytest.raises(AssertionError, match=r"input 0 is small.*\n.*epsilon"):
        check(lambda x, weight: norm(x, weight, 1e-6), norm)


def test_a_refusal_is_reported_and_an_easier_size_is_tried():
    def needs_eights(kernel):
        def checked(x, weight):
            assert len(weight) % 8 == 0, "multiples of 8 only"
            return kernel(x, weight)

        return checked

    refused = check(needs_eights(scale)).refused
    assert "multiples of 8 only" in refused["a tail: 67 in place of 128"]
    with pytest.raises(AssertionError, match="a tail: 72 in place of 128"):
        check(needs_eights(drops_the_tail))


def test_what_is_no_refusal():
    def crashes(x, weight):
        if not x.flags.c_contiguous:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return scale(x, weight)

    with pytest.raises(AssertionError, match="the kernel raised RuntimeError: CUDA error"):
        check(crashes)
    results = iter([scale(X, W)])
    with pytest.raises(AssertionError, match="the kernel raised StopIteration"):
        check(lambda x, weight: next(results), hazards=["repeats"])
    with pytest.raises(ZeroDivisionError):
        check(lambda x, weight: 1 / 0)


def test_a_case_that_the_reference_cannot_take_is_skipped():
    report = check(drops_the_tail, lambda x, weight: scale(x, weight.reshape(128)))
    assert "the reference raised ValueError" in report.skipped["a tail on the axes of 128"]
    report = check(
        lambda x, v: scale(x, np.sqrt(abs(v))), lambda x, v: scale(x, np.sqrt(v)), inputs=[X, abs(W)]
    )
    assert report.skipped == {"input 1 is negated": "the reference's results are not finite"}


def test_scalars_none_and_a_length_that_follows_the_shape():
    def kernel(x, width, bias, factor):
        return x.sum(-1) * (factor / width)

    report = check(
        kernel, lambda x, _, bias, factor: x.mean(-1) * factor, inputs=[*normal((8, 64)), 64, None, 3.0]
    )
    assert "a tail: 35 in place of 64" in {each.case for each in report.derived}


def test_overwriting_an_input_needs_leave():
    def in_place(x, weight):
        x *= weight
        return x

    with pytest.raises(AssertionError, match=r"overwrote input 0.*overwrites=\[0\]"):
        check(in_place, overwrites=[1])
    before = X.copy()
    check(in_place, overwrites=[0])
    assert np.array_equal(X, before)


def test_a_write_past_an_input():
    def overruns(x, weight):
        np.lib.stride_tricks.as_strided(weight, (len(weight) + 1,))[-1] = 0
        return scale(x, weight)

    with pytest.raises(AssertionError, match="wrote outside input 1"):
        check(overruns)


def test_a_reference_that_writes_in_place():
    def step(weights, gradients, rate=0.01, count=2):
        for weight, gradient in zip(weights[:count], gradients, strict=False):
            weight -= rate * gradient

    inputs = [normal((4, 8), (6,)), [each[::-1] for each in normal((4, 8), (6,))]]
    check(step, step, inputs=inputs)
    with pytest.raises(AssertionError, match=r"input 0\[1\] after the call"):
        check(lambda *lists: step(*lists, count=1), step, inputs=inputs)


def test_indices_stay_valid():
    def store(rows, cache, slots):
        assert len(set(slots)) == len(slots) and slots.max() < len(cache)
        cache[slots] = rows

    report = check(store, store, inputs=[*normal((4, 16), (12, 16)), np.array([11, 0, 5, 2])])
    assert not report.skipped
    assert {"a tail: 3 in place of 4", "a tail: 14 in place of 12"} <= {each.case for each in report.derived}


@pytest.mark.parametrize(
    ("kernel", "says"),
    [
        (lambda x, w: (scale(x, w), x), "gave 2 outputs, and 1 are expected"),
        (lambda x, w: None, "returned None"),
        (lambda x, w: scale(x, w).astype("f4"), r"got float32\[8, 128\], expected float16"),
        (lambda x, w: scale(x, w)[None], r"got float16\[1, 8, 128\]"),
        (lambda x, w: np.where(x == x.max(), np.float16("nan"), scale(x, w)), "1 of them are not finite"),
    ],
)
def test_results_must_have_the_references_form(kernel, says):
    with pytest.raises(AssertionError, match=says):
        check(kernel)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"inputs": None}, "needs inputs"),
        ({"inputs": X}, "must be a list"),
        ({"inputs": [X]}, "the reference raised on your inputs.*weight"),
        ({"reference": 3}, "a function, or a pattern's name"),
        ({"reference": lambda x, w: None}, "nothing to compare"),
        ({"reference": lambda x, w: "x"}, "a result is a str"),
        ({"reference": lambda x, w: x * (np.random.default_rng().random(x.shape) > 0.1)}, "is random"),
        ({"rtol": 1e-3}, "no option 'rtol'"),
        ({"hazards": ["tail"]}, "no hazard 'tail'; there are"),
        ({"overwrites": [2]}, "overwrites must be a list of some of"),
    ],
)
def test_misuse_is_explained(options, says):
    with pytest.raises(FusionscopeError, match=says):
        check(scale, **options)


def test_a_limit_binds_the_given_inputs_and_hazards_still_run(fusion_numerics):
    with pytest.raises(AssertionError, match="within 1 ULP"):
        check(lambda x, w: np.nextafter(np.nextafter(scale(x, w), 9), 9), ulp=1)
    check(lambda x, w: scale(x * 1.01, w), peak_error=0.02)
    with pytest.raises(AssertionError, match="the tail"):
        check(drops_the_tail, peak_error=0.02)
    fusion_numerics.assert_close(norm, pattern="RMSNorm", ulp=8)


def test_bits_are_compared_on_hazards_when_asked(fusion_numerics):
    fusion_numerics.assert_same_bits(scale, drops_the_tail, inputs=[X, W])
    with pytest.raises(AssertionError, match="the tail"):
        fusion_numerics.assert_same_bits(scale, drops_the_tail, inputs=[X, W], hazards=True)


def test_bits_are_compared_in_a_cache_too(fusion_numerics):
    def storing(factor):
        return lambda x, cache: np.copyto(cache, factor * x) or -x

    fusion_numerics.assert_same_bits(storing(1), storing(1), inputs=[X, 0 * X])
    with pytest.raises(AssertionError, match="input 1 after the call"):
        fusion_numerics.assert_same_bits(storing(1), storing(2), inputs=[X, 0 * X])


def test_pytest_shows_the_refusals_of_a_test_that_passes(pytester):
    pytester.makepyfile(
        """
        import numpy as np

        def test_it(fusion_numerics):
            fusion_numerics.assert_close(lambda x: -x.reshape(8), np.negative, inputs=[np.ones(8)])
        """
    )
    pytester.runpytest("-rP").stdout.fnmatch_lines(["refused 'a tail: 7 in place of 8': ValueError*"])


def test_add_rms_norm(fusion_numerics):
    def kernel(x, residual, gamma):
        return norm(x + residual, gamma), x + residual

    fusion_numerics.assert_close(kernel, "Add+RmsNorm", dtype="bfloat16")
    # The sum is [3, 4], whose root mean square is 5 / sqrt(2).
    inputs = [np.float32([[1, 1]]), np.float32([[2, 3]]), np.float32([5, 10])]
    by_hand = np.float32([[3, 8]]) * np.float32(2**0.5), np.float32([[3, 4]])
    fusion_numerics.assert_close(lambda *_: by_hand, "Add+RmsNorm", inputs=inputs, eps=0, hazards=False)
    with pytest.raises(AssertionError, match="output 1"):
        fusion_numerics.assert_close(lambda x, r, gamma: (norm(x + r, gamma), x), "Add+RmsNorm")


class TestLarge:
    @pytest.fixture(autouse=True)
    def offsets_of_15_bits(self, monkeypatch):
        monkeypatch.setattr(large_case, "ELEMENTS", 2**15)

    def test_an_offset_that_wraps(self):
        def wraps(x, weight):
            return norm(x.ravel()[np.arange(x.size) % 2**15].reshape(x.shape), weight)

        assert not check(norm, norm, large=True, hazards=False).skipped
        check(wraps, norm, hazards=False)
        with pytest.raises(AssertionError, match=r"past 2\*\*31 elements, in the rows from.*\n.*int64"):
            check(wraps, norm, large=True, hazards=False)

    def test_too_little_memory_is_said(self, monkeypatch):
        monkeypatch.setattr(memory, "free_bytes", lambda device: 1000)
        with pytest.warns(UserWarning, match="was not checked: it needs .* GiB"):
            assert large_case.NAME in check(scale, large=True, hazards=False).skipped

    @pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the limit")
    def test_a_kernel_that_would_exhaust_memory_is_stopped(self, monkeypatch):
        def greedy(x, weight):
            np.empty(2**30 if len(x) > 8 else 1, np.uint8)
            return scale(x, weight)

        monkeypatch.setattr(memory, "free_bytes", lambda device: 2**28)
        with pytest.warns(UserWarning, match="memory is too small"):
            check(greedy, large=True, hazards=False)
        np.empty(2**30, np.uint8)

    def test_rows_that_depend_on_each_other_are_said(self):
        def running(x, weight):
            return x.cumsum(0)

        with pytest.warns(UserWarning, match="row by row"):
            check(running, running, large=True, hazards=False)
