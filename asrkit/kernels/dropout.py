"""Counter-based dropout: the mask is a function of the seed and the position, so none is stored.

In unsigned 32-bit arithmetic, unit h of a row is kept when

    key = mix(mix(seed + row) + state)
    mix(key + h * UNIT_STRIDE) >> 8 >= threshold

where `mix` is MurmurHash3's finaliser. In the joint a row is a frame and the state a label
position, and in the encoder the state is 0. Every kernel must give this same mask.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

MIX_FIRST, MIX_SECOND = 0x85EBCA6B, 0xC2B2AE35
UNIT_STRIDE = 0x9E3779B9


@dataclass(frozen=True)
class Dropout:
    rate: float
    seed: int  # below 2 ** 31

    @classmethod
    def draw(cls, rate: float) -> Self:
        """Take the seed from torch's CPU generator, unless the rate is zero."""
        return cls(rate, int(torch.randint(2**31, (), device="cpu")) if rate else 0)

    @property
    def threshold(self) -> int:
        return int(self.rate * 2**24)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.rate)

    @property
    def arguments(self) -> tuple[int, int, float]:
        """As the kernels take it."""
        return self.seed, self.threshold, self.gain

    def mask(self, rows: Tensor, states: Tensor | int, width: int) -> Tensor:
        """(n, width), true where a unit is kept. `rows` and `states` are (n,) int32."""
        keys = _mix(_mix(rows + self.seed) + states)
        units = torch.arange(width, dtype=torch.int32, device=keys.device)
        return _shift(_mix(keys[:, None] + units * _signed(UNIT_STRIDE)), 8) >= self.threshold


# torch has little unsigned arithmetic. int32 wraps to the same bits, and only shifts differ.


def _mix(bits: Tensor) -> Tensor:
    bits = bits.bitwise_xor_(_shift(bits, 16)).mul_(_signed(MIX_FIRST))
    bits = bits.bitwise_xor_(_shift(bits, 13)).mul_(_signed(MIX_SECOND))
    return bits.bitwise_xor_(_shift(bits, 16))


def _shift(bits: Tensor, places: int) -> Tensor:
    return (bits >> places).bitwise_and_(2 ** (32 - places) - 1)


def _signed(constant: int) -> int:
    return (constant + 2**31) % 2**32 - 2**31
