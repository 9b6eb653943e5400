"""The primitives other than the lattice, as serial loops that release the GIL.

Inner loops are written for LLVM's vectoriser: float32 throughout, no calls into libm, and selects
for branches.
"""

import math

import numpy as np
from numpy import float32, int32, ndarray, uint32

from asrkit.kernels.dropout import MIX_FIRST, MIX_SECOND, UNIT_STRIDE
from asrkit.losses.jit import inlined, inlined_sum, kernel
from asrkit.losses.transducer.primitives import (
    ACTIVATIONS,
    BLANK,
    LABEL,
    NEGLIGIBLE,
    NORM,
    NUM_ARCS,
    NUM_SCORES,
)

RELU, TANH = ACTIVATIONS.index("relu"), ACTIVATIONS.index("tanh")
ZERO, ONE, TWO = float32(0), float32(1), float32(2)
LOG_NEGLIGIBLE = float32(math.log(NEGLIGIBLE))
LOG2_E = float32(1 / math.log(2))
LN2_HIGH, LN2_LOW = float32(355 / 512), float32(math.log(2) - 355 / 512)
ROUNDER = float32(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
TAYLOR = tuple(float32(1 / math.factorial(power)) for power in range(7, 0, -1))


@inlined
def _split_exp(x: float32) -> tuple[float32, float32]:
    """(2 ** k, e ** r - 1) where x = k ln 2 + r, for x <= 0. Its floor is NEGLIGIBLE."""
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
def _row_max(values: ndarray, i: int, count: int) -> float32:
    """A maximum of floats vectorises only if NaN is ruled out; one of integers always does."""
    peak = int32(-(2**31))
    for v in range(count):
        peak = max(peak, _ordered(float32(values[i, v]).view(int32)))
    return int32(_ordered(peak)).view(float32)


@inlined_sum
def _row_sum(values: ndarray, i: int, count: int) -> float32:
    total = ZERO
    for v in range(count):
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


@inlined
def _score_durations(logits: ndarray, i: int, first: int, scores: ndarray) -> None:
    peak, total, stop = logits[i, first], ZERO, first + scores.shape[1] - NUM_SCORES
    for v in range(first, stop):
        peak = max(peak, logits[i, v])
    for v in range(first, stop):
        logits[i, v] -= peak
        total += _exp(logits[i, v])
    for v in range(first, stop):
        scores[i, NUM_SCORES + v - first] = logits[i, v] - math.log(total)


@kernel
def score(logits: ndarray, blank: int, labels: ndarray, scores: ndarray) -> None:
    count, classes = len(logits), blank + 1
    for i in range(count):
        if scores.shape[1] > NUM_SCORES:
            _score_durations(logits, i, classes, scores)
        peak = _row_max(logits, i, classes)
        scores[i, BLANK] = logits[i, classes - 1] - peak
        scores[i, LABEL] = logits[i, labels[i]] - peak
        scores[i, NORM] = peak
        for v in range(classes):
            logits[i, v] -= peak
    _exp_in_place(logits)
    for i in range(count):
        log_sum = math.log(_row_sum(logits, i, classes))
        scores[i, BLANK] -= log_sum
        scores[i, LABEL] -= log_sum
        scores[i, NORM] += log_sum


@inlined
def _clamped(gradient: float32, clamp: float32) -> float32:
    gradient = ZERO if abs(gradient) < float32(NEGLIGIBLE) else gradient
    gradient = clamp if gradient > clamp else gradient
    return -clamp if gradient < -clamp else gradient


@kernel
def softmax_gradient(
    logits: ndarray,
    labels: ndarray,
    scores: ndarray,
    posteriors: ndarray,
    scales: ndarray,
    blank_class: int,
    clamp: float32,
) -> None:
    count, classes = len(logits), blank_class + 1
    durations = scores.shape[1] - NUM_SCORES
    for i in range(count):
        norm = scores[i, NORM]
        for v in range(classes):
            logits[i, v] -= norm
        for d in range(durations):
            logits[i, classes + d] = scores[i, NUM_SCORES + d]
    _exp_in_place(logits)
    for i in range(count):
        blank, label, scale = posteriors[i, BLANK], posteriors[i, LABEL], scales[i]
        for v in range(classes):
            logits[i, v] = _clamped(logits[i, v] * (blank + label), clamp) * scale
        # The arcs' entries are small differences, so they come from the more exact scores.
        at_label = label * _expm1(scores[i, LABEL]) + blank * _exp(scores[i, LABEL])
        at_blank = blank * _expm1(scores[i, BLANK]) + label * _exp(scores[i, BLANK])
        logits[i, labels[i]] = _clamped(at_label, clamp) * scale
        logits[i, classes - 1] = _clamped(at_blank, clamp) * scale
        by_any_duration = ZERO
        for d in range(durations):
            by_any_duration += posteriors[i, NUM_ARCS + d]
        for d in range(durations):
            gradient = logits[i, classes + d] * by_any_duration - posteriors[i, NUM_ARCS + d]
            logits[i, classes + d] = _clamped(gradient, clamp) * scale
        for v in range(classes + durations, logits.shape[1]):
            logits[i, v] = ZERO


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
