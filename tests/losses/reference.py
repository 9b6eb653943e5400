"""A slow, obvious transducer loss in float64, and the cases on which to compare with it."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from asrkit.kernels.dropout import Dropout
from asrkit.losses import transducer_loss
from asrkit.losses.transducer.pruning import band_starts

NAMES = ("loss", "encoded", "predicted", "weight", "bias")
SEED = 7


@dataclass(frozen=True)
class Case:
    encoded: Tensor
    predicted: Tensor
    weight: Tensor
    bias: Tensor
    targets: Tensor
    frame_lengths: Tensor
    target_lengths: Tensor
    grad_losses: Tensor

    @property
    def inputs(self):
        return self.encoded, self.predicted, self.weight, self.bias

    @property
    def integers(self):
        return self.targets, self.frame_lengths, self.target_lengths

    def to(self, device):
        """Lengths stay on the host, as in training."""
        moved = {k: v.to(device) for k, v in vars(self).items() if not k.endswith("lengths")}
        return replace(self, **moved)

    def select(self, rows):
        shared = ("weight", "bias")
        return replace(self, **{k: v[rows] for k, v in vars(self).items() if k not in shared})


def random_case(sizes=((9, 4), (5, 6), (7, 0)), width=19, vocabulary=11, seed=0, durations=()):
    """`sizes` holds each utterance's (T, U)."""
    generator = torch.Generator().manual_seed(seed)
    frames, labels = torch.tensor(sizes).T
    batch, max_labels = len(sizes), int(labels.max())
    return Case(
        encoded=torch.randn(batch, int(frames.max()), width, generator=generator),
        predicted=torch.randn(batch, max_labels + 1, width, generator=generator),
        weight=torch.randn(vocabulary + 1 + len(durations), width, generator=generator)
        / width**0.5,
        bias=torch.randn(vocabulary + 1 + len(durations), generator=generator),
        targets=torch.randint(vocabulary, (batch, max_labels), generator=generator),
        frame_lengths=frames,
        target_lengths=labels,
        grad_losses=torch.rand(batch, generator=generator) + 0.5,
    )


def peaked_case(margin=10.0):
    """Like a trained model: label u wins at frame 4 u + 2 of state u, and blank elsewhere."""
    labels = 12
    case = random_case([(50, labels), (41, 9)], width=labels + 1, vocabulary=labels)
    encoded, predicted = case.encoded / 20, case.predicted / 20
    for u in range(labels):
        encoded[:, 4 * u + 2, u] += 1
        predicted[:, u, u] += 1
    encoded[..., :labels] -= 1
    encoded[..., labels] += 0.5
    weight = 2 * margin * torch.eye(labels + 1)
    targets = torch.arange(labels).repeat(2, 1)
    return replace(case, encoded=encoded, predicted=predicted, weight=weight, targets=targets)


def fused(case, **options):
    """The losses and the four gradients."""
    inputs = [tensor.detach().requires_grad_() for tensor in case.inputs]
    torch.manual_seed(SEED)
    losses = transducer_loss(*inputs, *case.integers, **options)
    return losses.detach(), *torch.autograd.grad(losses, inputs, case.grad_losses)


def reference(
    case, activation="relu", dropout=0.0, fastemit=0.0, clamp=None, durations=(), sigma=0.0
):
    """The same as `fused`, by autograd through the whole logit tensor."""
    encoded, predicted, weight, bias = inputs = [x.double().requires_grad_() for x in case.inputs]
    hidden = getattr(torch, activation)(encoded[:, :, None] + predicted[:, None])
    if dropout:
        hidden = hidden * dropout_mask(hidden.shape, dropout) / (1 - dropout)
    logits = hidden @ weight.T + bias

    losses = []
    for b, (targets, frames, labels) in enumerate(zip(*case.integers, strict=True)):
        own = logits[b, :frames, : labels + 1].tensor_split([len(bias) - len(durations)], dim=2)
        log_probs, jumps = (part.log_softmax(2) for part in own)
        label = log_probs[:, torch.arange(labels), targets[:labels]]
        label = label + fastemit * (label - label.detach())  # the same value, a larger gradient
        if durations:
            likelihood = tdt_log_likelihood(log_probs[:, :, -1], label, jumps - sigma, durations)
        else:
            likelihood = log_likelihood(log_probs[:, :, -1], label)
        losses.append(-likelihood)
    losses = torch.stack(losses)

    [grad_logits] = torch.autograd.grad(losses.sum(), logits)
    if clamp is not None:
        grad_logits = grad_logits.clamp(-clamp, clamp)
    grad_logits = grad_logits * case.grad_losses[:, None, None, None]
    return losses.detach(), *torch.autograd.grad(logits, inputs, grad_logits)


