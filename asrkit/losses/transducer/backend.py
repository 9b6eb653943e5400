"""Select a back end, and run its self-test before training relies on it."""

import logging
from collections.abc import Callable
from functools import cache

import torch

from asrkit.errors import UserError, did_you_mean, first_line
from asrkit.kernels.launcher import launcher
from asrkit.losses.transducer.cuda.backend import CudaBackend
from asrkit.losses.transducer.cuda.source import PROGRAM
from asrkit.losses.transducer.primitives import Backend
from asrkit.losses.transducer.pytorch.backend import TorchBackend
from asrkit.losses.transducer.self_test import compare_with_torch

logger = logging.getLogger(__name__)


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
PREFERRED = {"cpu": "numba", "cuda": "cuda"}  # by device type; any other uses torch


def select_backend(device: torch.device, name: str = "auto") -> Backend:
    """A back end that has passed its self-test on `device`, the same object at every call.

    "auto" falls back to torch with one warning. A back end asked for by name raises instead.
    """
    names = ["auto", *LOADERS]
    if name not in names:
        raise UserError(
            f"There is no transducer loss back end {name!r}. "
            f"Choose from {', '.join(names)}.{did_you_mean(str(name), names)}"
        )
    device = torch.empty(0, device=device).device  # "cuda" and "cuda:0" are one device
    return _best_backend(device) if name == "auto" else _named_backend(device, name)


@cache
def _best_backend(device: torch.device) -> Backend:
    name = PREFERRED.get(device.type, "torch")
    try:
        return _named_backend(device, name)
    except UserError as error:
        fallback = TorchBackend(device)
        fallback.fallback_reason = _describe_failure(name, device, error.__cause__ or error)
        logger.warning(
            "The transducer loss will use its slower torch back end: %s.", fallback.fallback_reason
        )
        return fallback


@cache
def _named_backend(device: torch.device, name: str) -> Backend:
    try:
        backend = LOADERS[name](device)
        if not isinstance(backend, TorchBackend):
            compare_with_torch(backend, device)
    except Exception as error:  # compilers and drivers fail with errors of every kind
        raise UserError(
            f"The transducer loss cannot start: {_describe_failure(name, device, error)}. "
            "Choose the back end auto or torch."
        ) from error
    return backend


def _describe_failure(name: str, device: torch.device, error: BaseException) -> str:
    return f"the {name} back end failed on {device} ({type(error).__name__}: {first_line(error)})"
