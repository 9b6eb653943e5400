"""The numba back end's forward-backward algorithm for one utterance, in float64."""

import math

import numpy as np
from numpy import ndarray

from asrkit.losses.jit import inlined, kernel
from asrkit.losses.transducer.cpu.kernels import LOG_NEGLIGIBLE
from asrkit.losses.transducer.primitives import BLANK, LABEL, NEGLIGIBLE, NUM_ARCS, NUM_SCORES


@kernel
def forward_backward(
    scores: ndarray, frames: int, states: int, split: ndarray, posteriors: ndarray
) -> float:
    """Return one utterance's loss and fill its `posteriors`. `split` (T * (U + 1), 2) is scratch.

    The alpha recursion notes in `split` what fractions of a cell's alpha came by blank and label.
    Passing occupancy back in those fractions gives the posteriors, with no beta and no second exp.
    """
    alpha = np.empty(states)
    alpha[0] = 0.0
    for t in range(frames):
        for u in range(0 if t else 1, states):
            cell = t * states + u
            by_blank = alpha[u] + scores[cell - states, BLANK] if t else -math.inf
            by_label = alpha[u - 1] + scores[cell - 1, LABEL] if u else -math.inf
            likelier, rarer = (BLANK, LABEL) if by_blank > by_label else (LABEL, BLANK)
            high, low = (by_blank, by_label) if likelier == BLANK else (by_label, by_blank)
            if low == -math.inf or low - high < LOG_NEGLIGIBLE:
                ratio, alpha[u] = 0.0, high
            else:
                ratio = math.exp(low - high)
                alpha[u] = high + math.log(1 + ratio)
            split[cell, likelier], split[cell, rarer] = 1 / (1 + ratio), ratio / (1 + ratio)

    last = frames * states - 1
    total = alpha[states - 1] + scores[last, BLANK]
    by_blanks = alpha  # alpha's memory now holds the posterior of each state's blank arc
    for u in range(states):
        by_blanks[u] = 0.0 if math.isfinite(total) else math.nan
    by_blanks[states - 1] += 1
    for t in range(frames - 1, -1, -1):
        by_label = 0.0
        for u in range(states - 1, -1, -1):
            cell = t * states + u
            posteriors[cell, BLANK], posteriors[cell, LABEL] = by_blanks[u], by_label
            occupancy = by_blanks[u] + by_label
            occupancy = 0.0 if occupancy < NEGLIGIBLE else occupancy
            by_blanks[u] = occupancy * split[cell, BLANK]
            by_label = occupancy * split[cell, LABEL]
    return -total


@inlined
def _log_add(a: float, b: float) -> float:
    high, low = (a, b) if a > b else (b, a)
    if low == -math.inf or low - high < LOG_NEGLIGIBLE:
        return high
    return high + math.log(1 + math.exp(low - high))


@kernel
def tdt_forward_backward(
    scores: ndarray,
    frames: int,
    states: int,
    durations: ndarray,
    sigma: float,
    sums: ndarray,
    posteriors: ndarray,
) -> float:
    """As `forward_backward`, for a TDT. `sums` (T * (U + 1), 2) is scratch.

    A blank moves at least one frame, and a path ends with a blank that lands exactly on `frames`.
    """
    occupancy, beta, count = sums[:, 0], sums[:, 1], frames * states
    for cell in range(count - 1, -1, -1):
        t, u = divmod(cell, states)
        onward = -math.inf
        for d in range(len(durations)):
            landing, jump = t + durations[d], np.float64(scores[cell, NUM_SCORES + d]) - sigma
            target = landing * states + u
            if t < landing < frames:
                onward = _log_add(onward, jump + scores[cell, BLANK] + beta[target])
            if landing == frames and u + 1 == states:
                onward = _log_add(onward, jump + scores[cell, BLANK])
            if landing < frames and u + 1 < states:
                onward = _log_add(onward, jump + scores[cell, LABEL] + beta[target + 1])
        beta[cell], occupancy[cell] = onward, 0.0

    # Each arc takes its fraction of the cell's occupancy onward, so alpha is not needed.
    occupancy[0] = 1.0
    for cell in range(count):
        t, u = divmod(cell, states)
        for column in range(posteriors.shape[1]):
            posteriors[cell, column] = 0.0 if math.isfinite(beta[0]) else math.nan
        if not occupancy[cell] > NEGLIGIBLE:
            continue
        for d in range(len(durations)):
            landing, jump = t + durations[d], scores[cell, NUM_SCORES + d] - beta[cell] - sigma
            target, by_blank, by_label = landing * states + u, 0.0, 0.0
            if t < landing < frames:
                by_blank = occupancy[cell] * math.exp(jump + scores[cell, BLANK] + beta[target])
                occupancy[target] += by_blank
            if landing == frames and u + 1 == states:
                by_blank = occupancy[cell] * math.exp(jump + scores[cell, BLANK])
            if landing < frames and u + 1 < states:
                by_label = occupancy[cell] * math.exp(jump + scores[cell, LABEL] + beta[target + 1])
                occupancy[target + 1] += by_label
            posteriors[cell, BLANK] += by_blank
            posteriors[cell, LABEL] += by_label
            posteriors[cell, NUM_ARCS + d] += by_blank + by_label
    return -beta[0]
