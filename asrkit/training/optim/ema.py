"""An exponential moving average (EMA) of the weights: the model that is validated and saved."""

import copy
from dataclasses import replace
from typing import Self

import torch
from torch import nn

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.nn.lora import FrozenLinear
from asrkit.training.finetune.freezing import changing_names


class Ema(nn.Module):
    def __init__(self, bundle: ModelBundle, decay: float) -> None:
        super().__init__()
        self.names = changing_names(bundle.model)
        # What is frozen for good is its own average, so the two models share it.
        frozen = [p for p in bundle.model.parameters() if not p.requires_grad]
        layers = [part for part in bundle.model.modules() if isinstance(part, FrozenLinear)]
        shared = {id(x): x for x in [*frozen, *(layer.float32_weight for layer in layers)]}
        self.model = copy.deepcopy(bundle.model, memo=shared).requires_grad_(False).eval()
        self.bundle = replace(bundle, model=self.model)
        self.decay = decay

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def follow(self, trained: nn.Module) -> None:
        """Pair the EMA's tensors with `trained`'s, once both models are on their device."""
        states = self.model.state_dict(), trained.state_dict()
        names = [name for name in self.names if states[0][name].is_floating_point()]
        self.averages, self.weights = ([state[name] for name in names] for state in states)

    def update(self, step: int) -> None:
        # The EMA remembers about a tenth of the run so far, so that the random start is forgotten.
        torch._foreach_lerp_(self.averages, self.weights, max(1 - self.decay, 9 / (9 + step)))
