"""The Conformer and FastConformer encoder, its block, and a block's modules besides attention."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from asrkit.nn.arguments import check_padded
from asrkit.nn.attention import (
    Cache,
    Frames,
    RelativeAttention,
    chunk_mask,
    context_mask,
    relative_sinusoids,
)
from asrkit.nn.batch_norm import MaskedBatchNorm
from asrkit.nn.convolution import Depthwise
from asrkit.nn.dispatch import Dropout, Linear, is_compiling_to_train, is_eager_on_cpu
from asrkit.nn.subsampling import Subsampling
from asrkit.settings import BelowOne, Count, CountOrZero, Fraction, Layers, Range, checks_types
from asrkit.types import Padded

Kernel = Annotated[int, Range("an odd whole number above 0", lambda n: n > 0 and n % 2 == 1)]
Context = Annotated[
    list[int],
    Range(
        "frames as [left,right], with -1 for all",
        lambda x: len(x) == 2 and -1 <= min(x) <= max(x) < 2**31,
    ),
]
ChunkContext = Annotated[
    list[int],
    Range(
        "frames as [left,chunk,right], with a chunk of 1 or more",
        lambda x: len(x) == 3 and x[1] > 0 and 0 <= min(x) <= max(x) < 2**31,
    ),
]
ChunkContexts = Annotated[
    list[list[int]],
    Range(
        "lists of frames as [[left,...],[chunk,...],[right,...]], with chunks of 1 or more",
        lambda x: (
            len(x) == 3
            and all(0 <= min(y, default=-1) <= max(y) < 2**31 for y in x)
            and 0 not in x[1]
        ),
    ),
]
OFFLINE_SHARE = 0.3  # the weight of Parakeet Unified's offline loss
WORTH_RECOMPUTING = 2**20  # elements; a smaller feed-forward activation is saved instead


class ConformerEncoder(nn.Module):
    """A Conformer (Gulati et al., 2020), by default with FastConformer's subsampling and kernel.

    Args:
        input_dim: the number of feature bands.
        dim: the model's width, which is also `output_dim`.
        layers: the number of blocks.
        heads: the number of attention heads.
        feed_forward_factor: the feed-forward modules' width, as a multiple of `dim`.
        subsampling: the number of input frames for each output frame.
        subsampling_channels: the channels of the subsampling convolutions; `dim` if None.
        separable_subsampling: makes all of those but the first depthwise-separable.
        kernel: the convolution module's kernel size, in frames.
        convolution_norm: the convolution module's normalisation.
        scale_input: multiplies the subsampled features by the square root of `dim`.
        bias: whether the blocks' linear layers and convolutions have biases.
        dropout: the dropout probability everywhere but on the attention weights.
        attention_dropout: the dropout probability on the attention weights.
        contexts: attention contexts as [left, right] frames, with -1 for no limit. Each training
            batch draws one, and inference uses the first. None is full attention.
        chunked: limits attention by chunks of right + 1 frames, for cache-aware streaming.
        global_tokens: how many leading frames have global attention, whatever the context.
        causal_subsampling: subsamples with no lookahead.
        convolution_lookahead: the future frames that the convolution sees; centred if None.
        stochastic_depth: the last block's drop probability, falling linearly to 0 for the first.
        chunk_contexts: for a unified offline and streaming model, in place of `contexts`: the
            left contexts, chunk sizes and right contexts, of which a training batch draws one each.
            Inference has full attention, unless the attribute `chunk_context` is set.
        offline_share: the share of such a model's training batches that have full attention.
    """

    @checks_types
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
        chunk_contexts: ChunkContexts | None = None,
        offline_share: Fraction = OFFLINE_SHARE,
    ) -> None:
        super().__init__()
        lookahead = kernel // 2 if convolution_lookahead is None else convolution_lookahead
        if lookahead >= kernel:
            raise ValueError(f"convolution_lookahead must be less than kernel ({kernel})")
        if (chunked or global_tokens) and not contexts:
            raise ValueError("chunked and global_tokens have no effect without contexts")
        if contexts and chunk_contexts:
            raise ValueError("contexts and chunk_contexts both limit attention. Leave one out")
        if offline_share != OFFLINE_SHARE and not chunk_contexts:
            raise ValueError("offline_share has no effect without chunk_contexts")
        self.chunk_contexts, self.offline_share = chunk_contexts, offline_share
        self.chunk_context: list[int] | None = None  # [left, chunk, right], in inference
        self.contexts, self.chunked, self.global_tokens = contexts, chunked, global_tokens
        self.kernel, self.convolution_lookahead = kernel, lookahead
        self.drop_rates = [stochastic_depth * n / max(1, layers - 1) for n in range(layers)]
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
        self.blocks = nn.ModuleList()
        for _ in range(layers):
            block = ConformerBlock(
                FeedForward(dim, feed_forward_factor, dropout=dropout, bias=bias),
                RelativeAttention(dim, heads, attention_dropout, bias, global_tokens),
                ConvolutionModule(dim, kernel, lookahead, convolution_norm, bias),
                FeedForward(dim, feed_forward_factor, dropout=dropout, bias=bias),
                dim=dim,
                dropout=dropout,
            )
            self.blocks.append(block)

    def forward(self, features: Padded) -> Padded:
        """Map `features` (B, T, input_dim) to encoder states (B, about T / subsampling, dim)."""
        for encoded in self.states(features):  # noqa: B007
            pass
        return encoded

    def states(self, features: Padded) -> Iterator[Padded]:
        """Yield each block's output for `features` (B, T, input_dim), shaped as `forward`'s."""
        check_padded("features", features)
        embedded = self._embed(features)
        x, frames = embedded.values, self.describe(embedded.mask())
        for block, probability in zip(self.blocks, self.drop_rates, strict=True):
            if not (self.training and probability):
                x = block(x, frames)
            elif torch.rand((), device="cpu") >= probability:
                x = x + (block(x, frames) - x) / (1 - probability)
            yield embedded.with_values(x)

    def _embed(self, features: Padded) -> Padded:
        subsampled = self.subsample(features)
        # Under autocast the residual stream is float32 from here on: scaled, it can overflow fp16.
        scaled = subsampled.values.to(features.values.dtype) * self.input_scale
        return subsampled.with_values(self.dropout(scaled))

    def describe(self, valid: Tensor) -> Frames:
        """The masks and positional encoding for a batch whose `valid` (B, T) frames hold data."""
        count, mask = valid.shape[1], ~valid[:, None, None]
        if self.contexts:
            context = self.contexts[0]
            if self.training and len(self.contexts) > 1:
                context = self.contexts[torch.randint(len(self.contexts), (), device="cpu")]
            mask = mask | context_mask(count, context, self.chunked, valid.device)
        elif chunks := self._draw_chunks(count) if self.training else self.chunk_context:
            mask = mask | chunk_mask(count, chunks, valid.device)
        return Frames(valid, mask, relative_sinusoids(count, count, self.output_dim, valid.device))

    def _draw_chunks(self, count: int) -> list[int] | None:
        if not self.chunk_contexts:
            return None
        if torch.rand((), device="cpu") < self.offline_share:
            return [count, 1, count]  # a mask of the same shape, so that one compiled graph serves
        return [sizes[torch.randint(len(sizes), (), device="cpu")] for sizes in self.chunk_contexts]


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
        """In streaming, `keys` is the attention's KV cache and `inputs` the convolution's cache."""
        x = x.add(self.dropout(self.first_feed_forward(x)), alpha=0.5)
        x = x.add(self.dropout(self.attention(x, frames, keys)))
        x = x.add(self.dropout(self.convolution(x, frames.valid, inputs)))
        x = x.add(self.dropout(self.last_feed_forward(x)), alpha=0.5)
        return self.norm(x)


class FeedForward(nn.Module):
    def __init__(self, dim: int, factor: int, *, dropout: float, bias: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.expand = Linear(dim, factor * dim, bias=bias)
        self.dropout = Dropout(dropout)
        self.output = Linear(factor * dim, dim, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        expanded = self.expand(self.norm(x))
        can_recompute = expanded.requires_grad and is_eager_on_cpu(expanded)
        if can_recompute and expanded.numel() >= WORTH_RECOMPUTING:
            # Recomputing the activation, but not the product, saves a fifth of a block's memory.
            return checkpoint(self.project, expanded, use_reentrant=False)
        return self.project(expanded)

    def project(self, expanded: Tensor) -> Tensor:
        return self.output(self.dropout(functional.silu(expanded)))


class ConvolutionModule(nn.Module):
    def __init__(self, dim: int, kernel: int, lookahead: int, norm: str, bias: bool) -> None:
        super().__init__()
        centred = lookahead == kernel // 2
        self.uneven_padding = None if centred else (0, 0, kernel - 1 - lookahead, lookahead)
        self.norm = nn.LayerNorm(dim)
        self.expand = Linear(dim, 2 * dim, bias=bias)
        padding = (0, lookahead if centred else 0)
        self.depthwise = Depthwise(dim, (1, kernel), padding=padding, bias=bias)
        self.inner_norm = MaskedBatchNorm(dim) if norm == "batch" else nn.LayerNorm(dim)
        self.output = Linear(dim, dim, bias=bias)

    def forward(self, x: Tensor, valid: Tensor, cache: Cache | None = None) -> Tensor:
        """x is (B, T, dim) and valid (B, T)."""
        return self.output(self.mix(self.expand(self.norm(x)), valid, cache))

    def mix(self, x: Tensor, valid: Tensor, cache: Cache | None = None) -> Tensor:
        """All that lies between the linear layers: (B, T, 2 * dim) to (B, T, dim)."""
        x = functional.glu(x) * valid[..., None]
        if cache is not None:
            x = cache.update(x)
        elif self.uneven_padding:
            x = functional.pad(x, self.uneven_padding)
        x = self.convolve(x)
        masked = isinstance(self.inner_norm, MaskedBatchNorm)
        x = self.inner_norm(x, valid) if masked else self.inner_norm(x)
        return functional.silu(x)

    def convolve(self, x: Tensor) -> Tensor:
        layer = self.depthwise
        if not is_compiling_to_train():
            # (B, T, dim) is already a channels-last image one row high, so neither view copies.
            return layer(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(1)
        # Inductor recompiles a convolution's gradient for each length, but fuses a sum of taps.
        taps, padding = layer.weight.flatten(1).unbind(1), int(layer.padding[1])
        x = functional.pad(x, (0, 0, padding, padding))
        count = x.shape[1] - len(taps) + 1
        terms = [x[:, n : n + count] * tap for n, tap in enumerate(taps)]
        return sum(terms[1:], terms[0] if layer.bias is None else terms[0] + layer.bias)
