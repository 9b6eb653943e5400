"""Batch norm whose statistics leave padded frames out."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


class MaskedBatchNorm(nn.Module):
    """Over (B, T, dim), in float32."""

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
            weights = (valid / count.clamp(min=1))[..., None]
            if not torch.compiler.is_compiling():
                inputs = x.flatten(0, 1), weights.flatten(), self.weight, self.bias
                y, mean, variance = _InFewerPasses.apply(*inputs)
                self.update_statistics(mean, variance, count)
                return y.view_as(x)
            mean = (x * weights).sum((0, 1))
            variance = ((x - mean).square() * weights).sum((0, 1))
            self.update_statistics(mean, variance, count)
        scale = self.weight * torch.rsqrt(variance + self.EPSILON)
        return torch.addcmul(self.bias - mean * scale, x, scale)

    @torch.no_grad()
    def update_statistics(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        momentum = self.MOMENTUM * (count > 1)  # one frame says nothing about a variance
        self.running_mean.lerp_(mean, momentum)
        self.running_var.lerp_(variance * count / (count - 1).clamp(min=1), momentum)


class _InFewerPasses(torch.autograd.Function):
    """x (N, dim) normalised, and its statistics, in which each row has its `frame_weights`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, frame_weights: Tensor, weight: Tensor, bias: Tensor
    ) -> tuple[Tensor, ...]:
        mean, variance = (x.new_empty(x.shape[1]) for _ in range(2))
        centred = x - torch.mv(x.T, frame_weights, out=mean)  # with `out`, autocast leaves it alone
        torch.mv(centred.square().T, frame_weights, out=variance)
        inverse = torch.rsqrt(variance + MaskedBatchNorm.EPSILON)
        ctx.save_for_backward(standard := centred.mul_(inverse), frame_weights, weight * inverse)
        ctx.mark_non_differentiable(mean, variance)
        ctx.set_materialize_grads(False)
        return torch.addcmul(bias, standard, weight), mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        standard, frame_weights, scale = ctx.saved_tensors
        grad_weight, grad_bias = (buffer := grad * standard).sum(0), grad.sum(0)
        by_statistics = torch.addcmul(grad_bias, standard, grad_weight, out=buffer)
        torch.addcmul(grad, by_statistics, frame_weights[:, None], value=-1, out=buffer)
        return buffer.mul_(scale), None, grad_weight, grad_bias
