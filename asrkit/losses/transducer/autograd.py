"""The fused loss's two passes: chunks and matrix products around a back end's primitives."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from asrkit.kernels.dropout import Dropout
from asrkit.kernels.launcher import upload
from asrkit.losses.transducer.lattice import Cells, Lattices
from asrkit.losses.transducer.primitives import BLANK, LABEL, NUM_SCORES, Backend, Gradients, Joint
from asrkit.nn.cpu.products import onednn_linear, weight_gradient
from asrkit.nn.dispatch import takes_onednn

# Paths visit most cells so rarely that their gradient is far below float32 rounding.
MIN_OCCUPANCY = 1e-8
# The log-probability of pruned arcs is finite, as the torch back end's lattice needs.
OUTSIDE_BAND = -10_000.0


@dataclass(frozen=True)
class Options:
    """What the forward pass decides and the backward pass must follow."""

    backend: Backend
    lattices: Lattices
    compute_dtype: torch.dtype
    activation: str
    dropout: Dropout
    fastemit: float
    clamp: float
    band: Tensor | None = None  # in the pruned loss, the indices of the cells that paths may visit

    def joint(self, encoded: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor) -> Joint:
        alignment, num_durations = self.backend.alignment, len(self.lattices.durations)
        return Joint(
            _aligned(encoded.detach().float().flatten(0, 1), alignment, axes=1),
            _aligned(predicted.detach().float().flatten(0, 1), alignment, axes=1),
            _aligned(weight.detach().to(self.compute_dtype), alignment, axes=2),
            _aligned(bias.detach().to(self.compute_dtype), alignment, axes=1),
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
            scores = score_band(options.backend, joint, cells, labels, options.band)
            losses, posteriors = options.backend.lattice(scores, lattices)

        # This is the step's one device sync, so the check of the token ids shares it.
        keep = needs_gradient(posteriors)
        num_kept, num_bad = torch.stack([keep.count_nonzero(), bad_ids.count_nonzero()]).tolist()
        if num_bad:
            b, u = bad_ids.nonzero()[0].tolist()
            raise ValueError(
                f"targets[{b}, {u}] is {int(targets[b, u])}, but token ids must be "
                f"from 0 to {joint.blank - 1} ({joint.blank} is blank)"
            )
        kept = keep.nonzero_static(size=num_kept).flatten()
        # Selecting one tensor at a time frees each before the next is copied.
        scores = scores.index_select(0, kept)
        posteriors = posteriors.index_select(0, kept)
        cells = cells.select(kept)
        if options.fastemit:
            posteriors[:, LABEL] *= 1 + options.fastemit

        ctx.options = replace(options, band=None)
        labels = labels.index_select(0, cells.states)
        by_cell = cells.frames, cells.states, labels, scores, posteriors
        ctx.save_for_backward(encoded, predicted, weight, bias, *by_cell)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, frames, states, labels, scores, posteriors = ctx.saved_tensors
        options: Options = ctx.options
        with torch.autocast(grad_losses.device.type, enabled=False):
            gradients = backpropagate(
                options.backend,
                options.joint(*inputs),
                Cells(frames, states),
                labels,
                scores,
                posteriors,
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


def score_band(
    backend: Backend, joint: Joint, cells: Cells, labels: Tensor, band: Tensor | None
) -> Tensor:
    """The scores of all cells. Those outside `band` are not computed. `labels` is by state."""
    chosen = cells if band is None else cells.select(band)
    scores = score_cells(backend, joint, chosen, labels.index_select(0, chosen.states))
    if band is None:
        return scores
    return scores.new_full((len(cells), NUM_SCORES), OUTSIDE_BAND).index_copy_(0, band, scores)


def score_cells(backend: Backend, joint: Joint, cells: Cells, labels: Tensor) -> Tensor:
    """The forward pass. `labels` (N,) holds each cell's next token."""
    scores = joint.encoded.new_empty(len(cells), NUM_SCORES + joint.num_durations)

    def score_shard(shard: slice) -> None:
        for span, hidden, logits in _chunks(backend, joint, shard):
            _compute_logits(backend, joint, cells[span], hidden, logits)
            backend.score(joint, logits, labels[span], scores[span])

    cuts = _even_cuts(len(cells), backend.count_shards(joint, len(cells)))
    backend.run_shards(score_shard, _spans(cuts))
    return scores


def needs_gradient(posteriors: Tensor) -> Tensor:
    """(N,) bool. A NaN occupancy counts, or a diverged batch would get a finite gradient."""
    return ~(posteriors[:, BLANK] + posteriors[:, LABEL] < MIN_OCCUPANCY)


