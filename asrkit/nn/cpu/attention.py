"""Attention over one whole utterance, with its products in bfloat16."""

import torch
from torch import Tensor

from asrkit.nn.attention import RelativeAttention, offsets_to_keys


def mix_in_bfloat16(attention: RelativeAttention, projected: Tensor, positions: Tensor) -> Tensor:
    """`attention.mix` without a batch or a mask: (T, 3 * dim) to (T, dim).

    torch's fused attention multiplies with MKL, at a quarter of this rate on an AMD CPU.
    """

    def by_head(x: Tensor) -> Tensor:
        return x.transpose(0, 1).to(torch.bfloat16, memory_format=torch.contiguous_format)

    query, key, value = projected.unflatten(1, (3, attention.heads, -1)).unbind(1)
    scale, positions = key.shape[-1] ** -0.5, positions.unflatten(1, (attention.heads, -1))
    content, position = (
        by_head(torch.add(bias * scale, query, alpha=scale))
        for bias in (attention.content_bias, attention.position_bias)
    )
    scores = (content @ by_head(key).mT).add_(offsets_to_keys(position @ by_head(positions).mT))
    return (scores.softmax(-1) @ by_head(value)).transpose(0, 1).flatten(1)
