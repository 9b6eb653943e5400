import pytest
import torch

from asrkit.losses.backends import select_backend


@pytest.fixture(scope="module", params=["numba", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def use_lanes(monkeypatch):
    """Call it with a thread count, and the numba back end splits even a tiny batch that way."""
    backend = select_backend(torch.device("cpu"), "numba")
    monkeypatch.setattr(backend, "min_split_work", 1)
    monkeypatch.setattr(backend, "min_lane_work", 1)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
