"""The optimisers. Weight decay applies to matrices and kernels, not to biases and norms."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import torch
from torch import nn
from torch.optim import Optimizer

from asrkit.errors import UserError
from asrkit.nn.model import SpeechModel
from asrkit.settings import (
    TARGET,
    BelowOne,
    NonNegative,
    Positive,
    Range,
    check_value,
    construct,
    construct_named,
    import_target,
)
from asrkit.training.optim.muon import Muon

Betas = Annotated[list[BelowOne], Range("two numbers below 1, as [a,b]", lambda b: len(b) == 2)]


def adamw(
    *,
    groups: list[dict[str, Any]],
    model: nn.Module,
    fused: bool,
    lr: Positive,
    betas: Betas,
    eps: Positive,
    weight_decay: NonNegative,
) -> Optimizer:
    return torch.optim.AdamW(
        groups, lr, (float(betas[0]), float(betas[1])), eps, weight_decay, fused=fused or None
    )


def muon(
    *,
    groups: list[dict[str, Any]],
    model: nn.Module,
    fused: bool,
    lr: Positive,
    betas: Betas,
    eps: Positive,
    weight_decay: NonNegative,
) -> Optimizer:
    defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "fused": fused}
    hidden = ((name, x) for name, x in model.named_parameters() if is_hidden_layer(name))
    matrices = [x for name, x in hidden if x.ndim == 2 and is_weight(name, x)]
    return Muon(groups, defaults, matrices)


def novograd(
    *,
    groups: list[dict[str, Any]],
    model: nn.Module,
    fused: bool,
    lr: Positive,
    betas: Betas,
    eps: Positive,
    weight_decay: NonNegative,
) -> Optimizer:
    defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "fused": fused}
    return NovoGrad(groups, defaults)


OPTIMIZERS = {"adamw": adamw, "muon": muon, "novograd": novograd}
# Over the encoder's width, these are optim.lr=auto: a wider model needs smaller steps.
FINETUNING_RATES = {"adamw": 0.12, "muon": 0.12, "novograd": 0.6}
# A wider model has more to forget. At 1024 this gives the 3e-5 from which NVIDIA adapts its own.
WIDEST_AT_FULL_RATE = 256


def automatic_rate(section: Any, width: int, *, gentle: bool = False) -> float:
    """`gentle` is for a run that only adjusts weights which are all trained already."""
    rate = FINETUNING_RATES.get(str(section.get("name")), FINETUNING_RATES["adamw"]) / width
    if gentle:
        rate *= min(1, WIDEST_AT_FULL_RATE / width)
    return float(f"{rate:.2g}")


def build_optimizer(
    section: Any,
    model: SpeechModel,
    loss_modules: nn.Module | None = None,
    *,
    fused: bool,
    encoder_lr_factor: float = 1.0,
    gentle: bool = False,
) -> Optimizer:
    if isinstance(section, dict) and section.get("lr") == "auto":
        section = section | {"lr": automatic_rate(section, model.width, gentle=gentle)}
    groups = parameter_groups(model, encoder_lr_factor)
    if loss_modules is not None:
        groups += [group for group in parameter_groups(loss_modules, 1.0) if group["params"]]
    if isinstance(section, dict) and TARGET in section:
        return users_optimizer(section, groups, may_fuse=fused)
    return construct_named(OPTIMIZERS, section, "optim", groups=groups, model=model, fused=fused)


def users_optimizer(section: dict[str, Any], groups: list[Any], *, may_fuse: bool) -> Optimizer:
    """`optim._target_` is called with the parameter groups and the section's other keys."""
    check_value("optim.lr", section.get("lr"), Positive)
    if section.get("fused") and not may_fuse:
        raise UserError("optim.fused would unscale fp16 gradients after clipping. Leave it out.")
    factory = partial(import_target(section[TARGET], "optim"), groups)
    optimizer = construct(factory, {key: x for key, x in section.items() if key != TARGET}, "optim")
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"optim.{TARGET}: {section[TARGET]} gives no torch.optim.Optimizer.")
    optimizer.defaults["lr"] = section["lr"]  # the peak, from which the schedule sets each rate
    return optimizer


def parameter_groups(model: nn.Module, encoder_lr_factor: float) -> list[dict[str, Any]]:
    groups = []
    for factor in dict.fromkeys([1.0, encoder_lr_factor]):
        decayed: list[nn.Parameter] = []
        exempt: list[nn.Parameter] = []
        for name, parameter in model.named_parameters():
            own_factor = encoder_lr_factor if name.startswith("encoder.") else 1.0
            if parameter.requires_grad and own_factor == factor:
                (decayed if is_weight(name, parameter) else exempt).append(parameter)
        groups.append({"params": decayed, "lr_factor": factor})
        groups.append({"params": exempt, "lr_factor": factor, "weight_decay": 0})
    return groups


def is_hidden_layer(name: str) -> bool:
    """Whether it is part of the encoder or of a decoder's blocks, and so no table of tokens."""
    return name.startswith("encoder.") or ".blocks." in name


def is_weight(name: str, parameter: torch.Tensor) -> bool:
    """A matrix or a kernel, and not a bias or a norm's scale."""
    return parameter.ndim > 1 and not name.endswith("bias")


class NovoGrad(Optimizer):
    """Momentum over gradients that are normalised a tensor at a time (Ginsburg et al., 2019).

    Its second moment is one number a tensor, so it keeps half the state that Adam does.
    """

    found_inf: torch.Tensor | None = None  # as for a fused optimiser: 1 skips the step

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
        rate: Any = 1.0  # 0 for a skipped step, which the host need not know of
        if self.found_inf is not None:
            gradient, rate = gradient.where(self.found_inf == 0, 0.0), 1 - self.found_inf
        squared_norm = gradient.square().sum()
        if not state:
            state.update(momentum=torch.zeros_like(parameter), squared_norm=0 * squared_norm)
        # The average starts at the first norm, which may be that of a later step.
        average = state["squared_norm"].where(state["squared_norm"] > 0, squared_norm)
        state["squared_norm"] = average.lerp_(squared_norm, rate * (1 - norm_decay))
        direction = gradient / (average.sqrt() + group["eps"])
        direction.add_(parameter, alpha=group["weight_decay"])
        state["momentum"].lerp_(direction.add_(state["momentum"], alpha=momentum_decay), rate)
        parameter.sub_(state["momentum"] * (rate * group["lr"]))
