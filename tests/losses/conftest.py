import pytest
import torch

from asrkit.losses.otc import cuda as otc
from asrkit.losses.transducer.backend import select_backend
from asrkit.losses.transducer.cuda.source import PROGRAM
from tests.kernels.host.build import AS_DRIVER, build_library, offer_as_backend


@pytest.fixture(scope="session")
def stand_in_driver(compiler, nvrtc, tmp_path_factory):
    return build_library(
        tmp_path_factory.mktemp("driver") / "libcuda.so.1",
        *AS_DRIVER,
        programs=[PROGRAM, otc.PROGRAM],
    )


@pytest.fixture(scope="session")
def host_backend(host_library):
    offer_as_backend(host_library)
    return "host"


@pytest.fixture(scope="module", params=["numba", "torch", "host"])
def backend(request):
    return request.getfixturevalue("host_backend") if request.param == "host" else request.param


@pytest.fixture
def repeatable():
    """For tests that compare bits. Otherwise the CUDA kernels add up gradients in any order."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def use_shards(monkeypatch):
    """Call it with a thread count, and the numba back end splits even a tiny batch that way."""
    backend = select_backend(torch.device("cpu"), "numba")
    monkeypatch.setattr(backend, "min_split_work", 1)
    monkeypatch.setattr(backend, "min_shard_work", 1)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
