"""The back end that runs wherever torch does. The others are checked against it."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from asrkit.losses.cells import Cells, Lattices, upload
from asrkit.losses.primitives import BLANK, LABEL, NEGLIGIBLE, NORM, NUM_FLOWS, Backend, Joint

_SLOPES = {  # each activation's derivative, from its value
    "relu": torch.sign,
    "tanh": lambda value: 1 - value * value,
    "sigmoid": lambda value: value * (1 - value),
}


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, device: torch.device) -> None:
        # A CPU wants a chunk that stays in cache, an accelerator one that outweighs its launches.
        self.chunk_bytes = 2**22 if device.type == "cpu" else 2**27

    def gather(self, joint: Joint, cells: Cells, hidden: Tensor) -> None:
        hidden.copy_(_drop_out(_activate(joint, cells), joint, cells))

    def score(self, logits: Tensor, labels: Tensor, scores: Tensor) -> None:
        logits = logits.float()
        peak = logits.amax(1, keepdim=True)
        arcs = logits.sub_(peak).gather(1, _arc_classes(logits, labels))
        log_sum = logits.clamp_(min=math.log(NEGLIGIBLE)).exp_().sum(1, keepdim=True).log_()
        torch.cat([arcs - log_sum, peak + log_sum], dim=1, out=scores)

    def lattice(self, scores: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor]:
        if scores.device.type == "mps":  # which has no float64
            losses, flows = _sum_paths(scores.cpu(), lattices)
            return losses.to(scores.device), flows.to(scores.device)
        return _sum_paths(scores, lattices)

    def softmax_gradient(
        self,
        logits: Tensor,
        labels: Tensor,
        scores: Tensor,
        flows: Tensor,
        scales: Tensor,
        clamp: float,
    ) -> None:
        occupancy = flows.sum(1, keepdim=True)
        log_probs = logits.float().sub_(scores[:, NORM, None])
        gradient = log_probs.clamp_(min=math.log(NEGLIGIBLE)).exp_().mul_(occupancy)
        # The arcs' entries are small differences, so they come from the more exact scores.
        at_arcs = flows * scores[:, :NORM].expm1() + flows.flip(1) * scores[:, :NORM].exp()
        gradient.scatter_(1, labels.long()[:, None], at_arcs[:, LABEL, None])
        gradient[:, -1] = at_arcs[:, BLANK]
        gradient.masked_fill_(gradient.abs() < NEGLIGIBLE, 0).clamp_(-clamp, clamp)
        logits.copy_(gradient.mul_(scales[:, None]))

    def scatter(
        self,
        joint: Joint,
        cells: Cells,
        grad_hidden: Tensor,
        grad_encoded: Tensor,
        grad_predicted: Tensor,
    ) -> None:
        slopes = _SLOPES[joint.activation](_activate(joint, cells))
        gradient = _drop_out(slopes.mul_(grad_hidden), joint, cells)
        grad_encoded.index_add_(0, cells.frames.long(), gradient)
        grad_predicted.index_add_(0, cells.states.long(), gradient)


def _activate(joint: Joint, cells: Cells) -> Tensor:
    total = joint.encoded.index_select(0, cells.frames)
    total += joint.predicted.index_select(0, cells.states)
    return getattr(torch, joint.activation)(total)


def _drop_out(values: Tensor, joint: Joint, cells: Cells) -> Tensor:
    if joint.dropout.rate:
        values.mul_(joint.dropout.mask(cells, values.shape[1])).mul_(joint.dropout.gain)
    return values


def _arc_classes(logits: Tensor, labels: Tensor) -> Tensor:
    """(n, 2): blank, then each cell's label."""
    return pad(labels.long()[:, None], (1, 0), value=logits.shape[1] - 1)


def _sum_paths(scores: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor]:
    """The alpha and beta recursions, one state u at a time for all utterances and frames.

    Within a state only blanks move, so with `waited[t]` the sum of the blanks before frame t,
    alpha[t] = waited[t] + logcumsumexp(arrivals - waited)[t], and beta is its mirror image.
    """
    if not len(scores):
        return scores.new_zeros(len(lattices.frames)), scores.new_empty(0, NUM_FLOWS)
    sizes = np.stack([lattices.frames, lattices.states, lattices.offsets[:-1]])
    frames, states, offsets = upload(sizes, scores.device)[:, :, None]  # each (B, 1)
    t = torch.arange(int(lattices.frames.max()), device=scores.device)
    max_states = int(lattices.states.max())

    def read_state(u: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """(B, T) each: cell numbers (-1 in padding), blank and label scores, and `waited`."""
        inside = (t < frames) & (u < states)
        numbers = torch.where(inside, offsets + t * states + u, -1)
        arcs = scores[numbers].double()
        blank = torch.where(inside, arcs[..., BLANK], 0)
        label = torch.where(inside & (u + 1 < states), arcs[..., LABEL], -math.inf)
        return numbers, blank, label, pad(blank.cumsum(1), (1, -1))

    alphas = []
    totals = scores.new_zeros(frames.shape, dtype=torch.float64)
    arrivals = (t == 0).double().log()
    for u in range(max_states):
        _, blank, label, waited = read_state(u)
        alpha = waited + (arrivals - waited).logcumsumexp(1)
        totals = torch.where((u + 1 == states) & (frames > 0), (alpha + blank)[:, -1:], totals)
        arrivals = alpha + label
        alphas.append(alpha)

    flows = scores.new_empty(len(scores) + 1, NUM_FLOWS)  # padding lands in the extra row
    normaliser = torch.where(totals.isfinite(), totals, math.nan)
    beta = torch.full_like(arrivals, -math.inf)
    for u in reversed(range(max_states)):
        numbers, blank, label, waited = read_state(u)
        is_end = (t + 1 == frames) & (u + 1 == states)
        by_label = label + beta
        departures = torch.where(is_end, blank, by_label)
        beta = (departures + waited).flip(1).logcumsumexp(1).flip(1) - waited
        by_blank = blank + pad(beta, (-1, 1), value=-math.inf).masked_fill(is_end, 0)
        visits = alphas.pop() - normaliser
        flows[numbers] = torch.stack([visits + by_blank, visits + by_label], dim=2).exp().float()
    return -totals.flatten().float(), flows[:-1]
