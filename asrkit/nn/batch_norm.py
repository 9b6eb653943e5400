"""Batch norm whose statistics leave padded frames out."""

from typing import Any

import torch
from torch import Tensor, nn

from asrkit.nn.dispatch import is_eager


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
            if is_eager():
                inputs = x.flatten(0, 1), weights.flatten(), self.weight, self.bias
                y, mean, variance = _InFewerPasses.apply(*inputs)
                self.update_statistics(mean, variance, count)
                return y.view_as(x)
            mean, variance = _statistics(x, weights)
            self.update_statistics(mean, variance, count)
        return _normalized(x, mean, variance, self.weight, self.bias)

    @torch.no_grad()
    def update_statistics(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        momentum = self.MOMENTUM * (count > 1)  # one frame says nothing about a variance
        self.running_mean.lerp_(mean, momentum)
        self.running_var.lerp_(variance * count / (count - 1).clamp(min=1), momentum)


def _statistics(x: Tensor, frame_weights: Tensor) -> tuple[Tensor, Tensor]:
    frame_axes = tuple(range(x.ndim - 1))
    mean = (x * frame_weights).sum(frame_axes)
    return mean, ((x - mean).square() * frame_weights).sum(frame_axes)


def _normalized(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    scale = weight * torch.rsqrt(variance + MaskedBatchNorm.EPSILON)
    return torch.addcmul(bias - mean * scale, x, scale)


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
        ctx.save_for_backward(x, frame_weights, weight, bias, mean, inverse)
        ctx.mark_non_differentiable(mean, variance)
        ctx.set_materialize_grads(False)
        return torch.addcmul(bias, centred, weight * inverse), mean, variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        x, frame_weights, weight, bias, mean, inverse = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, which only the plain form has

            def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
                return _normalized(x, *_statistics(x, frame_weights[:, None]), weight, bias)

            grad_x, *others = torch.func.vjp(plain, x, weight, bias)[1](grad)
            return grad_x, None, *others
        standard = (x - mean).mul_(inverse)
        grad_weight, grad_bias = (buffer := grad * standard).sum(0), grad.sum(0)
        by_statistics = torch.addcmul(grad_bias, standard, grad_weight, out=buffer)
        torch.addcmul(grad, by_statistics, frame_weights[:, None], value=-1, out=buffer)
        return buffer.mul_(weight * inverse), None, grad_weight, grad_bias
