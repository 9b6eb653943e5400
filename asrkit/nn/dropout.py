"""Dropout that is cheap on the CPU, where torch's own spends a fifth of a step on its masks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

LEVELS = 2**16


class Dropout(nn.Module):
    """On the CPU, one 64-bit random number decides four elements, and `p` is rounded to 2^-16."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.device.type == "cpu"):
            return functional.dropout(x, self.p, self.training)
        dropped = min(round(self.p * LEVELS), LEVELS - 1)
        bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: x.numel()].view(x.shape)
        kept = torch.ge(draws, dropped - LEVELS // 2)
        return x * kept.view(torch.uint8).to(x.dtype).mul_(LEVELS / (LEVELS - dropped))
