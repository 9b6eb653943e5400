"""SpecAugment: distort the features during training, and hide random bands and stretches."""

import math
from typing import Annotated

import torch
from torch import Tensor, nn

from asrkit.settings import CountOrZero, Fraction, NonNegative, Range
from asrkit.types import Padded

Masks = Annotated[int, Range("a whole number from 0 to 1000", lambda n: 0 <= n <= 1000)]
# Past this, bands could change places.
Warp = Annotated[float, Range("a number from 0 to 0.15", lambda share: 0 <= share <= 0.15)]
RIPPLES = 4  # in the curve of gains over the bands


class SpecAugment(nn.Module):
    """Masks are at most `frequency_width` bands wide and `time_width` of the utterance long.

    Before them, three distortions stand in for other speakers and microphones. A batch becomes up
    to 1 + `time_stretch` times longer or shorter. An utterance's spectrum moves by about
    `frequency_warp` of its bands, and has ripples of up to `frequency_gain` added.
    """

    def __init__(
        self,
        *,
        frequency_masks: Masks = 2,
        frequency_width: CountOrZero = 27,
        time_masks: Masks = 10,
        time_width: Fraction = 0.05,
        time_stretch: Fraction = 0.0,
        frequency_warp: Warp = 0.0,
        frequency_gain: NonNegative = 0.0,
    ) -> None:
        super().__init__()
        self.frequency_masks = frequency_masks
        self.frequency_width = frequency_width
        self.time_masks = time_masks
        self.time_width = time_width
        self.time_stretch = time_stretch
        self.frequency_warp = frequency_warp
        self.frequency_gain = frequency_gain
        self.strength = 1.0  # scales all of it, so that training can bring it in gradually

    def forward(self, features: Padded) -> Padded:
        return self.masked(self.distorted(features)) if self.training else features

    def distorted(self, features: Padded) -> Padded:
        if self.time_stretch:  # one factor a batch adds no padding, and keeps two views in step
            power = self.strength * (2 * torch.rand((), device="cpu").item() - 1)
            features = stretched(features, (1 + self.time_stretch) ** power)
        values = features.values
        if self.frequency_warp:
            values = warped(values, self.strength * self.frequency_warp)
        if self.frequency_gain:
            gains = self.strength * self.frequency_gain * random_curves(values, RIPPLES).sum(1)
            values = values + gains[:, None] * features.mask()[..., None]
        return features.with_values(values)

    def masked(self, features: Padded) -> Padded:
        _, frames, bands = features.values.shape
        lengths = features.mask().sum(1, keepdim=True)
        all_bands = torch.full_like(lengths, bands)
        longest = lengths * (self.time_width * self.strength)
        widest = all_bands.clamp(max=self.frequency_width) * self.strength
        hidden_frames = random_spans(self.time_masks, longest, lengths, frames)
        hidden_bands = random_spans(self.frequency_masks, widest, all_bands, bands)
        hidden = hidden_frames[:, :, None] | hidden_bands[:, None, :]
        return features.with_values(features.values.masked_fill(hidden, 0.0))


def stretched(features: Padded, factor: float) -> Padded:
    """By repeating or dropping frames. Each utterance keeps at least its first."""
    count = features.values.shape[1]
    sources = (torch.arange(math.ceil(count * factor), device="cpu") / factor).long()
    sources = sources[sources < count]
    values = features.values[:, sources.to(features.values.device, non_blocking=True)]
    return Padded(values, torch.searchsorted(sources, features.lengths))


def warped(values: Tensor, share: float) -> Tensor:
    """Each band takes its value from a place nearby, and the first and the last stay."""
    bands = torch.arange(count := values.shape[2], device=values.device)
    wide, narrow = random_curves(values, 2, math.pi / 2).unbind(1)
    sources = bands + share * (count - 1) * (wide + narrow / 2)
    with torch.autocast(values.device.type, enabled=False):
        return values @ (1 - (bands[:, None] - sources[:, None]).abs()).clamp(min=0).to(values)


def random_curves(values: Tensor, count: int, phase: float = 0.0) -> Tensor:
    """(B, count, bands): cosines of 1 to `count` half turns, with heights from -1 to 1."""
    batch, _, bands = values.shape
    turns = torch.arange(1, count + 1, device=values.device)[:, None]
    angles = turns * torch.linspace(0, math.pi, bands, device=values.device)
    return (2 * torch.rand(batch, count, 1, device=values.device) - 1) * (angles - phase).cos()


def random_spans(count: int, widest: Tensor, extent: Tensor, size: int) -> Tensor:
    """(B, size), true in `count` spans a row, each up to `widest` (B, 1) and inside `extent`."""
    width_draw, start_draw = torch.rand(2, len(extent), count, device=extent.device)
    widths = (width_draw * (widest.floor() + 1)).floor()
    starts = (start_draw * (extent - widths + 1)).floor()
    positions = torch.arange(size, device=extent.device)
    return ((positions >= starts[..., None]) & (positions < (starts + widths)[..., None])).any(1)