def backpropagate(
    backend: Backend,
    joint: Joint,
    cells: Cells,
    labels: Tensor,
    scores: Tensor,
    posteriors: Tensor,
    *,
    grad_losses: Tensor,
    clamp: float,
) -> Gradients:
    """The backward pass, over the cells that need a gradient, whose logits it recomputes."""
    # A GradScaler's factor would overflow fp16 logit gradients, so it multiplies the float32 sums.
    deferred_scale = grad_losses.abs().max().clamp(min=1)
    states_each = len(joint.predicted) // len(grad_losses)
    scales = (grad_losses / deferred_scale).index_select(0, cells.states // states_each)
    grad_encoded = torch.zeros_like(joint.encoded)  # all shards add to it, in different rows

    def backpropagate_shard(shard: slice) -> tuple[Tensor, ...]:
        unshared = joint.predicted, joint.weight, joint.bias
        zeros = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in unshared]
        sums = Gradients(grad_encoded, *zeros)
        for span, hidden, logits in _chunks(backend, joint, shard):
            chunk = cells[span]
            _compute_logits(backend, joint, chunk, hidden, logits)
            by_cell = labels[span], scores[span], posteriors[span], scales[span]
            backend.softmax_gradient(joint, logits, *by_cell, clamp)
            grad_logits = logits
            sums.bias.add_(_sum_rows(grad_logits))
            if takes_onednn(hidden, joint.weight):
                sums.weight.add_(weight_gradient(grad_logits, hidden))
                grad_hidden = onednn_linear(grad_logits, joint.weight.T)
            else:
                _add_product(sums.weight, grad_logits.T, hidden)
                grad_hidden = torch.mm(grad_logits, joint.weight, out=hidden)
            backend.scatter(joint, chunk, grad_hidden, sums)
        return sums[1:]

    cuts = _even_cuts(len(cells), backend.count_shards(joint, len(cells)))
    # Each cut moves back to the first cell of its frame, so that no frame is in two shards.
    cuts[1:-1] = [int(torch.searchsorted(cells.frames, cells.frames[cut])) for cut in cuts[1:-1]]
    by_shard = backend.run_shards(backpropagate_shard, _spans(cuts))
    totals = [reduce(Tensor.add_, sums) for sums in zip(*by_shard, strict=True)]
    return Gradients(*(total.mul_(deferred_scale) for total in (grad_encoded, *totals)))


def _compute_logits(
    backend: Backend, joint: Joint, cells: Cells, hidden: Tensor, logits: Tensor
) -> None:
    backend.gather(joint, cells, hidden)
    if takes_onednn(hidden, joint.weight):
        logits.copy_(onednn_linear(hidden, joint.weight, joint.bias))
    else:
        torch.addmm(joint.bias, hidden, joint.weight.T, out=logits)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += _wide_product(left, right)


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    """A float32 result where cuBLAS offers one: a sum over a GPU's chunk can overflow fp16."""
    offered = left.is_cuda and not torch.version.hip and left.dtype != torch.float32
    if offered and (left.dtype == torch.float16 or torch.cuda.is_bf16_supported(False)):
        return torch.mm(left, right, out_dtype=torch.float32)
    return left @ right


def _sum_rows(rows: Tensor) -> Tensor:
    if not rows.is_cuda:
        return rows.sum(0, dtype=torch.float32)
    # On a GPU, `sum` would take a buffer as large as the chunk. Eight columns keep it aligned.
    return _wide_product(rows.new_ones(len(rows), 8).T, rows)[0]


def _chunks(backend: Backend, joint: Joint, shard: slice) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Cut a shard into chunks, each with room for its hidden vectors (n, H) and logits (n, C)."""
    classes, width = joint.weight.shape
    # Every product reads the whole weight, which a chunk much smaller than it would not repay.
    budget = max(backend.chunk_bytes // joint.weight.element_size(), joint.weight.numel())
    size = max(1, min(budget // (width + classes), shard.stop - shard.start))
    hidden, logits = joint.weight.new_empty(size, width), joint.weight.new_empty(size, classes)
    for start in range(shard.start, shard.stop, size):
        if (count := shard.stop - start) < size:
            hidden, logits = hidden[:count], logits[:count]
        yield slice(start, start + min(count, size)), hidden, logits


def _even_cuts(count: int, parts: int) -> list[int]:
    return [count * part // parts for part in range(parts + 1)]


def _spans(cuts: list[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(cuts)]
