"""These tests need only torch, numpy and pytest. With no GPU they run the kernels' CPU build."""

import shutil

import pytest
import torch

from tests.losses.host.build import build_library, offer_as_backend


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def backend(device, tmp_path_factory):
    if device.type == "cuda":
        return "cuda"
    if not shutil.which("g++"):
        pytest.skip("it needs a GPU, or g++ to build the CUDA kernels for the CPU")
    offer_as_backend(build_library(tmp_path_factory.mktemp("host") / "kernels.so"))
    return "host"
