"""The joint network and the transducer loss in one differentiable function."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from asrkit.losses import driver
from asrkit.losses.arguments import check_options, check_shapes, read_lengths
from asrkit.losses.backends import select_backend
from asrkit.losses.cells import Cells, Lattices, upload
from asrkit.losses.dropout import Dropout
from asrkit.losses.primitives import LABEL, Backend, Joint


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
        backend: "auto", "numba" or "torch".

    Two frames and one label, with three equally likely classes, make two paths of three arcs:

    >>> inputs = torch.zeros(1, 2, 8), torch.zeros(1, 2, 8), torch.zeros(3, 8), torch.zeros(3)
    >>> nll = transducer_loss(*inputs, torch.tensor([[1]]), torch.tensor([2]), torch.tensor([1]))
    >>> round(27 * math.exp(-nll.item()), 4)
    2.0
    """
    check_shapes(encoded, predicted, weight, bias, targets)
    check_options(activation, dropout, fastemit, clamp)
    options = _Options(
        backend=select_backend(encoded.device, backend),
        lattices=read_lengths(frame_lengths, target_lengths, encoded, targets),
        product_type=_product_type(weight),
        activation=activation,
        dropout=Dropout.draw(dropout),
        fastemit=fastemit,
        clamp=math.inf if clamp is None else clamp,
    )
    return _FusedLoss.apply(encoded, predicted, weight, bias, targets, options)


@dataclass(frozen=True)
class _Options:
    """What the forward pass decides and the backward pass must follow."""

    backend: Backend
    lattices: Lattices
    product_type: torch.dtype
    activation: str
    dropout: Dropout
    fastemit: float
    clamp: float

    def joint(self, encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor) -> Joint:
        return Joint(
            encoded.detach().float().contiguous().flatten(0, 1),
            predicted.detach().float().contiguous().flatten(0, 1),
            weight.detach().to(self.product_type).contiguous(),
            bias.detach().to(self.product_type).contiguous(),
            self.activation,
            self.dropout,
        )


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        encoded: Tensor,
        predicted: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Tensor,
        options: _Options,
    ) -> Tensor:
        device, lattices, blank = encoded.device, options.lattices, len(bias) - 1
        with torch.autocast(device.type, enabled=False):
            joint = options.joint(encoded, predicted, weight, bias)
            cells = Cells.pack(lattices, encoded.shape[1], predicted.shape[1], device)
            labels, bad_ids = _next_labels(targets.to(device), lattices, blank)
            scores = driver.score_cells(options.backend, joint, cells, labels)
            losses, flows = options.backend.lattice(scores, lattices)

        # The step's one wait for the device, which the check of the ids shares.
        keep = driver.needs_gradient(flows)
        num_kept, num_bad = torch.stack([keep.count_nonzero(), bad_ids.count_nonzero()]).tolist()
        if num_bad:
            b, u = bad_ids.nonzero()[0].tolist()
            raise ValueError(
                f"targets[{b}, {u}] is {int(targets[b, u])}, but token ids must be "
                f"from 0 to {blank - 1} ({blank} is blank)"
            )
        kept = keep.nonzero_static(size=num_kept).flatten()
        if options.fastemit:
            flows[:, LABEL] *= 1 + options.fastemit

        ctx.options = options
        ctx.save_for_backward(
            encoded, predicted, weight, bias,
            cells.frames, cells.states, labels, scores, flows, kept,
        )  # fmt: skip
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, frames, states, labels, scores, flows, kept = ctx.saved_tensors
        options: _Options = ctx.options
        with torch.autocast(grad_losses.device.type, enabled=False):
            gradients = driver.backpropagate(
                options.backend,
                options.joint(*inputs),
                Cells(frames, states),
                labels,
                scores,
                flows,
                kept,
                grad_losses=grad_losses,
                clamp=options.clamp,
            )
        return *(grad.view_as(x) for grad, x in zip(gradients, inputs, strict=True)), None, None


def _product_type(weight: Tensor) -> torch.dtype:
    if torch.is_autocast_enabled(weight.device.type):
        return torch.get_autocast_dtype(weight.device.type)
    return weight.dtype if weight.dtype in (torch.bfloat16, torch.float16) else torch.float32


def _next_labels(targets: Tensor, lattices: Lattices, blank: int) -> tuple[Tensor, Tensor]:
    """Each state's next token (B * (U + 1),), and (B, U) where `targets` holds a bad id.

    Blank stands in for bad ids and for padding, so every label is safe to index with.
    """
    in_use = upload(np.arange(1, targets.shape[1] + 1) < lattices.states[:, None], targets.device)
    targets = targets.long()
    in_range = (targets >= 0) & (targets < blank)
    labels = pad(torch.where(in_use & in_range, targets, blank), (0, 1), value=blank)
    return labels.int().flatten(), in_use & ~in_range
