"""The numba back end's sums over one utterance's paths, in float64."""

import math

import numpy as np
from numpy import ndarray

from asrkit.losses.transducer.cpu.kernels import LOG_NEGLIGIBLE, inlined, kernel
from asrkit.losses.transducer.primitives import BLANK, LABEL, NEGLIGIBLE, NUM_FLOWS, NUM_SCORES


@kernel
def sum_paths(scores: ndarray, frames: int, states: int, shares: ndarray, flows: ndarray) -> float:
    """Return one utterance's loss and fill its `flows`. `shares` (T * (U + 1), 2) is scratch.

    The alpha recursion notes what share of the paths into each cell came by blank and by label.
    Handing occupancy back along those shares gives the flows, with no beta and no second exp.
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
            shares[cell, likelier], shares[cell, rarer] = 1 / (1 + ratio), ratio / (1 + ratio)

    last = frames * states - 1
    total = alpha[states - 1] + scores[last, BLANK]
    by_blanks = alpha  # reused: the flow that each state's blank carries into the next frame
    for u in range(states):
        by_blanks[u] = 0.0 if math.isfinite(total) else math.nan
    by_blanks[states - 1] += 1
    for t in range(frames - 1, -1, -1):
        by_label = 0.0
        for u in range(states - 1, -1, -1):
            cell = t * states + u
            flows[cell, BLANK], flows[cell, LABEL] = by_blanks[u], by_label
            occupancy = by_blanks[u] + by_label
            occupancy = 0.0 if occupancy < NEGLIGIBLE else occupancy
            by_blanks[u] = occupancy * shares[cell, BLANK]
            by_label = occupancy * shares[cell, LABEL]
    return -total


@inlined
def _log_add(a: float, b: float) -> float:
    high, low = (a, b) if a > b else (b, a)
    if low == -math.inf or low - high < LOG_NEGLIGIBLE:
        return high
    return high + math.log(1 + math.exp(low - high))


@kernel
def sum_tdt_paths(
    scores: ndarray,
    frames: int,
    states: int,
    durations: ndarray,
    sigma: float,
    sums: ndarray,
    flows: ndarray,
) -> float:
    """As `sum_paths`, where arcs jump. `sums` is scratch for two numbers a cell.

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

    # Each arc takes its share of the cell's occupancy onward, so alpha is not needed.
    occupancy[0] = 1.0
    for cell in range(count):
        t, u = divmod(cell, states)
        for column in range(flows.shape[1]):
            flows[cell, column] = 0.0 if math.isfinite(beta[0]) else math.nan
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
            flows[cell, BLANK] += by_blank
            flows[cell, LABEL] += by_label
            flows[cell, NUM_FLOWS + d] += by_blank + by_label
    return -beta[0]
