"""The convolution module's GLU with its depthwise convolution, and its batch norm with SiLU."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from asrkit.kernels.launcher import ceil_div, dense, launcher
from asrkit.kernels.nvrtc import Program, in_every_type, typed
from asrkit.nn.batch_norm import MaskedBatchNorm

CONVOLUTION_TILE, BATCH_NORM_TILE = 16, 64  # frames for each thread
PROGRAM = Program(
    Path(__file__).with_suffix(".cu"),
    in_every_type(
        "glu_depthwise",
        "glu_depthwise_gradient",
        "batch_moments",
        "batch_norm_silu",
        "batch_norm_silu_gradient",
    ),
    {"CONVOLUTION_TILE": CONVOLUTION_TILE, "BATCH_NORM_TILE": BATCH_NORM_TILE},
)


class GluDepthwise(torch.autograd.Function):
    """(B, T, 2 * dim) to (B, T, dim). `before` of the kernel's taps are for earlier frames."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, valid: Tensor, before: int
    ) -> Tensor:
        (batch, frames), width = valid.shape, len(weight)
        ctx.save_for_backward(*(inputs := (dense(x), dense(valid), dense(weight))))
        ctx.grid = batch * ceil_div(frames, CONVOLUTION_TILE), width
        ctx.sizes = frames, width, weight.shape[-1], before
        result, kernel = x.new_empty(batch, frames, width), typed("glu_depthwise", x.dtype)
        arguments = *inputs, *ctx.sizes, bias, result
        launcher(PROGRAM, x.device).by_channels(kernel, *ctx.grid, *arguments)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, _, weight = inputs = ctx.saved_tensors
        (tiles, width), taps = ctx.grid, weight.shape[-1]
        grad_x, partial = torch.empty_like(x), weight.new_empty(tiles, taps + 1, width)
        kernel = typed("glu_depthwise_gradient", x.dtype)
        arguments = *inputs, *ctx.sizes, dense(grad), grad_x, partial
        launcher(PROGRAM, x.device).by_channels(kernel, *ctx.grid, *arguments)
        sums = partial.sum(0)
        grad_bias = sums[taps] if ctx.needs_input_grad[2] else None
        return grad_x, sums[:taps].T.reshape_as(weight), grad_bias, None, None


class BatchNormSilu(torch.autograd.Function):
    """`silu(norm(x, valid))`, which updates the running statistics as `norm` would."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, valid: Tensor, norm: MaskedBatchNorm
    ) -> Tensor:
        x, valid, kernels = dense(x), dense(valid), launcher(PROGRAM, x.device)
        rows, width = sizes = valid.numel(), len(weight)
        grid, moments = (ceil_div(rows, BATCH_NORM_TILE), width), None
        if norm.training:
            partial = weight.new_empty(grid[0], 3, width)
            kernels.by_channels(typed("batch_moments", x.dtype), *grid, x, valid, *sizes, partial)
            moments = partial.sum(0)
        result, statistics = torch.empty_like(x), weight.new_empty(3, width)
        running = norm.running_mean, norm.running_var, norm.MOMENTUM, norm.EPSILON
        arguments = x, weight, bias, *sizes, moments, *running, statistics, result
        kernels.by_channels(typed("batch_norm_silu", x.dtype), *grid, *arguments)
        ctx.save_for_backward(x, weight, bias, valid, statistics)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, valid, statistics = ctx.saved_tensors
        kernels, kernel = launcher(PROGRAM, x.device), typed("batch_norm_silu_gradient", x.dtype)
        rows, width = valid.numel(), len(weight)
        grid = ceil_div(rows, BATCH_NORM_TILE), width
        inputs = x, weight, bias, rows, width, valid, statistics, dense(grad)
        partial, grad_x = weight.new_empty(grid[0], 2, width), torch.empty_like(x)
        kernels.by_channels(kernel, *grid, *inputs, None, partial, None)
        kernels.by_channels(kernel, *grid, *inputs, sums := partial.sum(0), None, grad_x)
        return grad_x, sums[0], sums[1], None, None
