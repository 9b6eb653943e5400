"""The torch back end's forward-backward algorithm, in float64, for all utterances at once."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from asrkit.kernels.launcher import upload
from asrkit.losses.transducer.lattice import Lattices
from asrkit.losses.transducer.primitives import BLANK, LABEL, NUM_ARCS, NUM_SCORES


def forward_backward(scores: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor]:
    if not len(scores):
        return scores.new_zeros(len(lattices.frames)), scores[:, 1:].clone()
    sizes = np.stack([lattices.frames, lattices.states, lattices.offsets[:-1]])
    method = _by_diagonals if lattices.durations else _by_states
    return method(scores, lattices, *upload(sizes, scores.device)[:, :, None])  # each (B, 1)


def _by_states(
    scores: Tensor, lattices: Lattices, frames: Tensor, states: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """The alpha and beta recursions, one state u at a time for all utterances and frames.

    Within a state only blanks move, so with `blank_sums[t]` the blank scores before frame t,
    alpha[t] = blank_sums[t] + logcumsumexp(arrivals - blank_sums)[t], and beta is its mirror image.
    """
    t = torch.arange(int(lattices.frames.max()), device=scores.device)
    max_states = int(lattices.states.max())

    def read_state(u: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """(B, T) each: cell indices (-1 in padding), blank and label scores, and `blank_sums`."""
        inside = (t < frames) & (u < states)
        indices = torch.where(inside, offsets + t * states + u, -1)
        arcs = scores[indices].double()
        blank = torch.where(inside, arcs[..., BLANK], 0)
        label = torch.where(inside & (u + 1 < states), arcs[..., LABEL], -math.inf)
        return indices, blank, label, pad(blank.cumsum(1), (1, -1))

    alphas = []
    totals = scores.new_zeros(frames.shape, dtype=torch.float64)
    arrivals = (t == 0).double().log()
    for u in range(max_states):
        _, blank, label, blank_sums = read_state(u)
        alpha = blank_sums + (arrivals - blank_sums).logcumsumexp(1)
        totals = torch.where((u + 1 == states) & (frames > 0), (alpha + blank)[:, -1:], totals)
        arrivals = alpha + label
        alphas.append(alpha)

    posteriors = scores.new_empty(len(scores) + 1, NUM_ARCS)  # padding lands in the extra row
    normaliser = torch.where(totals.isfinite(), totals, math.nan)
    beta = torch.full_like(arrivals, -math.inf)
    for u in reversed(range(max_states)):
        indices, blank, label, blank_sums = read_state(u)
        is_end = (t + 1 == frames) & (u + 1 == states)
        by_label = label + beta
        departures = torch.where(is_end, blank, by_label)
        beta = (departures + blank_sums).flip(1).logcumsumexp(1).flip(1) - blank_sums
        by_blank = blank + pad(beta, (-1, 1), value=-math.inf).masked_fill(is_end, 0)
        visits = alphas.pop() - normaliser
        log_posteriors = torch.stack([visits + by_blank, visits + by_label], dim=2)
        posteriors[indices] = log_posteriors.exp().float()
    return -totals.flatten().float(), posteriors[:-1]


def _by_diagonals(
    scores: Tensor, lattices: Lattices, frames: Tensor, states: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """A TDT's recursions, one anti-diagonal n = t + u at a time, indexed by u.

    An arc of duration d from diagonal n reaches n + d if it is a blank, and n + d + 1 if a label.
    A path ends with a blank that lands on (T, U), just outside its lattice.
    """
    durations = upload(np.array(lattices.durations), scores.device)
    jumps = durations[:, None, None]  # (D, 1, 1)
    u = torch.arange(int(lattices.states.max()), device=scores.device)
    diagonals = int((lattices.frames + lattices.states).max()) - 1

    def read_diagonal(n: int) -> tuple[Tensor, Tensor, Tensor]:
        """Cell indices (B, U + 1), -1 in padding, and each blank and label arc (D, B, U + 1)."""
        t = n - u
        inside = (t >= 0) & (t < frames) & (u < states)
        indices = torch.where(inside, offsets + t * states + u, -1)
        arcs = scores[indices].double().permute(2, 0, 1)
        moves, lands = arcs[NUM_SCORES:] - lattices.sigma, inside & (t + jumps < frames)
        ends = inside & (t + jumps == frames) & (u + 1 == states)
        blank = torch.where((lands | ends) & (jumps > 0), arcs[BLANK] + moves, -math.inf)
        return indices, blank, torch.where(lands & (u + 1 < states), arcs[LABEL] + moves, -math.inf)

    # One table serves both: a diagonal's alpha is last used when its beta is found.
    shape = diagonals + max(lattices.durations) + 1, len(frames), len(u)
    sums = scores.new_full(shape, -math.inf, dtype=torch.float64)
    sums[0, :, 0] = 0
    for n in range(diagonals):
        _, blank, label = read_diagonal(n)
        by_label = pad(sums[n] + label, (1, -1), value=-math.inf)
        sums[n + durations] = sums[n + durations].logaddexp(sums[n] + blank)
        sums[n + durations + 1] = sums[n + durations + 1].logaddexp(by_label)

    end = frames + states - 1, torch.arange(len(frames), device=u.device)[:, None], states - 1
    totals = torch.where(frames > 0, sums[end], 0)
    normaliser = torch.where(totals.isfinite(), totals, math.nan)
    posteriors = scores.new_empty(len(scores) + 1, NUM_ARCS + len(durations))
    for n in reversed(range(diagonals + 1)):
        indices, blank, label = read_diagonal(n)
        if n < diagonals:
            blank += sums[n + durations]
            label += pad(sums[n + durations + 1], (-1, 1), value=-math.inf)
        by_blank, by_label = ((sums[n] - normaliser + arcs).exp() for arcs in (blank, label))
        columns = by_blank.sum(0), by_label.sum(0), *(by_blank + by_label)
        posteriors[indices] = torch.stack(columns, dim=2).float()  # padding lands in the extra row
        is_end = (n - u == frames) & (u + 1 == states)
        sums[n] = blank.logaddexp(label).logsumexp(0).masked_fill(is_end, 0)
    return -totals.flatten().float(), posteriors[:-1]
