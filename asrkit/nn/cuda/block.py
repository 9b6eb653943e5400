"""A Conformer block's forward pass through the kernels. Its linear layers are called as ever."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.kernels.dropout import Dropout
from asrkit.nn.attention import Frames, RelativeAttention
from asrkit.nn.batch_norm import MaskedBatchNorm
from asrkit.nn.conformer import ConformerBlock, ConvolutionModule, FeedForward
from asrkit.nn.cuda.attention import Attend
from asrkit.nn.cuda.convolution import BatchNormSilu, GluDepthwise
from asrkit.nn.cuda.residual import GROUP, AddNorm, SiluDropout
from asrkit.nn.dispatch import compute_type

BRANCHES = [FeedForward, RelativeAttention, ConvolutionModule, FeedForward]


def can_fuse(block: Any) -> bool:
    is_own = type(block) is ConformerBlock and [*map(type, block.children())][:4] == BRANCHES
    return is_own and len(block.norm.weight) % GROUP == 0 and not block.attention.global_tokens


def fused_forward(block: Any, x: Tensor, frames: Frames) -> Tensor:
    """What `block` computes, but with other dropout masks.

    One kernel adds a branch to x and normalises the sum for the next branch.
    """
    dtype = compute_type(x)

    def add(
        x: Tensor, branch: Tensor | None, scale: float, norm: nn.LayerNorm, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        dropout = Dropout(0, 0) if branch is None else draw(block.dropout)
        return AddNorm.apply(x, branch, norm.weight, norm.bias, norm.eps, scale, dropout, dtype)

    first, last = block.first_feed_forward, block.last_feed_forward
    x, normed = add(x.float(), None, 0.0, first.norm, dtype)
    x, normed = add(x, feed_forward(first, normed), 0.5, block.attention.norm, dtype)
    x, normed = add(x, attend(block.attention, normed, frames), 1.0, block.convolution.norm, dtype)
    x, normed = add(x, convolve(block.convolution, normed, frames.valid), 1.0, last.norm, dtype)
    return add(x, feed_forward(last, normed), 0.5, block.norm, torch.float32)[1]


def draw(dropout: Any) -> Dropout:
    return Dropout.draw(dropout.p if dropout.training else 0)


def feed_forward(module: FeedForward, normed: Tensor) -> Tensor:
    return module.output(SiluDropout.apply(module.expand(normed), draw(module.dropout)))


def attend(module: RelativeAttention, normed: Tensor, frames: Frames) -> Tensor:
    inputs = module.query_key_value(normed), module.position(frames.sinusoids)
    biases = torch.stack([module.content_bias, module.position_bias])
    attended = Attend.apply(*inputs, biases, frames.attention_mask, draw(module.dropout))
    return module.output(attended)


def convolve(module: ConvolutionModule, normed: Tensor, valid: Tensor) -> Tensor:
    layer, norm = module.depthwise, module.inner_norm
    before = module.uneven_padding[2] if module.uneven_padding else layer.padding[1]
    x = GluDepthwise.apply(module.expand(normed), layer.weight, layer.bias, valid, before)
    if isinstance(norm, MaskedBatchNorm):
        return module.output(BatchNormSilu.apply(x, norm.weight, norm.bias, valid, norm))
    return module.output(functional.silu(norm(x.float())))
