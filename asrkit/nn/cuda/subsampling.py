"""Separable subsampling, whose first two convolutions are one kernel.

The launches are torch operators, so that `torch.compile` keeps them in its graph.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.kernels.launcher import ceil_div, launcher
from asrkit.kernels.nvrtc import Program, in_every_type, typed
from asrkit.nn.dispatch import compute_type
from asrkit.nn.subsampling import Subsampling, masked_relu
from asrkit.types import Padded

SUBSAMPLING_TILE = 8  # output frames for each thread
PROGRAM = Program(
    Path(__file__).with_suffix(".cu"),
    in_every_type(
        "first_two_stages", "first_two_stages_gradient", "later_stage", "later_stage_gradient"
    ),
    {"SUBSAMPLING_TILE": SUBSAMPLING_TILE},
)


def can_fuse(subsample: nn.Module) -> bool:
    if type(subsample) is not Subsampling or subsample.causal:
        return False
    return isinstance(subsample.stages[-1], nn.Sequential)


def fused_forward(subsample: Any, features: Padded) -> Padded:
    """What `subsample` computes."""
    x, lengths = features.values, features.lengths
    if x.requires_grad:  # for a front end that learns, which the kernel gives no gradient
        return Subsampling.forward(subsample, features)
    first, *stages = subsample.stages
    frames, bands = (subsample.halved(size) for size in x.shape[1:])
    extra_frames, extra_bands = (4 * ceil_div(size, 4) - size for size in x.shape[1:])
    x = functional.pad(x.float(), (1, extra_bands, 3, extra_frames))
    for depthwise, pointwise in stages:
        layers = [depthwise, first] if x.ndim == 3 else [depthwise]
        taps = torch.cat([row for y in layers for row in (y.weight.flatten(1).T, y.bias[None])])
        lengths = subsample.halved(lengths)
        on_device = lengths.to(x.device, non_blocking=True)
        x = _stage(x, on_device, taps, frames, bands, compute_type(features.values))
        x = pointwise(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        frames, bands = x.shape[1:3]
    lengths = subsample.halved(lengths)
    return Padded(subsample.to_frames(masked_relu(x.permute(0, 3, 1, 2), lengths)), lengths)


def _output(
    x: Tensor, lengths: Tensor, taps: Tensor, frames: int, bands: int, dtype: torch.dtype
) -> Tensor:
    shape = x.shape[0], ceil_div(frames, 2), ceil_div(bands, 2), taps.shape[1]
    return x.new_empty(shape, dtype=dtype)


def _gradients(
    x: Tensor, lengths: Tensor, taps: Tensor, frames: int, bands: int, grad: Tensor
) -> list[Tensor]:
    """Room for each tile's gradient of `taps`, and in a later stage for that of x."""
    partial = taps.new_empty(_tiles(grad), *taps.shape)
    return [partial] if x.ndim == 3 else [partial, x.new_empty(x.shape)]


def _tiles(output: Tensor) -> int:
    return output.shape[0] * ceil_div(output.shape[1], SUBSAMPLING_TILE)


@torch.library.custom_op("asrkit::subsampling_stage", mutates_args=())
def _stage(
    x: Tensor, lengths: Tensor, taps: Tensor, frames: int, bands: int, dtype: torch.dtype
) -> Tensor:
    """x is the padded features, or a stage's output (B, frames, bands, channels) before ReLU."""
    result = _output(x, lengths, taps, frames, bands, dtype)
    _launch("", x, lengths, taps, frames, bands, result)
    return result


@torch.library.custom_op("asrkit::subsampling_stage_gradient", mutates_args=())
def _stage_gradient(
    x: Tensor, lengths: Tensor, taps: Tensor, frames: int, bands: int, grad: Tensor
) -> list[Tensor]:
    results = _gradients(x, lengths, taps, frames, bands, grad)
    _launch("_gradient", x, lengths, taps, frames, bands, grad.contiguous(), *results)
    return results


def _launch(
    suffix: str, x: Tensor, lengths: Tensor, taps: Tensor, frames: int, bands: int, *others: Tensor
) -> None:
    template = "first_two_stages" if x.ndim == 3 else "later_stage"
    kernel, channels = typed(template + suffix, others[0].dtype), taps.shape[1]
    inputs = x.contiguous(), lengths.long().contiguous(), taps.contiguous(), frames, bands, channels
    launcher(PROGRAM, x.device).by_channels(kernel, _tiles(others[0]), channels, *inputs, *others)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.sizes = inputs[3:5]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    partial, *grad_x = _stage_gradient(*ctx.saved_tensors, *ctx.sizes, grad)
    return grad_x[0] if grad_x else None, None, partial.sum(0), None, None, None


_stage.register_fake(_output)
_stage_gradient.register_fake(_gradients)
_stage.register_autograd(_backward, setup_context=_save)
