"""Condition the encoder's states on the utterance's language, as Nemotron 3.5 does."""

from collections.abc import Sequence

import torch
from torch import nn

from asrkit.nn.arguments import check_padded
from asrkit.nn.dispatch import Linear
from asrkit.settings import Count, CountOrZero, Fraction, checks_types
from asrkit.types import Padded, Prompt


class LanguageConditioning(nn.Module):
    """A feed-forward network over each frame, joined to the one-hot vector of its language.

    Args:
        dim: the encoder's width, which is also the output's.
        size: the length of the one-hot vector.
        auto: the index that leaves the language to the model, if there is one.
        auto_share: the probability that a training utterance gets `auto` in place of its language.
    """

    @checks_types
    def __init__(
        self, *, dim: Count, size: Count, auto: CountOrZero | None, auto_share: Fraction = 0.0
    ) -> None:
        super().__init__()
        if auto_share and auto is None:
            raise ValueError("auto_share has no effect, since the model has no language `auto`")
        self.size, self.auto, self.auto_share = size, auto or 0, auto_share
        self.expand = Linear(dim + size, 2 * dim)
        self.output = Linear(2 * dim, dim)

    def forward(self, encoded: Padded, prompts: Sequence[Prompt] = ()) -> Padded:
        """Map `encoded` (B, T, dim) to the same shape. Empty `prompts` mean `auto`, or index 0."""
        check_padded("encoded", encoded)
        x, indices = encoded.values, [prompt.tokens[0] for prompt in prompts]
        chosen = torch.tensor(indices or [self.auto] * len(x), dtype=torch.long, device="cpu")
        if self.training and self.auto_share:
            chosen = chosen.where(torch.rand(len(x), device="cpu") >= self.auto_share, self.auto)
        chosen = chosen.to(x.device, non_blocking=True)
        one_hot = (chosen[:, None, None] == torch.arange(self.size, device=x.device)).to(x.dtype)
        joined = torch.cat([x, one_hot.expand(-1, x.shape[1], -1)], dim=-1)
        return encoded.with_values(self.output(self.expand(joined).relu()).to(x.dtype))
