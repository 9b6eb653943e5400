"""`transducer_loss`, and the checks on its arguments. The kernels trust what passes them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import SupportsFloat

import numpy as np
import torch
from torch import Tensor

from asrkit.kernels.dropout import Dropout
from asrkit.losses.transducer.autograd import FusedLoss, Options, next_labels
from asrkit.losses.transducer.backend import select_backend
from asrkit.losses.transducer.lattice import Lattices
from asrkit.losses.transducer.primitives import ACTIVATIONS
from asrkit.losses.transducer.pruning import choose_band, simple_scores
from asrkit.settings import check_type

MAX_CELLS = 2**31 - 1  # cells and rows are numbered in int32
MAX_DURATION = 2**16
TENSOR_NAMES = "encoded predicted weight bias targets frame_lengths target_lengths"


def transducer_loss(
    encoded: Tensor,
    predicted: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    frame_lengths: Tensor,
    target_lengths: Tensor,
    *,
    activation: str = "relu",
    dropout: float = 0.0,
    fastemit: float = 0.0,
    clamp: float | None = None,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    prune: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """The RNN-T or TDT loss, fused with the joint network: each utterance's NLL, (B,) float32.

    The logits are `linear(dropout(activation(encoded[:, :, None] + predicted[:, None])))`, but
    that tensor is never built. An utterance with no frames gives zero loss and zero gradient.

    Args:
        encoded: (B, T, H), the encoder side, already projected.
        predicted: (B, U + 1, H), the predictor side, already projected.
        weight: (V + 1, H), the output layer. Blank is the last class.
        bias: (V + 1,), the output layer's bias.
        targets: (B, U) token ids below V. Padding may hold anything.
        frame_lengths: (B,), each utterance's frames. Lengths on the host save a device sync.
        target_lengths: (B,), each utterance's tokens.
        activation: "relu", "tanh" or "sigmoid".
        dropout: the joint's dropout probability. `torch.manual_seed` fixes the mask.
        fastemit: FastEmit multiplies label arcs' gradients by `1 + fastemit`, and not the loss.
        clamp: a bound on each entry of an utterance's logit gradient.
        durations: makes it a token-and-duration transducer (TDT), whose arcs move by one of these
            numbers of frames. `weight` and `bias` then have a row for each, after blank's.
        sigma: a TDT's logit under-normalisation, subtracted from each arc's log-probability.
        prune: pruned RNN-T over this many label positions per frame. It is faster and not exact.
        backend: "auto", "cuda", "numba" or "torch".

    Two frames and one label, with three equally likely classes, make two paths of three arcs:

    >>> inputs = torch.zeros(1, 2, 8), torch.zeros(1, 2, 8), torch.zeros(3, 8), torch.zeros(3)
    >>> nll = transducer_loss(*inputs, torch.tensor([[1]]), torch.tensor([2]), torch.tensor([1]))
    >>> round(27 * math.exp(-nll.item()), 4)
    2.0
    """
    tensors = encoded, predicted, weight, bias, targets, frame_lengths, target_lengths
    for name, tensor in zip(TENSOR_NAMES.split(), tensors, strict=True):
        check_type(name, tensor, Tensor, "a tensor")
    check_shapes(encoded, predicted, weight, bias, targets)
    for name, number in {"dropout": dropout, "fastemit": fastemit, "sigma": sigma}.items():
        check_type(name, number, SupportsFloat, "a number")
    check_type("clamp", clamp, SupportsFloat | None, "a number, or None")
    check_type("durations", durations, Iterable | None, "a list of whole numbers, or None")
    check_options(activation, dropout, fastemit, clamp)
    durations = check_durations(durations, sigma, len(weight))
    check_prune(prune, durations)
    sizes = read_lengths(frame_lengths, target_lengths, encoded, targets)
    options = Options(
        backend=select_backend(encoded.device, backend),
        lattices=Lattices(*sizes, durations, sigma),
        compute_dtype=_compute_dtype(weight),
        activation=activation,
        dropout=Dropout.draw(dropout),
        fastemit=fastemit,
        clamp=math.inf if clamp is None else clamp,
    )
    inputs, lattices = [encoded, predicted, weight, bias], options.lattices
    if prune is None or prune >= lattices.states.max() or not lattices.frames.any():
        return FusedLoss.apply(*inputs, targets, options)
    labels, _ = next_labels(targets.to(encoded.device), lattices, len(bias) - 1)
    cast = [tensor.to(options.compute_dtype) for tensor in inputs]
    scores = simple_scores(cast, labels.view(len(targets), -1).long(), lattices, activation)
    with torch.autocast(encoded.device.type, enabled=False):
        band, simple_loss = choose_band(options.backend, scores, lattices, prune)
    return FusedLoss.apply(*inputs, targets, replace(options, band=band)) + simple_loss


def _compute_dtype(weight: Tensor) -> torch.dtype:
    if torch.is_autocast_enabled(weight.device.type):
        return torch.get_autocast_dtype(weight.device.type)
    return weight.dtype if weight.dtype in (torch.bfloat16, torch.float16) else torch.float32


def check_shapes(
    encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor, targets: Tensor
) -> None:
    if encoded.ndim != 3 or 0 in (encoded.shape[0], encoded.shape[2]):
        raise ValueError(f"encoded must be (B, T, H) with B, H > 0, not {tuple(encoded.shape)}")
    batch, _, width = encoded.shape
    if targets.ndim != 2 or len(targets) != batch:
        raise ValueError(f"targets must be (B, U) with B = {batch}, not {tuple(targets.shape)}")
    if weight.ndim != 2 or len(weight) == 0:
        raise ValueError(f"weight must be (V + 1, H), not {tuple(weight.shape)}")
    _check_shape("predicted", predicted, "(B, U + 1, H)", (batch, targets.shape[1] + 1, width))
    _check_shape("weight", weight, "(V + 1, H)", (len(weight), width))
    _check_shape("bias", bias, "(V + 1,)", (len(weight),))
    _check_integers("targets", targets)

    inputs = {"encoded": encoded, "predicted": predicted, "weight": weight, "bias": bias}
    for name, tensor in inputs.items():
        if not tensor.is_floating_point():
            raise ValueError(f"{name} must hold floating-point numbers, not {tensor.dtype}")
        if tensor.device != encoded.device:
            raise ValueError(f"{name} is on {tensor.device}, but encoded is on {encoded.device}")


def check_options(activation: str, dropout: float, fastemit: float, clamp: float | None) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}")
    if not 0 <= fastemit < math.inf:
        raise ValueError(f"fastemit must be finite and at least 0, not {fastemit}")
    if clamp is not None and not clamp > 0:
        raise ValueError(f"clamp must be above 0, or None for no bound, not {clamp}")


def check_durations(durations: Sequence[int] | None, sigma: float, rows: int) -> tuple[int, ...]:
    """The durations as plain integers; none for an ordinary transducer."""
    given = [] if durations is None else list(durations)
    if not 0 <= sigma < math.inf or (sigma and not given):
        raise ValueError(f"sigma must be finite and at least 0, and needs durations, not {sigma}")
    whole = tuple(int(duration) for duration in given)
    in_range = all(0 <= duration <= MAX_DURATION for duration in whole)
    if list(whole) != given or len(set(whole)) < len(whole) or not in_range or whole == (0,):
        raise ValueError(
            f"durations must be different whole numbers from 0 to {MAX_DURATION}, one of them "
            f"above 0, not {given}"
        )
    if rows <= len(whole):
        raise ValueError(f"weight must be (V + 1 + D, H) with D = {len(whole)}, not {rows} rows")
    return whole


def check_prune(prune: int | None, durations: tuple[int, ...]) -> None:
    if prune is not None and (type(prune) is not int or prune < 2):
        raise ValueError(f"prune must be a whole number, 2 or more, or None, not {prune!r}")
    if prune and durations:
        raise ValueError("prune is not offered for a TDT, whose arcs would jump out of the band")


def read_lengths(
    frame_lengths: Tensor, target_lengths: Tensor, encoded: Tensor, targets: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """Each lattice's frames and states, on the host, checked against the padded tensors."""
    frames = _read("frame_lengths", frame_lengths, "T", encoded)
    states = _read("target_lengths", target_lengths, "U", targets) + 1
    if (count := frames @ states) > MAX_CELLS:
        raise ValueError(f"the batch has {count} cells, over the limit of {MAX_CELLS}: split it")
    return frames, states


def _read(name: str, lengths: Tensor, axis: str, padded: Tensor) -> np.ndarray:
    batch, limit = padded.shape[:2]
    _check_shape(name, lengths, "(B,)", (batch,))
    _check_integers(name, lengths)
    values = lengths.tolist()
    for b, length in enumerate(values):
        if not 0 <= length <= limit:
            raise ValueError(f"{name}[{b}] is {length}, but must be from 0 to {axis} = {limit}")
    return np.array(values, dtype=np.int64)


def _check_shape(name: str, tensor: Tensor, axes: str, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must be {axes} = {shape}, not {tuple(tensor.shape)}")


def _check_integers(name: str, tensor: Tensor) -> None:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise ValueError(f"{name} must hold integers, not {tensor.dtype}")
