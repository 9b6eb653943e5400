"""The LightningModule: one training step and one validation step."""

import sys
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch.nn.utils import clip_grad_value_, clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from asrkit.checkpoint.model_file import ModelBundle
from asrkit.nn import SpecAugment
from asrkit.training.bad_steps import BadSteps, running_statistics
from asrkit.training.data_wait import DataWait
from asrkit.training.datamodule import TrainingData
from asrkit.training.objective import Objective
from asrkit.training.optim.schedules import Schedule
from asrkit.training.scorer import Scorer
from asrkit.training.tally import Tally
from asrkit.types import Batch


class SpeechTraining(LightningModule):
    def __init__(
        self,
        bundle: ModelBundle,
        data: TrainingData,
        objective: Objective,
        optimizer: Optimizer,
        schedule: Schedule,
        bad_steps: BadSteps,
        kept: ModelBundle,
    ) -> None:
        super().__init__()
        self.bundle = bundle
        self.kept = kept  # what is validated and saved: the same, or its moving average
        self.model = bundle.model.train()
        self.data = data
        self.objective = objective
        self.optimizer = optimizer
        self.schedule = schedule
        self.peak_lr: float = optimizer.defaults["lr"]
        self.bad_steps = bad_steps
        self.ranks = data.ranks
        self.tally, self.data_wait = Tally(self.ranks), DataWait(data)
        self.scorers: dict[str, Scorer] = {}  # by validation set

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Derive all that varies from the run's position, so that a resumed run is the same run."""
        step = self.global_step + 1
        for group in self.optimizer.param_groups:
            group["lr"] = self.peak_lr * self.schedule(step) * group.get("lr_factor", 1)
        if isinstance(self.model.augment, SpecAugment):
            # A model that meets full masking before it has found any alignment can stay all blank.
            self.model.augment.strength = self.schedule.warmed_up(step)
        entropy = np.random.SeedSequence(
            [self.data.seed, self.data.batches_done, self.ranks.world.rank]
        )
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        losses = self.objective(self.model, batch) if len(batch) else None
        # With no batch, or none that could be read, a rank must still take part in DDP's sum.
        total = (
            losses.total
            if losses
            else 0.0 * next(p for p in self.parameters() if p.requires_grad).sum()
        )
        # DDP takes the mean over ranks, and this makes it the mean over all their tokens.
        loss = total / (max(1, self.tally.count) / len(self.ranks))
        return {"loss": self.bad_steps.watch(batch, loss), "losses": losses}

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        share = self.trainer.val_check_interval
        if isinstance(share, float):  # Lightning would take it of what a resume left of the epoch
            self.trainer.val_check_batch = 1 if self.data.ends_share(share) else sys.maxsize
        self.data.finish_batch()

    def on_validation_epoch_start(self) -> None:
        # Each rank's batch norms have met other batches. Rank 0's are those that are saved.
        if len(self.ranks) > 1:
            statistics = running_statistics(self.kept.model)
            firsts = self.ranks.broadcast(lambda: [x.cpu() for x in statistics])
            for statistic, first in zip(statistics, firsts, strict=True):
                statistic.copy_(first)
        heads, normalizer = self.model.heads, self.data.measure.normalizer
        self.scorers = {name: Scorer(self.kept, heads, normalizer) for name in self.data.val}

    def validation_step(
        self, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, list[str]]:
        return list(self.scorers.values())[dataloader_idx].add(batch)

    def on_validation_epoch_end(self) -> None:
        for scorer in self.scorers.values():
            scorer.join(self.ranks)

    def configure_optimizers(self) -> Optimizer:
        return self.optimizer

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        # Lightning's own clipping refuses a fused optimiser even in bf16, where nothing is scaled.
        trained = [parameter for parameter in self.parameters() if parameter.grad is not None]
        foreach = self.device.type != "mps"
        norm = get_total_norm([x.grad for x in trained if x.grad is not None], foreach=foreach)
        if gradient_clip_val and gradient_clip_algorithm == "value":
            clip_grad_value_(trained, gradient_clip_val, foreach)
        elif gradient_clip_val:
            clip_grads_with_norm_(trained, gradient_clip_val, norm, foreach)
        self.bad_steps.judge(self.trainer, self.optimizer, norm)
