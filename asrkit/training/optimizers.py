"""The optimisers. Weight decay applies to matrices and kernels, not to biases and norms."""

from collections.abc import Callable
from typing import Annotated, Any

import torch
from torch import nn
from torch.optim import Optimizer

from asrkit.settings import BelowOne, NonNegative, Positive, Range

Betas = Annotated[list[BelowOne], Range("two numbers below 1, as [a,b]", lambda b: len(b) == 2)]


def adamw(
    *,
    model: nn.Module,
    fused: bool,
    lr: Positive,
    betas: Betas,
    eps: Positive,
    weight_decay: NonNegative,
) -> Optimizer:
    groups = parameter_groups(model, weight_decay)
    return torch.optim.AdamW(
        groups, lr, (float(betas[0]), float(betas[1])), eps, fused=fused or None
    )


def novograd(
    *,
    model: nn.Module,
    fused: bool,
    lr: Positive,
    betas: Betas,
    eps: Positive,
    weight_decay: NonNegative,
) -> Optimizer:
    return NovoGrad(parameter_groups(model, weight_decay), {"lr": lr, "betas": betas, "eps": eps})


OPTIMIZERS = {"adamw": adamw, "novograd": novograd}


def parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    decayed: list[nn.Parameter] = []
    exempt: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        is_matrix = parameter.ndim > 1 and not name.endswith("bias")
        (decayed if is_matrix else exempt).append(parameter)
    return [
        {"params": decayed, "weight_decay": weight_decay},
        {"params": exempt, "weight_decay": 0},
    ]


class NovoGrad(Optimizer):
    """Momentum over gradients that are normalised a tensor at a time (Ginsburg et al., 2019).

    Its second moment is one number a tensor, so it keeps half the state that Adam does.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self.update(parameter, parameter.grad, group)
        return loss

    def update(
        self, parameter: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]
    ) -> None:
        state, (momentum_decay, norm_decay) = self.state[parameter], group["betas"]
        squared_norm = gradient.square().sum()
        if not state:
            state.update(momentum=torch.zeros_like(parameter), squared_norm=squared_norm)
        state["squared_norm"].lerp_(squared_norm, 1 - norm_decay)
        direction = gradient / (state["squared_norm"].sqrt() + group["eps"])
        direction.add_(parameter, alpha=group["weight_decay"])
        state["momentum"].mul_(momentum_decay).add_(direction)
        parameter.sub_(state["momentum"], alpha=group["lr"])
