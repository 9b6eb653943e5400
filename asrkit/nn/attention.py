"""Self-attention with relative positions, with its masks and its cache."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from asrkit.nn.dispatch import Dropout, Linear, is_eager, is_exporting

QUERIES_AT_ONCE = 1024  # in inference, where a longer utterance's scores are never whole
# Added to a masked score, and far beyond any score of a pretrained model. It is finite, so that an
# utterance with no frames attends to its padding and makes no NaN.
MASKED_SCORE = -1e9
# cuDNN's attention plans anew for each shape, which takes far longer than the batch.
NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def score_type(dtype: torch.dtype) -> torch.dtype:
    """A pretrained model's scores can overflow fp16."""
    return torch.float32 if dtype == torch.float16 else dtype


class Frames(NamedTuple):
    """The masks and the positional encoding of a batch's T frames, which all blocks share."""

    valid: Tensor  # (B, T): false in the padding
    attention_mask: Tensor  # (B, 1, 1 or T, keys): true where a query may not attend to a key
    sinusoids: Tensor  # (keys + T, dim), from `relative_sinusoids`


class Cache:
    """A layer's last `max_frames` inputs, for cache-aware streaming."""

    def __init__(self, max_frames: int, initial: Tensor | None = None) -> None:
        self.max_frames = max_frames
        self.frames = initial

    def update(self, x: Tensor) -> Tensor:
        """Return the cached frames followed by x (B, T, ...), and cache the last of them."""
        joined = x if self.frames is None else torch.cat([self.frames.to(x.dtype), x], dim=1)
        self.frames = joined[:, max(0, joined.shape[1] - self.max_frames) :]
        return joined


