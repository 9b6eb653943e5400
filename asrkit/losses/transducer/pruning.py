"""Choose a narrow band of each lattice, so that the joint runs on few cells (Kuang et al., 2022).

The guide is a joint whose logits are a frame's plus a state's, so that its whole lattice costs one
matrix product. It is the real joint's own additive approximation, and needs no weights of its own.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from asrkit.losses.transducer.lattice import Lattices, upload
from asrkit.losses.transducer.primitives import Backend

GUIDE_WEIGHT = 0.5  # of its loss's gradient, beside the real joint's
TINY = 1e-30


def guide_scores(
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
        frame_odds, state_odds = (x.clamp(min=-40).exp() for x in (by_frame, by_state))
        norms = (frame_odds @ state_odds.mT + TINY).log()
        blank = by_frame[..., -1:] + by_state[:, None, :, -1]
        label = by_frame.gather(2, labels[:, None].expand_as(norms))
        label = label + by_state.gather(2, labels[..., None]).mT
        return torch.stack([blank - norms, label - norms], dim=-1)


def _with_mean(side: Tensor, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
    """The side with zeros in its padding, and each utterance's mean (B, 1, H)."""
    counts = upload(lengths, side.device)[:, None, None]
    side = side.where(torch.arange(side.shape[1], device=side.device)[:, None] < counts, 0.0)
    return side, side.sum(1, keepdim=True) / counts.clamp(min=1)


def follow_guide(
    backend: Backend, scores: Tensor, lattices: Lattices, width: int
) -> tuple[Tensor, Tensor]:
    """The numbers of the band's cells, and zeros (B,) with the gradient of the guide's loss."""
    (_, frames, states, _), device = scores.shape, scores.device
    # Wider where the tokens are too many to pass through so narrow a band.
    needed = -(-(lattices.states - 1) // lattices.frames.clip(min=1)) + 1
    widths = np.minimum(np.maximum(width, needed), lattices.states)
    sizes = upload(np.stack([lattices.frames, lattices.states, widths]), device)[..., None]
    t, u = torch.arange(frames, device=device), torch.arange(states, device=device)
    inside = (t < sizes[0])[..., None] & (u < sizes[1])[:, None]
    places = inside.flatten().nonzero_static(size=int(lattices.offsets[-1]))[:, 0]

    packed = scores.detach().flatten(0, 2).index_select(0, places)
    _, packed_flows = backend.lattice(functional.pad(packed, (0, 1)), lattices)
    flows = scores.new_zeros(inside.numel(), 2).index_copy_(0, places, packed_flows).view_as(scores)
    starts = band_starts(flows.sum(3), *sizes)[..., None]
    in_band = ((u >= starts) & (u < starts + sizes[2, ..., None])).flatten()[places]
    cells = in_band.nonzero_static(size=int(lattices.frames @ widths))[:, 0]
    return cells, -GUIDE_WEIGHT * (flows * (scores - scores.detach())).sum((1, 2, 3))


def band_starts(occupancy: Tensor, frames: Tensor, states: Tensor, widths: Tensor) -> Tensor:
    """(B, T): each frame's first state, such that a path runs through the band from end to end."""
    _, count, size = occupancy.shape
    t, u = (torch.arange(n, device=occupancy.device) for n in (count, size))
    below = functional.pad(occupancy.nan_to_num().cumsum(2), (1, 0))
    ends = (u + widths).clamp(max=size)[:, None].expand_as(occupancy)
    starts = (below.gather(2, ends) - below[..., :-1]).argmax(2)
    last, climb = states - widths, widths - 1  # the most by which a frame can start higher
    lowest = last - (frames - 1 - t).clamp(min=0) * climb
    starts = starts.maximum(lowest).minimum(last).minimum(t * climb).cummax(1).values
    return (starts - t * climb).flip(1).cummax(1).values.flip(1) + t * climb
