import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Tiny tensors gain nothing from more, and spinning threads lose much on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def card(monkeypatch):
    """Where there is none, Triton's interpreter stands in."""
    packed = pytest.importorskip("forerun.train.kernels.packed")
    from tests.support.gpu import interpreted_backend

    torch.manual_seed(0)
    if not torch.cuda.is_available():
        device = interpreted_backend().device
        monkeypatch.setattr(packed, "current_device", lambda: device)
