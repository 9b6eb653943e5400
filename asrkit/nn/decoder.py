"""The attention head: a Transformer decoder with cross-attention, as in NeMo's Canary."""

import math
from contextlib import nullcontext
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from asrkit.nn.arguments import check_padded
from asrkit.nn.attention import NOT_CUDNN
from asrkit.nn.dispatch import Dropout, Linear, product
from asrkit.settings import BelowOne, Count, CountOrZero, Layers, Range, checks_types
from asrkit.types import Padded

ClipSeconds = Annotated[float, Range("seconds from 0 to 30", lambda s: 0 <= s <= 30)]


class AttentionDecoder(nn.Module):
    """A pre-norm Transformer decoder, whose output layer is its token embedding.

    Args:
        input_dim: the encoder's width. If it is not `dim`, the states are projected.
        vocabulary_size: V, the number of tokens.
        dim: the decoder's width.
        layers: the number of blocks.
        heads: the number of attention heads.
        feed_forward_factor: the feed-forward layer's width over `dim`.
        dropout: the dropout probability on the embedding and on each residual branch.
        attention_dropout: the dropout probability on attention weights.
        max_length: the most tokens in a search, with the prompt's.
        spare_rows: classes after the V tokens, which take part in the softmax.
        end_token: the id that ends a sequence, and starts one that has no prompt. None is V.
        padding_token: an id that ends a hypothesis too.
        shortest_audio: the seconds to which a clip is padded with zeros before it is decoded.
        max_beam_delta: NeMo's limit for a beam search: the most tokens beyond the frames.
    """

    @checks_types
    def __init__(
        self,
        *,
        input_dim: int,
        vocabulary_size: int,
        dim: Count,
        layers: Layers,
        heads: Count = 4,
        feed_forward_factor: Count = 4,
        dropout: BelowOne = 0.1,
        attention_dropout: BelowOne = 0.0,
        max_length: Count = 1024,
        spare_rows: CountOrZero = 1,
        end_token: CountOrZero | None = None,
        padding_token: CountOrZero | None = None,
        shortest_audio: ClipSeconds = 0.0,
        max_beam_delta: CountOrZero | None = None,
    ) -> None:
        super().__init__()
        classes = vocabulary_size + spare_rows
        self.end = vocabulary_size if end_token is None else end_token
        if dim % heads or dim % 2:
            raise ValueError(f"dim={dim} must be even, and a multiple of heads={heads}")
        if max(self.end, padding_token or 0) >= classes:
            raise ValueError(f"end_token and padding_token must be among its {classes} classes")
        self.vocabulary_size, self.padding_token = vocabulary_size, padding_token
        self.dim, self.max_length, self.shortest_audio = dim, max_length, shortest_audio
        self.max_beam_delta = max_beam_delta
        self.project = Linear(input_dim, dim) if input_dim != dim else nn.Identity()
        self.embedding = nn.Embedding(classes, dim)
        nn.init.normal_(self.embedding.weight, std=dim**-0.5)
        self.embedding_norm = nn.LayerNorm(dim)
        self.dropout = Dropout(dropout)
        self.blocks = nn.ModuleList(
            DecoderBlock(dim, heads, feed_forward_factor, dropout, attention_dropout)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(dim)
        self.output_bias = nn.Parameter(torch.zeros(classes))

    def forward(self, encoded: Padded, tokens: Tensor) -> Tensor:
        """Float32 log-probabilities (B, U, classes) of what follows each of `tokens` (B, U).

        `encoded` is (B, T, input_dim), or one utterance that all B sequences attend to.
        """
        check_padded("encoded", encoded)
        states = encoded.values.masked_fill(~encoded.mask()[..., None], 0.0)
        if not states.shape[1]:
            states = functional.pad(states, (0, 0, 0, 1))
        # An utterance with no frames attends to one of zeros, since a softmax needs something.
        mask = Padded(states, encoded.lengths.clamp(min=1)).mask()[:, None, None]
        memory = self.project(states)
        x = self.embed(tokens, torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x, memory, mask)
        return self.log_probs(x)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The blocks' input (B, U, dim) for `tokens` (B, U) at `positions` (B, U) or (U,)."""
        x = self.embedding(tokens) + sinusoids(positions, self.dim)
        return self.dropout(self.embedding_norm(x))

    def log_probs(self, x: Tensor) -> Tensor:
        """Map the blocks' output `x` (B, U, dim) to float32 log-probabilities (B, U, classes)."""
        logits = product(self.norm(x), self.embedding.weight, self.output_bias)
        return logits.float().log_softmax(-1)


class DecoderBlock(nn.Module):
    def __init__(
        self, dim: int, heads: int, factor: int, dropout: float, attention_dropout: float
    ) -> None:
        super().__init__()
        self.self_attention = SelfAttention(dim, heads, attention_dropout)
        self.cross_attention = CrossAttention(dim, heads, attention_dropout)
        self.feed_forward = FeedForward(dim, factor)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
        x = x + self.dropout(self.self_attention(x))
        x = x + self.dropout(self.cross_attention(x, memory, mask))
        return x + self.dropout(self.feed_forward(x))


class SelfAttention(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.norm = nn.LayerNorm(dim)
        self.query_key_value = Linear(dim, 3 * dim)
        self.output = Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = by_head(self.query_key_value(self.norm(x)), 3, self.heads)
        dropout = self.dropout if self.training else 0.0
        return self.output(attend(query, key, value, None, dropout))


class CrossAttention(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.norm = nn.LayerNorm(dim)
        self.query = Linear(dim, dim)
        self.key_value = Linear(dim, 2 * dim)
        self.output = Linear(dim, dim)

    def forward(self, x: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
        [query] = by_head(self.query(self.norm(x)), 1, self.heads)
        key, value = by_head(self.key_value(memory).expand(len(x), -1, -1), 2, self.heads)
        dropout = self.dropout if self.training else 0.0
        return self.output(attend(query, key, value, mask, dropout))


class FeedForward(nn.Module):
    def __init__(self, dim: int, factor: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.expand = Linear(dim, factor * dim)
        self.output = Linear(factor * dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.expand(self.norm(x)).relu())


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float = 0.0
) -> Tensor:
    """From (B, heads, N, width) to (B, N, dim). With no `mask`, it is causal."""
    with nullcontext() if key.is_cpu else sdpa_kernel(NOT_CUDNN):
        mixed = functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=mask is None
        )
    return mixed.transpose(1, 2).flatten(2)


def by_head(x: Tensor, parts: int, heads: int) -> Tensor:
    """(B, T, parts * dim) as (parts, B, heads, T, dim / heads)."""
    return x.unflatten(2, (parts, heads, -1)).permute(2, 0, 3, 1, 4)


def sinusoids(positions: Tensor, dim: int) -> Tensor:
    """(..., dim), scaled down since the embedding is not scaled up."""
    rates = torch.exp(torch.arange(0, dim, 2, device=positions.device) * (-math.log(10_000) / dim))
    angles = positions[..., None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2) / math.sqrt(dim)
