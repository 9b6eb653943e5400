"""A back end's self-test: compare it with the torch one on a batch that runs every kernel."""

import numpy as np
import torch
from torch import Tensor

from asrkit.kernels.dropout import Dropout
from asrkit.kernels.launcher import upload
from asrkit.kernels.tf32 import allow_tf32
from asrkit.losses.transducer.autograd import FusedLoss, Options
from asrkit.losses.transducer.lattice import Lattices
from asrkit.losses.transducer.primitives import Backend
from asrkit.losses.transducer.pytorch.backend import TorchBackend

# Relative L2 errors. 16-bit products magnify a last-bit difference in their inputs.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
VARIANTS = (("relu", ()), ("tanh", (0, 1, 3)), ("sigmoid", ()))  # activation, durations
RESULTS = ("loss", "encoded gradient", "predicted gradient", "weight gradient", "bias gradient")


def compare_with_torch(backend: Backend, device: torch.device) -> None:
    """Raise if `backend` fails or disagrees. The caller's grad mode and RNG state play no part."""
    for dtype in backend.self_test_dtypes:
        for variant in VARIANTS:
            with torch.inference_mode(False), torch.enable_grad(), allow_tf32(False):
                actual = _both_passes(backend, device, dtype, *variant)
                expected = _both_passes(TorchBackend(device), device, dtype, *variant)
            for name, ours, theirs in zip(RESULTS, actual, expected, strict=True):
                error = float((ours - theirs).norm() / theirs.norm())
                if not error <= TOLERANCES[dtype]:
                    raise ArithmeticError(f"its {name} differs from torch's by {error:.1e}")


def _both_passes(
    backend: Backend,
    device: torch.device,
    dtype: torch.dtype,
    activation: str,
    durations: tuple[int, ...],
) -> tuple[Tensor, ...]:
    """The losses and gradients of a tiny batch, whose odd widths reach each loop's remainder."""
    random = np.random.default_rng(0)

    def normal(*shape: int, deviation: float = 1.0) -> Tensor:
        return upload(random.normal(0, deviation, shape).astype(np.float32), device)

    batch, frames, labels, width, vocabulary = 3, 5, 3, 83, 70
    classes = vocabulary + 1 + len(durations)
    sides = normal(batch, frames, width), normal(batch, labels + 1, width)
    layer = normal(classes, width, deviation=0.125), normal(classes)
    inputs = [tensor.requires_grad_() for tensor in (*sides, *layer)]
    targets = upload(random.integers(vocabulary, size=(batch, labels)), device)
    lattices = Lattices(np.array([5, 1, 3]), np.array([3, 4, 1]), durations, 0.02 * len(durations))
    options = Options(backend, lattices, dtype, activation, Dropout(0.2, 1), fastemit=0, clamp=0.5)
    losses = FusedLoss.apply(*inputs, targets, options)
    return losses.detach(), *torch.autograd.grad(losses, inputs, normal(batch))
