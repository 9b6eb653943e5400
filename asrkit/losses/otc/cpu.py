"""The numba back end: the forward-backward and Viterbi algorithms, an utterance at a time."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numba.extending import is_jitted
from numpy import ndarray

from asrkit.losses.otc.backend import BestPaths, Posteriors
from asrkit.losses.otc.graph import NO_STATE, Graphs
from asrkit.losses.transducer.cpu.kernels import kernel
from asrkit.types import Padded

LOG_NEGLIGIBLE = -25.0  # of a sum, or of all paths
NEGLIGIBLE = math.exp(LOG_NEGLIGIBLE)


class NumbaBackend:
    name = "numba"

    def __init__(self) -> None:
        if not is_jitted(_forward_backward):
            raise RuntimeError("NUMBA_DISABLE_JIT is set")

    def sum_paths(self, scores: Padded, graphs: Graphs) -> Posteriors:
        classes, entries = torch.zeros_like(scores.values), torch.zeros(len(graphs.labels))
        totals = [
            _forward_backward(*trellis, classes.numpy()[b], entries.numpy()[states])
            for b, (states, trellis) in enumerate(_trellises(scores, graphs))
        ]
        return Posteriors(torch.tensor(totals, dtype=torch.float64), classes, entries)

    def best_paths(self, scores: Padded, graphs: Graphs) -> BestPaths:
        paths = np.full(scores.values.shape[:2], NO_STATE)
        best = [_viterbi(*own, paths[b]) for b, (_, own) in enumerate(_trellises(scores, graphs))]
        return BestPaths(torch.tensor(best, dtype=torch.float64), torch.from_numpy(paths))


def _trellises(scores: Padded, graphs: Graphs) -> Iterator[tuple[slice, tuple[Any, ...]]]:
    """Each utterance's states, and the arguments that both kernels start with."""
    columns = graphs.labels, graphs.predecessors, graphs.weights, graphs.finals
    for own, (first, stop) in zip(scores.unbind(), pairwise(graphs.bounds), strict=True):
        yield slice(first, stop), (own.numpy(), first, *(x[first:stop] for x in columns))


@kernel
def _forward_backward(
    scores: ndarray,
    first: int,
    labels: ndarray,
    predecessors: ndarray,
    weights: ndarray,
    finals: ndarray,
    classes: ndarray,
    entries: ndarray,
) -> float:
    """Occupancy is passed back in the shares by which alpha came, so no beta is needed."""
    frames, (count, ways) = len(scores), predecessors.shape
    alpha = np.empty((frames + 1, count))
    for state in range(count):
        alpha[0, state] = -math.inf if state else 0.0
    for t in range(frames):
        for state in range(count):
            peak, rest = alpha[t, state], 0.0  # the sum so far is exp(peak) * (1 + rest)
            for way in range(ways):
                before = predecessors[state, way]
                if before != NO_STATE:
                    score = alpha[t, before - first] + weights[state]
                    if score > peak:
                        gap, peak = peak - score, score
                        rest = (1 + rest) * math.exp(gap) if gap > LOG_NEGLIGIBLE else 0.0
                    elif score - peak > LOG_NEGLIGIBLE:
                        rest += math.exp(score - peak)
                    elif math.isnan(score):
                        peak = score
            alpha[t + 1, state] = peak + (math.log(1 + rest) if rest else 0.0)
            alpha[t + 1, state] += scores[t, labels[state]]
    total = -math.inf
    for state in range(count):
        total = np.logaddexp(total, alpha[frames, state] + finals[state])
    if not math.isfinite(total):
        return total
    occupancy = np.zeros((2, count))  # at the even and the odd frames
    for state in range(count):
        occupancy[frames % 2, state] = math.exp(alpha[frames, state] + finals[state] - total)
    for t in range(frames - 1, -1, -1):
        earlier = occupancy[t % 2]
        earlier.fill(0.0)
        for state in range(count):
            share = occupancy[1 - t % 2, state]
            if share < NEGLIGIBLE:
                continue
            classes[t, labels[state]] += share
            reached = alpha[t + 1, state] - scores[t, labels[state]]
            earlier[state] += share * math.exp(alpha[t, state] - reached)
            for way in range(ways):
                before = predecessors[state, way]
                if before != NO_STATE:
                    part = share * math.exp(alpha[t, before - first] + weights[state] - reached)
                    earlier[before - first] += part
                    entries[state] += part
    return total


@kernel
def _viterbi(
    scores: ndarray,
    first: int,
    labels: ndarray,
    predecessors: ndarray,
    weights: ndarray,
    finals: ndarray,
    path: ndarray,
) -> float:
    frames, (count, ways) = len(scores), predecessors.shape
    moves = np.zeros((frames, count), np.int16)  # 0 is to stay
    alpha, following = np.full(count, -math.inf), np.empty(count)
    alpha[0] = 0.0
    for t in range(frames):
        for state in range(count):
            peak = alpha[state]
            for way in range(ways):
                before = predecessors[state, way]
                if before != NO_STATE and alpha[before - first] + weights[state] > peak:
                    peak, moves[t, state] = alpha[before - first] + weights[state], way + 1
            following[state] = peak + scores[t, labels[state]]
        alpha, following = following, alpha
    state = np.argmax(alpha + finals)
    best = alpha[state] + finals[state]
    for t in range(frames - 1 if best > -math.inf else -1, -1, -1):
        path[t] = first + state
        if moves[t, state]:
            state = predecessors[state, moves[t, state] - 1] - first
    return best
