"""The numba back end: the forward-backward and Viterbi algorithms, an utterance at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from asrkit.losses.jit import kernel, require_jit
from asrkit.losses.otc.backend import Backend, BestPaths, Posteriors
from asrkit.losses.otc.graph import NO_STATE, Graphs
from asrkit.threads import available_threads, map_on_threads
from asrkit.types import Padded

LOG_NEGLIGIBLE = -25.0  # of a sum, or of all paths
NEGLIGIBLE = math.exp(LOG_NEGLIGIBLE)
MIN_SHARED_CELLS = 10**5  # frames times states: less is not worth waking other threads for


class NumbaBackend(Backend):
    name = "numba"

    def __init__(self, device: torch.device) -> None:
        require_jit(device)

    def sum_paths(self, scores: Padded, graphs: Graphs) -> Posteriors:
        # numpy asks for huge pages, so that a large array costs fewer page faults.
        classes, entries = (
            np.zeros(x, np.float32) for x in (scores.values.shape, len(graphs.labels))
        )

        def total(b: int, states: slice, *trellis: Any) -> float:
            frames, count = len(trellis[0]), states.stop - states.start
            scratch = np.empty((frames + 1, count)), np.empty((2, count))
            return _forward_backward(*trellis, *scratch, classes[b], entries[states])

        totals = _for_each_utterance(total, scores, graphs)
        return Posteriors(totals, torch.from_numpy(classes), torch.from_numpy(entries))

    def best_paths(self, scores: Padded, graphs: Graphs) -> BestPaths:
        paths = np.full(scores.values.shape[:2], NO_STATE)

        def best(b: int, states: slice, *trellis: Any) -> float:
            frames, count = len(trellis[0]), states.stop - states.start
            scratch = np.empty((2, count)), np.zeros((frames, count), np.int16)
            return _viterbi(*trellis, *scratch, paths[b])

        return BestPaths(_for_each_utterance(best, scores, graphs), torch.from_numpy(paths))


def _for_each_utterance(work: Callable[..., float], scores: Padded, graphs: Graphs) -> Tensor:
    """`work` gets an utterance's index, its states, and both kernels' first arguments."""
    values, lengths = scores.values.numpy(), scores.lengths.numpy()
    columns = graphs.labels, graphs.predecessors, graphs.weights, graphs.finals

    def run(b: int) -> float:
        states = slice(*graphs.bounds[b : b + 2])
        own = (column[states] for column in columns)
        return work(b, states, values[b, : lengths[b]], states.start, *own)

    is_shared = available_threads() > 1 and lengths @ np.diff(graphs.bounds) >= MIN_SHARED_CELLS
    results = (map_on_threads if is_shared else map)(run, range(len(values)))
    return torch.tensor([*results], dtype=torch.float64)


@kernel
def _forward_backward(
    scores: ndarray,
    first: int,
    labels: ndarray,
    predecessors: ndarray,
    weights: ndarray,
    finals: ndarray,
    alpha: ndarray,  # (T + 1, S)
    occupancy: ndarray,  # (2, S): at the even and the odd frames
    classes: ndarray,
    entries: ndarray,
) -> float:
    """Occupancy is passed back in the shares by which alpha came, so no beta is needed."""
    frames, (count, ways) = len(scores), predecessors.shape
    for state in range(count):
        alpha[0, state] = -math.inf if state else 0.0
    for t in range(frames):
        for state in range(count):
            # The sum so far is exp(peak) * (1 + rest). A NaN stays in its state to the end.
            peak, rest = alpha[t, state], 0.0
            for way in range(ways):
                before = predecessors[state, way]
                if before != NO_STATE:
                    score = alpha[t, before - first] + weights[state]
                    if score > peak:
                        gap, peak = peak - score, score
                        rest = (1 + rest) * math.exp(gap) if gap > LOG_NEGLIGIBLE else 0.0
                    elif score - peak > LOG_NEGLIGIBLE:
                        rest += math.exp(score - peak)
            reached = peak + math.log(1 + rest) if rest else peak
            alpha[t + 1, state] = reached + scores[t, labels[state]]
    total = -math.inf
    for state in range(count):
        total = np.logaddexp(total, alpha[frames, state] + finals[state])
    if total == -math.inf:
        return total
    for state in range(count):
        occupancy[frames % 2, state] = math.exp(alpha[frames, state] + finals[state] - total)
    for t in range(frames - 1, -1, -1):
        earlier = occupancy[t % 2]
        for state in range(count):
            earlier[state] = 0.0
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
    alpha: ndarray,  # (2, S): at the even and the odd frames
    moves: ndarray,  # (T, S) zeros: 0 is to stay, and 1 + k to come from predecessor k
    path: ndarray,
) -> float:
    frames, (count, ways) = len(scores), predecessors.shape
    for state in range(count):
        alpha[0, state] = -math.inf if state else 0.0
    for t in range(frames):
        earlier = alpha[t % 2]
        for state in range(count):
            peak = earlier[state]
            for way in range(ways):
                before = predecessors[state, way]
                if before != NO_STATE and earlier[before - first] + weights[state] > peak:
                    peak, moves[t, state] = earlier[before - first] + weights[state], way + 1
            alpha[1 - t % 2, state] = peak + scores[t, labels[state]]
    best, state = -math.inf, 0
    for last in range(count):
        score = alpha[frames % 2, last] + finals[last]
        if score > best or math.isnan(score):
            best, state = score, last
    for t in range(frames - 1 if best > -math.inf else -1, -1, -1):
        path[t] = first + state
        if moves[t, state]:
            state = predecessors[state, moves[t, state] - 1] - first
    return best
