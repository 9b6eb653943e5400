"""The five primitives as serial loops that release the GIL.

Inner loops are written for LLVM's vectoriser: float32 throughout, no calls into libm, and selects
for branches. Nothing is cached on disk, which may be read-only or shared between ranks.
"""

import math
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable
from numpy import float32, int32, ndarray, uint32

from asrkit.losses.dropout import MIX_FIRST, MIX_SECOND, UNIT_STRIDE
from asrkit.losses.primitives import ACTIVATIONS, BLANK, LABEL, NEGLIGIBLE, NORM

# Full fastmath would assume that NaN never occurs, and reordering would undo `_exp`'s rounding.
kernel: Any = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"})
inlined: Any = register_jitable(forceinline=True, error_model="numpy", fastmath={"contract"})
inlined_sum: Any = register_jitable(forceinline=True, fastmath={"reassoc"})

RELU, TANH = ACTIVATIONS.index("relu"), ACTIVATIONS.index("tanh")
ZERO, ONE, TWO = float32(0), float32(1), float32(2)
LOG_NEGLIGIBLE = float32(math.log(NEGLIGIBLE))
LOG2_E = float32(1 / math.log(2))
LN2_HIGH, LN2_LOW = float32(355 / 512), float32(math.log(2) - 355 / 512)
ROUNDER = float32(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
TAYLOR = tuple(float32(1 / math.factorial(power)) for power in range(7, 0, -1))


@inlined
def _split_exp(x: float32) -> tuple[float32, float32]:
    """(2 ** k, e ** r - 1) where x = k ln 2 + r, for x <= 0. Stops falling at NEGLIGIBLE."""
    x = LOG_NEGLIGIBLE if x < LOG_NEGLIGIBLE else x
    rounded = float32(x * LOG2_E + ROUNDER)
    k = rounded - ROUNDER
    r = x - k * LN2_HIGH - k * LN2_LOW
    c7, c6, c5, c4, c3, c2, c1 = TAYLOR
    series = r * (c1 + r * (c2 + r * (c3 + r * (c4 + r * (c5 + r * (c6 + r * c7))))))
    return int32((rounded.view(int32) + 127) << 23).view(float32), series


@inlined
def _exp(x: float32) -> float32:
    power, series = _split_exp(x)
    return power * series + power


@inlined
def _expm1(x: float32) -> float32:
    power, series = _split_exp(x)
    return power * series + (power - ONE)


@inlined
def _ordered(bits: int32) -> int32:
    """Map a float's bits to an integer that sorts as the float does, and back."""
    return int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inlined
def _row_max(values: ndarray, i: int) -> float32:
    """A maximum of floats vectorises only if NaN is ruled out; one of integers always does."""
    peak = int32(-(2**31))
    for v in range(values.shape[1]):
        peak = max(peak, _ordered(float32(values[i, v]).view(int32)))
    return int32(_ordered(peak)).view(float32)


@inlined_sum
def _row_sum(values: ndarray, i: int) -> float32:
    total = ZERO
    for v in range(values.shape[1]):
        total += values[i, v]
    return total


@inlined
def _exp_in_place(values: ndarray) -> None:
    """One loop over all rows, so that a small vocabulary still fills the vector registers."""
    flat = values.reshape(-1)
    for i in range(len(flat)):
        flat[i] = _exp(flat[i])


@inlined
def _mix(bits: uint32) -> uint32:
    """numba widens each integer result to 64 bits; the casts keep the vector lanes narrow."""
    bits = uint32(bits)
    bits = uint32(uint32(bits ^ (bits >> uint32(16))) * uint32(MIX_FIRST))
    bits = uint32(uint32(bits ^ (bits >> uint32(13))) * uint32(MIX_SECOND))
    return uint32(bits ^ (bits >> uint32(16)))


@inlined
def _drop_out(
    values: ndarray, i: int, frame: uint32, state: uint32, dropout: tuple[int, int, float]
) -> None:
    seed, threshold, gain = dropout
    if threshold:
        key = _mix(uint32(_mix(uint32(seed + frame)) + uint32(state)))
        for h in range(values.shape[1]):
            bits = _mix(uint32(key + uint32(h) * uint32(UNIT_STRIDE)))
            values[i, h] *= float32(gain) if uint32(bits >> 8) >= uint32(threshold) else ZERO


@inlined
def _tanh(x: float32) -> float32:
    decay = _expm1(-TWO * abs(x))
    return np.copysign(decay / (TWO + decay), x)


@inlined
def _sigmoid(x: float32) -> float32:
    decay = _exp(-abs(x))
    return (decay if x < ZERO else ONE) / (ONE + decay)


@inlined
def _logistic_slope(x: float32) -> float32:
    decay = _exp(-abs(x))
    return decay / ((ONE + decay) * (ONE + decay))


@kernel
def gather(
    encoded: ndarray,
    predicted: ndarray,
    activation: int,
    dropout: tuple[int, int, float],
    frames: ndarray,
    states: ndarray,
    hidden: ndarray,
) -> None:
    width = hidden.shape[1]
    for i in range(len(frames)):
        frame, state = uint32(frames[i]), uint32(states[i])  # unsigned, so no wrap-around test
        if activation == RELU:
            for h in range(width):
                x = encoded[frame, h] + predicted[state, h]
                hidden[i, h] = ZERO if x < ZERO else x
        elif activation == TANH:
            for h in range(width):
                hidden[i, h] = _tanh(encoded[frame, h] + predicted[state, h])
        else:
            for h in range(width):
                hidden[i, h] = _sigmoid(encoded[frame, h] + predicted[state, h])
        _drop_out(hidden, i, frame, state, dropout)


@kernel
def score(logits: ndarray, labels: ndarray, scores: ndarray) -> None:
    count, classes = logits.shape
    for i in range(count):
        peak = _row_max(logits, i)
        scores[i, BLANK] = logits[i, classes - 1] - peak
        scores[i, LABEL] = logits[i, labels[i]] - peak
        scores[i, NORM] = peak
        for v in range(classes):
            logits[i, v] -= peak
    _exp_in_place(logits)
    for i in range(count):
        log_sum = math.log(_row_sum(logits, i))
        scores[i, BLANK] -= log_sum
        scores[i, LABEL] -= log_sum
        scores[i, NORM] += log_sum


@kernel
def lattice(scores: ndarray, frames: int, states: int, shares: ndarray, flows: ndarray) -> float:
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
def _bounded(gradient: float32, clamp: float32) -> float32:
    gradient = ZERO if abs(gradient) < float32(NEGLIGIBLE) else gradient
    gradient = clamp if gradient > clamp else gradient
    return -clamp if gradient < -clamp else gradient


@kernel
def softmax_gradient(
    logits: ndarray,
    labels: ndarray,
    scores: ndarray,
    flows: ndarray,
    scales: ndarray,
    clamp: float32,
) -> None:
    count, classes = logits.shape
    for i in range(count):
        norm = scores[i, NORM]
        for v in range(classes):
            logits[i, v] -= norm
    _exp_in_place(logits)
    for i in range(count):
        blank, label, scale = flows[i, BLANK], flows[i, LABEL], scales[i]
        for v in range(classes):
            logits[i, v] = _bounded(logits[i, v] * (blank + label), clamp) * scale
        # The arcs' entries are small differences, so they come from the more exact scores.
        at_label = label * _expm1(scores[i, LABEL]) + blank * _exp(scores[i, LABEL])
        at_blank = blank * _expm1(scores[i, BLANK]) + label * _exp(scores[i, BLANK])
        logits[i, labels[i]] = _bounded(at_label, clamp) * scale
        logits[i, classes - 1] = _bounded(at_blank, clamp) * scale


@kernel
def scatter(
    encoded: ndarray,
    predicted: ndarray,
    activation: int,
    dropout: tuple[int, int, float],
    frames: ndarray,
    states: ndarray,
    gradient: ndarray,
    grad_encoded: ndarray,
    grad_predicted: ndarray,
) -> None:
    width = gradient.shape[1]
    for i in range(len(frames)):
        frame, state = uint32(frames[i]), uint32(states[i])
        if activation == RELU:
            for h in range(width):
                gradient[i, h] *= ONE if encoded[frame, h] + predicted[state, h] > ZERO else ZERO
        else:
            stretch = TWO if activation == TANH else ONE  # tanh(x) = 2 sigmoid(2 x) - 1
            for h in range(width):
                x = encoded[frame, h] + predicted[state, h]
                gradient[i, h] *= stretch * stretch * _logistic_slope(stretch * x)
        _drop_out(gradient, i, frame, state, dropout)
        for h in range(width):
            grad_encoded[frame, h] += gradient[i, h]
            grad_predicted[state, h] += gradient[i, h]
