"""Frozen linear layers, and LoRA adapters on them (Hu et al., 2021)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from asrkit.nn.dispatch import product


class FrozenLinear(nn.Module):
    """A frozen `layer`, with the same parameter names, whose weight can be held in 16 bits."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.float32_weight: Tensor | None = None  # not a buffer, so it never goes to a GPU

    def cast_weight(self, dtype: torch.dtype) -> None:
        """Round the weight once, as autocast would at every call. `state_dict` stays unrounded."""
        self.float32_weight = self.weight.detach().cpu()
        self.weight = nn.Parameter(self.weight.detach().to(dtype), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        is_cast = torch.is_autocast_enabled(x.device.type)
        return product(x, self.weight if is_cast else self.weight.to(x.dtype), self.bias)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.float32_weight is not None:
            destination[f"{prefix}weight"] = self.float32_weight


class LoraLinear(FrozenLinear):
    """A LoRA layer, whose weight acts as `weight + scale * up @ down`. `up` starts at zero."""

    def __init__(self, layer: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__(layer)
        self.scale = alpha / rank
        bound = 1 / math.sqrt(layer.in_features)
        self.down = nn.Parameter(torch.empty(rank, layer.in_features).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        update = functional.linear(functional.linear(x, self.down), self.up)
        return super().forward(x).add(update, alpha=self.scale)


def lora_layers(model: nn.Module) -> dict[str, LoraLinear]:
    return {name: part for name, part in model.named_modules() if isinstance(part, LoraLinear)}


def adapters(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Each LoRA layer's adapter by the layer's name, as the keyword arguments of `merged`."""
    return {
        name: {"up": layer.up.detach(), "down": layer.down.detach(), "scale": layer.scale}
        for name, layer in lora_layers(model).items()
    }


def base_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict without LoRA's matrices, which has the plain model's names and shapes."""
    weights = model.state_dict()
    for name in lora_layers(model):
        del weights[f"{name}.up"], weights[f"{name}.down"]
    return weights


def merged(weight: Tensor, *, up: Tensor, down: Tensor, scale: float) -> Tensor:
    """Merge an adapter on the CPU, so that a model file and a checkpoint give the same bits."""
    return weight.cpu().addmm(up.cpu(), down.cpu(), alpha=scale)


def merged_weights(model: nn.Module) -> dict[str, Tensor]:
    """The plain model's state dict with every adapter merged, all in memory at once."""
    weights = base_weights(model)
    for name, adapter in adapters(model).items():
        weights[f"{name}.weight"] = merged(weights[f"{name}.weight"], **adapter)
    return weights
