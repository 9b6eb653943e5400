"""The encoder: a Conformer or a FastConformer, which differ in subsampling and kernel size."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from asrkit.nn.attention import Frames, RelativeAttention, context_mask, offset_sinusoids
from asrkit.nn.cache import Cache
from asrkit.nn.convolution import ConvolutionModule
from asrkit.nn.dispatch import is_eager_on_cpu
from asrkit.nn.dropout import Dropout
from asrkit.nn.subsampling import Subsampling
from asrkit.settings import BelowOne, Count, CountOrZero, Layers, Range
from asrkit.types import Padded

Kernel = Annotated[int, Range("an odd whole number above 0", lambda n: n > 0 and n % 2 == 1)]
Context = Annotated[
    list[int],
    Range(
        "frames as [left,right], with -1 for all", lambda pair: len(pair) == 2 and min(pair) >= -1
    ),
]
WORTH_RECOMPUTING = 2**20  # numbers


class ConformerEncoder(nn.Module):
    """Features (B, T, input_dim) to states (B, about T / subsampling, dim).

    `contexts` limits how far attention sees. Each training batch draws one of them, and otherwise
    the first holds. If `chunked`, frames come in chunks of right + 1, which see no further ahead.
    `stochastic_depth` is the chance that a training batch skips the last block. For the blocks
    before it, the chance falls evenly to none.
    """

    def __init__(
        self,
        *,
        input_dim: int,
        dim: Count,
        layers: Layers,
        heads: Count,
        feed_forward_factor: Count = 4,
        subsampling: Literal[2, 4, 8, 16] = 8,
        subsampling_channels: Count | None = None,
        separable_subsampling: bool = True,
        kernel: Kernel = 9,
        convolution_norm: Literal["batch", "layer"] = "batch",
        scale_input: bool = True,
        bias: bool = True,
        dropout: BelowOne = 0.1,
        attention_dropout: BelowOne = 0.1,
        contexts: list[Context] | None = None,
        chunked: bool = False,
        global_tokens: CountOrZero = 0,
        causal_subsampling: bool = False,
        convolution_lookahead: CountOrZero | None = None,
        stochastic_depth: BelowOne = 0.0,
    ) -> None:
        super().__init__()
        lookahead = kernel // 2 if convolution_lookahead is None else convolution_lookahead
        if lookahead >= kernel:
            raise ValueError(f"convolution_lookahead must be less than kernel ({kernel})")
        if (chunked or global_tokens) and not contexts:
            raise ValueError("chunked and global_tokens have no effect without contexts")
        self.contexts, self.chunked, self.global_tokens = contexts, chunked, global_tokens
        self.kernel, self.convolution_lookahead = kernel, lookahead
        self.drop_probabilities = [stochastic_depth * n / max(1, layers - 1) for n in range(layers)]
        if dim % heads or dim % 2:
            raise ValueError(f"dim ({dim}) must be even and a multiple of heads ({heads})")
        self.output_dim = dim
        self.subsampling = subsampling
        self.input_scale = math.sqrt(dim) if scale_input else 1.0
        self.dropout = Dropout(dropout)
        self.subsample = Subsampling(
            input_dim,
            dim,
            factor=subsampling,
            channels=subsampling_channels or dim,
            separable=separable_subsampling,
            causal=causal_subsampling,
        )
        self.blocks = nn.ModuleList(
            ConformerBlock(
                FeedForward(dim, feed_forward_factor, dropout=dropout, bias=bias),
                RelativeAttention(
                    dim,
                    heads=heads,
                    dropout=attention_dropout,
                    bias=bias,
                    global_tokens=global_tokens,
                ),
                ConvolutionModule(
                    dim, kernel=kernel, lookahead=lookahead, norm=convolution_norm, bias=bias
                ),
                FeedForward(dim, feed_forward_factor, dropout=dropout, bias=bias),
                dim=dim,
                dropout=dropout,
            )
            for _ in range(layers)
        )

    def forward(self, features: Padded) -> Padded:
        for encoded in self.states(features):  # noqa: B007
            pass
        return encoded

    def states(self, features: Padded) -> Iterator[Padded]:
        """After each block."""
        subsampled = self.subsample(features)
        x = self.dropout(subsampled.values * self.input_scale)
        frames = self.describe(subsampled.mask())
        for block, chance in zip(self.blocks, self.drop_probabilities, strict=True):
            if not (self.training and chance):
                x = block(x, frames)
            elif torch.rand((), device="cpu") >= chance:
                x = x + (block(x, frames) - x) / (1 - chance)
            yield subsampled.with_values(x)

    def describe(self, valid: Tensor) -> Frames:
        count, hidden = valid.shape[1], ~valid[:, None, None]
        if self.contexts:
            draws = self.training and len(self.contexts) > 1
            context = self.contexts[
                torch.randint(len(self.contexts), (), device="cpu") if draws else 0
            ]
            hidden = hidden | context_mask(count, context, self.chunked, valid.device)
        return Frames(valid, hidden, offset_sinusoids(count, count, self.output_dim, valid.device))


class ConformerBlock(nn.Module):
    """Four residual branches, each of which normalises its own input, and a final norm."""

    def __init__(
        self,
        first_feed_forward: nn.Module,
        attention: nn.Module,
        convolution: nn.Module,
        last_feed_forward: nn.Module,
        *,
        dim: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.first_feed_forward = first_feed_forward
        self.attention = attention
        self.convolution = convolution
        self.last_feed_forward = last_feed_forward
        self.norm = nn.LayerNorm(dim)
        self.dropout = Dropout(dropout)

    def forward(
        self, x: Tensor, frames: Frames, keys: Cache | None = None, inputs: Cache | None = None
    ) -> Tensor:
        """A stream brings the past of the attention's `keys` and of the convolution's `inputs`."""
        x = x.add(self.dropout(self.first_feed_forward(x)), alpha=0.5)
        x = x.add(self.dropout(self.attention(x, frames, keys)))
        x = x.add(self.dropout(self.convolution(x, frames.valid, inputs)))
        x = x.add(self.dropout(self.last_feed_forward(x)), alpha=0.5)
        return self.norm(x)


class FeedForward(nn.Module):
    def __init__(self, dim: int, factor: int, *, dropout: float, bias: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.expand = nn.Linear(dim, factor * dim, bias=bias)
        self.dropout = Dropout(dropout)
        self.output = nn.Linear(factor * dim, dim, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        wide = self.expand(self.norm(x))
        if wide.requires_grad and is_eager_on_cpu(wide) and wide.numel() >= WORTH_RECOMPUTING:
            # That saves a fifth of a block's memory. Recomputing stops before the product.
            return checkpoint(self.narrow, wide, use_reentrant=False)
        return self.narrow(wide)

    def narrow(self, wide: Tensor) -> Tensor:
        return self.output(self.dropout(functional.silu(wide)))
