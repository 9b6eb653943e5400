"""Fused quantisation and dequantisation around an int8 product, a frame at a time."""

from typing import Any

import numba
from numba.extending import register_jitable
from numpy import float32, int32, ndarray, uint8

kernel: Any = numba.njit(nogil=True, error_model="numpy")
inlined: Any = register_jitable(forceinline=True)


@inlined
def _ordered(bits: int32) -> int32:
    """A float's bits as an integer that sorts as the float does, and back."""
    return int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@kernel
def quantize(
    x: ndarray, gain: ndarray, shift: ndarray, min_scale: float, out: ndarray, ranges: ndarray
) -> None:
    """`ranges` gets each frame's minimum and scale."""
    for row in range(len(x)):
        # LLVM vectorises the minimum of integers, and not that of floats.
        lowest, highest = int32(2**31 - 1), int32(-(2**31))
        for channel in range(x.shape[1]):
            bits = float32(x[row, channel] * gain[channel] + shift[channel]).view(int32)
            lowest, highest = min(lowest, _ordered(bits)), max(highest, _ordered(bits))
        low, high = int32(_ordered(lowest)).view(float32), int32(_ordered(highest)).view(float32)
        scale = max((high - low) / float32(255), float32(min_scale))
        ranges[row, 0], ranges[row, 1], inverse = low, scale, float32(1) / scale
        for channel in range(x.shape[1]):
            value = x[row, channel] * gain[channel] + shift[channel]
            out[row, channel] = uint8(int32((value - low) * inverse + float32(0.5)))


@kernel
def dequantize(y: ndarray, ranges: ndarray, sums: ndarray, bias: ndarray) -> None:
    for row in range(len(y)):
        low, scale = ranges[row, 0], ranges[row, 1]
        for channel in range(y.shape[1]):
            y[row, channel] = y[row, channel] * scale + low * sums[channel] + bias[channel]
