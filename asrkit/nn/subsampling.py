"""Convolutional subsampling before the Conformer blocks."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.nn.convolution import Convolution, Depthwise, Pointwise
from asrkit.nn.cpu.subsampling import fused_subsampling
from asrkit.nn.dispatch import Linear, is_compiling_to_train, is_eager
from asrkit.types import Padded

Size = TypeVar("Size", int, Tensor)


class Subsampling(nn.Module):
    """Features (B, T, bands) to (B, about T / factor, dim). Each stage halves time and bands.

    With `separable`, as in FastConformer, stages after the first are depthwise then pointwise.
    With `causal`, no stage looks ahead, and each gives one more frame and band.
    """

    def __init__(
        self, bands: int, dim: int, *, factor: int, channels: int, separable: bool, causal: bool
    ) -> None:
        super().__init__()
        self.causal = causal
        halving: dict[str, Any] = {"stride": 2, "padding": 0 if causal else 1}
        self.stages = nn.ModuleList([Convolution(1, channels, 3, **halving)])
        for _ in range(factor.bit_length() - 2):
            self.stages.append(
                nn.Sequential(Depthwise(channels, 3, **halving), Pointwise(channels))
                if separable
                else Convolution(channels, channels, 3, **halving)
            )
        self.project = Linear(channels * self.output_lengths(bands), dim)

    def halved(self, size: Size) -> Size:
        return (size + (2 if self.causal else 1)) // 2

    def output_lengths(self, lengths: Size) -> Size:
        for _ in self.stages:
            lengths = self.halved(lengths)
        return lengths

    def forward(self, features: Padded) -> Padded:
        image, lengths = self.convolve(features)
        return Padded(self.to_frames(image), lengths)

    def in_chunks(self, features: Tensor, frames: int) -> Tensor:
        """Subsample one utterance, not causally, in chunks of `frames` that stay in the cache."""
        factor, images = 2 ** len(self.stages), []
        for start in range(0, len(features), frames * factor):
            overlap = min(start, 1)  # an output frame also sees the input of the one before it
            chunk = features[start - overlap * factor : start + frames * factor]
            images.append(self.convolve(Padded.stack([chunk]))[0][:, :, overlap:])
        return self.to_frames(torch.cat(images, dim=2))[0]

    def convolve(self, features: Padded) -> tuple[Tensor, Tensor]:
        # Convolutions are fastest with channels last, on the CPU above all.
        image = features.values[..., None].permute(0, 3, 1, 2)  # (B, channels, T, bands)
        lengths, stages = features.lengths, [*self.stages]
        if self.can_fuse(features.values):
            first, second, *stages = stages
            strided, *pointwise = second if isinstance(second, nn.Sequential) else [second]
            lengths = self.halved(lengths)
            valid = torch.arange(self.halved(image.shape[2])) < lengths[:, None]
            image = fused_subsampling(features.values, valid, first, strided)  # type: ignore[arg-type]
            stages = [pointwise[0] if pointwise else nn.Identity(), *stages]
        for stage in stages:
            image = stage(functional.pad(image, (2, 1, 2, 1)) if self.causal else image)
            lengths = self.halved(lengths)
            image = masked_relu(image, lengths)
        return image, lengths

    def to_frames(self, image: Tensor) -> Tensor:
        return self.project(image.transpose(1, 2).flatten(2))

    def can_fuse(self, features: Tensor) -> bool:
        if torch.is_autocast_enabled("cpu") and not isinstance(self.stages[-1], nn.Sequential):
            return False  # a full convolution is faster in bf16, unlike a depthwise one
        is_plain = not (self.causal or features.requires_grad)
        is_cpu = features.is_cpu and (is_eager() or is_compiling_to_train())
        return is_cpu and is_plain and len(self.stages) > 1 and features.shape[0] > 0


def masked_relu(image: Tensor, lengths: Tensor) -> Tensor:
    """ReLU with the padding zeroed, so that an utterance does not depend on its batch."""
    pixels = image.permute(0, 2, 3, 1).contiguous()
    valid = Padded(pixels, lengths).mask()[..., None, None].to(image.dtype)
    if not is_eager():
        return (pixels * valid).relu().permute(0, 3, 1, 2)
    # Autograd need not see the zeroing, since a ReLU passes no gradient where its result is zero.
    pixels, padded = pixels.relu(), slice(min(lengths.tolist(), default=0), None)
    pixels.data[:, padded].mul_(valid[:, padded])
    return pixels.permute(0, 3, 1, 2)
