"""Convolution layers that do not prepare anew for each length, on a GPU or under a compiler."""

from typing import Any

import torch
from torch import Tensor, nn

from asrkit.nn.dispatch import compute_type, is_compiling_to_train, product


class Convolution(nn.Conv2d):
    """Inductor would specialise a convolution on its sizes, so it gets an opaque operator."""

    def forward(self, image: Tensor) -> Tensor:
        if not is_compiling_to_train():
            return super().forward(image)
        image, weight = (x.to(compute_type(image)) for x in (image, self.weight))
        pixels = _opaque(image, weight, self.stride, self.padding, self.groups)
        return (pixels if self.bias is None else pixels + self.bias.to(pixels)).permute(0, 3, 1, 2)


class Depthwise(Convolution):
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


class Pointwise(nn.Conv2d):
    """A 1 x 1 convolution as the one matrix product that it is."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 1)

    def forward(self, image: Tensor) -> Tensor:
        pixels = product(image.permute(0, 2, 3, 1), self.weight.flatten(1), self.bias)
        return pixels.permute(0, 3, 1, 2)


@torch.library.custom_op("asrkit::convolution", mutates_args=())
def _opaque(
    image: Tensor, weight: Tensor, stride: list[int], padding: list[int], groups: int
) -> Tensor:
    """The result is (B, T, bands, channels)."""
    return (
        torch.conv2d(image, weight, None, stride, padding, 1, groups)
        .permute(0, 2, 3, 1)
        .contiguous()
    )


@_opaque.register_fake
def _output(
    image: Tensor, weight: Tensor, stride: list[int], padding: list[int], groups: int
) -> Tensor:
    sizes = [
        (image.shape[2 + n] + 2 * padding[n] - weight.shape[2 + n]) // stride[n] + 1 for n in (0, 1)
    ]
    return image.new_empty(image.shape[0], *sizes, weight.shape[0])


@torch.library.custom_op("asrkit::convolution_gradient", mutates_args=())
def _gradient(
    grad: Tensor,
    inputs: list[Tensor],
    stride: list[int],
    padding: list[int],
    groups: int,
    which: int,
) -> Tensor:
    """That of the image, or of the weight, with its second axis last."""
    layout = stride, padding, [1, 1], False, [0, 0], groups, [which == 0, which == 1, False]
    results = torch.ops.aten.convolution_backward(grad.permute(0, 3, 1, 2), *inputs, None, *layout)
    return results[which].permute(0, 2, 3, 1).contiguous()


@_gradient.register_fake
def _gradient_output(grad: Tensor, inputs: list[Tensor], *options: Any) -> Tensor:
    return grad.new_empty(inputs[options[-1]].permute(0, 2, 3, 1).shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs = [*ctx.saved_tensors]
    gradients = (
        _gradient(grad, inputs, *ctx.options, which).permute(0, 3, 1, 2) if is_needed else None
        for which, is_needed in enumerate(ctx.needs_input_grad[:2])
    )
    return *gradients, None, None, None


_opaque.register_autograd(_backward, setup_context=_save)
