"""The back end that runs wherever torch does. The others are checked against it."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from asrkit.losses.transducer.lattice import Cells, Lattices
from asrkit.losses.transducer.primitives import (
    BLANK,
    LABEL,
    NEGLIGIBLE,
    NORM,
    NUM_ARCS,
    NUM_SCORES,
    Backend,
    Gradients,
    Joint,
)
from asrkit.losses.transducer.pytorch.lattice import forward_backward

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

    def score(self, joint: Joint, logits: Tensor, labels: Tensor, scores: Tensor) -> None:
        logits, durations = logits.float().tensor_split([joint.blank + 1], dim=1)
        peak = logits.amax(1, keepdim=True)
        arcs = logits.sub_(peak).gather(1, _arc_classes(logits, labels))
        log_sum = logits.clamp_(min=math.log(NEGLIGIBLE)).exp_().sum(1, keepdim=True).log_()
        torch.cat([arcs - log_sum, peak + log_sum, durations.log_softmax(1)], dim=1, out=scores)

    def lattice(self, scores: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor]:
        if scores.device.type == "mps":  # which has no float64
            losses, posteriors = forward_backward(scores.cpu(), lattices)
            return losses.to(scores.device), posteriors.to(scores.device)
        return forward_backward(scores, lattices)

    def softmax_gradient(
        self,
        joint: Joint,
        logits: Tensor,
        labels: Tensor,
        scores: Tensor,
        posteriors: Tensor,
        scales: Tensor,
        clamp: float,
    ) -> None:
        posteriors, by_duration = posteriors.tensor_split([NUM_ARCS], dim=1)
        log_probs = logits.float().sub_(scores[:, NORM, None])
        gradient = log_probs.clamp_(min=math.log(NEGLIGIBLE)).exp_().mul_(posteriors.sum(1, True))
        # The arcs' entries are small differences, so they come from the more exact scores.
        arcs = scores[:, :NORM]
        at_arcs = posteriors * arcs.expm1() + posteriors.flip(1) * arcs.exp()
        gradient.scatter_(1, labels.long()[:, None], at_arcs[:, LABEL, None])
        gradient[:, joint.blank] = at_arcs[:, BLANK]
        expected = scores[:, NUM_SCORES:].exp() * by_duration.sum(1, True)
        gradient[:, joint.blank + 1 :] = expected - by_duration
        gradient.masked_fill_(gradient.abs() < NEGLIGIBLE, 0).clamp_(-clamp, clamp)
        logits.copy_(gradient.mul_(scales[:, None]))

    def scatter(self, joint: Joint, cells: Cells, grad_hidden: Tensor, sums: Gradients) -> None:
        slopes = _SLOPES[joint.activation](_activate(joint, cells))
        gradient = _drop_out(slopes.mul_(grad_hidden), joint, cells)
        sums.encoded.index_add_(0, cells.frames.long(), gradient)
        sums.predicted.index_add_(0, cells.states.long(), gradient)


def _activate(joint: Joint, cells: Cells) -> Tensor:
    total = joint.encoded.index_select(0, cells.frames)
    total += joint.predicted.index_select(0, cells.states)
    return getattr(torch, joint.activation)(total)


def _drop_out(values: Tensor, joint: Joint, cells: Cells) -> Tensor:
    if joint.dropout.rate:
        mask = joint.dropout.mask(cells.frames, cells.states, values.shape[1])
        values.mul_(mask).mul_(joint.dropout.gain)
    return values


def _arc_classes(logits: Tensor, labels: Tensor) -> Tensor:
    """(n, 2): blank, then each cell's label."""
    return pad(labels.long()[:, None], (1, 0), value=logits.shape[1] - 1)
