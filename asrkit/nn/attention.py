"""Self-attention with relative positions, as in Transformer-XL."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

# Finite, so that an utterance with no frames attends evenly to its padding and makes no NaN.
MASKED_SCORE = -10_000.0


class RelativeAttention(nn.Module):
    """Query i scores key j as (q_i + content_bias) . k_j + (q_i + position_bias) . p_(i-j)."""

    def __init__(self, dim: int, *, heads: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.norm = nn.LayerNorm(dim)
        self.query_key_value = nn.Linear(dim, 3 * dim, bias=bias)
        self.position = nn.Linear(dim, dim, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(heads, dim // heads))
        self.position_bias = nn.Parameter(torch.zeros(heads, dim // heads))
        self.output = nn.Linear(dim, dim, bias=bias)

    def forward(self, x: Tensor, valid: Tensor, sinusoids: Tensor) -> Tensor:
        """x is (B, T, dim), valid (B, T), and sinusoids are those of `offset_sinusoids`."""
        projected = self.query_key_value(self.norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)  # each (B, heads, T, head size)
        positions = self.position(sinusoids).unflatten(-1, (self.heads, -1)).permute(1, 2, 0)
        by_offset = (query + self.position_bias[:, None]) @ (positions / math.sqrt(key.shape[-1]))
        attended = functional.scaled_dot_product_attention(
            query + self.content_bias[:, None],
            key,
            value,
            attn_mask=offsets_to_keys(by_offset).masked_fill(~valid[:, None, None], MASKED_SCORE),
            dropout_p=self.dropout if self.training else 0.0,
        )
        return self.output(attended.transpose(1, 2).flatten(2))


def offset_sinusoids(frames: int, dim: int, device: torch.device) -> Tensor:
    """(2 * frames, dim), for the offsets i - j from frames - 1 down to -frames."""
    offsets = torch.arange(frames - 1, -frames - 1, -1, device=device, dtype=torch.float32)
    rates = torch.exp(torch.arange(0, dim, 2, device=device) * (-math.log(10_000.0) / dim))
    angles = offsets[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def offsets_to_keys(scores: Tensor) -> Tensor:
    """View scores by offset (..., T, 2T) as scores by key (..., T, T).

    Key j of query i is in column T - 1 - i + j. Reading the flat rows with a stride that is one
    short of their length starts each row one column further left, with no copy.
    """
    frames = scores.shape[-2]
    skewed = scores.flatten(-2)[..., frames - 1 : -1]
    return skewed.unflatten(-1, (frames, 2 * frames - 1))[..., :frames]
