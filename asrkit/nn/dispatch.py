"""Dispatch between the plain form of a layer and a faster one for the device at hand.

The plain form is the reference, and the one that `torch.compile` and the exporters see.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.nn.cpu.products import MIN_WEIGHTS, float32_product

MASK_OFFSETS = 2**20  # the number of offsets at which a dropout mask can start

_mask_pools: dict[tuple[float, torch.dtype], Tensor] = {}


def is_eager_on_cpu(x: Tensor) -> bool:
    """A compiler does better with the plain form of a layer, and so does a GPU."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def is_float32_inference_on_cpu(x: Tensor) -> bool:
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_eager_on_cpu(x) and is_float32 and not torch.is_grad_enabled()


def is_compiling_to_train() -> bool:
    return torch.compiler.is_compiling() and not torch.compiler.is_exporting()


def has_faster_product(x: Tensor, weight: Tensor) -> bool:
    return is_float32_inference_on_cpu(x) and weight.numel() >= MIN_WEIGHTS


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear`, through this CPU's fastest matrix product during inference."""
    chosen = float32_product() if has_faster_product(x, weight) else functional.linear
    return chosen(x, weight, bias)


def linear(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)`, through `product` if it is a plain linear layer."""
    return product(x, layer.weight, layer.bias) if type(layer) is nn.Linear else layer(x)


class Depthwise(nn.Conv2d):
    """A depthwise convolution: one filter for each channel."""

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


class Dropout(nn.Module):
    """Dropout that is cheap on the CPU, where torch's own spends a fifth of a step on its masks.

    There, a mask is a view of one pool of random draws, from a random offset. It takes no time to
    make, and no memory to save for the backward pass.
    """

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and is_eager_on_cpu(x)):
            return functional.dropout(x, self.p, self.training)
        start = int(torch.randint(MASK_OFFSETS, ()))
        pool = _mask_pool(self.p, x.dtype, MASK_OFFSETS + x.numel())
        return x * pool[start : start + x.numel()].view(x.shape)


def _mask_pool(p: float, dtype: torch.dtype, size: int) -> Tensor:
    """A longer pool starts as a shorter one does, so a mask does not depend on earlier batches."""
    if len(pool := _mask_pools.get((p, dtype), torch.empty(0))) < size:
        generator = torch.Generator().manual_seed(0)
        with torch.inference_mode(False):
            count = math.ceil(size / MASK_OFFSETS)
            parts = [torch.rand(MASK_OFFSETS, generator=generator) for _ in range(count)]
            pool = _mask_pools[p, dtype] = torch.cat(parts).ge_(p).div_(1 - p).to(dtype)
    return pool
