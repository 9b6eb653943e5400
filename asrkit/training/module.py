"""The LightningModule: one training step and one validation step."""

from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import Optimizer

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.inference.scoring import Scorer
from asrkit.nn import SpecAugment
from asrkit.training.data import TrainingData
from asrkit.training.objective import Objective
from asrkit.training.schedules import Schedule
from asrkit.types import Batch


class SpeechTraining(LightningModule):
    def __init__(
        self,
        bundle: ModelBundle,
        data: TrainingData,
        objective: Objective,
        optimizer: Optimizer,
        schedule: Schedule,
        peak_lr: float,
    ) -> None:
        super().__init__()
        self.bundle = bundle
        self.model = bundle.model.train()
        self.data = data
        self.objective = objective
        self.optimizer = optimizer
        self.schedule = schedule
        self.peak_lr = peak_lr
        self.scorers: dict[str, Scorer] = {}  # by validation set

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Derive all that varies from the run's position, so that a resumed run is the same run."""
        step = self.global_step + 1
        for group in self.optimizer.param_groups:
            group["lr"] = self.peak_lr * self.schedule(step)
        if isinstance(self.model.augment, SpecAugment):
            # A model that meets full masking before it has found any alignment can stay all blank.
            self.model.augment.strength = self.schedule.warmed_up(step)
        entropy = np.random.SeedSequence([self.data.seed, self.data.batches_done])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        if not len(batch):  # none of its audio could be read
            return {"loss": 0.0 * next(self.parameters()).sum(), "losses": None}
        losses = self.objective(self.model, batch)
        return {"loss": losses.total / losses.count, "losses": losses}

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self.data.finish_batch()

    def on_validation_epoch_start(self) -> None:
        self.scorers = {name: Scorer(self.bundle, self.model.heads) for name in self.data.val}

    def validation_step(
        self, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, list[str]]:
        return list(self.scorers.values())[dataloader_idx].add(batch)

    def configure_optimizers(self) -> Optimizer:
        return self.optimizer

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        # Lightning's own clipping refuses a fused optimiser even in bf16, where nothing is scaled.
        if gradient_clip_val:
            clip = clip_grad_value_ if gradient_clip_algorithm == "value" else clip_grad_norm_
            clip(self.parameters(), gradient_clip_val, foreach=self.device.type != "mps")
