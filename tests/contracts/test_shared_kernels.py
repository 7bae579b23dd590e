"""The right and wrong kernels of the outside data, read where they lie."""

import runpy

import pytest

from pytest_fusionscope.contracts import assert_close

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def shared(outside_data):
    return runpy.run_path(str(outside_data("cases/kernels") / "wrong_kernels.py"))


def both_ways(shared, dtype):
    x, weight = shared["draw"]((8, 256), (256,))
    inputs = [each.to(getattr(torch, dtype)) for each in (x, 1 + weight / 4)]
    return [("RMSNorm", {"dtype": dtype}), (shared["rms_norm"], {"inputs": inputs})]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_right_norms_pass(shared, dtype):
    for kernel in shared["RIGHT_NORMS"]:
        for reference, options in both_ways(shared, dtype):
            report = assert_close(kernel, reference, device="cpu", **options)
            assert bool(report.refused) == (kernel.__name__ == "refuses_views")
            assert not report.skipped


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_wrong_norms_fail_for_their_own_reason(shared, dtype):
    reasons = {
        "tail_reads_next_row": "suggests the tail",
        "ignores_strides": "suggests the view",
        "guesses_one_plus_weight": "input 1 is near zero",
        "overwrites_its_input": "overwrote input 0",
        "loses_a_store_now_and_then": "they are all zero",
    }
    for kernel in shared["WRONG_NORMS"]:
        for reference, options in both_ways(shared, dtype):
            with pytest.raises(AssertionError, match=reasons.get(kernel.__name__, "case")):
                assert_close(kernel, reference, device="cpu", **options)


def test_wrong_pairs_fail_and_their_references_pass(shared):
    for kernel, reference, inputs in shared["WRONG_AGAINST"]:
        assert_close(reference, reference, inputs=inputs, device="cpu")
        with pytest.raises(AssertionError, match="case 'your inputs'"):
            assert_close(kernel, reference, inputs=inputs, device="cpu")


def test_right_norms_have_right_gradients(shared):
    for kernel in shared["RIGHT_NORMS"]:
        assert_close(kernel, shared["rms_norm"], inputs=shared["draw"]((8, 256), (256,), grad=True))
