"""Pruned RNN-T (Kuang et al., 2022): the joint runs only on a narrow band of each lattice.

The simple joint chooses the band. Its logits are a frame's plus a state's, so its lattice costs one
matrix product. Here it is the real joint's additive approximation, and has no weights of its own.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from asrkit.kernels.launcher import upload
from asrkit.kernels.tf32 import exact_product
from asrkit.losses.transducer.lattice import Lattices
from asrkit.losses.transducer.primitives import Backend

SIMPLE_LOSS_SCALE = 0.5  # the weight of the simple joint's gradient
TINY = 1e-30


def simple_scores(
    inputs: list[Tensor], labels: Tensor, lattices: Lattices, activation: str
) -> Tensor:
    """(B, T, U + 1, 2): the log-probabilities of blank and of `labels` (B, U + 1)."""
    encoded, predicted, weight, bias = inputs
    activate = getattr(torch, activation)
    (encoded, mean_frame), (predicted, mean_state) = (
        _with_mean(encoded, lattices.frames),
        _with_mean(predicted, lattices.states),
    )
    by_frame = functional.linear(activate(encoded + mean_state), weight, bias)
    by_state = functional.linear(
        activate(mean_frame + predicted) - activate(mean_frame + mean_state), weight
    )
    with torch.autocast(encoded.device.type, enabled=False):
        by_frame, by_state = (x.float() - x.detach().amax(2, True) for x in (by_frame, by_state))
        # The floor keeps out denormal numbers, which slow a CPU's products many times.
        frame_probs, state_probs = (x.clamp(min=-40).exp() for x in (by_frame, by_state))
        norms = (exact_product(frame_probs, state_probs.mT) + TINY).log()
        blank = by_frame[..., -1:] + by_state[:, None, :, -1]
        label = by_frame.gather(2, labels[:, None].expand_as(norms))
        label = label + by_state.gather(2, labels[..., None]).mT
        return torch.stack([blank - norms, label - norms], dim=-1)


def _with_mean(side: Tensor, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
    """The side with zeros in its padding, and each utterance's mean (B, 1, H)."""
    counts = upload(lengths, side.device)[:, None, None]
    side = side.where(torch.arange(side.shape[1], device=side.device)[:, None] < counts, 0.0)
    return side, side.sum(1, keepdim=True) / counts.clamp(min=1)


def choose_band(
    backend: Backend, scores: Tensor, lattices: Lattices, width: int
) -> tuple[Tensor, Tensor]:
    """The indices of the band's cells, and zeros (B,) that carry the simple loss's gradient."""
    (_, frames, states, _), device = scores.shape, scores.device
    # The band widens where a narrower one has no path for all the tokens.
    needed = -(-(lattices.states - 1) // lattices.frames.clip(min=1)) + 1
    widths = np.minimum(np.maximum(width, needed), lattices.states)
    sizes = upload(np.stack([lattices.frames, lattices.states, widths]), device)[..., None]
    t, u = torch.arange(frames, device=device), torch.arange(states, device=device)
    inside = (t < sizes[0])[..., None] & (u < sizes[1])[:, None]
    indices = inside.flatten().nonzero_static(size=int(lattices.offsets[-1]))[:, 0]

    packed = scores.detach().flatten(0, 2).index_select(0, indices)
    _, packed_posteriors = backend.lattice(functional.pad(packed, (0, 1)), lattices)
    posteriors = scores.new_zeros(scores.shape)
    posteriors.view(-1, 2).index_copy_(0, indices, packed_posteriors)
    starts = band_starts(posteriors.sum(3), *sizes)[..., None]
    in_band = ((u >= starts) & (u < starts + sizes[2, ..., None])).flatten()[indices]
    cells = in_band.nonzero_static(size=int(lattices.frames @ widths))[:, 0]
    return cells, -SIMPLE_LOSS_SCALE * (posteriors * (scores - scores.detach())).sum((1, 2, 3))


def band_starts(occupancy: Tensor, frames: Tensor, states: Tensor, widths: Tensor) -> Tensor:
    """(B, T): each frame's first state, such that a path runs through the band from end to end."""
    _, count, size = occupancy.shape
    t, u = (torch.arange(n, device=occupancy.device) for n in (count, size))
    below = functional.pad(occupancy.nan_to_num().cumsum(2), (1, 0))
    ends = (u + widths).clamp(max=size)[:, None].expand_as(occupancy)
    starts = (below.gather(2, ends) - below[..., :-1]).argmax(2)
    last, max_rise = states - widths, widths - 1  # how far a start may rise per frame
    lowest = last - (frames - 1 - t).clamp(min=0) * max_rise
    starts = starts.maximum(lowest).minimum(last).minimum(t * max_rise).cummax(1).values
    return (starts - t * max_rise).flip(1).cummax(1).values.flip(1) + t * max_rise
