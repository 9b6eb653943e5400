"""Dropout that is cheap on the CPU, where torch's own spends a fifth of a step on its masks.

There, a mask is a view of one long row of random draws, from a random place on. It takes no time
to make, and no memory to keep for the backward pass.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.nn.dispatch import is_eager_on_cpu

PLACES = 2**20  # at which a mask can start

_rows: dict[tuple[float, torch.dtype], Tensor] = {}


class Dropout(nn.Module):
    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and is_eager_on_cpu(x)):
            return functional.dropout(x, self.p, self.training)
        start = int(torch.randint(PLACES, ()))
        row = _row(self.p, x.dtype, PLACES + x.numel())
        return x * row[start : start + x.numel()].view(x.shape)


def _row(p: float, dtype: torch.dtype, size: int) -> Tensor:
    """A longer row starts as a shorter one does, so a mask does not depend on earlier batches."""
    if len(row := _rows.get((p, dtype), torch.empty(0))) < size:
        generator = torch.Generator().manual_seed(0)
        with torch.inference_mode(False):
            parts = [torch.rand(PLACES, generator=generator) for _ in range(-(-size // PLACES))]
            row = _rows[p, dtype] = torch.cat(parts).ge_(p).div_(1 - p).to(dtype)
    return row