class RelativeAttention(nn.Module):
    """Self-attention with relative positions, as in Transformer-XL.

    Query i scores key j as (q_i + content_bias) . k_j + (q_i + position_bias) . p_(i-j).
    The first `global_tokens` frames attend to all frames, and all to them, by q . k alone.
    """

    def __init__(
        self, dim: int, heads: int, dropout: float, bias: bool, global_tokens: int = 0
    ) -> None:
        super().__init__()
        self.global_tokens = global_tokens
        self.heads = heads
        self.dropout = Dropout(dropout)
        self.norm = nn.LayerNorm(dim)
        self.query_key_value = Linear(dim, 3 * dim, bias=bias)
        self.position = Linear(dim, dim, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(heads, dim // heads))
        self.position_bias = nn.Parameter(torch.zeros(heads, dim // heads))
        self.output = Linear(dim, dim, bias=bias)

    def forward(self, x: Tensor, frames: Frames, cache: Cache | None = None) -> Tensor:
        """x is (B, T, dim)."""
        projected = self.query_key_value(self.norm(x))
        return self.output(self.mix(projected, self.position(frames.sinusoids), frames, cache))

    def mix(
        self, projected: Tensor, positions: Tensor, frames: Frames, cache: Cache | None = None
    ) -> Tensor:
        """All that lies between the linear layers: (B, T, 3 * dim) to (B, T, dim)."""
        if (dtype := score_type(projected.dtype)) != projected.dtype:
            with torch.autocast(projected.device.type, enabled=False):
                mixed = self.mix(projected.to(dtype), positions.to(dtype), frames, cache)
            return mixed.to(projected.dtype)
        projected = projected.unflatten(-1, (3, self.heads, -1))
        query, key, value = (x.transpose(1, 2) for x in projected.unbind(2))  # (B, heads, T, size)
        if cache is not None:
            key, value = cache.update(projected[:, :, 1:]).permute(2, 0, 3, 1, 4)
        mask = frames.attention_mask

        def bias_of(query: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
            return self.position_scores(query, positions) + (MASKED_SCORE * mask).to(key.dtype)

        is_eager_inference = is_eager() and not torch.is_grad_enabled()
        if self.global_tokens:
            bias = bias_of(query, positions, mask)
            attended = self.attend_with_global_tokens(query, key, value, bias, frames.valid)
        elif is_eager_inference and (count := query.shape[2]) > QUERIES_AT_ONCE:
            attended = query + self.content_bias[:, None]
            for start in range(0, count, QUERIES_AT_ONCE):
                rows = slice(start, min(start + QUERIES_AT_ONCE, count))
                offsets = positions[count - rows.stop : len(positions) - start]
                own_mask = mask[:, :, rows] if mask.shape[2] > 1 else mask
                bias = bias_of(query[:, :, rows], offsets, own_mask)
                attended[:, :, rows] = self.attend(attended[:, :, rows], key, value, bias)
            attended = attended.to(value.dtype)
        else:
            bias = bias_of(query, positions, mask)
            attended = self.attend(query + self.content_bias[:, None], key, value, bias)
        return attended.transpose(1, 2).flatten(2)

    def position_scores(self, query: Tensor, positions: Tensor) -> Tensor:
        """(B, heads, T, keys). The batch takes one product for each head, with no copy."""
        batch, _, count, size = query.shape
        positions = positions.unflatten(-1, (self.heads, -1)).permute(1, 2, 0)
        queries = (query.transpose(1, 2) + self.position_bias).flatten(0, 1).transpose(0, 1)
        by_offset = queries @ (positions / math.sqrt(size))
        return relative_shift(by_offset.unflatten(1, (batch, count))).transpose(0, 1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        query, size = query.to(key.dtype), key.shape[-1]
        if self.training or (bias.requires_grad and not is_exporting()):
            # Fused kernels take each row's sum for the backward pass from their 16-bit output. The
            # scores' gradient then does not sum to zero, and training with a bias has diverged.
            scores = ((query / math.sqrt(size)) @ key.mT).add_(bias)
            wide = torch.promote_types(scores.dtype, torch.float32)
            return self.dropout(scores.softmax(-1, wide)).to(value.dtype) @ value
        # A GPU's fused kernel with a bias takes 16-bit heads only in multiples of 8.
        if key.element_size() == 2 and size % 8:
            query, key, value = (functional.pad(x, (0, -size % 8)) for x in (query, key, value))
        with nullcontext() if key.is_cpu else sdpa_kernel(NOT_CUDNN):
            mixed = functional.scaled_dot_product_attention(
                query, key, value, bias, scale=size**-0.5
            )
        return mixed[..., :size]

    def attend_with_global_tokens(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, valid: Tensor
    ) -> Tensor:
        """As in Longformer. Global tokens are extra keys, even where a window holds them too."""
        first = slice(self.global_tokens)
        padding = (MASKED_SCORE * ~valid[:, None, None]).to(bias.dtype)
        content_scores = self.content_bias[:, None] @ key[:, :, first].mT / math.sqrt(key.shape[-1])
        extra_bias = (padding[..., first] - content_scores).expand(*bias.shape[:-1], -1)
        local = self.attend(
            query + self.content_bias[:, None],
            torch.cat([key[:, :, first], key], dim=2),
            torch.cat([value[:, :, first], value], dim=2),
            torch.cat([extra_bias, bias], dim=-1),
        )
        global_rows = self.attend(query[:, :, first], key, value, padding)
        return torch.cat([global_rows, local[:, :, self.global_tokens :]], dim=2)


def context_mask(count: int, context: Sequence[int], chunked: bool, device: torch.device) -> Tensor:
    """(count, count): true where a key is outside a query's context. -1 means no limit."""
    left, right = context
    positions = torch.arange(count, device=device)
    if chunked and right >= 0:  # a frame attends to its own chunk and to whole chunks before it
        positions, left, right = positions // (right + 1), left // (right + 1), 0
    offsets = positions[:, None] - positions
    return ((offsets > left) & (left >= 0)) | ((-offsets > right) & (right >= 0))


def chunk_mask(count: int, context: Sequence[int], device: torch.device) -> Tensor:
    """As `context_mask`, where a query sees its chunk, and `left` and `right` frames around it."""
    left, chunk, right = context
    positions = torch.arange(count, device=device)
    offsets = positions - (positions // chunk * chunk)[:, None]  # from the chunk's first frame
    return (offsets < -left) | (offsets >= chunk + right)


def relative_sinusoids(queries: int, keys: int, dim: int, device: torch.device) -> Tensor:
    """Encode the offsets i - j from keys - 1 down to -queries. The queries are the last keys."""
    offsets = (keys - 1 - torch.arange(keys + queries, device=device)).float()
    rates = torch.exp(torch.arange(0, dim, 2, device=device) * (-math.log(10_000.0) / dim))
    angles = offsets[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def relative_shift(scores: Tensor) -> Tensor:
    """Transformer-XL's shift: scores by offset (..., T, keys + T) to scores by key (..., T, keys).

    Key j of query i is in column T - 1 - i + j. Reading the contiguous rows with a stride that is
    one short of their length starts each row one column further left, with no copy.
    """
    *others, count, width = scores.shape
    if scores.requires_grad and is_eager():
        # One view is cheaper, since the gradient of each view fills a tensor of the whole size.
        strides = *scores.stride()[:-2], width - 1, 1
        return scores.as_strided((*others, count, width - count), strides, count - 1)
    skewed = scores.flatten(-2)[..., count - 1 : -1]
    return skewed.unflatten(-1, (count, width - 1))[..., : width - count]
