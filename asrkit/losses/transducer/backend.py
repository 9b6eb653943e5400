"""The transducer loss's back ends."""

from collections.abc import Callable

import torch

from asrkit.kernels.launcher import launcher
from asrkit.losses.backends import Selector
from asrkit.losses.transducer.cuda.backend import CudaBackend
from asrkit.losses.transducer.cuda.source import PROGRAM
from asrkit.losses.transducer.primitives import Backend
from asrkit.losses.transducer.pytorch.backend import TorchBackend
from asrkit.losses.transducer.self_test import compare_with_torch


def _load_cuda(device: torch.device) -> Backend:
    return CudaBackend(launcher(PROGRAM, device))


def _load_numba(device: torch.device) -> Backend:
    from asrkit.losses.transducer.cpu.backend import NumbaBackend

    return NumbaBackend(device)


LOADERS: dict[str, Callable[[torch.device], Backend]] = {
    "cuda": _load_cuda,
    "numba": _load_numba,
    "torch": TorchBackend,
}
select_backend = Selector("transducer loss", LOADERS, compare_with_torch)
