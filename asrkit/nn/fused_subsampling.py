"""The subsampler's first two convolutions as one step, for the CPU.

What lies between them is the model's largest tensor by far. Here it is made for a few utterances
at a time in one buffer, which stays in the cache, and made again for the backward pass.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

NUMBERS_AT_ONCE = 2**19


def first_stages(features: Tensor, valid: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> Tensor:
    """second(relu(first(features))), zeroing between them the frames that are not `valid`.

    Both are 3 x 3 with a stride of 2 and a padding of 1. The result is channels last.
    """
    taps = _windows(features[..., None])[:, :, :, 0]  # (B, T / 2, bands / 2, 3, 3)
    # The tenth is for the bias. Each tap lies together, which is far quicker to fill.
    patches = features.new_empty(len(taps), 10, *taps.shape[1:3])
    patches[:, :9].unflatten(1, (3, 3)).copy_(taps.permute(0, 3, 4, 1, 2))
    patches[:, 9] = 1.0
    patches = patches.mul_(valid[:, None, :, None].to(patches.dtype))
    assert first.bias is not None
    kernels = torch.cat([first.weight.flatten(1), first.bias[:, None]], dim=1).T.contiguous()
    return _image(_FirstStages.apply(patches, kernels, second.weight, second.bias))


class _FirstStages(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, patches: Tensor, kernels: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(patches, kernels, weight)
        groups = len(weight) // weight.shape[1]
        parts = [
            functional.conv2d(_image(hidden), weight, bias, 2, 1, 1, groups).permute(0, 2, 3, 1)
            for _, hidden in _hidden(patches, kernels)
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
        for rows, hidden in _hidden(patches, kernels):
            grad_hidden, own, _ = torch.ops.aten.convolution_backward(
                _image(grad[rows]), _image(hidden), weight, None, *layout, [True, groups > 1, False]
            )
            grad_weight += own if groups > 1 else _full_weight_gradient(grad[rows], hidden)
            # The ReLU's gradient, into the buffer that has served its turn.
            grad_hidden = grad_hidden.permute(0, 2, 3, 1)
            torch.ops.aten.threshold_backward.grad_input(grad_hidden, hidden, 0, grad_input=hidden)
            grad_kernels += (patches[rows].flatten(2) @ hidden.flatten(1, 2)).sum(0)
        return None, grad_kernels, grad_weight, grad.flatten(0, 2).sum(0)


def _hidden(patches: Tensor, kernels: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Some utterances, and what the first stage makes of them: (b, T / 2, bands / 2, channels)."""
    shape = *patches.shape[2:], kernels.shape[1]
    count = min(len(patches), max(1, NUMBERS_AT_ONCE // (shape[0] * shape[1] * shape[2])))
    buffer = patches.new_empty(count, *shape)
    for start in range(0, len(patches), count):
        own = patches[rows := slice(start, start + count)]
        hidden = buffer[: len(own)]
        torch.bmm(own.flatten(2).mT, kernels.expand(len(own), -1, -1), out=hidden.flatten(1, 2))
        yield rows, hidden.relu_()


def _full_weight_gradient(grad: Tensor, hidden: Tensor) -> Tensor:
    """torch's own takes four times as long with channels last."""
    windows, rows = _windows(hidden), grad.flatten(0, 2).T
    taps = [rows @ windows[..., i, j].flatten(0, 2) for i in range(3) for j in range(3)]
    return torch.stack(taps, dim=-1).unflatten(-1, (3, 3))


def _windows(pixels: Tensor) -> Tensor:
    """(B, T, bands, channels) to (B, T / 2, bands / 2, channels, 3, 3)."""
    return functional.pad(pixels, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 2).unfold(2, 3, 2)


def _image(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2)
