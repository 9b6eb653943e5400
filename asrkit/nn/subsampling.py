"""Convolutional subsampling before the Conformer blocks, with a fused form for the CPU."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from asrkit.nn.dispatch import Depthwise, is_eager_on_cpu, linear, product
from asrkit.types import Padded

Size = TypeVar("Size", int, Tensor)
FUSED_BUFFER_SIZE = 2**19  # elements, few enough to stay in the CPU's cache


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
        self.stages = nn.ModuleList([nn.Conv2d(1, channels, 3, **halving)])
        for _ in range(factor.bit_length() - 2):
            self.stages.append(
                nn.Sequential(Depthwise(channels, 3, **halving), Pointwise(channels))
                if separable
                else nn.Conv2d(channels, channels, 3, **halving)
            )
        for _ in self.stages:
            bands = self.halved(bands)
        self.project = nn.Linear(channels * bands, dim)

    def halved(self, size: Size) -> Size:
        return (size + 1 + self.causal) // 2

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
            stages.insert(0, pointwise[0] if pointwise else nn.Identity())
        for stage in stages:
            image = stage(functional.pad(image, (2, 1, 2, 1)) if self.causal else image)
            lengths = self.halved(lengths)
            image = masked_relu(image, lengths)
        return image, lengths

    def to_frames(self, image: Tensor) -> Tensor:
        return linear(self.project, image.transpose(1, 2).flatten(2))

    def can_fuse(self, features: Tensor) -> bool:
        is_plain = not (self.causal or features.requires_grad or torch.is_autocast_enabled("cpu"))
        return is_eager_on_cpu(features) and is_plain and len(self.stages) > 1 and len(features) > 0


class Pointwise(nn.Conv2d):
    """A 1 x 1 convolution as the one matrix product that it is."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 1)

    def forward(self, image: Tensor) -> Tensor:
        pixels = product(image.permute(0, 2, 3, 1), self.weight.flatten(1), self.bias)
        return pixels.permute(0, 3, 1, 2)


def masked_relu(image: Tensor, lengths: Tensor) -> Tensor:
    """ReLU with the padding zeroed, so that an utterance does not depend on its batch."""
    pixels = image.permute(0, 2, 3, 1).contiguous()
    valid = Padded(pixels, lengths).mask()[..., None, None].to(image.dtype)
    if torch.compiler.is_compiling():
        return (pixels * valid).relu().permute(0, 3, 1, 2)
    # Autograd need not see the zeroing, since a ReLU passes no gradient where its result is zero.
    pixels, padded = pixels.relu(), slice(min(lengths.tolist(), default=0), None)
    pixels.data[:, padded].mul_(valid[:, padded])
    return pixels.permute(0, 3, 1, 2)


def fused_subsampling(
    features: Tensor, valid: Tensor, first: nn.Conv2d, second: nn.Conv2d
) -> Tensor:
    """second(relu(first(features))), zeroing between them the frames that are not `valid`.

    The tensor between them is the model's largest by far, so it is computed a few utterances at a
    time in one buffer, and recomputed in the backward pass. Both convolutions are 3 x 3 with a
    stride of 2 and a padding of 1. The result is channels last.
    """
    taps = _windows(features[..., None])[:, :, :, 0]  # (B, T / 2, bands / 2, 3, 3)
    # im2col, with a tenth tap for the bias. Each tap is contiguous, which is far quicker to fill.
    patches = features.new_empty(len(taps), 10, *taps.shape[1:3])
    patches[:, :9].unflatten(1, (3, 3)).copy_(taps.permute(0, 3, 4, 1, 2))
    patches[:, 9] = 1.0
    patches = patches.mul_(valid[:, None, :, None].to(patches.dtype))
    assert first.bias is not None
    kernels = torch.cat([first.weight.flatten(1), first.bias[:, None]], dim=1).T.contiguous()
    return _image(_FusedSubsampling.apply(patches, kernels, second.weight, second.bias))


class _FusedSubsampling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, patches: Tensor, kernels: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(patches, kernels, weight)
        groups = len(weight) // weight.shape[1]
        parts = [
            functional.conv2d(_image(hidden), weight, bias, 2, 1, 1, groups).permute(0, 2, 3, 1)
            for _, hidden in _first_stage(patches, kernels)
        ]
        return torch.cat(parts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        patches, kernels, weight = ctx.saved_tensors
        grad = grad.contiguous()
        groups = len(weight) // weight.shape[1]
        layout = [2, 2], [1, 1], [1, 1], False, [0, 0], groups
        grad_kernels, grad_weight = torch.zeros_like(kernels), torch.zeros_like(weight)
        for rows, hidden in _first_stage(patches, kernels):
            grad_hidden, part, _ = torch.ops.aten.convolution_backward(
                _image(grad[rows]), _image(hidden), weight, None, *layout, [True, groups > 1, False]
            )
            grad_weight += part if groups > 1 else _full_weight_gradient(grad[rows], hidden)
            # The ReLU's gradient overwrites the buffer, which is no longer needed.
            grad_hidden = grad_hidden.permute(0, 2, 3, 1)
            torch.ops.aten.threshold_backward.grad_input(grad_hidden, hidden, 0, grad_input=hidden)
            grad_kernels += (patches[rows].flatten(2) @ hidden.flatten(1, 2)).sum(0)
        return None, grad_kernels, grad_weight, grad.flatten(0, 2).sum(0)


def _first_stage(patches: Tensor, kernels: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield b rows of the batch at a time, with their output (b, T / 2, bands / 2, channels)."""
    shape = *patches.shape[2:], kernels.shape[1]
    count = min(len(patches), max(1, FUSED_BUFFER_SIZE // (shape[0] * shape[1] * shape[2])))
    buffer = patches.new_empty(count, *shape)
    for start in range(0, len(patches), count):
        part = patches[rows := slice(start, start + count)]
        hidden = buffer[: len(part)]
        torch.bmm(part.flatten(2).mT, kernels.expand(len(part), -1, -1), out=hidden.flatten(1, 2))
        yield rows, hidden.relu_()


def _full_weight_gradient(grad: Tensor, hidden: Tensor) -> Tensor:
    """A non-separable stage's weight gradient. torch's takes four times as long channels last."""
    windows, rows = _windows(hidden), grad.flatten(0, 2).T
    taps = [rows @ windows[..., i, j].flatten(0, 2) for i in range(3) for j in range(3)]
    return torch.stack(taps, dim=-1).unflatten(-1, (3, 3))


def _windows(pixels: Tensor) -> Tensor:
    """(B, T, bands, channels) to (B, T / 2, bands / 2, channels, 3, 3)."""
    return functional.pad(pixels, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 2).unfold(2, 3, 2)


def _image(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2)
