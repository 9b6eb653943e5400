"""Omni-temporal classification (Gao et al., 2023): CTC with a wildcard, star, for flawed text."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from asrkit.kernels.launcher import upload
from asrkit.losses.otc.backend import Backend, BestPaths
from asrkit.losses.otc.graph import BLANK, BYPASS, NO_STATE, SELF_LOOP, SILENCE, TOKEN, Graphs
from asrkit.types import Padded


class OtcLosses(NamedTuple):
    losses: Tensor  # (B,) float32. With no path it is infinite, and its gradient zero
    stars: Tensor  # (B, 2) how many bypasses and self-loops a path is expected to take


def otc_loss(log_probs: Padded, graphs: Graphs, backend: Backend) -> OtcLosses:
    """`log_probs` (B, T, V + 1) is the output of a log-softmax, with blank last."""
    with torch.autocast(log_probs.values.device.type, enabled=False):
        values = log_probs.values.float()
        losses, entries = _SumOverPaths.apply(values, log_probs.lengths, graphs, backend)
        kinds = np.where(graphs.rows == NO_STATE, BLANK, graphs.kinds[graphs.rows])
        is_star = upload(np.equal.outer(kinds, [BYPASS, SELF_LOOP]), entries.device)
        by_utterance = entries[upload(graphs.rows, entries.device)]
        return OtcLosses(losses, by_utterance[..., None].where(is_star, 0.0).sum(1))


@torch.no_grad()
def best_paths(log_probs: Padded, graphs: Graphs, backend: Backend) -> BestPaths:
    return backend.best_paths(_with_star(log_probs, graphs), graphs)


def _with_star(log_probs: Padded, graphs: Graphs) -> Padded:
    """Star's probability is the mean of the tokens'. It is left out if no state emits it."""
    values, lengths = log_probs.values.float(), log_probs.lengths
    batch, frames, classes = values.shape
    fits = len(lengths) == batch == len(graphs.bounds) - 1
    if not fits or (lengths < 0).any() or (lengths > frames).any():
        raise ValueError("the lengths and the graphs do not fit the padded log-probabilities")
    blank, tokens = graphs.labels[0], graphs.labels[np.isin(graphs.kinds, [TOKEN, SILENCE])]
    if blank != classes - 1 or (tokens < 0).any() or (tokens >= blank).any():
        raise ValueError(f"blank must be the last of the {classes} classes, and tokens the others")
    if graphs.labels.max() == blank:
        return log_probs.with_values(values.contiguous())
    # A log-sum-exp that works in the result's memory: page faults cost more than its arithmetic.
    scores = values.new_empty(batch, frames, classes + 1)
    peak = values[..., :-1].amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    mean = torch.sub(values[..., :-1], peak, out=scores[..., :-2]).exp_().mean(-1, keepdim=True)
    return log_probs.with_values(torch.cat([values, peak + mean.log()], -1, out=scores))


class _SumOverPaths(torch.autograd.Function):
    """Star is differentiated here, in place. With many classes autograd's copies would dominate."""

    @staticmethod
    def forward(
        ctx: Any, log_probs: Tensor, lengths: Tensor, graphs: Graphs, backend: Backend
    ) -> tuple[Tensor, Tensor]:
        scores = _with_star(Padded(log_probs.detach(), lengths), graphs)
        blank = log_probs.shape[2] - 1
        totals, classes, entries = backend.sum_paths(scores, graphs)
        if ctx.needs_input_grad[0] and classes.shape[2] > blank + 1:
            # The tokens share star's posterior by their probabilities. Padding may hold anything.
            tokens, star = scores.values[..., :blank], scores.values[..., -1:]
            shares = tokens.sub_(star + math.log(blank)).exp_().nan_to_num_()
            classes[..., :blank].addcmul_(shares, classes[..., -1:])
        ctx.save_for_backward(classes[..., : blank + 1])
        ctx.mark_non_differentiable(entries)
        return -totals.float(), entries

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_losses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        [classes] = ctx.saved_tensors
        return classes * -grad_losses[:, None, None], None, None, None
