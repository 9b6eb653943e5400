"""Choosing a back end, and trying it before training relies on it."""

import logging
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from asrkit.errors import UserError, did_you_mean, first_line
from asrkit.losses import driver
from asrkit.losses.cells import Cells, Lattices, upload
from asrkit.losses.dropout import Dropout
from asrkit.losses.primitives import ACTIVATIONS, Backend, Joint
from asrkit.losses.torch_backend import TorchBackend

logger = logging.getLogger(__name__)

# Relative L2. Wide enough for TF32 products, which magnify a last-bit difference in their inputs.
TRIAL_TOLERANCE = 1e-3


def _load_numba(device: torch.device) -> Backend:
    from asrkit.losses.numba_backend import NumbaBackend

    return NumbaBackend(device)


_LOADERS: dict[str, Callable[[torch.device], Backend]] = {
    "numba": _load_numba,
    "torch": TorchBackend,
}
_FIRST_CHOICE = {"cpu": "numba"}  # by device type; any other uses torch


def select_backend(device: torch.device, name: str = "auto") -> Backend:
    """A back end that has passed its trial on `device`, the same object at every call.

    "auto" falls back to torch with one warning. A back end asked for by name raises instead.
    """
    names = ["auto", *_LOADERS]
    if name not in names:
        raise UserError(
            f"There is no transducer loss back end {name!r}. "
            f"Choose from {', '.join(names)}.{did_you_mean(str(name), names)}"
        )
    device = torch.empty(0, device=device).device  # "cuda" and "cuda:0" are one device
    return _best_backend(device) if name == "auto" else _named_backend(device, name)


@cache
def _best_backend(device: torch.device) -> Backend:
    name = _FIRST_CHOICE.get(device.type, "torch")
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
        backend = _LOADERS[name](device)
        if not isinstance(backend, TorchBackend):
            _compare_with_torch(backend, device)
    except Exception as error:  # compilers and drivers fail with errors of every kind
        raise UserError(
            f"The transducer loss cannot start: {_describe_failure(name, device, error)}. "
            "Choose the back end auto or torch."
        ) from error
    return backend


def _describe_failure(name: str, device: torch.device, error: BaseException) -> str:
    return f"the {name} back end failed on {device} ({type(error).__name__}: {first_line(error)})"


def _compare_with_torch(backend: Backend, device: torch.device) -> None:
    for activation in ACTIVATIONS:
        with torch.autocast(device.type, enabled=False):
            actual = _trial(backend, device, activation)
            expected = _trial(TorchBackend(device), device, activation)
        for name, value in expected.items():
            error = float((actual[name] - value).norm() / value.norm())
            if not error <= TRIAL_TOLERANCE:
                raise ArithmeticError(f"its {name} differs from torch's by {error:.1e}")


def _trial(backend: Backend, device: torch.device, activation: str) -> dict[str, Tensor]:
    """Both passes on a tiny batch. Its odd widths reach vector loops and their remainders."""
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Tensor:
        return upload(random.standard_normal(shape, dtype=np.float32), device)

    batch, frames, states, width, classes = 3, 5, 4, 83, 71
    lattices = Lattices(frames=np.array([5, 1, 3]), states=np.array([3, 4, 1]))
    tokens = random.integers(classes - 1, size=(batch, states), dtype=np.int32)
    tokens[np.arange(batch), lattices.states - 1] = classes - 1
    labels = upload(tokens, device).flatten()
    cells = Cells.pack(lattices, frames, states, device)
    sides = normal(batch * frames, width), normal(batch * states, width)
    joint = Joint(*sides, normal(classes, width) / 8, normal(classes), activation, Dropout(0.2, 1))

    scores = driver.score_cells(backend, joint, cells, labels)
    losses, flows = backend.lattice(scores, lattices)
    kept = torch.arange(len(cells), device=device)
    gradients = driver.backpropagate(
        backend, joint, cells, labels, scores, flows, kept, grad_losses=normal(batch), clamp=0.5
    )
    return {"loss": losses} | {f"{k} gradient": v for k, v in gradients._asdict().items()}
