"""What comes before and after an int8 product, as loops over a frame while it is in the cache."""

from typing import Any

import numba
from numba.extending import register_jitable
from numpy import float32, int32, ndarray, uint8

kernel: Any = numba.njit(nogil=True, error_model="numpy")
inlined: Any = register_jitable(forceinline=True)


@inlined
def _in_order(bits: int32) -> int32:
    """A float's bits as an integer that sorts as the float does, and back."""
    return int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@kernel
def quantize(
    x: ndarray, gain: ndarray, shift: ndarray, tiny: float, steps: ndarray, ranges: ndarray
) -> None:
    """`ranges` gets each frame's lowest value and the size of its steps."""
    for row in range(len(x)):
        # LLVM vectorises the minimum of integers, and not that of floats.
        least, most = int32(2**31 - 1), int32(-(2**31))
        for channel in range(x.shape[1]):
            bits = float32(x[row, channel] * gain[channel] + shift[channel]).view(int32)
            least, most = min(least, _in_order(bits)), max(most, _in_order(bits))
        low, high = int32(_in_order(least)).view(float32), int32(_in_order(most)).view(float32)
        step = max((high - low) / float32(255), float32(tiny))
        ranges[row, 0], ranges[row, 1], inverse = low, step, float32(1) / step
        for channel in range(x.shape[1]):
            value = x[row, channel] * gain[channel] + shift[channel]
            steps[row, channel] = uint8(int32((value - low) * inverse + float32(0.5)))


@kernel
def dequantize(y: ndarray, ranges: ndarray, sums: ndarray, bias: ndarray) -> None:
    for row in range(len(y)):
        low, step = ranges[row, 0], ranges[row, 1]
        for channel in range(y.shape[1]):
            y[row, channel] = y[row, channel] * step + low * sums[channel] + bias[channel]