def log_likelihood(blank, label):
    """Sum over paths, given the arcs' log-probabilities: (T, U + 1) and (T, U)."""
    blank, label = ([row.unbind() for row in arcs] for arcs in (blank, label))
    alpha = {}
    for t in range(len(blank)):
        for u in range(len(blank[0])):
            ways = []
            if t > 0:
                ways.append(alpha[t - 1, u] + blank[t - 1][u])
            if u > 0:
                ways.append(alpha[t, u - 1] + label[t][u - 1])
            alpha[t, u] = torch.logaddexp(*ways) if len(ways) == 2 else sum(ways)
    return alpha[t, u] + blank[t][u]


def tdt_log_likelihood(blank, label, jumps, durations):
    """The same for a TDT, whose arcs also choose a duration by `jumps` (T, U + 1, D)."""
    frames, states = blank.shape
    blank, label = (
        [[cell.unbind() for cell in row] for row in arcs]
        for arcs in (blank[..., None] + jumps, label[..., None] + jumps[:, :-1])
    )
    ways = defaultdict(list, {(0, 0): [jumps.new_zeros(())]})
    for t, u in product(range(frames), range(states)):
        if ways[t, u]:
            alpha = torch.stack(ways[t, u]).logsumexp(0)
            for d, duration in enumerate(durations):
                if duration > 0:
                    ways[t + duration, u].append(alpha + blank[t][u][d])
                if u + 1 < states and t + duration < frames:
                    ways[t + duration, u + 1].append(alpha + label[t][u][d])
    return torch.stack(ways[frames, states - 1]).logsumexp(0)


def dropout_mask(shape, rate):
    batch, frames, states, width = shape
    b, t, u = torch.cartesian_prod(*(torch.arange(n) for n in (batch, frames, states))).int().T
    torch.manual_seed(SEED)
    return Dropout.draw(rate).mask(b * frames + t, b * states + u, width).view(shape)


def relative_errors(actual, expected):
    return {
        name: float((a.to(e.device).double() - e).norm() / e.double().norm().clamp(min=1e-30))
        for name, a, e in zip(NAMES, actual, expected, strict=True)
    }


def assert_agree(actual, expected, tolerance=1e-5):
    errors = relative_errors(actual, expected)
    assert all(error < tolerance for error in errors.values()), errors


def pruned_reference(case, width):
    """As `fused` with `prune`: each utterance alone, with both joints' whole logit tensors."""
    encoded, predicted, weight, bias = inputs = [x.double().requires_grad_() for x in case.inputs]

    def joint(frames, states):
        return (frames[:, None] + states).relu() @ weight.T + bias

    def arcs(logits, targets):
        log_probs = logits.log_softmax(2)
        return log_probs[:, :, -1], log_probs[:, torch.arange(len(targets)), targets]

    losses = []
    for b, (targets, count, labels) in enumerate(zip(*case.integers, strict=True)):
        frames, states, targets = encoded[b, :count], predicted[b, : labels + 1], targets[:labels]
        means = frames.mean(0, True), states.mean(0, True)
        additive = joint(frames, means[1]) + joint(means[0], states) - joint(*means)
        simple = log_likelihood(*(simple_arcs := arcs(additive, targets)))
        blanks, tokens = torch.autograd.grad(
            simple, simple_arcs, retain_graph=True, materialize_grads=True
        )
        occupancy = blanks + torch.nn.functional.pad(tokens, (0, 1))
        own = min(max(width, -(-int(labels) // int(count)) + 1), int(labels) + 1)
        starts = band_starts(occupancy[None], *torch.tensor([count, labels + 1, own]).view(3, 1, 1))
        above = torch.arange(labels + 1) - starts.T
        outside = 1e6 * ((above < 0) | (above >= own))
        blank, label = arcs(joint(frames, states), targets)
        in_band = log_likelihood(blank - outside, label - outside[:, :-1])
        losses.append(-in_band - 0.5 * (simple - simple.detach()))
    losses = torch.stack(losses)
    return losses.detach(), *torch.autograd.grad(losses, inputs, case.grad_losses.double())
