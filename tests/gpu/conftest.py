"""These tests need only torch, numpy and pytest. With no GPU they run the kernels' CPU build."""

import shutil

import pytest
import torch

from tests.kernels.host.build import (
    HostLauncher,
    kernels_on_the_cpu,
    offer_as_backend,
    shared_library,
)


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def host_library():
    if not shutil.which("g++"):
        pytest.skip("it needs a GPU, or g++ to build the CUDA kernels for the CPU")
    return shared_library()


@pytest.fixture(scope="session")
def backend(device):
    if device.type == "cuda":
        return "cuda"
    offer_as_backend(host_library())
    return "host"


@pytest.fixture
def kernels(device):
    """The encoder's and CTC's kernels work on `device`."""
    if device.type == "cuda":
        yield
        return
    library = host_library()
    with kernels_on_the_cpu(lambda _: HostLauncher(library)):
        yield
