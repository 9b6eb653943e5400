"""A residual connection with its dropout and layer norm, and SiLU with dropout: a kernel each."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from asrkit.kernels.dropout import Dropout
from asrkit.kernels.launcher import ceil_div, dense, launcher
from asrkit.kernels.nvrtc import TYPE_NAMES, Program, in_every_type, typed

GROUP = 8  # elements that a thread takes at a time
NORM_TILE = 64  # rows that a thread sums
KERNELS = (
    *in_every_type("norm_weight_gradient", "silu_dropout"),
    *(
        typed(template, branch, normed)
        for template in ("add_norm", "add_norm_gradient")
        for branch in TYPE_NAMES
        for normed in dict.fromkeys([branch, torch.float32])
    ),
)
PROGRAM = Program(
    Path(__file__).with_suffix(".cu"), KERNELS, {"GROUP": GROUP, "NORM_TILE": NORM_TILE}
)


class AddNorm(torch.autograd.Function):
    """`x + scale * dropout(branch)` in float32, and its layer norm in `dtype`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        epsilon: float,
        scale: float,
        dropout: Dropout,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        x, weight, width = dense(x), dense(weight), x.shape[-1]
        rows = x.numel() // width
        ctx.branch_type = None if branch is None else branch.dtype
        ctx.types, ctx.scaling = (ctx.branch_type or dtype, dtype), (scale, *dropout.arguments)
        total = x if branch is None else torch.empty_like(x)
        normed, statistics = torch.empty_like(x, dtype=dtype), x.new_empty(rows, 2)
        inputs = x, None if branch is None else dense(branch), *ctx.scaling, weight, dense(bias)
        arguments = *inputs, epsilon, rows, width, total, normed, statistics
        launcher(PROGRAM, x.device).by_rows(typed("add_norm", *ctx.types), rows, *arguments)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(total, statistics, weight)
        return total, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_total: Tensor | None, grad: Tensor) -> tuple[Tensor | None, ...]:
        total, statistics, weight = ctx.saved_tensors
        kernels, rows, width = launcher(PROGRAM, total.device), len(statistics), len(weight)
        grad_x = torch.empty_like(total)
        grad_branch = ctx.branch_type and torch.empty_like(total, dtype=ctx.branch_type)
        grad_total = None if grad_total is None else dense(grad_total)
        inputs = dense(grad), total, statistics
        arguments = grad_total, *inputs, weight, *ctx.scaling, rows, width, grad_x, grad_branch
        kernels.by_rows(typed("add_norm_gradient", *ctx.types), rows, *arguments)
        grad_weight = grad_bias = None
        if any(ctx.needs_input_grad[2:4]):
            partial = total.new_empty(ceil_div(rows, NORM_TILE), 2, width)
            kernel = typed("norm_weight_gradient", grad.dtype)
            kernels.by_channels(kernel, len(partial), width, *inputs, rows, width, partial)
            grad_weight, grad_bias = partial.sum(0)
        return grad_x, grad_branch, grad_weight, grad_bias, None, None, None, None


class SiluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dropout: Dropout) -> Tensor:
        ctx.dropout = dropout
        ctx.save_for_backward(x := dense(x))
        return _silu_dropout(x, None, dropout)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _silu_dropout(ctx.saved_tensors[0], dense(grad), ctx.dropout), None


def _silu_dropout(x: Tensor, grad: Tensor | None, dropout: Dropout) -> Tensor:
    result, rows = torch.empty_like(x), x.numel() // x.shape[-1]
    arguments = x, grad, *dropout.arguments, rows, x.shape[-1], result
    launcher(PROGRAM, x.device).by_rows(typed("silu_dropout", x.dtype), rows, *arguments)
    return result
