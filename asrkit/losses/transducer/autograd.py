"""The joint and the loss as one node of autograd's graph, on a back end already chosen."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from asrkit.losses.transducer import driver
from asrkit.losses.transducer.dropout import Dropout
from asrkit.losses.transducer.lattice import Cells, Lattices, upload
from asrkit.losses.transducer.primitives import LABEL, Backend, Joint


@dataclass(frozen=True)
class Options:
    """What the forward pass decides and the backward pass must follow."""

    backend: Backend
    lattices: Lattices
    product_type: torch.dtype
    activation: str
    dropout: Dropout
    fastemit: float
    clamp: float
    band: Tensor | None = None  # the numbers of the only cells that paths may visit

    def joint(self, encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor) -> Joint:
        alignment, num_durations = self.backend.alignment, len(self.lattices.durations)
        return Joint(
            _aligned(encoded.detach().float().flatten(0, 1), alignment, axes=1),
            _aligned(predicted.detach().float().flatten(0, 1), alignment, axes=1),
            _aligned(weight.detach().to(self.product_type), alignment, axes=2),
            _aligned(bias.detach().to(self.product_type), alignment, axes=1),
            self.activation,
            self.dropout,
            blank=len(bias) - 1 - num_durations,
            num_durations=num_durations,
        )


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        encoded: Tensor,
        predicted: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Tensor,
        options: Options,
    ) -> Tensor:
        device, lattices = encoded.device, options.lattices
        with torch.autocast(device.type, enabled=False):
            joint = options.joint(encoded, predicted, weight, bias)
            cells = Cells.pack(lattices, encoded.shape[1], predicted.shape[1], device)
            labels, bad_ids = next_labels(targets.to(device), lattices, joint.blank)
            scores = driver.score_band(options.backend, joint, cells, labels, options.band)
            losses, flows = options.backend.lattice(scores, lattices)

        # The step's one wait for the device, which the check of the ids shares.
        keep = driver.needs_gradient(flows)
        num_kept, num_bad = torch.stack([keep.count_nonzero(), bad_ids.count_nonzero()]).tolist()
        if num_bad:
            b, u = bad_ids.nonzero()[0].tolist()
            raise ValueError(
                f"targets[{b}, {u}] is {int(targets[b, u])}, but token ids must be "
                f"from 0 to {joint.blank - 1} ({joint.blank} is blank)"
            )
        kept = keep.nonzero_static(size=num_kept).flatten()
        # One at a time, so that each is freed before the next is copied.
        scores = scores.index_select(0, kept)
        flows = flows.index_select(0, kept)
        cells = cells.select(kept)
        if options.fastemit:
            flows[:, LABEL] *= 1 + options.fastemit

        ctx.options = replace(options, band=None)
        by_cell = cells.frames, cells.states, labels.index_select(0, cells.states), scores, flows
        ctx.save_for_backward(encoded, predicted, weight, bias, *by_cell)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, frames, states, labels, scores, flows = ctx.saved_tensors
        options: Options = ctx.options
        with torch.autocast(grad_losses.device.type, enabled=False):
            gradients = driver.backpropagate(
                options.backend,
                options.joint(*inputs),
                Cells(frames, states),
                labels,
                scores,
                flows,
                grad_losses=grad_losses,
                clamp=options.clamp,
            )
        (encoded, predicted, _, _), (classes, width) = inputs, inputs[2].shape
        return (
            gradients.encoded[:, :width].reshape_as(encoded),
            gradients.predicted[:, :width].reshape_as(predicted),
            gradients.weight[:classes, :width],
            gradients.bias[:classes],
            None,
            None,
        )


def _aligned(tensor: Tensor, alignment: int, *, axes: int) -> Tensor:
    """Contiguous, with its last `axes` axes padded by zeros to multiples of `alignment`."""
    padding = [n for size in tensor.shape[: -axes - 1 : -1] for n in (0, -size % alignment)]
    if any(padding):
        return pad(tensor, padding).contiguous()
    # A view can start anywhere in its storage, and a vector load cannot.
    is_ready = tensor.is_contiguous() and tensor.storage_offset() % alignment == 0
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


def next_labels(targets: Tensor, lattices: Lattices, blank: int) -> tuple[Tensor, Tensor]:
    """Each state's next token (B * (U + 1),), and (B, U) where `targets` holds a bad id.

    Blank stands in for bad ids and for padding, so every label is safe to index with.
    """
    in_use = upload(np.arange(1, targets.shape[1] + 1) < lattices.states[:, None], targets.device)
    targets = targets.long()
    in_range = (targets >= 0) & (targets < blank)
    labels = pad(torch.where(in_use & in_range, targets, blank), (0, 1), value=blank)
    return labels.int().flatten(), in_use & ~in_range
