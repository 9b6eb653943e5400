"""The first two subsampling convolutions as one operator, which `torch.compile` takes whole."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.nn.cpu.products import weight_gradient

FUSED_BUFFER_SIZE = 2**19  # elements, few enough to stay in the CPU's cache


def fused_subsampling(
    features: Tensor, valid: Tensor, first: nn.Conv2d, second: nn.Conv2d
) -> Tensor:
    """second(relu(first(features))), zeroing between them the frames that are not `valid`.

    The tensor between them is the model's largest by far, so it is computed a few utterances at a
    time in one buffer, and recomputed in the backward pass. Both convolutions are 3 x 3 with a
    stride of 2 and a padding of 1. The result is channels last, and in the weights' type even
    under autocast.
    """
    assert first.bias is not None
    kernels = torch.cat([first.weight.flatten(1), first.bias[:, None]], dim=1).T.contiguous()
    # An operator's first call imports torch's compiler, for which inference need not wait.
    run = _operator if torch.is_grad_enabled() else _forward
    with torch.autocast("cpu", enabled=False):
        pixels = run(features.to(kernels.dtype), valid, kernels, second.weight, second.bias)  # type: ignore[arg-type]
    return _image(pixels)


def _forward(
    features: Tensor, valid: Tensor, kernels: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    groups = len(weight) // weight.shape[1]
    result = _output(features, valid, kernels, weight, bias)
    for rows, _, hidden in _first_stage(features, valid, kernels):
        _image(result)[rows] = functional.conv2d(_image(hidden), weight, bias, 2, 1, 1, groups)
    return result


def _output(
    features: Tensor, valid: Tensor, kernels: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    batch, frames, bands = features.shape
    return features.new_empty(batch, (frames + 3) // 4, (bands + 3) // 4, weight.shape[0])


@torch.library.custom_op("asrkit::first_two_stages_gradient", mutates_args=())
def _gradients(
    features: Tensor, valid: Tensor, kernels: Tensor, weight: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    grad = grad.contiguous()
    groups = len(weight) // weight.shape[1]
    layout = [2, 2], [1, 1], [1, 1], False, [0, 0], groups
    grad_kernels, grad_weight = kernels.new_zeros(kernels.shape), weight.new_zeros(weight.shape)
    for rows, patches, hidden in _first_stage(features, valid, kernels):
        grad_hidden, part, _ = torch.ops.aten.convolution_backward(
            _image(grad[rows]), _image(hidden), weight, None, *layout, [True, groups > 1, False]
        )
        grad_weight += part if groups > 1 else _full_weight_gradient(grad[rows], hidden)
        # The ReLU's gradient overwrites the buffer, which is no longer needed.
        grad_hidden = grad_hidden.permute(0, 2, 3, 1)
        torch.ops.aten.threshold_backward.grad_input(grad_hidden, hidden, 0, grad_input=hidden)
        grad_kernels += (patches @ hidden.flatten(1, 2)).sum(0)
    return grad_kernels, grad_weight


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, None, *_gradients(*ctx.saved_tensors, grad), grad.sum((0, 1, 2))


_operator = torch.library.custom_op("asrkit::first_two_stages", _forward, mutates_args=())
_operator.register_fake(_output)
_operator.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(lambda *inputs: tuple(x.new_empty(x.shape) for x in inputs[2:4]))


def _first_stage(
    features: Tensor, valid: Tensor, kernels: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield b rows at a time, their patches, and their output (b, T / 2, bands / 2, channels)."""
    taps = _windows(features[..., None])[:, :, :, 0]  # (B, T / 2, bands / 2, 3, 3)
    # im2col, with a tenth tap for the bias. Each tap is contiguous, which is far quicker to fill.
    patches = features.new_empty(len(taps), 10, *taps.shape[1:3])
    patches[:, :9].unflatten(1, (3, 3)).copy_(taps.permute(0, 3, 4, 1, 2))
    patches[:, 9] = 1.0
    patches.mul_(valid[:, None, :, None].to(patches.dtype))
    shape = *patches.shape[2:], kernels.shape[1]
    count = min(len(patches), max(1, FUSED_BUFFER_SIZE // (shape[0] * shape[1] * shape[2])))
    buffer = patches.new_empty(count, *shape)
    for start in range(0, len(patches), count):
        part = patches[rows := slice(start, start + count)].flatten(2)
        hidden = buffer[: len(part)]
        torch.bmm(part.mT, kernels.expand(len(part), -1, -1), out=hidden.flatten(1, 2))
        yield rows, part, hidden.relu_()


def _full_weight_gradient(grad: Tensor, hidden: Tensor) -> Tensor:
    """A non-separable stage's weight gradient. torch's takes four times as long channels last."""
    windows, rows = _windows(hidden), grad.flatten(0, 2)
    taps = [
        weight_gradient(rows, windows[..., i, j].flatten(0, 2)) for i in range(3) for j in range(3)
    ]
    return torch.stack(taps, dim=-1).unflatten(-1, (3, 3))


def _windows(pixels: Tensor) -> Tensor:
    """(B, T, bands, channels) to (B, T / 2, bands / 2, channels, 3, 3)."""
    return functional.pad(pixels, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 2).unfold(2, 3, 2)


def _image(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2)
