"""An exponential moving average of the weights, which is the model that is validated and saved."""

import copy
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor, nn

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.nn.lora import FrozenLinear
from asrkit.training.finetune.freezing import changing_names


class MovingAverage(Callback):
    def __init__(self, bundle: ModelBundle, decay: float) -> None:
        self.trained = bundle.model
        self.names = changing_names(bundle.model)
        # What is frozen for good is its own average, so the two models share it.
        frozen = [p for p in bundle.model.parameters() if not p.requires_grad]
        layers = [part for part in bundle.model.modules() if isinstance(part, FrozenLinear)]
        shared = {id(x): x for x in [*frozen, *(layer.float32_weight for layer in layers)]}
        average = copy.deepcopy(bundle.model, memo=shared).requires_grad_(False).eval()
        self.bundle = replace(bundle, model=average)
        self.decay = decay

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self.step = trainer.global_step
        self.pairs = self.numbers_of(self.bundle.model), self.numbers_of(self.trained)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step > self.step:
            self.step = trainer.global_step
            # It remembers about a tenth of the run so far, so that the random start is forgotten.
            torch._foreach_lerp_(*self.pairs, max(1 - self.decay, 9 / (9 + self.step)))

    def numbers_of(self, model: nn.Module) -> list[Tensor]:
        state = model.state_dict()
        return [state[name] for name in self.names if state[name].is_floating_point()]
