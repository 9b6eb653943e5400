"""Dispatch between the plain form of a layer and a faster one for the device at hand.

The plain form is the reference, and the one that `torch.compile` and the exporters see.
"""

import math

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from asrkit.nn.cpu.products import float32_product, is_large, onednn_linear, prefers_onednn

MASK_OFFSETS = 2**20  # the number of offsets at which a dropout mask can start

_mask_pools: dict[tuple[float, torch.dtype], Tensor] = {}


def is_eager() -> bool:
    """Compilers, tracers, `torch.func` and forward-mode autograd need a layer's plain form."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return not torch._C._are_functorch_transforms_active() and forward_ad._current_level < 0


def is_eager_on_cpu(x: Tensor) -> bool:
    """A GPU does better with the plain form of a layer."""
    return x.device.type == "cpu" and is_eager()


def is_float32_inference_on_cpu(x: Tensor) -> bool:
    return is_eager_on_cpu(x) and compute_type(x) == torch.float32 and not torch.is_grad_enabled()


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_compiling_to_train() -> bool:
    return torch.compiler.is_compiling() and not is_exporting()


def compute_type(x: Tensor) -> torch.dtype:
    """That of a linear layer's output for x."""
    kind = x.device.type
    is_cast = not x.is_meta and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else x.dtype


def takes_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether oneDNN multiplies these faster than torch does, with or without gradients."""
    is_float32 = is_eager_on_cpu(x) and compute_type(x) == torch.float32
    return is_float32 and prefers_onednn() and is_large(x, weight)


def has_faster_product(x: Tensor, weight: Tensor) -> bool:
    """Whether this is inference on a CPU whose `float32_product` beats torch's own for these."""
    is_large_inference = is_float32_inference_on_cpu(x) and is_large(x, weight)
    return is_large_inference and float32_product() is not functional.linear


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear`, which on a CPU takes the fastest matrix product, in both passes."""
    if has_faster_product(x, weight):
        return float32_product()(x, weight, bias)
    return (onednn_linear if takes_onednn(x, weight) else functional.linear)(x, weight, bias)


def batched_product(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm`, likewise."""
    if not takes_onednn(left[0], right[0].T):
        return left.bmm(right)
    return torch.stack([onednn_linear(x, y.T) for x, y in zip(left, right, strict=True)])


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.bias)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether it is only a weight and a bias, unlike a subclass that may compute anything."""
    return type(layer) in (Linear, nn.Linear)


class Dropout(nn.Module):
    """Dropout that is cheap on the CPU, where torch's own spends a fifth of a step on its masks.

    There, a mask is a view of one pool of random draws, from a random offset. It takes no time to
    make, and no memory to save for the backward pass.
    """

    strength: Tensor | None = None  # scales `p` in a compiled graph, whose self-test sets it to 0

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.p and self.strength is not None and is_compiling_to_train():
            p = self.p * self.strength
            return (x * (torch.rand_like(x, dtype=torch.float32) >= p) / (1 - p)).to(x.dtype)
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
