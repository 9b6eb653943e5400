"""The back end in plain torch, for any device: one step for each frame, over all states."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from asrkit.kernels.launcher import upload
from asrkit.losses.otc.backend import Backend, BestPaths, Posteriors
from asrkit.losses.otc.graph import NO_STATE, Graphs
from asrkit.types import Padded


class _Trellis:
    """A batch's graphs on the device. A row of scores ends with a -inf, which `NO_STATE` picks."""

    def __init__(self, scores: Padded, graphs: Graphs) -> None:
        device = scores.values.device
        self.dtype = torch.float32 if device.type == "mps" else torch.float64
        self.scores, self.count = scores.values, len(scores)
        self.utterances, self.labels, self.predecessors = (
            upload(x, device) for x in (graphs.utterances, graphs.labels, graphs.predecessors)
        )
        self.lengths = upload(scores.lengths.numpy(force=True)[graphs.utterances], device)
        starts = np.full(len(graphs.labels), -np.inf)
        starts[graphs.bounds[:-1]] = 0.0
        self.starts, self.weights, self.finals = (
            upload(x.astype(np.float32 if device.type == "mps" else np.float64), device)
            for x in (starts, graphs.weights, graphs.finals)
        )
        self.rows = upload(graphs.rows, device)

    def emitted(self, frame: int) -> Tensor:
        return self.scores[self.utterances, frame, self.labels].to(self.dtype)

    def ways_in(self, alpha: Tensor) -> Tensor:
        """(S, 1 + K): by staying, and from each predecessor."""
        entering = _at(alpha, self.predecessors) + self.weights[:, None]
        return torch.cat([alpha[:, None], entering], 1)

    def advanced(self, alpha: Tensor, reached: Tensor, frame: int) -> Tensor:
        return torch.where(frame < self.lengths, reached + self.emitted(frame), alpha)


def _at(scores: Tensor, states: Tensor) -> Tensor:
    return pad(scores, (0, 1), value=-math.inf)[states]


class TorchBackend(Backend):
    name = "torch"

    def sum_paths(self, scores: Padded, graphs: Graphs) -> Posteriors:
        trellis, frames = _Trellis(scores, graphs), scores.values.shape[1]
        alphas = [trellis.starts]
        for frame in range(frames):
            reached = trellis.ways_in(alphas[-1]).logsumexp(1)
            alphas.append(trellis.advanced(alphas[-1], reached, frame))
        totals = _at(alphas[-1] + trellis.finals, trellis.rows).logsumexp(1)
        total = totals.masked_fill(totals.isneginf(), 0.0)[trellis.utterances]
        successors = upload(graphs.successors, total.device)
        classes, entries = torch.zeros_like(scores.values), torch.zeros_like(total)
        beta = trellis.finals
        for frame in reversed(range(frames)):
            is_live, onwards = frame < trellis.lengths, beta + trellis.emitted(frame)
            occupancy = (alphas[frame + 1] + beta - total).exp().where(is_live, 0.0)
            places = trellis.utterances, trellis.labels
            classes[:, frame].index_put_(places, occupancy.float(), accumulate=True)
            entering = trellis.ways_in(alphas[frame])[:, 1:].logsumexp(1)
            entries += (entering + onwards - total).exp().where(is_live, 0.0)
            leaving = _at(onwards + trellis.weights, successors).logsumexp(1)
            beta = torch.where(is_live, onwards.logaddexp(leaving), beta)
        return Posteriors(totals, classes, entries.float())

    def best_paths(self, scores: Padded, graphs: Graphs) -> BestPaths:
        trellis, frames = _Trellis(scores, graphs), scores.values.shape[1]
        alpha, moves = trellis.starts, []
        for frame in range(frames):
            reached, move = trellis.ways_in(alpha).max(1)
            alpha = trellis.advanced(alpha, reached, frame)
            moves.append(move.short())
        best, places = _at(alpha + trellis.finals, trellis.rows).max(1)
        states = trellis.rows.gather(1, places[:, None])[:, 0]
        paths = states.new_full((trellis.count, frames), NO_STATE)
        lengths = trellis.lengths[states].where(best > -math.inf, 0)
        for frame in reversed(range(frames)):
            paths[:, frame] = states.where(frame < lengths, NO_STATE)
            move = moves[frame][states].long()
            stays = (move == 0) | (frame >= lengths)
            states = states.where(stays, trellis.predecessors[states, move - 1])
        return BestPaths(best, paths)
