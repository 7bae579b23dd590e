import pytest


@pytest.fixture
def one_thread():
    """These tensors are small, and the other workers need the cores."""
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
