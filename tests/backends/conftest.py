import pytest


@pytest.fixture
def npu():
    """The stand-ins, as `torch_npu` holds them."""
    torch = pytest.importorskip("torch")
    import pytest_fusionscope.backends.ascend.stand_ins  # noqa: F401

    torch.manual_seed(0)
    return torch.ops.npu


@pytest.fixture
def same_in_training():
    """Checks that two functions give the same results and gradients, on random inputs of the given shapes."""
    torch = pytest.importorskip("torch")

    def check(fused, plain, *shapes):
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        ours, expected = fused(*inputs), plain(*inputs)
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-4)
        grad = torch.randn_like(expected)
        ours, expected = (torch.autograd.grad(result, inputs, grad) for result in (ours, expected))
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-4)

    return check
