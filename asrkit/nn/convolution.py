"""The conformer's convolution module."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.nn.cache import Cache
from asrkit.nn.dispatch import is_compiling_to_train


class ConvolutionModule(nn.Module):
    def __init__(self, dim: int, *, kernel: int, lookahead: int, norm: str, bias: bool) -> None:
        super().__init__()
        centred = lookahead == kernel // 2
        self.uneven_padding = None if centred else (0, 0, kernel - 1 - lookahead, lookahead)
        self.norm = nn.LayerNorm(dim)
        self.expand = nn.Linear(dim, 2 * dim, bias=bias)
        self.depthwise = Depthwise(dim, (1, kernel), padding=(0, centred * lookahead), bias=bias)
        self.inner_norm = MaskedBatchNorm(dim) if norm == "batch" else nn.LayerNorm(dim)
        self.output = nn.Linear(dim, dim, bias=bias)

    def forward(self, x: Tensor, valid: Tensor, past: Cache | None = None) -> Tensor:
        """x is (B, T, dim) and valid (B, T)."""
        return self.output(self.mix(self.expand(self.norm(x)), valid, past))

    def mix(self, x: Tensor, valid: Tensor, past: Cache | None = None) -> Tensor:
        """All that lies between the linear layers: (B, T, 2 * dim) to (B, T, dim)."""
        x = functional.glu(x) * valid[..., None]
        if past is not None:
            x = past.and_then(x)
        elif self.uneven_padding:
            x = functional.pad(x, self.uneven_padding)
        x = self.over_time(x)
        masked = isinstance(self.inner_norm, MaskedBatchNorm)
        x = self.inner_norm(x, valid) if masked else self.inner_norm(x)
        return functional.silu(x)

    def over_time(self, x: Tensor) -> Tensor:
        layer = self.depthwise
        if not is_compiling_to_train():
            # (B, T, dim) is already a channels-last image one row high, so neither view copies.
            return layer(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(1)
        # Inductor would compile a convolution's gradient anew for each length. This it fuses.
        taps, padding = layer.weight.flatten(1).unbind(1), int(layer.padding[1])
        x = functional.pad(x, (0, 0, padding, padding))
        count = x.shape[1] - len(taps) + 1
        terms = [x[:, n : n + count] * tap for n, tap in enumerate(taps)]
        return sum(terms[1:], terms[0] if layer.bias is None else terms[0] + layer.bias)


class Depthwise(nn.Conv2d):
    """One filter a channel."""

    def __init__(self, channels: int, kernel: int | tuple[int, int], **options: Any) -> None:
        super().__init__(channels, channels, kernel, groups=channels, **options)

    def forward(self, image: Tensor) -> Tensor:
        if not image.is_cuda:
            return super().forward(image)
        # Channels last or fp16 would go to cuDNN, which compiles for a second at each new length.
        if image.dtype != torch.float16:
            return super().forward(image.contiguous())
        with torch.autocast("cuda", enabled=False):
            return super().forward(image.float().contiguous()).half()


class MaskedBatchNorm(nn.Module):
    """Batch norm over (B, T, dim) whose statistics leave padded frames out."""

    MOMENTUM = 0.1
    EPSILON = 1e-5
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.bias = nn.Parameter(torch.zeros(dim))
        self.register_buffer("running_mean", torch.zeros(dim))
        self.register_buffer("running_var", torch.ones(dim))

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        x = x.float()
        mean, variance = self.running_mean, self.running_var
        if self.training:
            count = valid.sum()
            shares = (valid / count.clamp(min=1))[..., None]
            mean = (x * shares).sum((0, 1))
            variance = ((x - mean).square() * shares).sum((0, 1))
            self.track(mean, variance, count)
        scale = self.weight * torch.rsqrt(variance + self.EPSILON)
        return torch.addcmul(self.bias - mean * scale, x, scale)

    @torch.no_grad()
    def track(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        momentum = self.MOMENTUM * (count > 1)  # one frame says nothing about a variance
        self.running_mean.lerp_(mean, momentum)
        self.running_var.lerp_(variance * count / (count - 1).clamp(min=1), momentum)
