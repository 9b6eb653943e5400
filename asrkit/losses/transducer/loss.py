"""The joint network and the transducer loss in one differentiable function."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from asrkit.losses.transducer.arguments import (
    check_durations,
    check_options,
    check_prune,
    check_shapes,
    read_lengths,
)
from asrkit.losses.transducer.autograd import FusedLoss, Options, next_labels
from asrkit.losses.transducer.backend import select_backend
from asrkit.losses.transducer.dropout import Dropout
from asrkit.losses.transducer.lattice import Lattices
from asrkit.losses.transducer.pruning import follow_guide, guide_scores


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
    """Each utterance's exact negative log-likelihood, (B,) float32.

    The logits are `linear(dropout(activation(encoded[:, :, None] + predicted[:, None])))`, but
    that tensor is never built. An utterance with no frames gives zero loss and zero gradient.

    Args:
        encoded: (B, T, H), the encoder side, already projected.
        predicted: (B, U + 1, H), the predictor side, already projected.
        weight: (V + 1, H), the output layer. Blank is the last class.
        bias: (V + 1,).
        targets: (B, U) token ids below V. Padding may hold anything.
        frame_lengths: (B,). Lengths on the host save a wait for the device.
        target_lengths: (B,).
        activation: "relu", "tanh" or "sigmoid".
        dropout: the share of hidden units dropped. `torch.manual_seed` fixes the mask.
        fastemit: multiplies the gradient of label arcs by `1 + fastemit`. The loss is unchanged.
        clamp: a bound on each entry of an utterance's logit gradient.
        durations: makes it a token-and-duration transducer (TDT), whose arcs move by one of these
            numbers of frames. `weight` and `bias` then have a row for each, after blank's.
        sigma: taken from the log-probability of each of a TDT's arcs, to favour long durations.
        prune: sums only over a band of so many states a frame, which is faster and not exact.
        backend: "auto", "cuda", "numba" or "torch".

    Two frames and one label, with three equally likely classes, make two paths of three arcs:

    >>> inputs = torch.zeros(1, 2, 8), torch.zeros(1, 2, 8), torch.zeros(3, 8), torch.zeros(3)
    >>> nll = transducer_loss(*inputs, torch.tensor([[1]]), torch.tensor([2]), torch.tensor([1]))
    >>> round(27 * math.exp(-nll.item()), 4)
    2.0
    """
    check_shapes(encoded, predicted, weight, bias, targets)
    check_options(activation, dropout, fastemit, clamp)
    durations = check_durations(durations, sigma, len(weight))
    check_prune(prune, durations)
    sizes = read_lengths(frame_lengths, target_lengths, encoded, targets)
    options = Options(
        backend=select_backend(encoded.device, backend),
        lattices=Lattices(*sizes, durations, sigma),
        product_type=_product_type(weight),
        activation=activation,
        dropout=Dropout.draw(dropout),
        fastemit=fastemit,
        clamp=math.inf if clamp is None else clamp,
    )
    inputs, lattices = [encoded, predicted, weight, bias], options.lattices
    if prune is None or prune >= lattices.states.max() or not lattices.frames.any():
        return FusedLoss.apply(*inputs, targets, options)
    labels, _ = next_labels(targets.to(encoded.device), lattices, len(bias) - 1)
    same_type = [tensor.to(options.product_type) for tensor in inputs]
    scores = guide_scores(same_type, labels.view(len(targets), -1).long(), lattices, activation)
    with torch.autocast(encoded.device.type, enabled=False):
        band, of_guide = follow_guide(options.backend, scores, lattices, prune)
    return FusedLoss.apply(*inputs, targets, replace(options, band=band)) + of_guide


def _product_type(weight: Tensor) -> torch.dtype:
    if torch.is_autocast_enabled(weight.device.type):
        return torch.get_autocast_dtype(weight.device.type)
    return weight.dtype if weight.dtype in (torch.bfloat16, torch.float16) else torch.float32
