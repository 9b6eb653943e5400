"""The passes of the fused loss: chunks and matrix products around a back end's primitives."""

from collections.abc import Iterator
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from asrkit.losses.transducer.lattice import Cells
from asrkit.losses.transducer.primitives import BLANK, LABEL, NUM_SCORES, Backend, Joint

# Paths visit most cells so rarely that their gradient is far below float32 rounding.
MIN_OCCUPANCY = 1e-8
# The log-probability of the arcs outside a band. It is finite, as the torch lattice needs.
OUTSIDE_BAND = -10_000.0


class Gradients(NamedTuple):
    """Float32, shaped like the tensors of `Joint`."""

    encoded: Tensor
    predicted: Tensor
    weight: Tensor
    bias: Tensor


def score_band(
    backend: Backend, joint: Joint, cells: Cells, labels: Tensor, band: Tensor | None
) -> Tensor:
    """The scores of all cells, computed for those of any `band`. `labels` is by state."""
    chosen = cells if band is None else cells.select(band)
    scores = score_cells(backend, joint, chosen, labels.index_select(0, chosen.states))
    if band is None:
        return scores
    return scores.new_full((len(cells), NUM_SCORES), OUTSIDE_BAND).index_copy_(0, band, scores)


def score_cells(backend: Backend, joint: Joint, cells: Cells, labels: Tensor) -> Tensor:
    """The forward pass. `labels` (N,) holds each cell's next token."""
    scores = joint.encoded.new_empty(len(cells), NUM_SCORES + joint.num_durations)

    def score_lane(lane: slice) -> None:
        for span, hidden, logits in _chunks(backend, joint, lane):
            _compute_logits(backend, joint, cells[span], hidden, logits)
            backend.score(joint, logits, labels[span], scores[span])

    cuts = _even_cuts(len(cells), backend.count_lanes(joint, len(cells)))
    backend.run_lanes(score_lane, _spans(cuts))
    return scores


def needs_gradient(flows: Tensor) -> Tensor:
    """(N,) bool. NaN counts, or a broken batch would look healthy."""
    return ~(flows[:, BLANK] + flows[:, LABEL] < MIN_OCCUPANCY)


def backpropagate(
    backend: Backend,
    joint: Joint,
    cells: Cells,
    labels: Tensor,
    scores: Tensor,
    flows: Tensor,
    *,
    grad_losses: Tensor,
    clamp: float,
) -> Gradients:
    """The backward pass, over the cells that need a gradient, whose logits it recomputes."""
    # A GradScaler's factor would overflow fp16 logit gradients, so it waits for the float32 sums.
    deferred_scale = grad_losses.abs().max().clamp(min=1)
    states_each = len(joint.predicted) // len(grad_losses)
    scales = (grad_losses / deferred_scale).index_select(0, cells.states // states_each)
    grad_encoded = torch.zeros_like(joint.encoded)  # shared, since no frame is in two lanes

    def backpropagate_lane(lane: slice) -> list[Tensor]:
        grad_predicted, grad_weight, grad_bias = sums = [
            torch.zeros_like(tensor, dtype=torch.float32)
            for tensor in (joint.predicted, joint.weight, joint.bias)
        ]
        for span, hidden, logits in _chunks(backend, joint, lane):
            chunk = cells[span]
            _compute_logits(backend, joint, chunk, hidden, logits)
            by_cell = labels[span], scores[span], flows[span], scales[span]
            backend.softmax_gradient(joint, logits, *by_cell, clamp)
            grad_logits = logits
            grad_bias += _sum_rows(grad_logits)
            _add_product(grad_weight, grad_logits.T, hidden)
            grad_hidden = torch.mm(grad_logits, joint.weight, out=hidden)
            backend.scatter(joint, chunk, grad_hidden, grad_encoded, grad_predicted)
        return sums

    cuts = _even_cuts(len(cells), backend.count_lanes(joint, len(cells)))
    # Each is moved back to the first cell of its frame.
    cuts[1:-1] = [int(torch.searchsorted(cells.frames, cells.frames[cut])) for cut in cuts[1:-1]]
    by_lane = backend.run_lanes(backpropagate_lane, _spans(cuts))
    totals = [reduce(Tensor.add_, sums) for sums in zip(*by_lane, strict=True)]
    return Gradients(*(total.mul_(deferred_scale) for total in (grad_encoded, *totals)))


def _compute_logits(
    backend: Backend, joint: Joint, cells: Cells, hidden: Tensor, logits: Tensor
) -> None:
    backend.gather(joint, cells, hidden)
    torch.addmm(joint.bias, hidden, joint.weight.T, out=logits)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += _wide_product(left, right)


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    """In float32 where cuBLAS offers it: a GPU's chunk is large enough for its sum to pass fp16."""
    offered = left.is_cuda and not torch.version.hip and left.dtype != torch.float32
    if offered and (left.dtype == torch.float16 or torch.cuda.is_bf16_supported(False)):
        return torch.mm(left, right, out_dtype=torch.float32)
    return left @ right


def _sum_rows(rows: Tensor) -> Tensor:
    if not rows.is_cuda:
        return rows.sum(0, dtype=torch.float32)
    # There, `sum` would take a buffer about as large as the chunk. Eight columns keep it aligned.
    return _wide_product(rows.new_ones(len(rows), 8).T, rows)[0]


def _chunks(backend: Backend, joint: Joint, lane: slice) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Cut a lane into chunks, each with room for its hidden vectors (n, H) and logits (n, C)."""
    classes, width = joint.weight.shape
    # Every product reads the whole weight, which a chunk much smaller than it would not repay.
    budget = max(backend.chunk_bytes // joint.weight.element_size(), joint.weight.numel())
    size = max(1, min(budget // (width + classes), lane.stop - lane.start))
    hidden, logits = joint.weight.new_empty(size, width), joint.weight.new_empty(size, classes)
    for start in range(lane.start, lane.stop, size):
        if (count := lane.stop - start) < size:
            hidden, logits = hidden[:count], logits[:count]
        yield slice(start, start + min(count, size)), hidden, logits


def _even_cuts(count: int, parts: int) -> list[int]:
    return [count * part // parts for part in range(parts + 1)]


def _spans(cuts: list[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(cuts)]
